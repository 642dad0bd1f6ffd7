"""A simulated GPU: real pycuda, cuda-bindings, parser and builder, over a strict stand-in driver.

    python -m tests.gpu_sim python -m pytest -m gpu

runs a command, and every Python process it starts, on the simulation; `environment` does the same for one
subprocess. Only a C compiler is needed. `control` shows what a process holds and did wrong, and injects
faults. A simulated figure is never a GPU figure.

Stream work runs only when something waits for it, and fresh or freed memory reads as 0xFF bytes. Misuse is
recorded as a violation, and the call fails where it can. Engines are built by TensorRT-RTX's real builder
and executed by ONNX Runtime.

The timing mode, `environment(..., batch_ms=1, token_us=1, skip_compute=True)`, skips the arithmetic and costs
1 ms a batch plus 1 microsecond a token, for a plain launch and a graph's replay alike. `control.Process.timing`
counts its batches, rows, tokens and graph launches. Zeros fail a build's verification, so build the engine
first, without `skip_compute` and with the same GPU_SIM_ENGINES. Two small runs at load show which output sizes
are an input's; only an output with any other varying size needs a run for each new shape.

Settings, as environment variables:

GPU_SIM_DIR           Where reports go: report-<pid>.json, at the exit of each process that used the driver.
GPU_SIM_ENGINES       Where the model behind each built engine is kept. Default: engines/ in the outermost
                      GPU_SIM_DIR. An engine that is not recorded there does not deserialize.
GPU_SIM_DEVICES       Number of devices, 0 to 8. Default 1. CUDA_VISIBLE_DEVICES chooses among them, by index;
                      `environment` resets it to all. A device's UUID starts with its index on the host.
GPU_SIM_CAPABILITY    Compute capability. Default 8.9.
GPU_SIM_MEMORY_BYTES  Memory of each device. Default 24 GiB.
GPU_SIM_BATCH_MS      How long an execution occupies its device's one compute timeline. Default 0.
GPU_SIM_TOKEN_US      What each token adds to that: rows times length, the first input's first two sizes.
GPU_SIM_COPY_MS       How long each copy takes, on separate upload and download timelines. Default 0.
GPU_SIM_SKIP_COMPUTE  1 zero-fills outputs instead of computing them, for timing runs.
GPU_SIM_SPOIL_NODE    The name of an FP32 node whose results come out wrong.
GPU_SIM_SPOIL_PROFILE The index of an optimization profile whose results come out wrong.
GPU_SIM_IDLE_REPLAY   1 makes the replay of a CUDA graph write nothing, so that its outputs are stale.
GPU_SIM_FP16_SUM_ERROR  Multiplies the error of summing a product in FP16. Default 1. See `rounding`.
GPU_SIM_TENSORRT      1 makes `import tensorrt` a stand-in for TensorRT 11, with data-dependent shapes.
GPU_SIM_FAIL          Faults, comma-separated, each NAME[:NTH[:CURESULT[:TIMES]]]: "cuMemAlloc:3:2" or
                      "execute_async_v3:3". See `control.Process.fail`.
"""

import os
from pathlib import Path


def environment(directory, **settings):
    """Return this process's environment with the simulation switched on, for a subprocess.

    `batch_ms=5` and `GPU_SIM_BATCH_MS=5` mean the same; None restores a setting's default.
    """
    from .library import build

    directory = Path(directory).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    variables = {"GPU_SIM_ENGINES": str(directory / "engines"), "ORT_DISABLE_TELEMETRY": "1", **os.environ}
    variables.update(GPU_SIM="1", GPU_SIM_DIR=str(directory), CUDA_VISIBLE_DEVICES="0,1,2,3,4,5,6,7")
    for name, first in ("LD_LIBRARY_PATH", build().parent), ("PYTHONPATH", Path(__file__).parent / "site"):
        rest = [entry for entry in variables.get(name, "").split(os.pathsep) if entry not in ("", str(first))]
        variables[name] = os.pathsep.join([str(first), *rest])
    for name, value in settings.items():
        text = "" if value is None else str(int(value) if isinstance(value, bool) else value)
        variables["GPU_SIM_" + name.upper().removeprefix("GPU_SIM_")] = text
    return variables
