"""Runs a function in a fresh process, which may crash, hang or be killed without harm to this one."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Literal, TypeAlias

from converters.child import Call
from converters.errors import CancelledError, ConversionError
from converters.host_faults import quoted_host_error
from converters.memory_limits import build_memory_error, default_build_memory_bytes, memory_use
from converters.time_limits import BuildClock, TimeLimits
from engines.errors import HostError

Progress: TypeAlias = Callable[[str, float], None]
"""Takes the stage's name, and how much of the whole job is done, from 0 to 1."""

EntryPoint: TypeAlias = Literal[
    "build",
    "check",
    "compare_layers",
    "compare_with",
    "export_pretrained",
    "is_quantized_at_run_time",
    "read_given",
    "read_uploaded",
    "read_with_inputs",
    "roles_of",
    "self_test",
    "try_split",
    "weight_locations_in",
]
ENTRY_POINTS: dict[EntryPoint, str] = {
    "build": "converters.build.steps:build",
    "check": "converters.build.steps:check",
    "compare_layers": "converters.build.layers:compare_layers",
    "compare_with": "converters.build.layers:compare_with",
    "export_pretrained": "converters.tasks.pytorch:export_pretrained",
    "is_quantized_at_run_time": "converters.files.quantization:is_quantized_at_run_time",
    "read_given": "converters.files.folder:read_given",
    "read_uploaded": "converters.files.folder:read_uploaded",
    "read_with_inputs": "converters.files.inputs:read_with_inputs",
    "roles_of": "converters.importers.pairs:roles_of",
    "self_test": "converters.build.selftest:self_test",
    "try_split": "converters.build.inspection:try_split",
    "weight_locations_in": "converters.files.read:weight_locations_in",
}
"""The functions that a build process runs. They go by name, so that a server never imports onnx."""

_POLL_S = 0.05
_EXIT_GRACE_S = 10
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
# Not multiprocessing's spawn, which imports the caller's main script again.
_BOOTSTRAP = (
    "import gc; gc.disable(); "  # `main` turns it on again, after the imports.
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "import _trtserve_start; _trtserve_start.exit_if_shadowed('converters', 'engines'); "
    "from converters.child import main; main(int(sys.argv[2]))"
)


@dataclass
class Monitor:
    """The caller's view of a job. The callbacks may run on any thread."""

    progress: Progress = lambda stage, fraction: None
    log: Callable[[str], None] = lambda line: None
    cancelled: threading.Event = field(default_factory=threading.Event)
    may_build: bool = True
    """False makes a job raise BuildNeededError instead of starting a build process, or waiting for one."""

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError("the build was cancelled")

    @contextmanager
    def turn(self, places: threading.Semaphore) -> Iterator[None]:
        """Holds one of the places for the block. Raises CancelledError if the job is cancelled during the wait."""
        while not places.acquire(timeout=_POLL_S):
            self.check()
        try:
            yield
        finally:
            places.release()


def run_isolated(
    entry: EntryPoint | Callable[..., Any],
    arguments: tuple[Any, ...],
    monitor: Monitor,
    timeout_s: float,
    *,
    step_timeout_s: float | None = None,
    gpu_lock: Path | None = None,
    environment: Mapping[str, str] | None = None,
    memory_bytes: int | None = None,
) -> Any:
    """Calls an entry point, or any function that pickle can name, in a new process. Returns its result.

    The process is killed when `monitor` is cancelled, at a limit on time or memory, and if the calling thread dies.
    """
    function = ENTRY_POINTS[entry] if isinstance(entry, str) else entry
    call = Call(function, arguments, gpu_lock, memory_bytes or default_build_memory_bytes())
    ours, theirs = Pipe()
    with ours, theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(sys.path), str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches the parent alone, which then decides.
        )
        theirs.close()
        tail = deque[str](maxlen=3)
        reader = threading.Thread(target=_relay_output, args=(process, monitor, tail), daemon=True)
        try:
            _start(reader)
            outcome = _await_outcome(process.pid, ours, call, monitor, TimeLimits(timeout_s, step_timeout_s))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_GRACE_S)
        finally:
            process.kill()
            process.wait()
            if reader.is_alive():
                reader.join()
    if outcome is None:
        raise _crash_error(process.returncode, tail)
    if outcome[0] == "error":
        raise outcome[1]
    return outcome[1]


def _await_outcome(
    pid: int, pipe: Connection, call: Call, monitor: Monitor, limits: TimeLimits
) -> tuple[str, Any] | None:
    """Returns the process's last message, a result or an error. None if the process died without one."""
    clock = BuildClock(limits, time.monotonic())
    with suppress(EOFError, ConnectionError):
        pipe.send(call)
        while True:
            monitor.check()
            if not pipe.poll():  # A step may have ended in time while this thread was held up.
                clock.check(time.monotonic())
                if memory_use(pid).resident_bytes > call.memory_bytes:
                    raise build_memory_error(f"the step {clock.stage!r}", call.memory_bytes)
                pipe.poll(_POLL_S)
                continue
            kind, payload = pipe.recv()
            if kind == "step":
                clock.begin(payload, time.monotonic())
            elif kind == "progress":
                clock.stage = payload[0]
                monitor.progress(*payload)
            else:
                return kind, payload
    return None


def _start(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        raise HostError(
            f"the build could not start ({error}); raise this user's limit on processes"
        ) from None


def _relay_output(process: subprocess.Popen[str], monitor: Monitor, tail: deque[str]) -> None:
    assert process.stdout is not None
    with process.stdout:
        for line in process.stdout:
            tail.append(line.strip()[:300])
            monitor.log(line.rstrip("\n"))


def _crash_error(status: int, tail: deque[str]) -> ConversionError | HostError:
    how = f"{signal.strsignal(-status)}, signal {-status}" if status < 0 else f"exit status {status}"
    if -status in _STOP_SIGNALS:
        return HostError(f"another program stopped the build process ({how}); try again")
    if fault := quoted_host_error(" ".join(tail)):
        return fault
    fix = "See the build log"
    if status == -signal.SIGKILL:
        fix = "It may have run out of memory: lower max_batch_size or the largest shapes"
    output = f" Its last output: {' | '.join(tail)}" if tail else ""
    return ConversionError(f"the build process crashed ({how}). {fix}.{output}")
