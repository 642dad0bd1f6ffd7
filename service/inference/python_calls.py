"""The calls that one instance of a Python model makes to other models."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

from engines.errors import TrtserveError
from service.errors import ModelError, RequestError, UnavailableError
from service.inference.calls import call
from service.inference.deadlocks import Run
from service.inference.leases import Lease, Leases, Member, ServedVersion
from service.inference.model import Handle
from service.inference.python_process import packed, unpacked
from service.inference.request import InferRequest, InferResult, expired
from service.python_backend.channel import Packed

logger = logging.getLogger("trtserve")

Reply: TypeAlias = Callable[[int, Any, Sequence[Sequence[Packed]]], None]
"""Sends an answer to the question of that number."""


class Calls:
    """A batch finds each model at its first call, and keeps that version until it ends. Used on the event loop."""

    def __init__(self, leases: Leases, max_timeout_s: float, reply: Reply) -> None:
        self._leases, self._max_timeout_s, self._reply = leases, max_timeout_s, reply
        self._run: Run | None = None
        self._held: dict[Member, Lease] = {}
        self._running: dict[int, tuple[Lease, Handle | None]] = {}
        self._loading: set[asyncio.Task[None]] = set()

    @property
    def is_waiting(self) -> bool:
        return bool(self._running or self._loading)

    def begin_batch(self, run: Run) -> None:
        self._run = run

    def end_batch(self) -> None:
        self._run = None
        while self._held:
            self._held.popitem()[1].end()

    def cancel(self) -> None:
        """Withdraws every call, since the process that made them is gone."""
        self.end_batch()
        for task in self._loading:
            task.cancel()
        while self._running:
            lease, handle = self._running.popitem()[1]
            if handle is not None:
                handle.cancel()
            lease.end()

    def answer_ready(self, number: int, body: Any) -> None:
        async def answer() -> None:
            try:
                with await self._leases.lease(*member):
                    self._reply(number, True, ())
            except (TrtserveError, OSError):
                self._reply(number, False, ())

        member = _member(*body)
        self._keep(asyncio.create_task(answer()))

    def infer(self, number: int, body: Any, tensors: Sequence[Packed]) -> None:
        name, version, request_id, outputs, timeout_us, parameters = body
        member = _member(name, version)
        timeout_s = min(max(timeout_us, 0) / 1e6 or math.inf, self._max_timeout_s)
        deadline, inputs = perf_counter() + timeout_s, unpacked(tensors)
        request = InferRequest(
            inputs, outputs, deadline, timeout_s, request_id or None, parameters.encode(), self._run
        )
        if len(inputs) < len(tensors):
            self._fail(number, member, RequestError("an input is given twice; keep one"))
        elif served := self._held[member].version if member in self._held else self._leases.choose(*member):
            self._start(number, member, served, request)
        else:
            self._keep(asyncio.create_task(self._load_then_start(number, member, request)))

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._loading.add(task)
        task.add_done_callback(self._loading.discard)

    async def _load_then_start(self, number: int, member: Member, request: InferRequest) -> None:
        try:
            async with asyncio.timeout(min(request.timeout_s, 86_400)):
                with await self._leases.lease(*member) as lease:
                    self._start(number, member, self._held.get(member, lease).version, request)
        except TimeoutError:
            self._fail(number, member, expired(request.timeout_s))
        except Exception as error:
            self._fail(number, member, error)

    def _start(self, number: int, member: Member, served: ServedVersion, request: InferRequest) -> None:
        if self._run is not None and member not in self._held:
            self._held[member] = served.lease()
        request.outputs = request.outputs or served.model.signature.output_by_name.keys()
        lease = served.lease()  # A call that is not awaited may outlast its batch.
        self._running[number] = lease, None
        finish = partial(self._finish, number, member, request.outputs)
        try:
            handle = call(served, request, finish)
        except Exception as error:
            return finish(error)
        if number in self._running:
            self._running[number] = lease, handle

    def _finish(self, number: int, member: Member, wanted: Any, outcome: InferResult | Exception) -> None:
        self._running.pop(number)[0].end()
        if isinstance(outcome, Exception):
            return self._fail(number, member, outcome)
        outputs = {name: array for name, array in outcome.outputs.items() if name in wanted}
        self._reply(number, None, [packed(outputs)])

    def _fail(self, number: int, member: Member, error: Exception) -> None:
        if not isinstance(error, TrtserveError):
            logger.error("a call to model %s failed unexpectedly", member, exc_info=error)
        self._reply(number, _describe(member, error), ())


def _member(name: str, version: int) -> Member:
    return Member(name, None if version < 0 else version)


def _describe(member: Member, error: Exception) -> list[str]:
    """Returns the message and the code of a call's error. A model's own error keeps both."""
    if isinstance(error, ModelError):
        return [str(error), error.code]
    return [f"model {member}: {error}", "UNAVAILABLE" if isinstance(error, UnavailableError) else "INTERNAL"]
