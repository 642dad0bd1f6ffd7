"""The requests that wait for one model, and the rule that turns them into batches."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter

from engines.datatypes import Tensors
from engines.runner import Wanted
from service.errors import UnavailableError
from service.inference.forming import lengths_to_join
from service.inference.request import InferResult

_MAX_PASSED_OVER = 64
"""How many requests of one length a batch looks past, for one with few enough rows to fit."""


@dataclass(slots=True, eq=False)
class QueuedRequest:
    """A request on its way through a queue and a worker thread."""

    inputs: Tensors
    rows: int
    group: Hashable | None
    """Requests of one group may share a batch. None runs alone."""
    size_bytes: int
    arrived_at: float
    deadline: float = math.inf
    """The queue drops a request that has not started by this time. Whoever set the time answers the caller."""
    length: int = 0
    """The size of the axis that may be padded, or 0 if the request must not be padded along one."""
    outputs: Wanted = None
    is_wanted: bool = True
    """False once the caller has left, or has been sent an error."""
    is_taken: bool = False
    """Whether a worker thread has taken the request from the queue."""
    outcome: InferResult | Exception | None = None
    batch_tokens: tuple[int, int] | None = None
    """The tokens that the batch held, and how many of them were padding. Only its first request has them."""

    def in_tokens(self, size_bytes: float) -> float:
        """Returns how many of this request's tokens have that size. A row with no length is one token."""
        return size_bytes * self.rows * (self.length or 1) / max(self.size_bytes, 1)


class _Group:
    """The waiting requests that may share a batch, by length and then by age."""

    __slots__ = ("by_length", "full_rows", "rows", "rows_by_length")

    def __init__(self, full_rows: int) -> None:
        self.by_length: dict[int, OrderedDict[QueuedRequest, None]] = {}
        self.rows_by_length: dict[int, int] = {}
        self.rows = 0
        self.full_rows = full_rows
        """The group waits for no more requests once it has this many rows."""

    def add(self, request: QueuedRequest) -> None:
        length = request.length
        if length not in self.by_length:
            self.by_length[length], self.rows_by_length[length] = OrderedDict(), 0
        self.by_length[length][request] = None
        self.rows_by_length[length] += request.rows
        self.rows += request.rows

    def remove(self, request: QueuedRequest) -> None:
        length = request.length
        del self.by_length[length][request]
        self.rows_by_length[length] -= request.rows
        self.rows -= request.rows
        if not self.by_length[length]:
            del self.by_length[length], self.rows_by_length[length]

    def oldest(self, lengths: Iterable[int], count: int) -> list[QueuedRequest]:
        """Returns up to `count` requests of each of the lengths, oldest first."""
        heads = [islice(self.by_length[length], count) for length in lengths]
        return sorted(chain.from_iterable(heads), key=attrgetter("arrived_at"))


class BatchQueue:
    """The event loop puts requests in, and worker threads take batches out. Times are `time.perf_counter`'s.

    A worker gives its runner's fixed cost for a batch as `overhead_bytes`: the size of inputs that cost as much.
    """

    def __init__(self, max_batch_size: int, max_requests: int, max_bytes: int, delay_s: float = 0.0) -> None:
        self._max_batch_size, self._max_requests, self._max_bytes = max_batch_size, max_requests, max_bytes
        self._delay_s = delay_s
        self._waiting = OrderedDict[QueuedRequest, None]()
        self._groups: dict[Hashable, _Group] = {}
        self._full: dict[Hashable, _Group] = {}
        """The groups that fill a batch. A request that runs alone always does."""
        self._bytes = 0
        self._closed = False
        self._lock = threading.Lock()
        # A worker with nothing to do wakes for any request. One that is gathering wakes for a full batch.
        self._has_any, self._has_full = threading.Condition(self._lock), threading.Condition(self._lock)
        self._idle_workers = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self, size_bytes: int) -> None:
        """Raises if a request of that size would be refused now."""
        if self._waiting and (
            len(self._waiting) >= self._max_requests or self._bytes + size_bytes > self._max_bytes
        ):
            raise UnavailableError(
                "the model's queue is full; send the request again later, or raise --max-queue and "
                "--max-queue-size"
            )

    def put(self, request: QueuedRequest) -> None:
        with self._lock:
            if self._closed:
                raise UnavailableError("the model is being unloaded; send the request again")
            self.check_room(request.size_bytes)
            self._waiting[request] = None
            self._bytes += request.size_bytes
            key = request.group
            if (group := self._groups.get(key)) is None:
                group = self._groups[key] = _Group(0 if key is None else self._max_batch_size)
            group.add(request)
            if self._idle_workers:
                self._has_any.notify()
            if group.rows >= group.full_rows and key not in self._full:
                self._full[key] = group
                self._has_full.notify()

    def withdraw(self, request: QueuedRequest) -> None:
        """Removes a request, unless a worker thread has taken it already."""
        with self._lock:
            if request in self._waiting:
                self._remove(request)

    def take(self, overhead_bytes: float = 0.0) -> list[QueuedRequest]:
        """Waits for a batch. Returns [] once the queue is closed and empty."""
        with self._lock:
            while self._waiting or not self._closed:
                if not self._waiting:
                    self._idle_workers += 1
                    self._has_any.wait()
                    self._idle_workers -= 1
                elif batch := self._next_batch(overhead_bytes):
                    return batch
                elif self._waiting:
                    self._has_full.wait(self.delay_left_s())
            return []

    def gather(self, until: float, overhead_bytes: float = 0.0) -> list[QueuedRequest]:
        """Returns the next batch as soon as it is full. At the time `until`, returns whatever is due, or []."""
        with self._lock:
            self._has_full.wait_for(self._next_is_full, until - time.perf_counter())
            return self._next_batch(overhead_bytes)

    def take_due(self) -> list[QueuedRequest]:
        """Returns the batch that is due, or [], without waiting."""
        with self._lock:
            return self._next_batch(0.0)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._has_any.notify_all()
            self._has_full.notify_all()

    def _remove(self, request: QueuedRequest) -> None:
        del self._waiting[request]
        self._bytes -= request.size_bytes
        group = self._groups[request.group]
        group.remove(request)
        if not group.by_length:
            del self._groups[request.group]
        if self._full and (group.rows < group.full_rows or not group.by_length):
            self._full.pop(request.group, None)

    def delay_left_s(self) -> float:
        """Returns how much longer the oldest request may wait for others."""
        return next(iter(self._waiting)).arrived_at + self._delay_s - time.perf_counter()

    def _next_is_full(self) -> bool:
        if self._closed or not self._full:
            return self._closed
        return next(iter(self._waiting)).group in self._full or self.delay_left_s() > 0

    def _first_of_next_batch(self) -> QueuedRequest | None:
        """Returns the oldest request, so that none starves. While that waits for others, a full group goes."""
        if not self._waiting:
            return None
        if self._closed or self.delay_left_s() <= 0:
            return next(iter(self._waiting))
        if not self._full:
            return None
        group = next(iter(self._full.values()))
        return group.oldest(group.by_length, 1)[0]

    def _next_batch(self, overhead_bytes: float) -> list[QueuedRequest]:
        """Takes the batch that is due, or returns []. Drops the expired requests that it comes across."""
        now = time.perf_counter()
        while (first := self._first_of_next_batch()) and first.deadline <= now:
            self._remove(first)
        if first is None:
            return []
        is_alone = first.group is None or len(self._waiting) == 1
        batch = [first] if is_alone else self._join(first, overhead_bytes, now)
        for request in batch:
            request.is_taken = True
            self._remove(request)
        if self._waiting:  # What is left may be due, and another worker may wait for it.
            self._has_full.notify()
        return batch

    def _join(self, first: QueuedRequest, overhead_bytes: float, now: float) -> list[QueuedRequest]:
        """Returns the request, and the oldest of its group that are worth running beside it and that fit."""
        group, max_rows = self._groups[first.group], self._max_batch_size
        lengths = [first.length]
        if len(group.by_length) > 1:
            overhead_tokens = first.in_tokens(overhead_bytes)
            lengths = lengths_to_join(group.rows_by_length, first.length, max_rows, overhead_tokens)
        was_cut_when_full = first.group in self._full and len(lengths) < len(group.by_length)
        batch, rows = [first], first.rows
        for request in group.oldest(lengths, max_rows + _MAX_PASSED_OVER):
            if request.deadline <= now:
                self._remove(request)
            elif request is not first and rows + request.rows <= max_rows:
                batch.append(request)
                if (rows := rows + request.rows) == max_rows:
                    break
        # A full batch that was cut to save padding does not wait a second time for its other parts.
        is_rest_due = was_cut_when_full and rows < group.full_rows
        group.full_rows = group.full_rows - rows if is_rest_due else max_rows
        return batch
