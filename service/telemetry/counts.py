"""What is counted, and where each count sits in its row of the ledger."""

import time
from bisect import bisect_left
from typing import TypeAlias

Cells: TypeAlias = "memoryview[float]"

REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
LATENCY_BOUNDS_S = (
    *(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0),
)
FINE_STEP = 1.02
FINE_BOUNDS_S = tuple(20e-6 * FINE_STEP**power for power in range(900))
"""From 20 microseconds to 18 minutes. The middle of such a bucket is within 1% of all that it holds."""
BATCH_BOUNDS = tuple(2**power for power in range(11))

# A version's row. The first three are levels, which end with their process; the rest only grow.
LOADED, WAITING, GPU_BYTES, UNLOADED_AT, LAST_AT, ROWS, FAILED_S = range(7)
INPUT_S, QUEUE_S, INFER_S, OUTPUT_S, BATCH_ROWS, OUT_OF_RANGE, TOKENS, PADDING_TOKENS = range(7, 15)
LEVELS = 3
FAILURES = slice(15, 15 + len(REASONS))
LATENCIES = slice(FAILURES.stop, FAILURES.stop + len(LATENCY_BOUNDS_S) + 1)
BATCHES = slice(LATENCIES.stop, LATENCIES.stop + len(BATCH_BOUNDS) + 1)
BY_SIZE = slice(BATCHES.stop, BATCHES.stop + 3 * 128)
"""Rows, runs and seconds, for each of the first 128 batch sizes seen."""
FINE_LATENCIES = slice(BY_SIZE.stop, BY_SIZE.stop + len(FINE_BOUNDS_S) + 1)
"""The same requests as LATENCIES, in buckets too many to be Prometheus's."""
CELLS = FINE_LATENCIES.stop

# A process's own row. The first four are levels.
READY, BUILDING, GPU_BUDGET_BYTES, STALE, RESTARTS, BUILT, BUILD_S, BUILDS_FAILED, CACHE_HITS, HAD_GPU = (
    range(10)
)
OWN_LEVELS = 4
FOLLOWED_TO = 10
"""Every change made in the data directory before this `time.monotonic` has taken effect in the process."""
STATUSES = slice(11, 211)
"""Error responses, from status 400 up."""
GRPC_CODE_NAMES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS"),
    *("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE"),
    *("UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"),
)
GRPC_CODES = slice(STATUSES.stop, STATUSES.stop + len(GRPC_CODE_NAMES))
"""Failed gRPC calls, by the number of their status code."""

_FIRST_LATENCY, _FIRST_FINE, _FIRST_BATCH = LATENCIES.start, FINE_LATENCIES.start, BATCHES.start


class Counts:
    """The counts of one version in one process. Written on the event loop."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self._free = [at for at in range(BY_SIZE.start, BY_SIZE.stop, 3) if not cells[at]][::-1]
        self._places = {int(cells[at]): at for at in range(BY_SIZE.start, BY_SIZE.stop, 3) if cells[at]}

    def succeeded(self, rows: int, input_s: float, queue_s: float, infer_s: float, output_s: float) -> None:
        """Counts an answered request, with the seconds that it spent in each stage."""
        cells = self.cells
        cells[ROWS] += rows
        cells[INPUT_S] += input_s
        cells[QUEUE_S] += queue_s
        cells[INFER_S] += infer_s
        cells[OUTPUT_S] += output_s
        total_s = input_s + queue_s + infer_s + output_s
        cells[_FIRST_LATENCY + bisect_left(LATENCY_BOUNDS_S, total_s)] += 1
        cells[_FIRST_FINE + bisect_left(FINE_BOUNDS_S, total_s)] += 1
        cells[LAST_AT] = time.time()

    def failed(self, reason: str, duration_s: float) -> None:
        self.cells[FAILURES.start + REASONS.index(reason)] += 1
        self.cells[FAILED_S] += duration_s

    def answered_out_of_range(self) -> None:
        self.cells[OUT_OF_RANGE] += 1

    def ran_tokens(self, tokens: int, padding_tokens: int) -> None:
        """Counts the tokens of a batch from the queue, and those of them that no caller sent."""
        self.cells[TOKENS] += tokens
        self.cells[PADDING_TOKENS] += padding_tokens

    def executed(self, rows: int, batch_size: int, duration_s: float) -> None:
        """Counts a batch. `batch_size` is Triton's, which for a model that does not batch is 1 whatever the rows."""
        cells = self.cells
        cells[BATCH_ROWS] += rows
        cells[_FIRST_BATCH + bisect_left(BATCH_BOUNDS, rows)] += 1
        if (at := self._places.get(batch_size)) is None:
            if not self._free or not batch_size:
                return
            at = self._places[batch_size] = self._free.pop()
            cells[at] = batch_size
        cells[at + 1] += 1
        cells[at + 2] += duration_s
