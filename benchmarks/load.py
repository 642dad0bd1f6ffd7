"""Closed-loop load on loopback, for a bounded time or count."""

import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.calls import Call, RefusedCallError
from benchmarks.processes import pinned

_ONE_CALL = """
wrk.method = "POST"
wrk.body = io.open(%s, "rb"):read("*a")
%s
"""
_MANY_CALLS = """
local requests, sent = {}, 0
local file = io.open(%s, "rb")
for size in file:lines() do table.insert(requests, file:read(tonumber(size))) end
function request()
  sent = sent + 1
  return requests[sent %% #requests + 1]
end
"""
_RESULT = """
function done(summary, latency, requests)
  local e = summary.errors
  io.write(string.format("RESULT %d %d %d %d %d\\n", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout))
end
"""
_LENGTH = re.compile(rb"(?i)\ncontent-length: (\d+)")
_BATCH = re.compile(rb"batch;desc=(\d+)")


@dataclass(frozen=True)
class Sample:
    per_second: float
    p50_ms: float
    p99_ms: float
    batch_rows: Counter[int] = field(default_factory=Counter)
    """How many requests ran in a batch of each size, where the server says."""


@dataclass(frozen=True)
class Reply:
    headers: http.client.HTTPMessage
    content: bytes
    sent_at: float
    answered_at: float


def wrk(call: Call, port: int, connections: int, seconds: int, core: int | None) -> Sample:
    with tempfile.NamedTemporaryFile() as body:
        Path(body.name).write_bytes(call.body)
        headers = "\n".join(
            f"wrk.headers[{json.dumps(k)}] = {json.dumps(v)}" for k, v in call.headers.items()
        )
        script = _ONE_CALL % (json.dumps(body.name), headers)
        return _wrk(script, f"http://127.0.0.1:{port}{call.path}", connections, seconds, core)


def wrk_each(calls: Sequence[Call], port: int, connections: int, seconds: int, core: int | None) -> Sample:
    """Sends the calls in their order, over and over."""
    with tempfile.NamedTemporaryFile() as file:
        messages = (call.message for call in calls)
        Path(file.name).write_bytes(b"".join(b"%d\n%b" % (len(each), each) for each in messages))
        return _wrk(
            _MANY_CALLS % json.dumps(file.name), f"http://127.0.0.1:{port}", connections, seconds, core
        )


def each_once(calls: Sequence[Call], port: int, connections: int) -> list[Reply]:
    """Returns the reply to each call. A connection sends the next call that is left when its last is answered."""
    left, replies = deque(enumerate(calls)), dict[int, Reply]()

    def converse() -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            while True:
                try:
                    index, call = left.popleft()
                except IndexError:
                    return
                sent_at = time.perf_counter()
                connection.request("POST", call.path, call.body, call.headers)
                response = connection.getresponse()
                replies[index] = Reply(response.headers, response.read(), sent_at, time.perf_counter())
                if response.status != 200:
                    raise RefusedCallError(call.path, response.status, replies[index].content)

    with ThreadPoolExecutor(connections) as pool:
        for run in [pool.submit(converse) for _ in range(connections)]:
            run.result()
    return [replies[index] for index in range(len(calls))]


def _wrk(script: str, url: str, connections: int, seconds: int, core: int | None) -> Sample:
    with tempfile.NamedTemporaryFile(suffix=".lua") as file:
        Path(file.name).write_text(script + _RESULT)
        command = [
            "wrk",
            "-t1",
            f"-c{connections}",
            f"-d{seconds}s",
            "--timeout",
            "60s",
            "-s",
            file.name,
            url,
        ]
        output = subprocess.check_output(pinned(command, core), text=True)
    requests, duration_us, p50_us, p99_us, errors = map(int, output.partition("RESULT")[2].split())
    if errors:
        raise RuntimeError(f"{errors} requests failed:\n{output}")
    return Sample(requests / duration_us * 1e6, p50_us / 1000, p99_us / 1000)


def threads(call: Call, port: int, connections: int, seconds: float) -> Sample:
    """Needs no wrk, and counts every request that it starts, so a few slow ones are measured fairly."""
    message = call.message
    started = time.perf_counter()
    with ThreadPoolExecutor(connections) as pool:
        runs = [pool.submit(_converse, message, port, started + seconds) for _ in range(connections)]
        results = [result for run in runs for result in run.result()]
    elapsed_s = time.perf_counter() - started
    p50_s, p99_s = np.percentile([latency_s for latency_s, _ in results], (50, 99))
    return Sample(len(results) / elapsed_s, p50_s * 1000, p99_s * 1000, Counter(rows for _, rows in results))


def _converse(message: bytes, port: int, until: float) -> list[tuple[float, int]]:
    results, buffer = [], bytearray(1 << 20)
    with socket.create_connection(("127.0.0.1", port), timeout=600) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (sent_at := time.perf_counter()) < until:
            connection.sendall(message)
            head, _, rest = connection.recv(4096).partition(b"\r\n\r\n")
            if not head.startswith(b"HTTP/1.1 200") or not (length := _LENGTH.search(head)):
                raise RuntimeError(f"a request failed: {head + rest!r}")
            left = int(length[1]) - len(rest)
            while left:
                if not (received := connection.recv_into(buffer)):
                    raise RuntimeError("the server closed the connection")
                left -= received
            results.append(
                (time.perf_counter() - sent_at, int(rows[1]) if (rows := _BATCH.search(head)) else 0)
            )
    return results
