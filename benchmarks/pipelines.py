"""Python models, alone and as an ensemble of three: one repository, served by trtserve and by Triton.

Each server shares one core with all of its instances.
"""

import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import report
from benchmarks.calls import Call, check, protocol_answer, protocol_call
from benchmarks.contenders import start_triton
from benchmarks.load import Sample, wrk
from benchmarks.processes import Running, trtserve
from benchmarks.turns import freeze, take_turns
from engines.datatypes import Array

_CODE = Path(__file__).parent / "peers/python_step.py"
_IMAGE = [3, 224, 224]
_TENSORS = """
max_batch_size: 64
input {{ name: "x" data_type: TYPE_FP32 dims: {} }}
output {{ name: "y" data_type: TYPE_FP32 dims: {} }}
"""
_PYTHON = 'backend: "python" parameters {{ key: "step" value {{ string_value: "{}" }} }}'
_STEP = """step {{ model_name: "{}" model_version: -1
    input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}"""
_MODELS = {
    "row_in": ("double", [16], [16]),
    "row": ("product", [16], [4]),
    "row_out": ("double", [4], [4]),
    "image_in": ("double", _IMAGE, _IMAGE),
    "image": ("means", _IMAGE, [3]),
    "image_out": ("double", [3], [3]),
}


@dataclass(frozen=True)
class Cell:
    title: str
    call: Call
    expected: Array
    connections: int


def write_repository(root: Path) -> Path:
    def add(name: str, config: str) -> Path:
        (root / name / "1").mkdir(parents=True)
        (root / name / "config.pbtxt").write_text(config)
        return root / name / "1"

    for name, (step, x, y) in _MODELS.items():
        config = _TENSORS.format(x, y) + _PYTHON.format(step)
        shutil.copy(_CODE, add(name, f"{config} dynamic_batching {{}}") / "model.py")
        if name == "row":
            shutil.copy(_CODE, add("row_unbatched", config) / "model.py")
    for name in ("row", "image"):
        chain = [(f"{name}_in", "x", "a"), (name, "a", "b"), (f"{name}_out", "b", "y")]
        steps = " ".join(_STEP.format(*step) for step in chain)
        tensors = _TENSORS.format(*_MODELS[name][1:])
        add(f"{name}_ensemble", f'platform: "ensemble" {tensors} ensemble_scheduling {{ {steps} }}')
    return root


def cells() -> list[Cell]:
    random = np.random.default_rng(0)
    row, pixels = random.random((1, 16), np.float32), random.random((1, *_IMAGE), np.float32)
    product, means = row @ (np.arange(64) % 7 - 3).reshape(16, 4), pixels.mean((2, 3))
    found = []
    for title, suffix, factor in (("Python model", "", 1), ("Ensemble of three", "_ensemble", 4)):
        tiny = protocol_call(f"row{suffix}", {"x": row}, binary=False)
        image = protocol_call(f"image{suffix}", {"x": pixels}, binary=True)
        found += [
            Cell(f"{title}, tiny JSON, 1 connection", tiny, product * factor, 1),
            Cell(f"{title}, tiny JSON, 32 connections", tiny, product * factor, 32),
            Cell(f"{title}, image as binary, 8 connections", image, means * factor, 8),
        ]
    unbatched = protocol_call("row_unbatched", {"x": row}, binary=False)
    return [*found, Cell("Python model with no batching, tiny JSON, 32 connections", unbatched, product, 32)]


def run(
    home: Path, peers: Path, cores: Sequence[int], rounds: int, seconds: int
) -> tuple[str, list[report.Row]]:
    """Returns a table of rates, and each ratio beside its target."""
    repository, lines, rows = write_repository(home / "pipelines"), [], []
    flags = ("--model-repository", repository, "--backend", "onnxruntime")
    starts = {
        "trtserve": trtserve(home / "pipelines.data", *flags, core=cores[0]),
        "Triton": start_triton(repository, peers, cores[0]),
    }
    with ExitStack() as stack:
        servers = {}
        for name, start in starts.items():
            servers[name] = stack.enter_context(start)
            freeze(servers[name], stack)
        for cell in cells():
            print(f"{cell.title}...", file=sys.stderr)
            ours, theirs = _measure(cell, servers, cores[1], rounds, seconds)
            ratio = median(a.per_second / b.per_second for a, b in zip(ours, theirs, strict=True))
            lines.append([cell.title, report.describe_samples(ours), report.describe_samples(theirs)])
            rows.append(report.Row(cell.title, f"{ratio:.2f}x Triton", "1x", ratio >= 1))
    return report.table(("Requests a second (p50 / p99 ms)", *servers), lines), rows


def _measure(
    cell: Cell, servers: dict[str, Running], core: int, rounds: int, seconds: int
) -> list[list[Sample]]:
    """The first round warms the servers, and is not kept."""

    def turn(name: str, number: int) -> Sample:
        port = servers[name].port
        sample = wrk(cell.call, port, cell.connections, seconds if number else 1, core)
        check(name, protocol_answer(cell.call, port), cell.expected)
        return sample

    return [samples[1:] for samples in take_turns(servers, rounds + 1, turn).values()]
