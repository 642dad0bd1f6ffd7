"""The inside of a build process: its main function, and what the process tells its parent.

Outside a build process the reports go nowhere, so that the same code also runs in a command or a test.
"""

import ctypes
import gc
import logging
import os
import pkgutil
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from converters.errors import BuildMemoryError, ConversionError
from converters.host_faults import host_error, quoted_host_error
from converters.memory_limits import build_memory_error, memory_use
from converters.time_limits import StepKind
from engines.errors import DeviceLostError, TrtserveError
from engines.files import locked

logger = logging.getLogger("trtserve")

_PR_SET_PDEATHSIG = 1

_parent: Connection | None = None
_gpu_lock: Path | None = None
_memory_bytes = 1 << 60
_send_lock = threading.Lock()


@dataclass(frozen=True)
class Call:
    """The one message that a parent sends."""

    function: str | Callable[..., Any]
    arguments: tuple[Any, ...]
    gpu_lock: Path | None
    """The file by whose lock the builds on one GPU take turns."""
    memory_bytes: int
    """The parent kills the process when it holds more than this."""


def report_progress(stage: str, fraction: float) -> None:
    _send("progress", (stage, fraction))


@contextmanager
def timed_step(kind: StepKind) -> Iterator[None]:
    """Has the parent hold the block to the time limit for this kind of step. Steps do not nest."""
    _send("step", kind)
    try:
        yield
    finally:
        _send("step", "other")


def memory_left_bytes() -> int:
    """Returns how much more memory this process may take, less a margin."""
    return max(_memory_bytes - memory_use().resident_bytes, 0) * 9 // 10


def out_of_build_memory(what: str) -> BuildMemoryError:
    return build_memory_error(what, _memory_bytes)


@contextmanager
def capped_allocations() -> Iterator[None]:
    """Makes an allocation fail in the block if it would get this process killed. Not for work on the GPU."""
    if _parent is None:
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap_bytes = memory_use().writable_bytes + memory_left_bytes()
    resource.setrlimit(
        resource.RLIMIT_DATA, (cap_bytes if soft == resource.RLIM_INFINITY else min(soft, cap_bytes), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


@contextmanager
def gpu_turn(*, needed: bool = True) -> Iterator[None]:
    """Keeps other builds off the GPU, where they would spoil the builder's timings and take its memory.

    The wait counts against no time limit. A cancelled build is killed, and the kernel frees its lock.
    """
    with ExitStack() as turn:
        if needed and _gpu_lock is not None:
            log_once = cache(lambda: logger.info("waiting for another build to finish with the GPU"))
            with timed_step("wait"):
                turn.enter_context(locked(_gpu_lock, log_once))
        yield


def main(descriptor: int) -> None:
    global _parent, _gpu_lock, _memory_bytes
    _parent = Connection(descriptor)
    call: Call = _parent.recv()
    _gpu_lock, _memory_bytes = call.gpu_lock, call.memory_bytes
    with suppress(OSError):  # If the host runs out of memory, Linux then kills a build and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    _die_with(_parent)
    logging.basicConfig(format="%(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    try:
        function = pkgutil.resolve_name(call.function) if isinstance(call.function, str) else call.function
        # What the imports made lives as long as the process. Scanning it would add a third to their time.
        gc.freeze()
        gc.enable()
        result = function(*call.arguments)
    except Exception as error:
        _send("error", _error_for_parent(error))
    else:
        _send("result", result)


def _send(kind: str, payload: object) -> None:
    if _parent is not None:
        with _send_lock:
            _parent.send((kind, payload))


def _die_with(parent: Connection) -> None:
    """Makes this process end with its parent. On Linux that works even while native code holds the GIL.

    The signal comes when the parent's *thread* ends, and `run_isolated` keeps that thread until this process
    is gone. The thread below covers a parent that died before the request, and `trtserve push` on macOS.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def exit_when_pipe_closes() -> None:
        parent.poll(None)  # The parent sends nothing more.
        os._exit(1)

    threading.Thread(target=exit_when_pipe_closes, daemon=True).start()


def _error_for_parent(error: Exception) -> TrtserveError:
    for cause in (error, error.__cause__):
        if isinstance(cause, OSError):
            return host_error(cause)
    # A ConversionError is not searched, since its message quotes names from the model.
    if not isinstance(error, ConversionError) and (fault := quoted_host_error(str(error))):
        return fault
    if isinstance(error, DeviceLostError):  # This process's context is lost, and not the parent's.
        return ConversionError(f"the model faulted on the GPU in the build process: {error}")
    if isinstance(error, TrtserveError):
        return error
    if isinstance(error, MemoryError):
        return BuildMemoryError("the build ran out of memory; lower max_batch_size or the shapes")
    logger.error("the build failed unexpectedly", exc_info=error)
    return ConversionError(f"the build failed unexpectedly: {error!r}. See the build log")
