"""Benchmarks. `make bench` runs `benchmarks.cpu`; `make gpu-check` runs `benchmarks.gpu`."""
