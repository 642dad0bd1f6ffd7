"""Model files in, a cached Plan out.

`pipeline`, `recipe`, `source`, `target` and `report` are light, and a server imports them. The rest needs
onnx or TensorRT's builder, and runs in a build process.
"""
