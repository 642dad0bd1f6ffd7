"""Divides a graph between TensorRT and ONNX Runtime, with as much as possible in as few engines."""
