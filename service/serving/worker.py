"""The thread that owns one runner, and pulls batches for it."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from engines.datatypes import Tensors
from engines.errors import DeviceError, InputError, TrtserveError
from engines.loading import open_runner, warm_up
from engines.plan import Plan
from engines.runner import Runner
from service.serving.queue import BatchQueue, Request

logger = logging.getLogger("trtserve")


class Worker(threading.Thread):
    """Opens and warms its runner, serves until the queue is closed and empty, then closes the runner.

    One batch's run is the next one's gathering time, so nothing here waits on a timer.
    """

    def __init__(
        self, plan: Plan, device_index: int, queue: BatchQueue, loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__(name=f"worker-{device_index}", daemon=True)
        self._open: Callable[[], Runner] = lambda: open_runner(plan, device_index)
        self._signature, self._queue, self._loop = plan.signature, queue, loop
        self.warmed = Future[None]()

    def run(self) -> None:
        try:
            with self._open() as runner:
                warm_up(runner, self._signature)
                self.warmed.set_result(None)
                self._serve(runner)
        except Exception as error:
            if self.warmed.done():
                logger.error("a model did not unload cleanly: %s", error)
            else:
                self.warmed.set_exception(error)

    def _serve(self, runner: Runner) -> None:
        while batch := self._queue.take():
            execute(runner, batch)
            self._loop.call_soon_threadsafe(answer, batch)
            del batch  # Or its tensors would stay in memory for as long as the model is idle.


def execute(runner: Runner, batch: Sequence[Request]) -> None:
    """Gives every request its outputs or its own error. Never raises."""
    try:
        runner.submit([request.inputs for request in batch])
        share_out(batch, runner.collect())
    except Exception as error:
        recover(runner, batch, error)


def recover(runner: Runner, batch: Sequence[Request], error: Exception) -> None:
    """A shared batch that fails is run again in halves, so that only the caller at fault sees an error."""
    if len(batch) > 1:
        execute(runner, batch[: len(batch) // 2])
        execute(runner, batch[len(batch) // 2 :])
        return
    if isinstance(error, TrtserveError) and not isinstance(error, InputError):
        logger.error("a request failed: %s", error)
    batch[0].error = error


def share_out(batch: Sequence[Request], outputs: Tensors) -> None:
    if len(batch) == 1:
        batch[0].outputs = outputs
        return
    total = sum(request.rows for request in batch)
    for name, array in outputs.items():
        if array.shape[:1] != (total,):
            raise DeviceError(f"output {name!r} has shape {list(array.shape)} for a batch of {total} rows")
    start = 0
    for request in batch:
        end = start + request.rows
        request.outputs = {name: array[start:end] for name, array in outputs.items()}
        start = end


def answer(batch: Sequence[Request]) -> None:
    """On the event loop, which is woken once for the whole batch."""
    for request in batch:
        if not request.answered.done():
            request.answered.set_result(None)
