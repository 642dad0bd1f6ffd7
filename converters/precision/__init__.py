"""Lowers a graph to FP16, BF16 or INT8. TensorRT 11 and RTX have no flag for that: precision is in the graph."""
