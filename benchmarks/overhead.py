"""What serving adds to the model's own cost: in throughput, device time, memory and health checks."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download

import trtserve as api
from benchmarks.calls import Call, check, protocol_answer, protocol_call
from benchmarks.door import save_model
from benchmarks.load import threads, wrk
from benchmarks.processes import get_status, on_core, trtserve
from benchmarks.report import Row
from engines.datatypes import Tensors
from engines.loading import open_runner
from engines.runner import Runner
from tests import gpu_sim
from tests.gpu_sim import control


def minilm(home: Path, cores: Sequence[int], rounds: int, seconds: int) -> Iterator[Row]:
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    plan = api.convert(path, data_dir=home / "minilm")
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    call, pairs = protocol_call("model", inputs, binary=True), []
    with on_core(cores[0]):
        runner = open_runner(plan)
    with runner, trtserve(home / "minilm", path, core=cores[0]) as server:
        check("trtserve", protocol_answer(call, server.port), runner.run(inputs)["last_hidden_state"])
        threads(call, server.port, 16, 1)
        runner.submit([inputs] * 16)
        runner.collect()
        for _ in range(rounds):
            with on_core(cores[1]):
                served = threads(call, server.port, 16, seconds)
            with on_core(cores[0]):
                pairs.append((served.per_second, _bare_rate(runner, inputs, served.batch_rows)))
    share = median(served / bare for served, bare in pairs)
    served_rate, bare_rate = np.median(pairs, axis=0)
    figure = f"{share:.1%} ({served_rate:.1f} against {bare_rate:.1f} a second)"
    yield Row("MiniLM, 128 tokens, 16 connections, against the bare runner", figure, "95%", share >= 0.95)


def _bare_rate(runner: Runner, inputs: Tensors, requests_by_batch: Counter[int]) -> float:
    """Runs the very batches that the server ran, already joined."""
    batches = [
        {name: array.repeat(rows, axis=0) for name, array in inputs.items()}
        for rows, requests in requests_by_batch.items()
        for _ in range(requests // rows)
    ]
    started = time.perf_counter()
    for batch in batches:
        runner.run(batch)
    return requests_by_batch.total() / (time.perf_counter() - started)


def simulated_gpu(home: Path, cores: Sequence[int], rounds: int, seconds: int) -> Iterator[Row]:
    model = save_model(home / "simulated.onnx", "(float[N,256] x) => (float[N,256] y) { y = Relu(x) }")
    x = np.random.default_rng(0).standard_normal((1, 256), np.float32)
    call = protocol_call(model.stem, {"x": x}, binary=True)
    with trtserve(home / "simulated", model, env=gpu_sim.environment(home / "gpu")) as server:
        check("trtserve", protocol_answer(call, server.port), np.maximum(x, 0))
    # The stand-in engine would compute on the server's own core, which a GPU does not.
    env = gpu_sim.environment(home / "gpu", batch_ms=5, copy_ms=0.25, skip_compute=True)
    with trtserve(home / "simulated", model, core=cores[0], env=env) as server:
        ledger = control.Process(home / "gpu", server.worker)
        for connections, rows in ((32, 1), (32, 8), (256, 1)):
            call = protocol_call(model.stem, {"x": x.repeat(rows, axis=0)}, binary=True)
            shares = []
            for _ in range(rounds // 2 + 1):
                ledger.restart_timing()
                rate = wrk(call, server.port, connections, seconds, cores[1]).per_second
                (timing,) = ledger.timing()
                shares.append(timing["busy_s"] / timing["span_s"])
            title = f"Simulated GPU, 5 ms a batch, busy share: {connections} connections x {rows} rows"
            yield Row(title, f"{median(shares):.1%} ({rate:,.0f} a second)", "95%", median(shares) >= 0.95)


def large_tensors(home: Path, cores: Sequence[int], rounds: int, seconds: int) -> Iterator[Row]:
    model = save_model(
        home / "large.onnx", "(float[1,S] x) => (float[1,1] y) { y = ReduceMax<axes = [1]>(x) }"
    )

    def call_of(count: int, *, binary: bool) -> Call:
        return protocol_call(
            model.stem, {"x": np.random.default_rng(0).random((1, count), np.float32)}, binary=binary
        )

    with (
        trtserve(home / "large", model, "--dim", "S=1:128:25000000", core=cores[0]) as server,
        on_core(cores[1]),
    ):
        largest, idle_mb = call_of(25_000_000, binary=True), server.resident_mb()
        server.forget_peak()
        check("trtserve", protocol_answer(largest, server.port), np.ones(1))
        ratio = (server.resident_mb(peak=True) - idle_mb) / (len(largest.body) / 1e6)
        yield Row("Peak memory above idle, over a binary body of 100 MB", f"{ratio:.2f}x", "3x", ratio <= 3)
        for name, count in (("binary", 2_500_000), ("JSON", 500_000)):
            small, large = (call_of(n, binary=name == "binary") for n in (count, 10 * count))
            small_ms, large_ms = (threads(c, server.port, 1, seconds).p50_ms for c in (small, large))
            title = f"Time for {len(large.body) / 1e6:.0f} MB of {name}, over a tenth of it"
            figure = f"{large_ms / small_ms:.1f}x ({large_ms:.0f} ms and {small_ms:.1f} ms)"
            yield Row(title, figure, "about 10x", large_ms / small_ms <= 12.5)
        with ThreadPoolExecutor(1) as pool:
            load, waits_ms = pool.submit(threads, large, server.port, 2, seconds), []
            while not load.done():
                started = time.perf_counter()
                if get_status(server.port, "/v2/health/live") != 200:
                    raise RuntimeError("a health check failed")
                waits_ms.append((time.perf_counter() - started) * 1000)
                time.sleep(0.005)
            load.result()
        figure = f"{median(waits_ms):.1f} ms median, {max(waits_ms):.0f} ms at worst"
        yield Row(
            "A health check while two such JSON bodies are read", figure, "100 ms", max(waits_ms) <= 100
        )
