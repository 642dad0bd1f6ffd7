"""The Model that runs a program: a bounded queue, and a worker thread for each instance."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter

from engines.cuda.budget import Account
from engines.datatypes import Tensors
from engines.errors import DeviceLostError
from engines.runner import GPU_SLOTS, RunnerOptions
from service.errors import BatchTimeoutError, UnavailableError
from service.inference.binary_tensors import with_text
from service.inference.grouping import Grouper
from service.inference.inline import cheap_request_bytes
from service.inference.model import Done, Handle
from service.inference.program import Program
from service.inference.queue import BatchQueue, QueuedRequest
from service.inference.request import InferRequest, InferResult, expired
from service.inference.worker import Batch, WorkerThread
from service.settings import Settings
from service.telemetry.counts import Counts
from service.threads import start_thread

logger = logging.getLogger("trtserve")

_TIMER_STEP_S = 0.001
_CHECK_EVERY_S = 0.1
_MAX_WARM_UP_S = 10
_GPU_GRACE_S, _CPU_GRACE_S = 5, 30
"""How long a run may go on past --run-timeout before the process is replaced. The CPU stops between nodes."""


@dataclass(slots=True)
class _Handle:
    model: "EngineModel"
    request: QueuedRequest

    def cancel(self) -> None:
        self.model.withdraw(self.request)


class EngineModel:
    """Every request that `submit` accepts is answered exactly once, unless it is cancelled."""

    def __init__(
        self,
        name: str,
        program: Program,
        settings: Settings,
        delay_s: float,
        counts: Counts,
        loop: asyncio.AbstractEventLoop,
        instances: Sequence[Account | None],
        lost: Callable[[DeviceLostError], None],
    ) -> None:
        """An instance is its GPU's account, or None for the CPU. `lost` is told if only a new process can run
        models."""
        self.signature = program.signature
        self._takes_strings = self.signature.takes_strings
        self._output_count = len(self.signature.outputs)
        self._name, self._counts, self._loop, self._lost = name, counts, loop, lost
        self._run_timeout_s = settings.run_timeout or math.inf
        self._stuck_after_s = self._run_timeout_s + (_GPU_GRACE_S if program.uses_gpu else _CPU_GRACE_S)
        self._queue = BatchQueue(
            self.signature.max_batch_size, settings.max_queue, settings.max_queue_size, delay_s
        )
        self._threads = [
            WorkerThread(
                program,
                RunnerOptions(
                    account.budget.device_index if account else 0,
                    GPU_SLOTS,
                    settings.cuda_graphs,
                    account=account,
                ),
                self._queue,
                self._hand_to_loop,
                lost,
            )
            for account in instances
        ]
        self._may_run_inline = (
            settings.inline_runs and program.is_for_usual_requests and not (program.uses_gpu or delay_s)
        )
        joins_requests = program.is_for_usual_requests and self.signature.batching
        self._grouper = Grouper(self.signature) if joins_requests else None
        self._inline_bytes = -1
        """Requests up to this size run on the event loop."""
        self._callers: dict[QueuedRequest, Done] = {}
        self._deadline_timers: dict[QueuedRequest, asyncio.TimerHandle] = {}
        self._is_watching = False
        self._abandoned_because: str | None = None

    @contextmanager
    def running(self, is_cancelled: Callable[[], bool]) -> Iterator[None]:
        """Starts and warms the worker threads, and at the end waits for them to stop. Not for the event loop."""
        try:
            for thread in self._threads:
                start_thread(thread)
            for thread in self._threads:
                self._wait_for_warm_up(thread, is_cancelled)
            self._runner = self._threads[0].warmed.result()
            if self._may_run_inline:
                self._inline_bytes = cheap_request_bytes(self._runner, self.signature)
            yield
        finally:
            self._queue.close()
            for thread in self._threads:
                while thread.is_alive():
                    self._limit_warm_up(thread, stop_warm_up=True)
                    thread.join(_CHECK_EVERY_S)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def check_room(self, size_bytes: int) -> None:
        self._queue.check_room(size_bytes)

    def submit(self, request: InferRequest, done: Done) -> Handle | None:
        if self._takes_strings:
            request = replace(request, inputs=with_text(request.inputs))
        arrays, arrived_at, size_bytes = request.inputs.values(), perf_counter(), 0
        for array in arrays:
            size_bytes += array.nbytes
        rows = len(next(iter(arrays))) if self.signature.batching else 1
        wanted = None
        if self._output_count > 1 and 0 < len(request.outputs) < self._output_count:
            wanted = request.outputs
        if size_bytes <= self._inline_bytes:  # A CPU runner allows this beside its worker thread.
            outputs = self._runner.run(request.inputs, None, wanted)
            finished_at = perf_counter()
            self._count_batch(rows, request.inputs, finished_at - arrived_at)
            done(InferResult(outputs, rows, rows, arrived_at, arrived_at, finished_at))
            return None
        if self._abandoned_because is not None:
            raise UnavailableError(self._abandoned_because)
        group, length = self._grouper.group_and_length(request, rows) if self._grouper else (None, 0)
        queued = QueuedRequest(
            request.inputs, rows, group, size_bytes, arrived_at, request.deadline, length, wanted
        )
        self._queue.put(queued)
        self._callers[queued] = done
        if request.deadline < math.inf:
            self._deadline_timers[queued] = self._loop.call_later(
                request.deadline - arrived_at + _TIMER_STEP_S, self._expire, queued, request.timeout_s
            )
        if not self._is_watching and self._run_timeout_s < math.inf:
            self._is_watching = True
            self._loop.call_later(_CHECK_EVERY_S, self._watch_runs)
        return _Handle(self, queued)

    def withdraw(self, request: QueuedRequest) -> Done | None:
        """Gives up on a request, and stops its run if no other caller shares it. Returns its unused `done`."""
        request.is_wanted = False
        if not request.is_taken:
            self._queue.withdraw(request)
        if request.is_taken:
            for thread in self._threads:
                run, _ = thread.current.read()
                if run is not None:
                    run.stop_if_unwanted()
        return self._forget(request)

    def abandon(self, reason: str) -> None:
        self._abandoned_because, self._inline_bytes = reason, -1
        for request in list(self._callers):
            self._fail(request, UnavailableError(reason))

    def _wait_for_warm_up(self, thread: WorkerThread, is_cancelled: Callable[[], bool]) -> None:
        while futures.wait([thread.warmed], _CHECK_EVERY_S).not_done:
            self._limit_warm_up(thread, stop_warm_up=is_cancelled())
        thread.warmed.result()

    def _limit_warm_up(self, thread: WorkerThread, *, stop_warm_up: bool) -> None:
        """Interrupts a long or unwanted warm-up. Raises if the thread is stuck in a run of any kind."""
        run, taken_s = thread.current.read()
        if run is not None and not run.batch and (stop_warm_up or taken_s > _MAX_WARM_UP_S):
            run.interrupt.set()
        if taken_s > max(self._stuck_after_s, _MAX_WARM_UP_S + _CPU_GRACE_S):
            raise self._report_stuck()

    def _watch_runs(self) -> None:
        """Enforces --run-timeout. Repeats on the event loop for as long as the model has work."""
        is_busy = bool(self._callers)
        for thread in self._threads:
            run, taken_s = thread.current.read()
            if run is None:
                continue
            is_busy = True
            if taken_s > self._run_timeout_s:
                self._time_out(run.batch)
            if taken_s > self._stuck_after_s:
                self._report_stuck()
                return
        self._is_watching = is_busy
        if is_busy:
            self._loop.call_later(_CHECK_EVERY_S, self._watch_runs)

    def _time_out(self, batch: Batch) -> None:
        if unanswered := [request for request in batch if request in self._callers]:
            logger.error("%s: a batch was stopped at --run-timeout", self._name)
        for request in unanswered:
            message = (
                f"the model ran for over {self._run_timeout_s:g} s on the batch that held this request, and "
                "was stopped; send inputs that take less work, or raise --run-timeout"
            )
            self._fail(request, BatchTimeoutError(message))

    def _report_stuck(self) -> DeviceLostError:
        error = DeviceLostError(
            f"a run of {self._name} went past --run-timeout and cannot be stopped, so this process is being "
            "replaced; try again shortly"
        )
        self._lost(error)
        return error

    def _expire(self, request: QueuedRequest, timeout_s: float) -> None:
        """Fails a request that has not started. Under overload each starts near its deadline, and must finish."""
        self._queue.withdraw(request)
        if not request.is_taken:
            self._fail(request, expired(timeout_s))

    def _fail(self, request: QueuedRequest, error: Exception) -> None:
        if done := self.withdraw(request):
            done(error)

    def _forget(self, request: QueuedRequest) -> Done | None:
        if self._deadline_timers and (timer := self._deadline_timers.pop(request, None)):
            timer.cancel()
        return self._callers.pop(request, None)

    def _count_batch(self, batch_size: int, inputs: Tensors, duration_s: float) -> None:
        rows = batch_size if self.signature.batching else self.signature.count_rows(inputs)
        self._counts.executed(rows, batch_size, duration_s)

    def _hand_to_loop(self, batch: Batch) -> None:
        """Called by a worker thread. Wakes the event loop once for the whole batch."""
        self._loop.call_soon_threadsafe(self._answer, batch)

    def _answer(self, batch: Batch) -> None:
        for request in batch:
            # An idle worker thread keeps its last batch, which must not keep the tensors.
            outcome, inputs = request.outcome, request.inputs
            request.outcome, request.inputs = None, {}
            if request.batch_tokens and isinstance(outcome, InferResult):
                self._count_batch(outcome.batch_rows, inputs, outcome.finished_at - outcome.started_at)
                self._counts.ran_tokens(*request.batch_tokens)
            if outcome is not None and (done := self._forget(request)):
                done(outcome)
