"""The Open Inference Protocol (KServe v2) over HTTP, as Triton speaks it."""
