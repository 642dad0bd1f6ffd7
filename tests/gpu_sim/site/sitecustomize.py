"""Runs at the start of every simulated Python process. Nothing heavy loads until TensorRT is imported."""

import atexit
import importlib.machinery
import importlib.util
import os
import sys

DIRECTORY = os.environ.get("GPU_SIM_DIR", "")


def _load(module):
    """Import part of the simulation under a private name, so that `tests` need not be importable."""
    if "_gpu_sim" not in sys.modules:
        path = os.path.normpath(os.path.join(__file__, "..", "..", "__init__.py"))
        spec = importlib.util.spec_from_file_location("_gpu_sim", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"_gpu_sim.{module}")


class TensorRTImporter:
    """Fills `tensorrt_rtx`, and `tensorrt` if asked, from the real bindings plus the stand-ins."""

    def find_spec(self, name, path=None, target=None):
        if name == "tensorrt_rtx" or (name == "tensorrt" and os.environ.get("GPU_SIM_TENSORRT") == "1"):
            real = importlib.machinery.PathFinder.find_spec("tensorrt_rtx")
            return real and importlib.machinery.ModuleSpec(name, self, origin=real.origin)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        _load("modules").fill(module)


def _write_report():
    if os.path.exists(os.path.join(DIRECTORY, f"ledger-{os.getpid()}")):
        _load("control").write_report(DIRECTORY)


if os.environ.get("GPU_SIM"):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.meta_path.insert(0, TensorRTImporter())
    atexit.register(_write_report)  # Registered first, so it runs after the program's own clean-up.
