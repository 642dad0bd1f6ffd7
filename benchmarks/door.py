"""What a request costs at the door: trtserve beside its peers, on models that cost next to nothing."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import numpy as np
from onnx import numpy_helper, parser

from benchmarks.calls import check
from benchmarks.contenders import CONTENDERS, Work
from benchmarks.load import Sample, wrk

_DRAIN_S = 0.4
_HEADER = '<ir_version: 8, opset_import: ["" : 17]> '


@dataclass
class Cell:
    title: str
    work: Work
    connections: int
    target: float
    """Times Triton's rate."""
    samples: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    start_s: dict[str, float] = field(default_factory=dict)
    idle_mb: dict[str, float] = field(default_factory=dict)


def save_model(path: Path, text: str, **weights: np.ndarray) -> Path:
    model = parser.parse_model(f"{_HEADER} model {text}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    path.write_bytes(model.SerializeToString())
    return path


def cells(home: Path) -> list[Cell]:
    random = np.random.default_rng(0)
    w, row = random.random((16, 4), np.float32), random.random((1, 16), np.float32)
    pixels = random.random((1, 3, 224, 224), np.float32)
    means = pixels.mean((2, 3), keepdims=True)
    tiny = save_model(home / "tiny.onnx", "(float[N,16] x) => (float[N,4] y) { y = MatMul(x, w) }", w=w)
    image = save_model(
        home / "image.onnx", "(float[N,3,224,224] x) => (float[N,3,1,1] y) { y = GlobalAveragePool(x) }"
    )
    return [
        Cell("tiny JSON, 1 connection", Work(tiny, row, row @ w, binary=False), 1, 1.25),
        Cell("tiny JSON, 32 connections", Work(tiny, row, row @ w, binary=False), 32, 1.0),
        Cell("image as binary, 8 connections", Work(image, pixels, means, binary=True), 8, 1.5),
        Cell("image as JSON, 4 connections", Work(image, pixels, means, binary=False), 4, 3.0),
    ]


def measure(cell: Cell, peers: Path, cores: Sequence[int], rounds: int, seconds: int) -> None:
    """The servers take short turns, frozen in between, so that a round's samples saw the same machine."""
    with CONTENDERS["trtserve"](cell.work, peers, cores[0]):
        pass  # Fills the cache, so that the start below is a restart.
    with ExitStack() as stack:
        servers = {}
        for name, start in CONTENDERS.items():
            servers[name] = serving = stack.enter_context(start(cell.work, peers, cores[0]))
            check(name, serving.answer(), cell.work.y)
            cell.start_s[name], cell.idle_mb[name] = serving.process.start_s, serving.process.memory_mb()
            wrk(serving.call, serving.process.port, cell.connections, 1, cores[1])
            serving.process.signal(SIGSTOP)
            stack.callback(serving.process.signal, SIGCONT)
        for number in range(rounds):
            for name in np.roll(list(servers), number).tolist():
                process = servers[name].process
                process.signal(SIGCONT)
                cell.samples[name].append(
                    wrk(servers[name].call, process.port, cell.connections, seconds, cores[1])
                )
                time.sleep(_DRAIN_S)
                process.signal(SIGSTOP)
