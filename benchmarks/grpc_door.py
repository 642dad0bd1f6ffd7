"""What a gRPC request costs: trtserve beside a bare grpcio server and Triton, on models that cost next to nothing."""

import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import grpc
import numpy as np

from benchmarks import door
from benchmarks.calls import check
from benchmarks.contenders import Work, ours, triton
from benchmarks.processes import Running, free_port, launch, pinned
from benchmarks.report import Row, table
from benchmarks.turns import freeze, take_turns
from service.grpc.schema import INFERENCE_SERVICE, MESSAGES

_PATH = f"/{INFERENCE_SERVICE}/ModelInfer"
_NAMES = _OURS, _BARE, _TRITON = "trtserve", "bare grpcio", "Triton"
_TARGET = 0.75
_WARM_UP_REQUESTS = 2000
_TURN_TIMEOUT_S = 300
_FRAME_HEAD_BYTES = 5


def run(home: Path, peers: Path, cores: Sequence[int], rounds: int, seconds: int) -> tuple[str, list[Row]]:
    cells = door.cells(home)
    tiny, image = cells[0].work, cells[-1].work
    lines, rows = [], []
    for title, work, streams in (
        ("tiny, 1 stream", tiny, 1),
        ("tiny, 32 streams", tiny, 32),
        ("image, 8 streams", image, 8),
    ):
        print(f"gRPC {title}...", file=sys.stderr)
        rates = _measure(work, streams, peers, cores, rounds, seconds)
        of_bare, of_triton = (
            float(np.median(np.divide(rates[_OURS], rates[peer]))) for peer in (_BARE, _TRITON)
        )
        lines.append([title, *(f"{median(rates[name]):,.0f}" for name in _NAMES)])
        figure = f"{of_bare:.2f}x bare grpcio, {of_triton:.2f}x Triton"
        rows.append(Row(f"gRPC {title}", figure, f"{_TARGET:g}x bare grpcio", of_bare >= _TARGET))
    return table(("gRPC requests a second", *_NAMES), lines), rows


def _start(name: str, work: Work, peers: Path, core: int, port: int) -> AbstractContextManager[Running]:
    if name == _OURS:
        return ours(replace(work, flags=("--grpc-port", str(port))), core)
    if name == _TRITON:
        return triton(work, peers, core, port)
    ready_port = free_port()
    return launch(
        [sys.executable, "-m", "benchmarks.peers.bare_grpc", work.model, port, ready_port],
        ready_port,
        "/",
        core,
    )


def _measure(
    work: Work, streams: int, peers: Path, cores: Sequence[int], rounds: int, seconds: int
) -> dict[str, list[float]]:
    message = MESSAGES["ModelInferRequest"](
        model_name=work.model.stem,
        inputs=[{"name": "x", "datatype": "FP32", "shape": work.x.shape}],
        raw_input_contents=[work.x.tobytes()],
    ).SerializeToString()
    body = work.model.with_suffix(".grpc")
    body.write_bytes(len(message).to_bytes(_FRAME_HEAD_BYTES, "big") + message)
    servers, loads = {}, {}
    with ExitStack() as stack:
        for name in _NAMES:
            port = free_port()
            servers[name] = stack.enter_context(_start(name, work, peers, cores[0], port))
            load = partial(_h2load, body, port, _checked_answer_bytes(name, port, message, work), streams)
            rate = load(_WARM_UP_REQUESTS, cores[1])
            loads[name] = partial(load, max(round(rate * seconds), streams), cores[1])
            freeze(servers[name], stack)
        return take_turns(servers, rounds, lambda name, _: loads[name]())


def _checked_answer_bytes(name: str, port: int, message: bytes, work: Work) -> int:
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        answer = channel.unary_unary(_PATH)(message, timeout=60)
    (data,) = MESSAGES["ModelInferResponse"].FromString(answer).raw_output_contents
    check(name, np.frombuffer(data, np.float32), work.y)
    return _FRAME_HEAD_BYTES + len(answer)


def _h2load(body: Path, port: int, answer_bytes: int, streams: int, count: int, core: int) -> float:
    """Returns the requests a second. A turn is a count, since a timed one drops its last calls, which can crash Triton.

    h2load takes a gRPC error for a success, but an error has no data.
    """
    headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    command = ["h2load", "-n", count, "-m", streams, "-d", body, *headers, f"http://127.0.0.1:{port}{_PATH}"]
    output = subprocess.check_output(pinned(command, core), text=True, timeout=_TURN_TIMEOUT_S)
    found = re.search(r"([\d.]+) req/s.*\((\d+)\) data", output, re.DOTALL)
    if found is None or int(found[2]) != count * answer_bytes:
        raise RuntimeError(f"some requests failed:\n{output}")
    return float(found[1])
