"""Real sentences through /v1/embeddings: all-MiniLM-L6-v2 with default options, beside Infinity and the bare runner."""

import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np

import trtserve as api
from benchmarks import infinity, mixed
from benchmarks.calls import Call, check
from benchmarks.load import Reply, each_once, wrk_each
from benchmarks.processes import Running, on_core, trtserve
from benchmarks.report import Row, table
from benchmarks.turns import awake, freeze, take_turns
from engines.datatypes import Array, Tensors
from engines.loading import open_runner
from engines.runner import Runner
from tests import gpu_sim, real_models

_MODEL, _NAME = "hf://sentence-transformers/all-MiniLM-L6-v2", "all-MiniLM-L6-v2"
_OURS, _BARE = "trtserve", "The bare runner, on trtserve's batches"
_INFINITY_BATCH_SIZES = (2, 4, 8)
_SENTENCES_A_SECOND = 128
"""A turn is a count of sentences, so that each server does the same work. This many take about a second."""
_LARGE_TEXTS, _SORTED_BATCH_ROWS = 2000, 32
_LONE_EVERY_S = 0.1
_TOLERANCE = 0.005
"""That of FP16, to which the default options round the weights."""
_TIMING = re.compile(r"compute;dur=([\d.]+), batch;desc=(\d+)")


@dataclass(frozen=True)
class _Turn:
    embeddings: Array
    taken_s: float
    cpu_s: float


def run(
    home: Path, infinity_environment: Path, cores: Sequence[int], rounds: int, seconds: int
) -> tuple[str, list[Row]]:
    """Returns a table of rates and CPU times, and each measure beside its target."""
    texts, data_dir = mixed.texts(), home / "text"
    plan = api.convert(_MODEL, data_dir=data_dir)
    with ExitStack() as stack:
        with on_core(cores[0]):
            bare = _Bare(stack.enter_context(open_runner(plan)), cores[0])
        starts = {_OURS: trtserve(data_dir, _MODEL, core=cores[0])}
        for size in _INFINITY_BATCH_SIZES:
            start = infinity.serve_minilm(home, infinity_environment, _NAME, size, cores[0])
            starts[f"Infinity, batch size {size}"] = start
        servers = {}
        for name, start in starts.items():
            print(f"text: starting {name}...", file=sys.stderr)
            servers[name] = stack.enter_context(start)
            _send(servers[name], texts[: 2 * mixed.CALLERS])
            freeze(servers[name], stack)
        stack.enter_context(on_core(cores[1]))
        print(f"text: {mixed.CALLERS} callers...", file=sys.stderr)
        turns = _many_callers(servers, bare, texts, rounds, _SENTENCES_A_SECOND * seconds)
        rows = list(_ratio_rows(turns))
        print(f"text: {_LARGE_TEXTS:,} texts in a request...", file=sys.stderr)
        with awake(servers[_OURS]):
            rows += _large_request(servers[_OURS], bare, texts)
    print("text: the simulated GPU...", file=sys.stderr)
    rows += _on_simulated_gpu(home, texts, cores, seconds)
    lines = [
        [name, f"{_rate(own):,.0f}", f"{median(1000 * t.cpu_s / len(t.embeddings) for t in own):.1f}"]
        for name, own in turns.items()
    ]
    header = f"Text, {mixed.CALLERS} callers", "Embeddings a second", "CPU seconds for 1,000"
    return table(header, lines), rows


class _Bare:
    """The runner that the server uses, in a loop on the server's core. Tokenizing and padding are not timed."""

    def __init__(self, runner: Runner, core: int) -> None:
        self._runner, self._core, self._tokenizer = runner, core, real_models.minilm_tokenizer()
        self._tokenizer.enable_padding()

    def inputs(self, texts: Sequence[str], batches: Sequence[Sequence[int]]) -> list[Tensors]:
        """A batch is the indexes of its texts."""
        found = []
        for batch in batches:
            rows = self._tokenizer.encode_batch([texts[index] for index in batch])
            ids, mask = np.array([row.ids for row in rows]), np.array([row.attention_mask for row in rows])
            found.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        return found

    def run(self, texts: Sequence[str], batches: Sequence[Sequence[int]]) -> _Turn:
        inputs = self.inputs(texts, batches)
        with on_core(self._core):
            started_at, cpu_before_s = time.perf_counter(), time.thread_time()
            outputs = [self._runner.run(each, wanted=["embedding"])["embedding"] for each in inputs]
            taken_s, cpu_s = time.perf_counter() - started_at, time.thread_time() - cpu_before_s
        return _Turn(np.concatenate(outputs)[np.argsort(np.concatenate(batches))], taken_s, cpu_s)


def _many_callers(
    servers: dict[str, Running], bare: _Bare, texts: Sequence[str], rounds: int, count: int
) -> dict[str, list[_Turn]]:
    """Raises unless all give the same embedding for every sentence."""
    stream, bare_turns = cycle(texts), []
    texts_by_round = [list(islice(stream, count)) for _ in range(rounds)]

    def turn(name: str, number: int) -> _Turn:
        server, sent = servers[name], texts_by_round[number]
        if name != _OURS:
            return _send(server, sent)[0]
        before = server.metrics()
        served, replies = _send(server, sent)
        counted, batches = server.metrics() - before, _batches_formed(replies)
        tokens = sum(inputs["input_ids"].size for inputs in bare.inputs(sent, batches))
        if (len(batches), tokens) != (
            counted["trtserve_batch_rows_count"],
            counted["trtserve_batch_tokens_total"],
        ):
            raise RuntimeError("the batches read from Server-Timing are not those that /metrics counted")
        bare_turns.append(bare.run(sent, batches))
        return served

    turns = take_turns(servers, rounds, turn) | {_BARE: bare_turns}
    for name, own in turns.items():
        for theirs, ours in zip(own, turns[_OURS], strict=True):
            _check_each(f"{name}, or trtserve,", theirs.embeddings, ours.embeddings)
    return turns


def _batches_formed(replies: Sequence[Reply]) -> list[list[int]]:
    """Returns the indexes of the requests in each batch. Those of one batch are told the same time and rows."""
    alike = defaultdict[tuple[str, int], list[int]](list)
    for index in sorted(range(len(replies)), key=lambda index: replies[index].answered_at):
        ((compute_ms, rows),) = _TIMING.findall(replies[index].headers["Server-Timing"])
        alike[compute_ms, int(rows)].append(index)
    return [each[at : at + rows] for (_, rows), each in alike.items() for at in range(0, len(each), rows)]


def _ratio_rows(turns: dict[str, list[_Turn]]) -> Iterator[Row]:
    best = max((name for name in turns if name not in (_OURS, _BARE)), key=lambda name: _rate(turns[name]))
    title = f"Text, {mixed.CALLERS} callers, against"
    ratio, cpu_ratio = _ratios(turns[_OURS], turns[best])
    yield Row(
        f"{title} {best}, its best", f"{ratio:.2f}x ({cpu_ratio:.2f}x by CPU time)", "1.2x", ratio >= 1.2
    )
    ratio, cpu_ratio = _ratios(turns[_OURS], turns[_BARE])
    figure = f"{ratio:.0%} ({cpu_ratio:.0%} by CPU time)"
    yield Row(f"{title} the bare runner on the same batches", figure, "90%", ratio >= 0.9)


def _large_request(server: Running, bare: _Bare, texts: Sequence[str]) -> Iterator[Row]:
    """The bare runner takes batches as sentence-transformers does: sorted by characters, longest first."""
    large = list(islice(cycle(texts), _LARGE_TEXTS))
    order = sorted(range(len(large)), key=lambda index: -len(large[index]))
    batches = [order[at : at + _SORTED_BATCH_ROWS] for at in range(0, len(order), _SORTED_BATCH_ROWS)]
    served, alone = [_send(server, [large])[0]], [bare.run(large, batches)]
    _check_each("trtserve", served[0].embeddings, alone[0].embeddings)
    ratio, cpu_ratio = _ratios(served, alone)
    title = f"{_LARGE_TEXTS:,} texts in a request, against the bare runner on sorted batches of {_SORTED_BATCH_ROWS}"
    figure = f"{ratio:.0%} ({_rate(served):,.0f} against {_rate(alone):,.0f} a second; {cpu_ratio:.0%} by CPU time)"
    yield Row(title, figure, "none", None)
    idle_ms = median(_latency_ms(server, text) for text in texts[:50])
    waits_ms = _lone_latencies_ms(server, large)
    figure = f"{median(waits_ms):.0f} ms median, {max(waits_ms):.0f} ms at worst ({idle_ms:.0f} ms when idle)"
    yield Row("One sentence while such a request runs", figure, "none", None)


def _on_simulated_gpu(home: Path, texts: Sequence[str], cores: Sequence[int], seconds: int) -> Iterator[Row]:
    data_dir, gpu_dir = home / "text-gpu", home / "gpu"
    # The simulation takes minutes to verify FP16 or 512 tokens, and neither changes how these batches form.
    short = ("--dim", "sequence=1:32:128", "--max-tokens", "128")
    arguments = (_MODEL, "--backend", "tensorrt", "--precision", "fp32", *short)
    with trtserve(data_dir, *arguments, env=gpu_sim.environment(gpu_dir, tensorrt=True)):
        pass  # Builds the engine, whose verification needs the arithmetic.
    env = gpu_sim.environment(gpu_dir, tensorrt=True, batch_ms=1, token_us=1, skip_compute=True)
    calls, large = list(map(_call, texts)), list(islice(cycle(texts), _LARGE_TEXTS))
    with trtserve(data_dir, *arguments, core=cores[0], env=env) as server, on_core(cores[1]):
        loads = {
            f"{mixed.CALLERS} callers": lambda: wrk_each(
                calls, server.port, mixed.CALLERS, 2 * seconds, None
            ),
            f"{_LARGE_TEXTS:,} texts in a request, and lone sentences": lambda: _lone_latencies_ms(
                server, large
            ),
        }
        for title, load in loads.items():
            load()  # Captures the CUDA graphs.
            before = server.metrics()
            load()
            counted = server.metrics() - before
            rows = counted["trtserve_batch_rows_sum"] / counted["trtserve_batch_rows_count"]
            share = counted["trtserve_padding_tokens_total"] / counted["trtserve_batch_tokens_total"]
            figure = f"{rows:.1f} rows a batch, and {share:.0%} of tokens are padding"
            yield Row(f"Text on the simulated GPU: {title}", figure, "none", None)


def _call(texts: str | Sequence[str]) -> Call:
    body = {"model": _NAME, "input": [texts] if isinstance(texts, str) else texts}
    return Call("/v1/embeddings", json.dumps(body).encode(), {"Content-Type": "application/json"})


def _send(server: Running, inputs: Sequence[str | Sequence[str]]) -> tuple[_Turn, list[Reply]]:
    """The callers share the requests between them, one for each of the inputs."""
    calls, cpu_before_s = list(map(_call, inputs)), server.cpu_s()
    replies = each_once(calls, server.port, mixed.CALLERS)
    cpu_s = server.cpu_s() - cpu_before_s
    taken_s = max(reply.answered_at for reply in replies) - min(reply.sent_at for reply in replies)
    rows = [entry["embedding"] for reply in replies for entry in json.loads(reply.content)["data"]]
    return _Turn(np.array(rows), taken_s, cpu_s), replies


def _latency_ms(server: Running, text: str) -> float:
    (reply,) = each_once([_call(text)], server.port, 1)
    return 1000 * (reply.answered_at - reply.sent_at)


def _lone_latencies_ms(server: Running, large: Sequence[str]) -> list[float]:
    """Sends one sentence at a time for as long as a request of all of them runs."""
    with ThreadPoolExecutor(1) as pool:
        running, waits_ms = pool.submit(_call(large).send, server.port), list[float]()
        while not running.done():
            waits_ms.append(_latency_ms(server, large[len(waits_ms) % len(large)]))
            time.sleep(_LONE_EVERY_S)
        running.result()
    return waits_ms


def _check_each(who: str, actual: Array, expected: Array) -> None:
    for row, expected_row in zip(actual, expected, strict=True):
        check(who, row, expected_row, _TOLERANCE)


def _rate(turns: Sequence[_Turn]) -> float:
    return median(len(turn.embeddings) / turn.taken_s for turn in turns)


def _ratios(ours: Sequence[_Turn], theirs: Sequence[_Turn]) -> tuple[float, float]:
    """Returns how many times as fast ours were, by the clock and by CPU time."""
    pairs = list(zip(ours, theirs, strict=True))
    return median(b.taken_s / a.taken_s for a, b in pairs), median(b.cpu_s / a.cpu_s for a, b in pairs)
