"""The Model that calls other models: each step runs as soon as its inputs exist, in its member's own batches."""

import asyncio
import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from time import perf_counter
from typing import TypeAlias

from engines.errors import TrtserveError
from engines.signature import Signature
from service.errors import ModelError, NotFoundError, UnavailableError
from service.inference.calls import call
from service.inference.leases import Lease, Leases, Member, ServedVersion
from service.inference.model import Done, Handle
from service.inference.request import InferRequest, InferResult, expired
from service.inference.reshaped import Reshapes
from service.inference.steps import Step, adapted, route_to
from service.telemetry.counts import Counts

MAX_NESTING = 16
_MAX_CACHED_ROUTES = 64
_MAX_CACHED_FITS = 8

Versions: TypeAlias = Mapping[Member, ServedVersion]


class EnsembleModel:
    """A request resolves every member once, those of nested ensembles too, and leases them all until it ends."""

    def __init__(
        self,
        name: str,
        steps: Sequence[Step],
        own: Signature,
        wire: Signature,
        reshapes: Reshapes,
        leases: Leases,
        counts: Counts,
        max_requests: int,
        first_mismatch: Callable[[Mapping[Member, Signature]], str | None],
    ) -> None:
        """`own` has the shapes that the steps see, and `wire` those that callers see."""
        self.name, self.own, self.signature, self.counts = name, own, wire, counts
        self.members = tuple(dict.fromkeys(step.member for step in steps))
        self.route_to = lru_cache(_MAX_CACHED_ROUTES)(partial(route_to, steps=steps))
        self._reshapes, self._leases, self._max_requests = reshapes, leases, max_requests
        self._runs: set[_Run] = set()
        self._abandoned_because: str | None = None
        self._first_mismatch = first_mismatch
        self._fitting = deque[list[Signature]](maxlen=_MAX_CACHED_FITS)
        """The members' signatures that lately fitted the steps. With a canary, requests differ in these."""

    @property
    def waiting(self) -> int:
        return sum(run.is_waiting for run in self._runs)

    def check_room(self, size_bytes: int) -> None:
        if len(self._runs) >= self._max_requests:
            raise UnavailableError(
                f"{len(self._runs)} requests are in the ensemble already; send this one again later, or raise "
                "--max-queue"
            )

    def submit(self, request: InferRequest, done: Done, versions: Versions | None = None) -> Handle | None:
        """`versions` comes from an outer ensemble, which holds their leases."""
        if self._abandoned_because is not None:
            raise UnavailableError(self._abandoned_because)
        self.check_room(0)
        found: dict[Member, ServedVersion] = {}
        missing = self._resolve(found, depth=1) if versions is None else None
        run = _Run(self, *self._reshapes.around(request, done), self._runs)
        if versions is not None:
            run.start(versions, [])
        elif missing is None:
            run.start(found, [served.lease() for served in found.values()])
        else:
            run.wait_for(asyncio.create_task(self._load_then_start(run, missing, request)))
        return run if run in self._runs else None

    def abandon(self, reason: str) -> None:
        self._abandoned_because = reason
        for run in list(self._runs):
            run.end(UnavailableError(reason))

    def mismatch(self, versions: Versions) -> str | None:
        """Says why these versions do not fit the steps, as the one that follows a deleted version may not."""
        signatures = [versions[member].model.signature for member in self.members]
        if signatures not in self._fitting:
            if text := self._first_mismatch(dict(zip(self.members, signatures, strict=True))):
                return text
            self._fitting.appendleft(signatures)
        return None

    def _resolve(self, found: dict[Member, ServedVersion], depth: int) -> Member | None:
        """Adds the version that answers for each member now. Returns the first member that is not loaded."""
        if depth > MAX_NESTING:
            raise ModelError(
                f"ensemble {self.name!r} is in a cycle, or over {MAX_NESTING} deep; load a flatter one"
            )
        for member in self.members:
            if member in found:
                continue
            if (served := self._leases.choose(*member)) is None:
                return member
            if isinstance(served.model, EnsembleModel) and (
                missing := served.model._resolve(found, depth + 1)
            ):
                return missing
            found[member] = served
        return None

    async def _load_then_start(self, run: "_Run", missing: Member | None, request: InferRequest) -> None:
        found: dict[Member, ServedVersion] = {}
        try:
            async with asyncio.timeout(min(request.deadline - perf_counter(), 86_400)):
                while missing is not None:
                    with await self._leases.lease(*missing):
                        earlier, missing = missing, self._resolve(found := {}, depth=1)
                    if missing == earlier:
                        raise UnavailableError("it is being replaced; try again shortly")
        except TimeoutError:
            run.end(expired(request.timeout_s))
        except Exception as error:
            run.end(_in_step(error, self.name, missing))
        else:
            run.start(found, [served.lease() for served in found.values()])


class _Run:
    """One request on its way through an ensemble. It is that request's handle."""

    def __init__(self, ensemble: EnsembleModel, request: InferRequest, done: Done, runs: set["_Run"]) -> None:
        """The run is in `runs` until it ends."""
        self._ensemble, self._request, self._done, self._runs = ensemble, request, done, runs
        self._route = ensemble.route_to(frozenset(request.outputs))
        self._tensors = dict(request.inputs)
        self._has_rows = dict.fromkeys(request.inputs, ensemble.own.batching)
        self._labels: dict[str, Sequence[str]] = {}
        self._awaited = dict(self._route.awaited)
        self._ready = deque(step for step, count in self._awaited.items() if not count)
        self._running: dict[Step, Handle | None] = {}
        self._leases: Sequence[Lease] = ()
        self._loading: asyncio.Task[None] | None = None
        self._is_advancing = self._is_out_of_range = False
        self._arrived_at = perf_counter()
        runs.add(self)

    @property
    def is_waiting(self) -> bool:
        return self._loading is not None

    def wait_for(self, loading: asyncio.Task[None]) -> None:
        self._loading = loading

    def start(self, versions: Versions, leases: Sequence[Lease]) -> None:
        self._versions, self._leases, self._loading = versions, leases, None
        self._started_at = perf_counter()
        if mismatch := self._ensemble.mismatch(versions):
            self.end(NotFoundError(f"ensemble {self._ensemble.name!r} cannot serve: {mismatch}"))
        else:
            self._advance()

    def cancel(self) -> None:
        if self not in self._runs:
            return
        self._runs.remove(self)
        if self._loading is not None:
            self._loading.cancel()
        running, self._running, self._tensors = self._running, {}, {}
        for handle in filter(None, running.values()):
            handle.cancel()
        for lease in self._leases:
            lease.end()

    def end(self, outcome: InferResult | Exception) -> None:
        if self in self._runs:
            self.cancel()
            self._done(outcome)

    def _advance(self) -> None:
        """Starts every step that can start. A step that ends at once is followed up here, not by recursion."""
        if self._is_advancing:
            return
        self._is_advancing = True
        while self._ready and self in self._runs:
            self._call(self._ready.popleft())
        self._is_advancing = False
        if not self._running and self in self._runs:
            self.end(self._result())

    def _call(self, step: Step) -> None:
        served, whole = self._versions[step.member], self._request
        model = served.model
        specs, needs_rows = model.signature.input_by_name, model.signature.batching
        inputs = {}
        for name, tensor in step.inputs.items():
            if (array := self._tensors.get(tensor)) is not None:  # An optional input may be absent.
                shape = specs[name].shape if name in specs else ()
                inputs[name] = adapted(array, shape, has_rows=self._has_rows[tensor], needs_rows=needs_rows)
        request = InferRequest(
            inputs,
            step.outputs.keys(),
            whole.deadline,
            whole.timeout_s,
            whole.id,
            whole.parameters,
            whole.caller,
        )
        nested = partial(model.submit, versions=self._versions) if isinstance(model, EnsembleModel) else None
        self._running[step] = None
        try:
            handle = call(served, request, partial(self._take, step, needs_rows), nested)
        except Exception as error:
            return self.end(_in_step(error, self._ensemble.name, step.member))
        if step in self._running:
            self._running[step] = handle

    def _take(self, step: Step, has_rows: bool, outcome: InferResult | Exception) -> None:
        if self not in self._runs:
            return
        del self._running[step]
        if isinstance(outcome, InferResult) and (absent := step.outputs.keys() - outcome.outputs.keys()):
            outcome = ModelError(
                f"it gave no output {min(absent)!r}; return that, or drop it from output_map"
            )
        if isinstance(outcome, Exception):
            return self.end(_in_step(outcome, self._ensemble.name, step.member))
        self._is_out_of_range |= outcome.is_out_of_range
        own_labels = self._versions[step.member].labels
        for name, tensor in step.outputs.items():
            self._tensors[tensor], self._has_rows[tensor] = outcome.outputs[name], has_rows
            if labels := outcome.labels_of(name, own_labels):
                self._labels[tensor] = labels
            for reader in self._route.readers[tensor]:
                self._awaited[reader] -= 1
                if not self._awaited[reader]:
                    self._ready.append(reader)
        self._advance()

    def _result(self) -> InferResult:
        own, finished_at = self._ensemble.own, perf_counter()
        outputs = {
            name: adapted(
                self._tensors[name],
                own.output_by_name[name].shape,
                has_rows=self._has_rows[name],
                needs_rows=own.batching,
            )
            for name in self._request.outputs
        }
        rows = max(map(len, self._request.inputs.values()), default=1) if own.batching else 1
        counted_rows = rows if own.batching else own.count_rows(self._request.inputs)
        self._ensemble.counts.executed(counted_rows, rows, finished_at - self._started_at)
        times = (self._arrived_at, self._started_at, finished_at)
        return InferResult(outputs, rows, rows, *times, self._is_out_of_range, self._labels)


def _in_step(error: Exception, ensemble: str, member: Member | None) -> Exception:
    """Returns an error of the same kind that names the step. Other callers may share the original."""
    if not isinstance(error, TrtserveError):
        return error
    named = copy.copy(error)
    named.args = (f"in ensemble {ensemble!r}, model {member}: {error}",)
    return named
