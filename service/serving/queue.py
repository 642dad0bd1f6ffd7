"""The requests that wait for one model, and the rule that turns them into batches."""

import asyncio
import threading
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from engines.datatypes import Tensors
from service.errors import UnavailableError


@dataclass(slots=True, eq=False)
class Request:
    inputs: Tensors
    rows: int
    group: Hashable | None
    """Requests of one group may share a batch. None runs alone."""
    size_bytes: int
    answered: asyncio.Future[None]
    outputs: Tensors | None = None
    error: Exception | None = None


class BatchQueue:
    """The event loop puts, and worker threads take."""

    def __init__(self, max_batch_size: int, max_requests: int, max_bytes: int) -> None:
        self._max_batch_size, self._max_requests, self._max_bytes = max_batch_size, max_requests, max_bytes
        self._waiting = deque[Request]()
        self._bytes = 0
        self._closed = False
        self._changed = threading.Condition(threading.Lock())

    def put(self, request: Request) -> None:
        with self._changed:
            if self._closed:
                raise UnavailableError("the model is being unloaded; send the request again")
            if self._waiting and (
                len(self._waiting) >= self._max_requests or self._bytes + request.size_bytes > self._max_bytes
            ):
                raise UnavailableError(
                    "the model's queue is full; send the request again later, or raise --max-queue and "
                    "--max-queue-size"
                )
            self._waiting.append(request)
            self._bytes += request.size_bytes
            self._changed.notify()

    def take(self) -> list[Request]:
        """Waits for a batch. Empty once the queue is closed and drained."""
        with self._changed:
            while not (batch := self._next_batch()) and not self._closed:
                self._changed.wait()
            return batch

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _next_batch(self) -> list[Request]:
        """The oldest request, so that none starves, and whichever of its group fit beside it."""
        batch: list[Request] = []
        passed_over, room = [], self._max_batch_size
        while self._waiting and room > 0:
            request = self._waiting.popleft()
            if batch and (request.group != batch[0].group or request.rows > room):
                passed_over.append(request)
                continue
            self._bytes -= request.size_bytes
            if not request.answered.cancelled():
                batch.append(request)
                room = 0 if request.group is None else room - request.rows
        self._waiting.extendleft(reversed(passed_over))
        return batch
