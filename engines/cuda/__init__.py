"""The CUDA driver behind one small interface. Importing this touches no GPU."""
