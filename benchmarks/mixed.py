"""Sentences of mixed lengths, sent to MiniLM by 32 callers, with padding and without."""

import random
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

from benchmarks.calls import binary_outputs, check, protocol_call
from benchmarks.load import wrk_each
from benchmarks.processes import Running, trtserve
from benchmarks.report import Row
from engines.datatypes import Tensors
from tests import gpu_sim, models, real_models
from tests.gpu_sim import control

CALLERS = 32
_SENTENCES, _MAX_TOKENS = 1000, 94
_CHECKED = 64
_TOLERANCE = 0.005
"""That of an FP32 engine, whose products the simulated GPU rounds to TF32."""
_ROWS = "trtserve_batch_rows_sum"


def sentences() -> list[Tensors]:
    """Returns one request for each sentence, in a seeded order."""
    requests: list[Tensors] = real_models.sentences(_SENTENCES, _MAX_TOKENS, real_models.ANY_SENTENCE)
    random.Random(0).shuffle(requests)
    return requests


def texts() -> list[str]:
    """Returns the same sentences as text."""
    found: list[str] = real_models.sentence_texts(_SENTENCES, _MAX_TOKENS, real_models.ANY_SENTENCE)
    random.Random(0).shuffle(found)
    return found


class Traffic:
    """The model, and one binary request for each sentence."""

    def __init__(self) -> None:
        self.model = Path(hf_hub_download(real_models.MINILM, "onnx/model.onnx"))
        self._inputs = sentences()
        self._calls = [protocol_call(self.model.stem, inputs, binary=True) for inputs in self._inputs]

    def check(self, server: Running) -> None:
        """Raises unless callers who share padded batches get what the original model gives each alone."""
        original = models.original(self.model)
        with ThreadPoolExecutor(CALLERS) as pool:
            replies = list(pool.map(lambda call: call.send(server.port), self._calls[:_CHECKED]))
        for inputs, reply in zip(self._inputs, replies, strict=False):
            outputs = binary_outputs(*reply)
            for name, alone in original(inputs).items():
                if outputs[name].shape != alone.shape:
                    raise RuntimeError(f"{name} has the shape {outputs[name].shape}, and alone {alone.shape}")
                check("trtserve", outputs[name], alone, _TOLERANCE)

    def send(self, server: Running, seconds: int, core: int) -> float:
        """Returns the requests answered in a second."""
        return wrk_each(self._calls, server.port, CALLERS, seconds, core).per_second


def on_simulated_gpu(home: Path, cores: Sequence[int], rounds: int, seconds: int) -> Iterator[Row]:
    traffic, data_dir, gpu_dir = Traffic(), home / "mixed-gpu", home / "gpu"
    arguments = (traffic.model, "--backend", "tensorrt")
    with trtserve(data_dir, *arguments, env=gpu_sim.environment(gpu_dir, tensorrt=True)) as server:
        traffic.check(server)
    env = gpu_sim.environment(gpu_dir, tensorrt=True, batch_ms=1, token_us=1, skip_compute=True)
    with ExitStack() as stack:
        servers = _start_both(stack, data_dir, arguments, cores[0], env)
        for server in servers:  # Captures the CUDA graphs.
            traffic.send(server, 2 * seconds, cores[1])
        ledgers, before = (
            [control.Process(gpu_dir, each.worker) for each in servers],
            [each.metrics() for each in servers],
        )
        for ledger in ledgers:
            ledger.restart_timing()
        rates = [[traffic.send(each, seconds, cores[1]) for each in servers] for _ in range(rounds)]
        timing, plain_timing = (ledger.timing()[0] for ledger in ledgers)
        counted, plain_counted = (
            each.metrics() - earlier for each, earlier in zip(servers, before, strict=True)
        )
    title = "Mixed lengths on the simulated GPU"
    rows, plain_rows = (each[_ROWS] / each["trtserve_batch_rows_count"] for each in (counted, plain_counted))
    yield Row(f"{title}: rows a batch", f"{rows:.1f} (against {plain_rows:.1f})", "10", rows >= 10)
    yield _ratio_row(title, rates, 4)
    # The server's one core may be the limit, and leave the device idle.
    ratio = (counted[_ROWS] / timing["busy_s"]) / (plain_counted[_ROWS] / plain_timing["busy_s"])
    yield Row(f"{title}: the same, for each second that the device is busy", f"{ratio:.2f}x", "", None)
    share = counted["trtserve_padding_tokens_total"] / counted["trtserve_batch_tokens_total"]
    yield Row(f"{title}: tokens that are padding", f"{share:.0%}", "under 25%", share < 0.25)
    share = timing["graph_launches"] / timing["batches"]
    yield Row(f"{title}: launches from a CUDA graph", f"{share:.0%}", "90%", share >= 0.9)


def on_cpu(home: Path, cores: Sequence[int], rounds: int, seconds: int) -> Iterator[Row]:
    traffic, arguments = Traffic(), ("--backend", "onnxruntime")
    with ExitStack() as stack:
        servers = _start_both(stack, home / "mixed-cpu", (traffic.model, *arguments), cores[0], {})
        for server in servers:
            traffic.check(server)
        # Both run at once, each with half of the core, since they differ by less than the host's speed drifts.
        with ThreadPoolExecutor(len(servers)) as pool:
            rates = [list(pool.map(lambda each: traffic.send(each, 4 * rounds * seconds, cores[1]), servers))]
    yield _ratio_row("Mixed lengths on half a CPU core", rates, 1)


def _start_both(
    stack: ExitStack, data_dir: Path, arguments: Sequence[object], core: int, env: Mapping[str, str]
) -> tuple[Running, Running]:
    """Starts a server with the default options, and one that does not pad. They share one engine."""
    padded = stack.enter_context(trtserve(data_dir, *arguments, core=core, env=env))
    other_dir = data_dir.with_name(f"{data_dir.name}-plain")
    other_dir.mkdir()
    (other_dir / "engines").symlink_to(data_dir / "engines")
    return padded, stack.enter_context(trtserve(other_dir, *arguments, "--no-padding", core=core, env=env))


def _ratio_row(title: str, rates: Sequence[Sequence[float]], target: float) -> Row:
    ratio = median(padded / plain for padded, plain in rates)
    padded_rate, plain_rate = map(median, zip(*rates, strict=True))
    figure = f"{ratio:.2f}x ({padded_rate:,.0f} against {plain_rate:,.0f} a second)"
    return Row(f"{title}: against `padding=false`", figure, f"{target:g}x", ratio >= target)
