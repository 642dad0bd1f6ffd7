"""One process of a Python model, as the event loop sees it: its channel, what it prints, and its end."""

import asyncio
import ctypes
import logging
import marshal
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from converters.memory_limits import memory_use
from engines.datatypes import BY_DTYPE, BY_NAME, Tensors
from service import python_backend
from service.inference import binary_tensors
from service.inference.python_memory import family_memory_bytes
from service.python_backend.channel import READ_BYTES, Channel, Packed

logger = logging.getLogger("trtserve")

_SCRIPT = Path(python_backend.__file__).with_name("start.py")
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
"""Has glibc keep freed arrays for reuse. Otherwise each batch of images faults its pages in afresh."""
_MFD_CLOEXEC = 1
_MAX_LINE_BYTES = 1 << 16
_PRINTED_BYTES_A_TURN = 512
"""Logging more lines than these in one turn of the event loop would hold up other models' requests."""
_REAP_EVERY_S = 0.005
_PLAIN_DTYPES = {name: each.dtype for name, each in BY_NAME.items() if each.is_whole_byte_number}


def packed(tensors: Tensors) -> list[Packed]:
    result: list[Packed] = []
    for name, array in tensors.items():
        datatype = BY_DTYPE[array.dtype]
        result.append((name, datatype.name, array.shape, binary_tensors.encode(array, datatype)))
    return result


def unpacked(tensors: Sequence[Packed]) -> Tensors:
    """Of two tensors with one name, this keeps the first, which is the one that Triton's clients read."""
    arrays: Tensors = {}
    for name, datatype, shape, data in tensors:
        if name in arrays:
            continue
        if (dtype := _PLAIN_DTYPES.get(datatype)) is not None:
            arrays[name] = np.ndarray(shape, dtype, data)
        else:
            arrays[name] = binary_tensors.decode(memoryview(data), BY_NAME[datatype], tuple(shape), name)
    return arrays


def _dump(document: Any) -> bytes:
    """Every Python 3 reads this version of `marshal`, and sooner than it reads JSON."""
    return marshal.dumps(document, 2)


class ModelProcess:
    """The process leads a group of its own. All of that is killed when it ends, or when this process does."""

    def __init__(
        self,
        title: str,
        interpreter: Path,
        environment: Mapping[str, str],
        receive: Callable[[str, int, Any, list[list[Packed]]], None],
    ) -> None:
        """Spawns the process. `receive` is given the parts of each message from it."""
        self._title, self._receive, self._loop = title, receive, asyncio.get_running_loop()
        self._unsent = bytearray()
        self.is_alive = True
        self._line = self._last_line = b""
        self.ended: asyncio.Future[str] = self._loop.create_future()
        """Says what became of the process, once it is gone."""
        with ExitStack() as kept, ExitStack() as given:

            def owned(descriptor: int, owner: ExitStack) -> int:
                owner.callback(os.close, descriptor)
                return descriptor

            ours, theirs = (owned(_create_memfd(), kept) for _ in range(2))
            lifeline, _ = map(owned, os.pipe(), (given, kept))
            self._output, printed = map(owned, os.pipe(), (kept, given))
            orders, self._writer = map(owned, os.pipe(), (given, kept))
            self._reader, answers = map(owned, os.pipe(), (kept, given))
            descriptors = (lifeline, orders, answers, theirs, ours)
            self._child = subprocess.Popen(
                [interpreter, _SCRIPT, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                pass_fds=descriptors,
                env={**_ALLOCATOR, **environment, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"},
                process_group=0,
            )
            self._resources = kept.pop_all()
        self._channel = Channel(ours, theirs, _dump, orjson.loads)
        for descriptor in (self._output, self._reader, self._writer):
            os.set_blocking(descriptor, False)
        self._loop.add_reader(self._output, self._relay_output)
        self._loop.add_reader(self._reader, self._read)

    def send(self, kind: str, number: int, body: Any, tensors: Sequence[Sequence[Packed]] = ()) -> None:
        if not self.is_alive:
            return
        try:
            data = self._channel.pack(kind, number, body, tensors)
        except (OSError, MemoryError) as error:
            return self.kill(f"could not be sent its tensors ({error!r})")
        if self._unsent:
            self._unsent += data
        elif (written := self._write(data)) < len(data):
            self._unsent += memoryview(data)[written:]
            self._loop.add_writer(self._writer, self._write_unsent)

    def resident_bytes(self) -> int:
        """Returns the memory that no file backs. Address space that is only reserved does not count."""
        try:
            return memory_use(self._child.pid).resident_bytes
        except OSError:  # The server has no descriptor to spare.
            return 0

    async def family_bytes(self, exact_above_bytes: int = 0) -> int:
        """Like `resident_bytes`, with shared memory and all descendants. See `family_memory_bytes`."""
        return await asyncio.to_thread(family_memory_bytes, self._child.pid, exact_above_bytes)

    def check_alive(self) -> None:
        """Notices an end that the pipe does not show, because a child of the model holds it open."""
        if self.is_alive and os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self.kill(None)

    def kill(self, reason: str | None) -> None:
        """With no reason, the process has ended by itself. Only the first call counts."""
        if self.is_alive:
            self.is_alive = False
            self._loop.remove_reader(self._reader)
            self._loop.remove_writer(self._writer)
            self._reaping = self._loop.create_task(self._reap(reason))
            if reason is not None:
                self._kill_group()

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return os.write(self._writer, data)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            self.kill(None)
            return len(data)

    def _write_unsent(self) -> None:
        del self._unsent[: self._write(self._unsent)]
        if not self._unsent:
            self._loop.remove_writer(self._writer)

    def _read(self) -> None:
        try:
            if not (data := os.read(self._reader, READ_BYTES)):
                self.kill(None)
            for message in self._channel.unpack(data):
                self._receive(*message)
        except BlockingIOError:
            pass
        except Exception as error:
            self.kill(f"sent a message that cannot be read ({error!r})")

    def _kill_group(self) -> None:
        """The process has not been reaped, so its number cannot have gone to another."""
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)

    async def _reap(self, reason: str | None) -> None:
        for _ in range(200):  # An interpreter closes the pipe a little before it exits with its own status.
            if os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
            await asyncio.sleep(_REAP_EVERY_S)
        self._kill_group()
        while (status := self._child.poll()) is None:
            await asyncio.sleep(_REAP_EVERY_S)
        self._relay_output(READ_BYTES)
        self._log_lines([self._line])
        self._loop.remove_reader(self._output)
        self._resources.close()
        self.ended.set_result(reason or _describe_exit(status))

    @property
    def last_line(self) -> str:
        """What the process printed last."""
        return self._last_line.decode(errors="replace").strip()[:400]

    def _relay_output(self, size_bytes: int = _PRINTED_BYTES_A_TURN) -> None:
        with suppress(BlockingIOError):
            if not (data := os.read(self._output, size_bytes)):
                self._loop.remove_reader(self._output)
            *lines, self._line = (self._line + data).replace(b"\r", b"\n").split(b"\n")
            if len(self._line) >= _MAX_LINE_BYTES:
                lines, self._line = [*lines, self._line], b""
            self._log_lines(lines)

    def _log_lines(self, lines: list[bytes]) -> None:
        for line in filter(bytes.strip, lines):
            self._last_line = line
            logger.info("%s: %s", self._title, line.decode(errors="replace"))


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as when the host runs out of memory" if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


def _create_memfd() -> int:
    """Calls the C library, since a Python that was built for an old one, as conda's is, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"trtserve-tensors", _MFD_CLOEXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor
