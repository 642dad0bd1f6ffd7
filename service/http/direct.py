"""Answers a connection's plain inference requests by callbacks, with no ASGI cycle, task or future.

This only carries bytes: the checks and the work are InferenceRoute's. A request that is unusual in any way, or
is refused before its body has arrived, is given back to the connection, whose HTTP parser reads it afresh.
"""

from collections.abc import Callable, Sized
from time import perf_counter

from engines.errors import TrtserveError
from service.errors import CallerLeftError
from service.http.app import App
from service.http.body import header_lines
from service.http.codec.messages import Response
from service.http.cohorts import Cohorts, run_alone
from service.http.errors import error_response
from service.http.outcomes import CALLER_LEFT
from service.http.plain_head import MAX_HEAD_BYTES, PlainHead, read_plain_head
from service.http.routes.infer import INFERENCE_ACCESS
from service.inference.inflight import Share
from service.inference.leases import Lease, ServedVersion
from service.inference.model import Handle
from service.telemetry.logs import request_id


class DirectInference:
    """Holds at most one request: its body is arriving, or it is running."""

    _head: PlainHead
    _share: Share
    _chosen: ServedVersion
    """Set while the body is arriving."""
    _lease: Lease
    _began_at: float
    _id: bytes

    def __init__(
        self,
        app: App,
        cohorts: Cohorts,
        connections: Sized,
        respond: Callable[[int, bytes, Response], None],
    ) -> None:
        """`connections` are all of the worker's. `respond` is given a status, the request's id and the answer."""
        self._gate, self._ids, self._route, self._outcomes = app.gate, app.ids, app.infer, app.outcomes
        self._inference, self._leases, self._respond = app.inference, app.inference.leases, respond
        self._choose = self._leases.choose
        self._cohorts, self._connections = cohorts, connections
        self._pieces: list[bytes] = []
        self.missing_bytes = 0
        """How much of the body is still to come."""
        self.is_running = False
        self._handle: Handle | None = None

    def begin(self, data: bytes) -> bool:
        """Takes a read that starts a plain request and holds nothing past that request's end, or returns False."""
        began_at = perf_counter()
        head_bytes = data.find(b"\r\n\r\n", 0, MAX_HEAD_BYTES) + 4
        if head_bytes < 4 or (plain := read_plain_head(data[:head_bytes])) is None:
            return False
        head, piece = plain.inference, data[head_bytes:]
        if len(piece) > head.body_bytes or (served := self._choose(head.name, head.version)) is None:
            return False
        try:
            self._gate.check(INFERENCE_ACCESS, plain.authorization)
            share = self._route.admit(head, served)
            share.count(len(piece))
        except TrtserveError:
            self._leases.put_back(served, head.version)
            return False
        self._head, self._share, self._began_at = plain, share, began_at
        if len(piece) == head.body_bytes:
            self._submit(served, head.padding + piece)
        else:
            self._chosen, self._pieces, self.missing_bytes = served, [piece], head.body_bytes - len(piece)
        return True

    def add(self, data: bytes) -> bool:
        """Takes a read that holds more of the body and nothing else. After False, call `give_back`."""
        head = self._head.inference
        if (
            len(data) > self.missing_bytes
            or (served := self._leases.confirm(self._chosen, head.version)) is None
        ):
            return False
        try:
            self._share.count(len(data))
        except TrtserveError:
            return False
        self._pieces.append(data)
        self.missing_bytes -= len(data)
        if not self.missing_bytes:
            body = b"".join([head.padding, *self._pieces])
            self._pieces.clear()
            del self._chosen
            self._submit(served, body)
        return True

    def give_back(self) -> tuple[bytes, float]:
        """Drops a request whose body is arriving. Returns all its bytes so far, and the time when it began."""
        self._share.release()
        self._leases.put_back(self._chosen, self._head.inference.version)
        del self._chosen
        pieces, self._pieces, self.missing_bytes = self._pieces, [], 0
        return b"".join([self._head.text, *pieces]), self._began_at

    def cancel(self) -> None:
        """Withdraws the running request, whose caller has left."""
        if self._handle is not None:
            self._handle.cancel()
        if self.is_running:
            self._count_failure(CallerLeftError("the caller disconnected"))
            self._release()
            self._record(CALLER_LEFT)

    def _submit(self, served: ServedVersion, body: bytes) -> None:
        plain = self._head
        self._id = self._ids.choose(plain.offered_id)
        self._lease, self.is_running = served.lease(), True
        # A lone connection has no request to wait for.
        schedule = self._cohorts.add if len(self._connections) > 1 else run_alone
        self._handle = self._route.submit(
            plain.inference, served, body, self._began_at, self._id, schedule, self._answer
        )

    def _answer(self, outcome: Response | Exception) -> None:
        if isinstance(outcome, Exception):
            self._count_failure(outcome)
            self._release()
            token = request_id.set(self._id)
            status, headers, body = error_response(outcome)
            request_id.reset(token)
            self._record(status)
            return self._respond(status, self._id, (header_lines(headers), [body]))
        self._release()
        if self._outcomes.logs_all:
            self._record(200)
        return self._respond(200, self._id, outcome)

    def _release(self) -> None:
        self._lease.end()
        del self._lease  # An idle connection would keep an unloaded version in memory.
        self._share.release()
        self._handle, self.is_running = None, False

    def _count_failure(self, error: Exception) -> None:
        self._inference.count_failure(self._lease.version, error, self._began_at)

    def _record(self, status: int) -> None:
        token = request_id.set(self._id)  # One callback may answer a whole batch, so the id must not stay.
        self._outcomes.record("POST", self._head.path, status, self._began_at)
        request_id.reset(token)
