"""Runs and stores built engines. Knows nothing of HTTP or of editing graphs."""

import os

# ONNX Runtime reads this on its first import, and every path to that import passes through here.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
