"""Counts and logs how requests end."""

from time import perf_counter

from service.telemetry.counts import STATUSES
from service.telemetry.ledger import Ledger
from service.telemetry.logs import log_request

CALLER_LEFT = 499
"""The status of a request whose caller disconnected, as in nginx. It is never sent."""


class Outcomes:
    def __init__(self, ledger: Ledger, *, logs_all: bool) -> None:
        self._ledger = ledger
        self.logs_all = logs_all
        """If false, there is nothing to record of a success."""

    def count_error(self, status: int) -> None:
        self._ledger.own[STATUSES.start + status - 400] += 1

    def record(self, method: str, path: str, status: int, began_at: float, prefix: str = "") -> None:
        """Counts and logs a request. `path` has no prefix, and is logged with it."""
        if status >= 400 and not path.startswith(("/v2/health/", "/health")):
            self.count_error(status)
        if self.logs_all or status == 500:
            log_request(method, prefix + path, status, perf_counter() - began_at)
