"""The Model that runs Python code: a bounded queue, from which each idle instance is sent the next batch."""

import asyncio
import itertools
import logging
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter

from engines.datatypes import Array, Tensors
from engines.signature import Signature
from service.errors import ModelError, UnavailableError
from service.inference.deadlocks import Run, is_deadlocked
from service.inference.model import Done, Handle
from service.inference.python_instance import Answer, Instance
from service.inference.python_process import packed, unpacked
from service.inference.queue import BatchQueue, QueuedRequest
from service.inference.request import InferRequest, InferResult, expired
from service.inference.reshaped import Reshapes
from service.python_backend.channel import Packed
from service.settings import Settings
from service.telemetry.counts import Counts

logger = logging.getLogger("trtserve")

_TIMER_STEP_S = 0.001


@dataclass(frozen=True)
class DynamicBatching:
    delay_s: float
    ragged_inputs: Collection[str]
    """Those whose shapes may differ within a batch."""


@dataclass(slots=True, eq=False)
class _Pending:
    """A request that has been accepted. It is that request's handle."""

    model: "PythonModel"
    number: int
    request: InferRequest
    tensors: list[Packed]
    rows: int
    arrived_at: float
    done: Done | None
    """None once the request has been answered or withdrawn."""
    queued: QueuedRequest | None = None
    timer: asyncio.TimerHandle | None = None
    run: Run | None = None

    def cancel(self) -> None:
        self.model.withdraw(self)

    def behind(self) -> Sequence[Run]:
        return self.model.runs_ahead() if self.run is None else (self.run,)


@dataclass(slots=True)
class _Batch:
    run: Run
    requests: list[_Pending]
    rows: int
    started_at: float


class PythonModel:
    """Every request that `submit` accepts is answered exactly once, unless it is cancelled."""

    def __init__(
        self,
        name: str,
        signature: Signature,
        reshapes: Reshapes,
        batching: DynamicBatching | None,
        instances: Sequence[Instance],
        settings: Settings,
        counts: Counts,
    ) -> None:
        """`signature` is the one that callers see. The instances have been initialized."""
        self.signature = signature
        self._name, self._instances, self._counts = name, instances, counts
        self._reshapes = reshapes if reshapes.inputs or reshapes.outputs else None
        self._has_rows, self._loop = signature.batching, asyncio.get_running_loop()
        self._batching = batching if signature.batching else None
        delay_s = self._batching.delay_s if self._batching else 0
        self._queue = BatchQueue(
            signature.max_batch_size, settings.max_queue, settings.max_queue_size, delay_s
        )
        self._numbers = itertools.count()
        self._starts_at_once = not delay_s
        self._queued: dict[QueuedRequest, _Pending] = {}
        self._batches: dict[Instance, _Batch] = {}
        self._delay_timer: asyncio.TimerHandle | None = None
        self._abandoned_because: str | None = None
        self.fault: str | None = None
        """Why requests are refused, while no instance is expected back soon."""
        for instance in instances:
            instance.serve(self)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def check_room(self, size_bytes: int) -> None:
        self._queue.check_room(size_bytes)

    def submit(self, request: InferRequest, done: Done) -> Handle | None:
        if refusal := self._abandoned_because or self.fault:
            raise UnavailableError(refusal)
        if self._reshapes is not None:
            request, done = self._reshapes.around(request, done)
        arrived_at, tensors = perf_counter(), packed(request.inputs)
        rows = tensors[0][2][0] if self._has_rows and tensors else 1
        pending = _Pending(self, next(self._numbers), request, tensors, rows, arrived_at, done)
        if self._starts_at_once and not self._queued and (instance := self._idle_instance()):
            self._start(instance, [pending])
        else:
            self._enqueue(pending)
        if request.caller is not None:
            request.caller.waits.add(pending)
            if is_deadlocked(pending):
                self.withdraw(pending)
                raise ModelError(
                    f"the call to model {self._name!r} could never be answered, since each of its instances is "
                    "waiting for such a call; break the cycle, or raise `count` in its instance_group"
                )
        return pending

    def abandon(self, reason: str) -> None:
        self._abandoned_because = reason
        self._fail_all(reason)

    def withdraw(self, pending: _Pending) -> Done | None:
        """Gives up on a request. Returns its `done`, unless it had been answered or given up already."""
        done, pending.done = pending.done, None
        if pending.queued is not None:
            self._queue.withdraw(pending.queued)
            self._leave_queue(pending.queued)
        if pending.request.caller is not None:
            pending.request.caller.waits.discard(pending)
        return done

    def runs_ahead(self) -> Sequence[Run]:
        """Returns the runs of which one must end before a queued request starts. Empty if none need to."""
        is_any_free = any(each not in self._batches and not each.fault for each in self._instances)
        return () if is_any_free else [batch.run for batch in self._batches.values()]

    # What the instances call

    def is_cancelled(self, number: int) -> bool:
        return not any(pending.number == number and pending.done for pending in self._running())

    def note_change(self) -> None:
        faults = [instance.fault for instance in self._instances]
        self.fault = f"model {self._name!r} is being restarted: {faults[0]}" if all(faults) else None
        if self.fault is not None:
            self._fail_all(self.fault)
        self._dispatch()

    def take_answer(self, instance: Instance, outcome: Answer | Exception) -> None:
        batch, finished_at = self._batches.pop(instance), perf_counter()
        if self._queued:
            self._dispatch()  # The instance works on the next batch while this one's answers are written.
        if not isinstance(outcome, Exception):
            inputs = batch.requests[0].request.inputs
            rows = batch.rows if self._has_rows else self.signature.count_rows(inputs)
            self._counts.executed(rows, batch.rows, finished_at - batch.started_at)
        for index, pending in enumerate(batch.requests):
            if (done := self.withdraw(pending)) is None:
                continue
            outputs = outcome if isinstance(outcome, Exception) else self._outputs(outcome, index)
            times = (pending.arrived_at, batch.started_at, finished_at)
            try:
                done(
                    outputs
                    if isinstance(outputs, Exception)
                    else InferResult(outputs, pending.rows, batch.rows, *times)
                )
            except Exception:  # It would leave the rest of the batch unanswered.
                logger.exception("a request failed unexpectedly")

    def _outputs(self, answer: Answer, index: int) -> Tensors | Exception:
        errors, tensors = answer
        try:
            if errors[index] is not None:
                return ModelError(*errors[index])
            outputs = unpacked(tensors[index])
        except Exception as error:
            return ModelError(f"model {self._name!r} gave an answer that cannot be read: {error}")
        if self._reshapes is not None:
            for name in outputs.keys() & self._reshapes.outputs:
                outputs[name] = _fitted(outputs[name], self._reshapes.outputs[name].model)
        return outputs

    def _enqueue(self, pending: _Pending) -> None:
        request, size_bytes = pending.request, 0
        for _, _, _, data in pending.tensors:
            size_bytes += len(data)
        group = self._group(request.inputs)
        queued = QueuedRequest(
            request.inputs, pending.rows, group, size_bytes, pending.arrived_at, request.deadline
        )
        self._queue.put(queued)
        self._queued[queued], pending.queued = pending, queued
        if request.deadline < math.inf:
            left_s = request.deadline - pending.arrived_at + _TIMER_STEP_S
            pending.timer = self._loop.call_later(left_s, self._fail, pending, expired(request.timeout_s))
        self._dispatch()

    def _leave_queue(self, queued: QueuedRequest) -> _Pending:
        pending = self._queued.pop(queued)
        if pending.timer is not None:
            pending.timer.cancel()
        pending.queued = pending.timer = None
        return pending

    def _group(self, inputs: Tensors) -> Hashable | None:
        """As in Triton, a batch's requests have the same inputs, with the same shapes after the rows."""
        if self._batching is None:
            return None
        ragged = self._batching.ragged_inputs
        return tuple([(name, () if name in ragged else array.shape[1:]) for name, array in inputs.items()])

    def _idle_instance(self) -> Instance | None:
        for instance in self._instances:
            if instance.is_idle and instance.is_alive:
                return instance
        return None

    def _dispatch(self) -> None:
        while self._queued and (instance := self._idle_instance()):
            if not (batch := self._queue.take_due()):
                if self._queue and self._delay_timer is None:
                    self._delay_timer = self._loop.call_later(self._queue.delay_left_s(), self._end_delay)
                return
            self._start(instance, list(map(self._leave_queue, batch)))

    def _end_delay(self) -> None:
        self._delay_timer = None
        self._dispatch()

    def _start(self, instance: Instance, requests: list[_Pending]) -> None:
        run, fields, tensors, rows = Run(), [], [], 0
        for pending in requests:
            pending.run, request = run, pending.request
            fields.append((pending.number, request.id or "", tuple(request.outputs), request.parameters))
            tensors.append(pending.tensors)
            rows += pending.rows
        self._batches[instance] = _Batch(run, requests, rows, perf_counter())
        instance.execute(run, fields, tensors)

    def _running(self) -> list[_Pending]:
        return [pending for batch in self._batches.values() for pending in batch.requests]

    def _fail(self, pending: _Pending, error: Exception) -> None:
        if done := self.withdraw(pending):
            done(error)

    def _fail_all(self, reason: str) -> None:
        for pending in (*self._queued.values(), *self._running()):
            self._fail(pending, UnavailableError(reason))


def _fitted(array: Array, dims: Sequence[int]) -> Array:
    """Gives an output the shape that its config's `reshape` expects, if it is that large. Triton asks no more."""
    shape = [array.shape[axis] if size < 0 and axis < array.ndim else size for axis, size in enumerate(dims)]
    return array.reshape(shape) if min(shape, default=0) >= 0 and math.prod(shape) == array.size else array
