"""One loaded version: its bounded queue and its workers."""

import asyncio
from typing import Self

from engines.datatypes import Tensors
from engines.plan import Plan
from service.serving.queue import BatchQueue, Request
from service.serving.worker import Worker
from service.settings import Settings


class ServedModel:
    """Entered and left on a thread that may block. Every admitted request is answered exactly once."""

    def __init__(
        self, name: str, version: int, plan: Plan, settings: Settings, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.name, self.version, self.plan, self.signature = name, version, plan, plan.signature
        self._loop = loop
        self._queue = BatchQueue(self.signature.max_batch_size, settings.max_queue, settings.max_queue_size)
        devices = [0] if plan.runs_on == "onnxruntime" else settings.devices
        self._workers = [Worker(plan, index, self._queue, loop) for index in devices]
        self.users = 0
        """Requests that have found this model and are not yet answered. Counted on the event loop."""

    def __enter__(self) -> Self:
        for worker in self._workers:
            worker.start()
        try:
            for worker in self._workers:
                worker.warmed.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.close()
        for worker in self._workers:
            worker.join()

    def submit(self, inputs: Tensors) -> Request:
        """Takes inputs that have passed the signature's check, in the signature's order."""
        arrays = inputs.values()
        rows, group = 1, None
        if self.signature.batching:
            rows = len(next(iter(arrays)))
            # A request whose inputs differ in rows relies on broadcasting, which joining would break.
            if rows and all(len(array) == rows for array in arrays):
                group = tuple(array.shape[1:] for array in arrays)
        request = Request(
            inputs, rows, group, sum(array.nbytes for array in arrays), self._loop.create_future()
        )
        self._queue.put(request)
        return request
