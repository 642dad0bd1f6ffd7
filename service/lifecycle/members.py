"""Keeps ensembles and their members in step: what an ensemble waits for, and what a member may not change."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from converters.errors import ConversionError
from engines.errors import HostError, TrtserveError
from engines.signature import Signature
from service.errors import NotFoundError, UnavailableError
from service.inference.ensemble import MAX_NESTING
from service.inference.leases import Leases, Member
from service.inference.python_model import PythonModel
from service.lifecycle import policy
from service.lifecycle.loaded import LoadedVersion
from service.lifecycle.status import ModelStatus
from service.store.records import ModelConfig, VersionRecord
from service.store.snapshot import StoredModel
from service.triton.ensemble import first_mismatch, members_of, mismatches

_TOGETHER = "To change both, name the member's model_version in the ensemble, or unload the ensemble first"


class Models(Leases, Protocol):
    """The part of the manager that this needs."""

    def status(self, name: str) -> ModelStatus: ...

    async def refresh(self, name: str) -> ModelStatus: ...

    async def next_change(self, name: str) -> None: ...


class Members:
    """Knows which of this process's ensembles call which models. Used on the event loop."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._ensembles: dict[str, Sequence[VersionRecord]] = {}
        self._callers = defaultdict[str, set[str]](set)
        """The names of the ensembles that call each model."""

    def note(self, name: str, ensembles: Sequence[VersionRecord]) -> set[str]:
        """Takes a model's versions that are ensembles. Returns the members that are now named by other numbers."""
        before = _called_by(self._ensembles.pop(name, ()))
        if ensembles:
            self._ensembles[name] = ensembles
        after = _called_by(ensembles)
        for member in before:
            self._callers[member.name].discard(name)
        for member in after:
            self._callers[member.name].add(name)
        return {member.name for member in before ^ after if member.version is not None}

    def ensembles_of(self, name: str) -> list[VersionRecord]:
        """Returns the ensembles, loaded or on their way, that call a model."""
        callers = sorted(self._callers.get(name, ()))
        records = (record for caller in callers for record in self._ensembles[caller])
        return [record for record in records if any(each.name == name for each in members_of(record.config))]

    def numbers_named(self, name: str) -> set[int]:
        members = _called_by(self.ensembles_of(name))
        return {each.version for each in members if each.name == name and each.version is not None}

    async def wait_and_check(self, name: str, config: ModelConfig) -> None:
        """Waits for an ensemble's members to load, nested ones too. Raises if one cannot, or does not fit."""
        reached: dict[Member, ModelConfig | None] = {}
        await self._check_nesting([name], config, reached)
        signatures = {member: await self._signature(member) for member in reached}
        if mismatch := _first_mismatch_within(config, reached, signatures):
            raise ConversionError(mismatch)
        for member in (each for each in reached if each.version is None):
            canary = self._models.status(member.name).canary
            with_canary = canary and signatures | {member: canary.served.model.signature}
            if with_canary and (mismatch := _first_mismatch_within(config, reached, with_canary)):
                raise ConversionError(
                    f"it does not fit the canary of {member}: {mismatch}. End the canary first"
                )

    async def check_new(self, loaded: LoadedVersion) -> None:
        """Checks a new version that would replace another. At a model's first load, its ensembles are checked."""
        stored = self._models.status(loaded.record.name).stored
        if (default := policy.default_version(stored)) is not None:
            number = loaded.record.version
            is_default = stored.pinned is None and number >= default.version and number not in stored.staged
            self.check_fits(loaded, is_default=is_default)

    def check_fits(self, loaded: LoadedVersion, *, is_default: bool, as_number: int | None = None) -> None:
        """Raises if a version would break an ensemble that serves. It may answer `as_number` in place of its own."""
        name, number = loaded.served.id
        places = {Member(name, as_number or number), *[Member(name, None)] * is_default}
        for ensemble in self._serving_callers(name):
            assert ensemble.config is not None
            signatures = self._loaded(ensemble.config) | dict.fromkeys(places, loaded.served.model.signature)
            for mismatch in mismatches(ensemble.config, signatures):
                if not places.isdisjoint(mismatch.members):
                    raise ConversionError(
                        f"it would break the ensemble {ensemble.name!r}: {mismatch.text}. {_TOGETHER}"
                    )

    def check_kept(self, name: str, numbers: Collection[int]) -> None:
        """Raises if a model with only these versions would lack one that an ensemble calls now."""
        for ensemble in self._serving_callers(name):
            for member in members_of(ensemble.config):
                if (
                    member.name == name
                    and member.version not in (None, *numbers)
                    and self._models.find(*member)
                ):
                    raise ConversionError(
                        f"the ensemble {ensemble.name!r} calls model {member}, which would be gone; keep it in "
                        "version_policy, or change the ensemble first"
                    )

    def fault(self, name: str, version: int | None, depth: int = 1) -> str | None:
        """Returns why requests would fail now: an ensemble lacks a member, or a Python model has no instance."""
        if (served := self._models.find(name, version)) and isinstance(served.model, PythonModel):
            return served.model.fault
        record = _answering(self._models.status(name).stored, version)
        if record is None or record.config is None or record.kind != "ensemble":
            return None
        if depth > MAX_NESTING:
            return "it is in a cycle of ensembles"
        for member in members_of(record.config):
            try:
                if self._models.find(*member) is None:
                    policy.version_for_request(self._models.status(member.name).stored, member.version)
            except TrtserveError as error:
                return _cannot_serve(member, error)
            if inner := self.fault(*member, depth + 1):
                return _cannot_serve(member, inner)
        return first_mismatch(record.config, self._loaded(record.config))

    def _serving_callers(self, name: str) -> list[VersionRecord]:
        """An ensemble that was loaded only because a request named its number holds no member back."""
        models = [self._models.status(each.name).stored for each in self.ensembles_of(name)]
        unnumbered = (*map(policy.default_version, models), *map(policy.canary_version, models))
        named = (each for each in self.ensembles_of(name) if each.version in self.numbers_named(each.name))
        return [
            record for record in (*unnumbered, *named) if record is not None and record.kind == "ensemble"
        ]

    def _loaded(self, config: ModelConfig) -> dict[Member, Signature]:
        found = ((member, self._models.find(*member)) for member in members_of(config))
        return {member: served.model.signature for member, served in found if served is not None}

    async def _check_nesting(
        self, path: list[str], config: ModelConfig | None, reached: dict[Member, ModelConfig | None]
    ) -> None:
        """Adds every member below an ensemble to `reached`, with its config."""
        for member in members_of(config):
            chain = " -> ".join(map(repr, [*path, member.name]))
            if member.name in path:
                raise ConversionError(f"the ensembles call each other in a cycle, {chain}; remove one step")
            if len(path) > MAX_NESTING:
                raise ConversionError(f"ensembles nest over {MAX_NESTING} deep, {chain}; merge some")
            if member not in reached:
                record = _answering((await self._models.refresh(member.name)).stored, member.version)
                reached[member] = record.config if record else None
                await self._check_nesting([*path, member.name], reached[member], reached)

    async def _signature(self, member: Member) -> Signature:
        while True:
            try:
                with await self._models.lease(*member) as lease:
                    return lease.version.model.signature
            except NotFoundError as error:
                raise ConversionError(_cannot_serve(member, error)) from None
            except UnavailableError as error:
                status = self._models.status(member.name)
                record = _answering(status.stored, member.version)
                if record is None or status.stored.damage:
                    raise ConversionError(_cannot_serve(member, error)) from None
                if failure := status.failure(record):  # The member is tried again, and so is its ensemble.
                    raise HostError(_cannot_serve(member, failure.message)) from None
                if self._models.find(*member) is None:
                    await self._models.next_change(member.name)


def _first_mismatch_within(
    config: ModelConfig, reached: Mapping[Member, ModelConfig | None], signatures: Mapping[Member, Signature]
) -> str | None:
    """Says why the members do not fit an ensemble, or do not fit one that is nested in it."""
    if mismatch := first_mismatch(config, signatures):
        return mismatch
    for member, inner in reached.items():
        if inner and inner.steps and (mismatch := first_mismatch(inner, signatures)):
            return _cannot_serve(member, mismatch)
    return None


def _answering(stored: StoredModel, version: int | None) -> VersionRecord | None:
    """Returns the version that answers for a number, or that would if it were ready."""
    if version is not None:
        return stored.versions.get(stored.record.renumbered.get(version, version))
    if not stored.versions:
        return None
    return policy.default_version(stored) or stored.versions[policy.awaited_number(stored)]


def _called_by(ensembles: Sequence[VersionRecord]) -> set[Member]:
    return {member for record in ensembles for member in members_of(record.config)}


def _cannot_serve(member: Member, reason: object) -> str:
    return f"its member {member} cannot serve: {reason}"
