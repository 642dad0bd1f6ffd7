"""Who runs when, seen from outside a real server."""

import asyncio
import json
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from engines.runner import GPU_SLOTS
from engines.signature import Signature
from service.errors import RequestError, UnavailableError
from service.handlers.infer import Inference
from service.http.infer_head import read_inference_head
from service.http.routes.infer import InferenceRoute
from service.inference.leases import ServedVersion, VersionId
from service.inference.queue import BatchQueue, QueuedRequest
from service.settings import Settings
from tests import models
from tests.server import Server, body, ones, until
from tests.service.wire import connect, head, refusal

INFER = "/v2/models/relu/infer"
TEXT = json.dumps(body(x=ones(1, 3))).encode()


def batch_rows(response):
    return int(
        re.fullmatch(
            r"queue;dur=[\d.]+, compute;dur=[\d.]+, batch;desc=(\d+)", response.headers["server-timing"]
        )[1]
    )


def test_a_queue_delay_holds_a_batch_until_it_is_full_and_builds_nothing(server, relu):
    server.deploy("delayed", relu, max_batch_size=4)
    assert batch_rows(server.infer("delayed", x=ones(2, 3))) == 2
    assert server.deploy("delayed", relu, max_batch_size=4, queue_delay_ms=60_000)["engine"]["cache_hit"]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda k: server.infer("delayed", x=k * ones(1, 3)), range(4)))
    assert [(batch_rows(r), r.json()["outputs"][0]["data"]) for r in replies] == [
        (4, [k] * 3) for k in range(4)
    ]
    server.deploy("delayed", relu, max_batch_size=4, queue_delay_ms=1)
    assert batch_rows(server.infer("delayed", x=ones(1, 3))) == 1


def test_a_full_queue_answers_503_and_a_caller_who_leaves_gives_up_its_place(relu, data_dir):
    with Server(
        data_dir, relu, "--max-queue", 1, "--max-batch-size", 2, "--queue-delay-ms", 60_000
    ) as server:
        with connect(server) as waiter:
            waiter.sendall(head(INFER, len(TEXT)) + TEXT)
            refused = until(lambda: (r := server.infer("relu", x=ones(2, 3))).status_code == 503 and r)
            assert "queue is full" in refused.text
        until(lambda: server.infer("relu", x=ones(2, 3)).status_code == 200, 20)


def test_the_server_never_imports_what_only_builds_need(server, relu):
    server.deploy("lean", relu)
    with open(f"/proc/{server.worker_pid}/maps") as maps:
        assert not re.findall(r"onnx_cpp2py|tensorrt|matplotlib", maps.read())


@pytest.mark.simulated
def test_two_gpus_share_one_queue(tmp_path, data_dir, adapter):
    from tests.gpu_sim import control

    path = models.save(tmp_path / "double.onnx", models.scale(2))
    env = {"GPU_SIM_DEVICES": "2", "GPU_SIM_BATCH_MS": "5"}
    with Server(data_dir, path, "--devices", "0,1", "--max-batch-size", 4, env=env) as server:
        ledger = control.Process(os.environ["GPU_SIM_DIR"], server.worker_pid)
        ledger.restart_timing()
        ledger.fail("cuMemcpyHtoDAsync", nth=20)
        with ThreadPoolExecutor(24) as pool:
            replies = list(pool.map(lambda k: server.infer("double", x=k * ones(1, 3)), range(300)))
        assert [timing["device"] for timing in ledger.timing()] == [0, 1]
    served = [(k, reply) for k, reply in enumerate(replies) if reply.status_code == 200]
    assert len(served) >= 299
    assert all(np.array_equal(reply.json()["outputs"][0]["data"], [2 * k] * 3) for k, reply in served)
    assert max(batch_rows(reply) for _, reply in served) == 4
    assert (ledger.violations(), any(ledger.live().values())) == ([], False)


def timed(server, k, timeout_us):
    request = body(x=k * ones(1, 3)) | {"parameters": {"timeout": timeout_us}}
    return server.http.post(INFER, json=request)


def test_the_servers_timeout_is_the_default_and_the_cap_and_a_full_queue_refuses_unread(relu, data_dir):
    flags = (
        "--backend onnxruntime --max-queue 1 --max-batch-size 2 --queue-delay-ms 60000 --request-timeout 0.5"
    )
    with Server(data_dir, relu, *flags.split()) as server:
        for timeout_us, after in ((0, "500 ms"), (10**9, "500 ms"), (30_000, "30 ms"), (1, "0.001 ms")):
            response = timed(server, 1, timeout_us)
            assert (response.status_code, f"expired after {after}" in response.text) == (503, True)
            assert response.headers["retry-after"] == "1"
        assert server.answer("relu", x=ones(2, 3)).shape == (2, 3)
        with connect(server) as waiter, connect(server) as other:
            waiter.sendall(head(INFER, len(TEXT)) + TEXT)
            assert server.http.get("/v2/health/live").status_code == 200
            other.sendall(head(INFER, len(TEXT)))
            assert "queue is full" in refusal(other)[1]


def test_large_json_that_waits_to_be_parsed_is_bounded_like_the_queue():
    text, gate = b" " * (1 << 20), threading.Event()

    class SlowToParse:
        """A Model, and its own Leases. Each parsing thread waits in `check_room`."""

        signature = Signature((), ())

        def check_room(self, size_bytes):
            if threading.current_thread() is not threading.main_thread():
                gate.wait(30)

        def choose(self, name, version):
            return ServedVersion(VersionId(name, 1), self, {}, Mock())

        def confirm(self, chosen, version):
            return chosen

    def receiver():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": text})
        return messages.get

    async def flood():
        settings = Settings(max_queue=2)
        route = InferenceRoute(Inference(SlowToParse(), settings), settings)
        calls = [
            asyncio.create_task(route(read_inference_head("m", None, {}), receiver(), 0)) for _ in range(9)
        ]
        await asyncio.wait(calls[6:])
        gate.set()
        return list(map(type, await asyncio.gather(*calls, return_exceptions=True)))

    assert asyncio.run(flood()) == [RequestError] * 6 + [UnavailableError] * 3


def test_the_queue_itself_drops_what_has_expired():
    queue, now = BatchQueue(4, 3, 3), time.perf_counter()
    requests = [QueuedRequest({}, 1, (), 1, now, deadline) for deadline in (now, now + 600, now)]
    for request in requests:
        queue.put(request)
    assert (queue.take(), [r.is_taken for r in requests]) == ([requests[1]], [False, True, False])
    queue.put(requests[0])
    queue.close()
    assert (queue.take(), len(queue)) == ([], 0)


@pytest.mark.simulated
def test_an_expired_request_is_answered_during_a_long_batch_and_never_runs(relu, data_dir):
    from tests.gpu_sim import control

    flags = ("--max-batch-size", 1, "--cuda-graphs", 0)
    with Server(data_dir, relu, *flags, env={"GPU_SIM_BATCH_MS": "500"}) as server:
        ledger = control.Process(os.environ["GPU_SIM_DIR"], server.worker_pid)
        ledger.reset()
        with ThreadPoolExecutor(4) as pool:
            started = [pool.submit(timed, server, 1, 300_000)]
            until(lambda: ledger.calls("execute_async_v3"))
            started += [pool.submit(timed, server, k, 0) for k in (2, 3, 4)]
            until(lambda: ledger.calls("execute_async_v3") >= GPU_SLOTS)
            assert [timed(server, 9, 20_000).status_code for _ in range(3)] == [503] * 3
            assert not all(future.done() for future in started)
            assert [f.result().json()["outputs"][0]["data"] for f in started] == [
                [k] * 3 for k in (1, 2, 3, 4)
            ]
        assert ledger.calls("execute_async_v3") == 4


@pytest.mark.simulated
def test_ten_times_the_load_gets_right_answers_or_503_and_only_the_answered_ran(relu, data_dir):
    from tests.gpu_sim import control

    flags = "--max-batch-size 1 --cuda-graphs 0 --max-queue 8 --request-timeout 0.2"
    with Server(data_dir, relu, *flags.split(), env={"GPU_SIM_BATCH_MS": "50"}) as server:
        ledger = control.Process(os.environ["GPU_SIM_DIR"], server.worker_pid)
        ledger.reset()
        with ThreadPoolExecutor(32) as pool:
            futures = [time.sleep(0.005) or pool.submit(timed, server, k, 0) for k in range(400)]
        replies = [future.result() for future in futures]
        served = {k: r.json()["outputs"][0]["data"] for k, r in enumerate(replies) if r.status_code == 200}
        assert len(served) == ledger.calls("execute_async_v3") >= 20
        assert all(data == [k] * 3 for k, data in served.items())
        assert {r.status_code for r in replies} == {200, 503}
        assert all(any(reason in r.text for r in replies) for reason in ("queue is full", "timeout expired"))
        assert server.answer("relu", x=ones(1, 3)).tolist() == [[1, 1, 1]]
