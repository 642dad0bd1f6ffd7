"""How a request gets a model, and keeps it loaded until the request is answered."""

import math
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import NamedTuple, Protocol, Self

from engines.tasks.task import Task
from service.inference.model import Model
from service.telemetry.counts import Counts


class VersionId(NamedTuple):
    """A model's name and one of its version numbers."""

    name: str
    version: int


class Member(NamedTuple):
    """A model as an ensemble names it. With no number, that is its default version."""

    name: str
    version: int | None

    def __str__(self) -> str:
        return repr(self.name) + ("" if self.version is None else f" version {self.version}")


class ServedVersion:
    """A loaded version as requests see it. Used on the event loop."""

    def __init__(
        self,
        version_id: VersionId,
        model: Model,
        labels: Mapping[str, Sequence[str]],
        counts: Counts,
        task: Task | None = None,
    ) -> None:
        self.id, self.model, self.labels, self.counts = version_id, model, labels, counts
        self.task = task
        """Set where the version takes text or images too."""
        self.open_leases = 0
        self.leased_at = -math.inf

    def lease(self) -> "Lease":
        self.open_leases += 1
        self.leased_at = perf_counter()
        return Lease(self)

    def end_lease(self) -> None:
        self.open_leases -= 1


class Lease:
    """Keeps a version loaded until `end` is called, or the `with` block ends."""

    __slots__ = ("version",)

    def __init__(self, version: ServedVersion) -> None:
        self.version = version

    def end(self) -> None:
        self.version.end_lease()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class Leases(Protocol):
    """Finds the version that answers for a name and a number. With no number, that is the default version."""

    def find(self, name: str, version: int | None) -> ServedVersion | None:
        """Returns the version if it is loaded. Lease it before the next `await`, or it may be unloaded."""

    def choose(self, name: str, version: int | None) -> ServedVersion | None:
        """Like `find`, but gives the canary its share. Call this once for each request that is to be run."""

    def confirm(self, chosen: ServedVersion, version: int | None) -> ServedVersion | None:
        """Returns what `choose` gave before an `await`, or the version that has taken its place since."""

    def put_back(self, chosen: ServedVersion, version: int | None) -> None:
        """Undoes `choose`, for a request that starts over and so will choose again."""

    async def lease(self, name: str, version: int | None) -> Lease:
        """Loads the version if need be. Raises NotFoundError or UnavailableError if it cannot serve."""
