"""What a request costs at the door: trtserve beside Triton, on models that cost next to nothing."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser

from benchmarks.calls import check, protocol_answer
from benchmarks.contenders import Work, ours, triton
from benchmarks.load import Sample, wrk
from benchmarks.turns import freeze, take_turns

_HEADER = '<ir_version: 8, opset_import: ["" : 17]> '


@dataclass
class Cell:
    title: str
    work: Work
    connections: int
    target: float | None
    """Times Triton's rate."""
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    start_s: dict[str, float] = field(default_factory=dict)
    idle_mb: dict[str, float] = field(default_factory=dict)


def save_model(path: Path, text: str, **weights: np.ndarray) -> Path:
    model = parser.parse_model(f"{_HEADER} model {text}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    path.write_bytes(model.SerializeToString())
    return path


def cells(home: Path) -> list[Cell]:
    random = np.random.default_rng(0)
    w = (np.arange(64, dtype=np.float32) % 7 - 3).reshape(16, 4)  # As in peers/triton_backend.c.
    row = random.random((1, 16), np.float32)
    pixels = random.random((1, 3, 224, 224), np.float32)
    means = pixels.mean((2, 3), keepdims=True)
    tiny = save_model(home / "tiny.onnx", "(float[N,16] x) => (float[N,4] y) { y = MatMul(x, w) }", w=w)
    image = save_model(
        home / "image.onnx", "(float[N,3,224,224] x) => (float[N,3,1,1] y) { y = GlobalAveragePool(x) }"
    )
    tiny_json, image_json = Work(tiny, row, row @ w, binary=False), Work(image, pixels, means, binary=False)
    queued = replace(tiny_json, flags=("--no-inline-runs",))
    return [
        Cell("tiny JSON, 1 connection", tiny_json, 1, 0.9),
        Cell("tiny JSON, 32 connections", tiny_json, 32, 1.1),
        Cell("tiny binary, 32 connections", replace(tiny_json, binary=True), 32, 1.3),
        Cell("tiny JSON, 32 connections, inline runs off", queued, 32, None),
        Cell("image as binary, 8 connections", replace(image_json, binary=True), 8, 2.0),
        Cell("image as JSON, 4 connections", image_json, 4, 2.9),
    ]


def measure(cell: Cell, peers: Path, cores: Sequence[int], rounds: int, seconds: int) -> None:
    work, call = cell.work, cell.work.call
    if not work.model.with_suffix(".data").exists():
        with ours(work, cores[0]):
            pass  # Fills the cache, so that the start below is a restart.
    with ExitStack() as stack:
        servers = {}
        for name, start in (("trtserve", ours(work, cores[0])), ("Triton", triton(work, peers, cores[0]))):
            servers[name] = server = stack.enter_context(start)
            check(name, protocol_answer(call, server.port), work.y)
            cell.start_s[name], cell.idle_mb[name] = server.start_s, server.memory_mb()
            wrk(call, server.port, cell.connections, 1, cores[1])
            freeze(server, stack)
        cell.samples = take_turns(
            servers,
            rounds,
            lambda name, _: wrk(call, servers[name].port, cell.connections, seconds, cores[1]),
        )
