"""The interface to anything that answers inference requests, and the helper that awaits an answer."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, TypeAlias, TypeVar

from engines.signature import Signature
from service.errors import CallerLeftError, UnavailableError
from service.inference.request import InferRequest, InferResult

T = TypeVar("T")
Done: TypeAlias = Callable[[InferResult | Exception], None]

_WATCH_AFTER_S = 0.02
_ROOM_POLL_S = 0.002


class Handle(Protocol):
    def cancel(self) -> None:
        """Withdraws the request. Its `done` is not called afterwards."""


class Model(Protocol):
    """An engine, or something built on other models. Every method is called on the event loop."""

    @property
    def signature(self) -> Signature:
        """What callers send and receive."""

    @property
    def waiting(self) -> int:
        """How many requests have yet to start."""

    def check_room(self, size_bytes: int) -> None:
        """Raises UnavailableError if a request of this size would be refused now. Any thread may call it."""

    def submit(self, request: InferRequest, done: Done) -> Handle | None:
        """Starts a request, or raises if it is refused.

        `done` is called once, on the event loop. If it was called before `submit` returned, there is no handle.
        """

    def abandon(self, reason: str) -> None:
        """Fails every unanswered request, and every later one, with UnavailableError."""


class ModelWrapper:
    """The base of a Model that only changes requests or answers, and leaves queueing to the one inside."""

    def __init__(self, inner: Model, signature: Signature) -> None:
        self._inner, self.signature = inner, signature

    @property
    def waiting(self) -> int:
        return self._inner.waiting

    def check_room(self, size_bytes: int) -> None:
        self._inner.check_room(size_bytes)

    def abandon(self, reason: str) -> None:
        self._inner.abandon(reason)


async def infer(model: Model, request: InferRequest) -> InferResult:
    """Submits a request and returns its result. The request is cancelled if the awaiting task is."""
    return await outcome_of(partial(model.submit, request))


async def wait_for_room(model: Model, size_bytes: int) -> None:
    """Waits until the model's queue takes a piece of this size, so that a request is not refused halfway."""
    while True:
        try:
            return model.check_room(size_bytes)
        except UnavailableError:
            await asyncio.sleep(_ROOM_POLL_S)


async def outcome_of(
    submit: Callable[[Callable[[T | Exception], None]], Handle | None],
    disconnected: Callable[[], Awaitable[object]] | None = None,
) -> T:
    """Awaits work that is started with a `done` callback, by the rules of `Model.submit`.

    The work is cancelled if the awaiting task is, or if `disconnected` returns, which raises CallerLeftError.
    """
    outcomes: list[T | Exception] = []
    answered: asyncio.Future[None] | None = None

    def done(outcome: T | Exception) -> None:
        outcomes.append(outcome)
        if answered is not None and not answered.done():
            answered.set_result(None)

    if (handle := submit(done)) is not None:
        answered = asyncio.get_running_loop().create_future()
        try:
            await _wait(answered, disconnected)
        except BaseException:
            handle.cancel()
            raise
    if not isinstance(outcomes[0], Exception):
        return outcomes[0]
    # Popped, since an error that this frame still held would keep the request's tensors in a cycle.
    raise outcomes.pop()  # type: ignore[misc]


async def until_caller_leaves(work: Awaitable[T], disconnected: Callable[[], Awaitable[object]]) -> T:
    """Awaits the work. If `disconnected` returns first, cancels the work and raises CallerLeftError."""
    return await _wait(asyncio.ensure_future(work), disconnected)


async def _wait(answered: asyncio.Future[T], disconnected: Callable[[], Awaitable[object]] | None) -> T:
    """Watches for a disconnect only after 20 ms, since that needs an extra task."""
    if disconnected is None:
        return await answered
    watcher: asyncio.Future[object] | None = None

    def watch() -> None:
        nonlocal watcher
        watcher = asyncio.ensure_future(disconnected())
        watcher.add_done_callback(lambda _: answered.cancel())

    timer = answered.get_loop().call_later(_WATCH_AFTER_S, watch)
    try:
        return await answered
    except asyncio.CancelledError:
        if watcher is not None and watcher.done():
            raise CallerLeftError("the caller disconnected") from None
        raise
    finally:
        timer.cancel()
        if watcher is not None:
            watcher.cancel()
