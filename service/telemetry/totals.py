"""The counts of all of a server's workers, added up."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import add

import numpy as np

from service.telemetry import counts
from service.telemetry.ledger import KEPT_S, Ledger


@dataclass
class VersionTotals:
    cells: list[float] = field(default_factory=lambda: [0.0] * counts.BY_SIZE.start)
    runs_by_size: Counter[int] = field(default_factory=Counter)
    seconds_by_size: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    fine_latencies: np.ndarray = field(default_factory=lambda: np.zeros(len(counts.FINE_BOUNDS_S) + 1))

    @property
    def successes(self) -> int:
        return int(sum(self.cells[counts.LATENCIES]))

    @property
    def executions(self) -> int:
        return int(sum(self.cells[counts.BATCHES]))

    @property
    def success_s(self) -> float:
        return sum(self.cells[counts.INPUT_S : counts.OUTPUT_S + 1])

    @property
    def is_listed(self) -> bool:
        """Whether the version is loaded, or was until lately."""
        return bool(self.cells[counts.LOADED]) or self.cells[counts.UNLOADED_AT] > time.time() - KEPT_S

    def latency_counts(self) -> list[tuple[float, int]]:
        """Returns each latency in seconds, to within 1%, with the number of requests that took so long."""
        first_middle_s = counts.FINE_BOUNDS_S[0] / counts.FINE_STEP**0.5
        buckets = np.flatnonzero(self.fine_latencies)
        middles_s = (first_middle_s * counts.FINE_STEP**buckets).round(8)
        return list(zip(middles_s.tolist(), self.fine_latencies[buckets].astype(int).tolist(), strict=True))

    def include(self, row: counts.Cells) -> None:
        self.fine_latencies += np.asarray(row[counts.FINE_LATENCIES])
        cells = list(row[: counts.FINE_LATENCIES.start])
        before, self.cells = self.cells, list(map(add, self.cells, cells))
        for at in (counts.LAST_AT, counts.UNLOADED_AT):
            self.cells[at] = max(before[at], cells[at])
        for at in range(counts.BY_SIZE.start, counts.BY_SIZE.stop, 3):
            if rows := int(cells[at]):
                self.runs_by_size[rows] += int(cells[at + 1])
                self.seconds_by_size[rows] += cells[at + 2]


def own_totals(ledgers: Sequence[Ledger]) -> list[float]:
    """Returns the sum of the processes' own rows."""
    return [sum(column) for column in zip(*(ledger.own for ledger in ledgers), strict=True)]


def version_totals(
    ledgers: Sequence[Ledger], name: str | None = None
) -> dict[tuple[str, int], VersionTotals]:
    """Returns the sums for every version that has been loaded, or for one model's. Slow with many versions."""
    totals = defaultdict[tuple[str, int], VersionTotals](VersionTotals)
    for ledger in ledgers:
        for key, cells in ledger.rows():
            if name in (None, key[0]):
                totals[key].include(cells)
    return dict(sorted(totals.items()))
