"""The thread that owns one runner, and pulls batches for it."""

import logging
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeAlias

from engines.cuda.adapters import shared_device
from engines.errors import DeviceLostError, RunStoppedError
from engines.loading import warm_up
from engines.runner import Runner, RunnerOptions
from service.inference.batch import Run, recover
from service.inference.layout import Padder
from service.inference.overhead import measure_overhead_bytes
from service.inference.program import Program
from service.inference.queue import BatchQueue, QueuedRequest
from service.inference.request import InferResult
from service.tuning import tune_gpu_thread

logger = logging.getLogger("trtserve")

Batch: TypeAlias = Sequence[QueuedRequest]

_GATHER_SHARE = 0.7
"""How much of a batch's expected run the next one gathers for. The rest is for packing and upload."""
_MIN_GATHER_S = 0.0005
_MAX_DURATIONS = 4096
_CPU_OVERHEAD_FACTOR = 2
"""On a CPU a batch costs more than its run: it wakes the event loop, on the same cores and with cold caches."""


class CurrentRun:
    """What a worker thread is executing, and since when. That thread writes it, and other threads read it."""

    def __init__(self) -> None:
        self._timed: tuple[Run | None, float] = (None, math.inf)

    def start(self, run: Run) -> None:
        self._timed = (run, time.perf_counter())
        run.stop_if_unwanted()  # Its callers may have left before the event loop could see this run.

    def start_warm_up(self) -> Run:
        run = Run([])
        self._timed = (run, time.perf_counter())
        return run

    def end(self) -> None:
        self._timed = (None, math.inf)

    def read(self) -> tuple[Run | None, float]:
        """Returns the run, and the seconds that it has taken so far."""
        run, started_at = self._timed
        return run, time.perf_counter() - started_at


class WorkerThread(threading.Thread):
    """Opens and warms its runner, serves until the queue is closed and empty, then closes the runner."""

    def __init__(
        self,
        program: Program,
        options: RunnerOptions,
        queue: BatchQueue,
        done: Callable[[Batch], None],
        lost: Callable[[DeviceLostError], None],
    ) -> None:
        super().__init__(name=f"worker-{options.device_index}", daemon=True)
        self._program, self._options, self._queue, self._done = program, options, queue, done
        self._lost = lost
        self.current = CurrentRun()
        self.warmed = Future[Runner]()

    def run(self) -> None:
        if self._program.uses_gpu:
            tune_gpu_thread()
        try:
            with self._program.open(self._options) as runner:
                if self._program.is_for_usual_requests:
                    with suppress(RunStoppedError):  # Some models never end on generated inputs.
                        warm_up(runner, self._program.signature, self.current.start_warm_up().interrupt)
                padder = self._padder(runner)
                self.current.end()
                self.warmed.set_result(runner)
                pump = Pump(runner, self._queue, self.current, self._done, self._lost, padder)
                while pump.step():
                    pass
            if self._program.uses_gpu:  # Closing a runner hides a dead context, so look for one.
                shared_device(self._options.device_index).check()
        except Exception as error:
            self.current.end()
            if isinstance(error, DeviceLostError):
                self._lost(error)
            elif self.warmed.done():
                logger.exception("a model's worker thread stopped")
            if not self.warmed.done():
                traceback.clear_frames(error.__traceback__)  # They hold the warm-up's tensors.
                self.warmed.set_exception(error)

    def _padder(self, runner: Runner) -> Padder | None:
        """Times the runner, if its batches may be padded in length or rounded up for its CUDA graphs."""
        signature = self._program.signature
        uses_buckets = self._program.uses_gpu and self._options.cuda_graphs > 0
        if not (self._program.may_pad and signature.batching and (signature.padding or uses_buckets)):
            return None
        overhead_bytes = measure_overhead_bytes(runner, signature, self.current.start_warm_up().interrupt)
        if not self._program.uses_gpu:
            overhead_bytes *= _CPU_OVERHEAD_FACTOR
        return Padder(signature, overhead_bytes, uses_buckets=uses_buckets)


class Pump:
    """Keeps a runner's slots busy.

    One batch's run is the next one's gathering time. With a free slot, the next batch is submitted shortly
    before the running one is expected to end: sooner would make it needlessly small, and later would leave
    the device idle while it is packed and uploaded.
    """

    def __init__(
        self,
        runner: Runner,
        queue: BatchQueue,
        current: CurrentRun,
        done: Callable[[Batch], None],
        lost: Callable[[DeviceLostError], None],
        padder: Padder | None = None,
    ) -> None:
        self._runner, self._queue, self._current, self._done, self._lost = runner, queue, current, done, lost
        self._padder, self._overhead_bytes = padder, padder.overhead_bytes if padder else 0.0
        self._in_flight = deque[Run]()
        self._failed: list[tuple[Run, Exception]] = []
        self._has_warned = False
        self._running_since = 0.0
        self._durations_s: dict[Hashable, float] = {}

    def step(self) -> bool:
        """Submits or collects one batch. Returns False once the queue is closed and all is answered."""
        if not self._in_flight:
            self._recover()
            self._current.end()
            if not (batch := self._queue.take(self._overhead_bytes)):
                return False
            self._running_since = time.perf_counter()
            self._submit(batch)
        elif len(self._in_flight) < self._runner.slots and not self._failed and (batch := self._gather()):
            self._submit(batch)
        else:
            self._collect()
        return True

    def _recover(self) -> None:
        """Handles the failed batches. Retries need the runner to themselves, so nothing may be in flight."""
        while self._failed:
            run, error = self._failed.pop(0)
            recover(self._runner, run, error, self._current.start, self._padder)
            batch = run.batch
            if run.layout is not None and all(isinstance(request.outcome, InferResult) for request in batch):
                self._warn_of_padding(error)
            losses = [request.outcome for request in batch if isinstance(request.outcome, DeviceLostError)]
            if losses:  # Reported first, so that health checks fail before any caller hears of the loss.
                self._lost(losses[0])
            self._done(batch)

    def _warn_of_padding(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "a padded batch failed, and its requests were answered with less padding: %s", error
            )

    def _gather(self) -> list[QueuedRequest]:
        gather_s = _GATHER_SHARE * self._durations_s.get(_size(self._in_flight[0]), 0.0)
        until = self._running_since + (gather_s if gather_s > _MIN_GATHER_S else 0.0)
        return self._queue.gather(until, self._overhead_bytes)

    def _submit(self, batch: Batch) -> None:
        run = Run(batch, self._padder.layout(batch) if self._padder else None)
        if not self._in_flight:
            self._current.start(run)
        try:
            run.submit(self._runner)
        except Exception as error:
            self._failed.append((run, error))
        else:
            self._in_flight.append(run)

    def _collect(self) -> None:
        run, started_at = self._in_flight.popleft(), self._running_since
        try:
            run.split_outputs(self._runner.collect(), max(started_at, run.batch[-1].arrived_at))
        except Exception as error:
            self._failed.append((run, error))
            return
        finally:
            self._running_since = time.perf_counter()
            if self._in_flight:
                self._current.start(self._in_flight[0])
        self._done(run.batch)
        if self._runner.slots > 1:
            self._learn(_size(run), self._running_since - started_at)
        try:
            self._runner.capture_graphs()
        except DeviceLostError as error:
            self._lost(error)

    def _learn(self, size: Hashable, duration_s: float) -> None:
        """Updates a batch size's expected duration.

        The estimate falls at once and rises slowly, since expecting too much would hold finished answers back.
        """
        if len(self._durations_s) > _MAX_DURATIONS:
            self._durations_s.clear()
        self._durations_s[size] = min(duration_s, 1.2 * self._durations_s.get(size, duration_s / 2))


def _size(run: Run) -> Hashable:
    """Returns what a run's duration depends on: the shapes of its inputs, and the outputs that it downloads."""
    first = run.batch[0]
    if run.layout is not None:
        return first.group, run.layout.rows, run.layout.length, run.outputs
    rows = sum([request.rows for request in run.batch])
    return first.group or first.size_bytes, rows, first.length, run.outputs
