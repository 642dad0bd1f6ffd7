"""What every protocol does around an inference request: its deadline, and its counts."""

import math
from collections.abc import Collection
from time import perf_counter

from engines.datatypes import Tensors
from service.inference.calls import failure_reason
from service.inference.inflight import Inflight
from service.inference.leases import Leases, ServedVersion
from service.inference.request import InferRequest, InferResult, expired
from service.settings import Settings


class Inference:
    """A front end chooses a version, decodes for its signature, calls `request`, submits that, and counts."""

    def __init__(self, leases: Leases, settings: Settings) -> None:
        self.leases = leases
        self.inflight = Inflight(settings.max_inflight_size)
        self.max_timeout_s = settings.request_timeout or math.inf

    def request(
        self,
        inputs: Tensors,
        outputs: Collection[str],
        request_id: str | None,
        read_at: float,
        timeout_s: float,
        parameters: bytes = b"",
    ) -> InferRequest:
        """Returns a request whose timeout, capped by the server's, counts from `read_at`. Raises if it is past."""
        timeout_s = min(timeout_s, self.max_timeout_s)
        if timeout_s < math.inf and perf_counter() >= read_at + timeout_s:
            raise expired(timeout_s)
        return InferRequest(inputs, outputs, read_at + timeout_s, timeout_s, request_id, parameters)

    def count_success(self, served: ServedVersion, result: InferResult, began_at: float) -> None:
        """Counts a request that began at the given time, and whose answer has just been encoded."""
        served.counts.succeeded(
            result.rows,
            result.arrived_at - began_at,
            result.started_at - result.arrived_at,
            result.finished_at - result.started_at,
            perf_counter() - result.finished_at,
        )

    def count_failure(self, served: ServedVersion | None, error: Exception, began_at: float) -> None:
        """Counts a failure against the version that the request was meant for, if that is loaded."""
        if served is not None:
            served.counts.failed(failure_reason(error), perf_counter() - began_at)
