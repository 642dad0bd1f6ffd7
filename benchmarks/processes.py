"""Starts a server on loopback, times its start, and reads its memory, CPU time and counters."""

import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_START_TIMEOUT_S = 600


@dataclass(frozen=True)
class Running:
    port: int
    pid: int
    start_s: float

    def memory_mb(self) -> float:
        """The proportional set size of it and its children, which counts shared pages once."""
        return sum(_kilobytes(f"/proc/{pid}/smaps_rollup", "Pss:") for pid in _family(self.pid)) * 1024 / 1e6

    def resident_mb(self, *, peak: bool = False) -> float:
        return _kilobytes(f"/proc/{self.worker}/status", "VmHWM:" if peak else "VmRSS:") * 1024 / 1e6

    def cpu_s(self) -> float:
        """The user and system time of every thread of it and its children, on whichever core."""
        stats = (
            Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in _family(self.pid)
        )
        return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")

    def metrics(self) -> Counter[str]:
        """Returns the counters of trtserve's one model."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", "/metrics")
            lines = re.findall(r"(?m)^(\w+)\{model=.*\} (\S+)$", connection.getresponse().read().decode())
        return Counter({name: int(float(value)) for name, value in lines})

    def signal(self, number: int) -> None:
        for pid in list(_family(self.pid)):
            os.kill(pid, number)

    def forget_peak(self) -> None:
        Path(f"/proc/{self.worker}/clear_refs").write_text("5")

    @property
    def worker(self) -> int:
        """The process that serves, under trtserve's supervisor."""
        return list(_family(self.pid))[1]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def pinned(command: Sequence[object], core: int | None) -> list[str]:
    return [*([] if core is None else ["taskset", "-c", str(core)]), *map(str, command)]


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """Pins the calling thread, and the threads that it starts."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def get_status(port: int, path: str) -> int:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except OSError:
        return 0
    finally:
        connection.close()


@contextmanager
def launch(
    command: Sequence[object],
    port: int,
    ready_path: str,
    core: int | None,
    env: Mapping[str, str] | None = None,
) -> Iterator[Running]:
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **(env or {})}
        process = subprocess.Popen(
            pinned(command, core), stdout=log, stderr=log, env=environment, process_group=0
        )
        try:
            while get_status(port, ready_path) != 200:
                if process.poll() is not None or time.perf_counter() > started + _START_TIMEOUT_S:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.01)
            yield Running(port, process.pid, time.perf_counter() - started)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def trtserve(
    data_dir: Path, *arguments: object, core: int | None = None, env: Mapping[str, str] | None = None
) -> AbstractContextManager[Running]:
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "service.cli",
        "serve",
        "--data-dir",
        data_dir,
        "--port",
        port,
        *arguments,
    ]
    return launch(command, port, "/v2/health/ready", core, env)


def _family(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from _family(int(child))


def _kilobytes(path: str, label: str) -> int:
    return next(
        int(line.split()[1]) for line in Path(path).read_text().splitlines() if line.startswith(label)
    )
