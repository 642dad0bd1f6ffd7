"""Decides, for one model, which versions are wanted and which answer requests. These are pure functions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from service.errors import NotFoundError, UnavailableError
from service.store.records import VersionKey, VersionRecord
from service.store.snapshot import StoredModel

MAX_SPARES = 2
"""How many versions of a model stay loaded, beside the default, after requests named them by number."""


@dataclass(frozen=True)
class InProcess:
    """What this process has of one model."""

    serving: VersionKey | None = None
    """The version that answers requests which name no number."""
    loaded: Collection[VersionKey] = ()
    failed: Collection[VersionKey] = ()
    """Versions whose last load failed."""
    held: Collection[VersionKey] = ()
    """Versions that a caller is waiting for, as a rollback does before it is recorded."""
    spares: Mapping[VersionKey, float] = field(default_factory=dict)
    """Versions that requests have named by number, each with the time of its last request."""
    named: Collection[int] = ()
    """The numbers by which ensembles call the model."""
    canary: VersionKey | None = None
    """The version that answers a share of the requests which name no number."""


@dataclass(frozen=True)
class Decision:
    serving: VersionKey | None
    """The loaded version that is to answer requests which name no number."""
    wanted: set[VersionKey]
    """The versions to build, to load, or to keep loaded. All others are to be unloaded."""
    canary: VersionKey | None = None
    """The loaded version that is to answer the canary's share of those requests."""


def default_version(stored: StoredModel) -> VersionRecord | None:
    """Returns the version that should answer requests which name no number, if there is one."""
    if stored.damage is not None or stored.is_unloaded:
        return None
    record = stored.chosen  # No other version stands in for a pinned one, even if that is damaged.
    if stored.is_mounted and stored.versions:  # As in Triton, no older version stands in for the highest.
        record = stored.versions[max(stored.versions)]
    return record if record is not None and record.state == "ready" else None


def canary_version(stored: StoredModel) -> VersionRecord | None:
    """Returns the version that should answer a share of the requests which name no number, if there is one."""
    if stored.canary is None or default_version(stored) is None:
        return None
    return stored.versions[stored.canary.version]


def decide(stored: StoredModel, present: InProcess) -> Decision:
    """Returns what should serve now, and what should be loaded."""
    default = default_version(stored)
    if default is not None and default.key in present.loaded:
        serving: VersionKey | None = default.key
    else:
        serving = present.serving if _may_go_on_serving(stored, present, default) else None

    wanted = {record.key for record in stored.versions.values() if record.state == "queued"}
    wanted.update(present.held)
    wanted.update(key for key in (serving, default.key if default else None) if key is not None)
    wanted.update(record.key for number in present.named if (record := answering_version(stored, number)))
    canary, tried = None, canary_version(stored)
    # The canary loads only once its default serves, so it never takes the memory that the default needs.
    if tried and default and serving and serving.version == default.version:
        canary = _loaded_canary(tried, present)
        wanted.update(key for key in (tried.key, canary) if key is not None)
    # A swap unloads the spares. A model's first load does not, since its spares may be loading beside it.
    is_swap = present.serving is not None and serving != present.serving
    if not (is_swap or stored.is_unloaded or stored.damage):
        spares = [key for key in present.spares if key not in (serving, canary) and is_ready(stored, key)]
        wanted.update(sorted(spares, key=present.spares.__getitem__)[-MAX_SPARES:])
    return Decision(serving, wanted, canary)


def _loaded_canary(record: VersionRecord, present: InProcess) -> VersionKey | None:
    """Returns the canary's plan if it is loaded. Its narrower plan goes on answering until a wider one is."""
    if record.key in present.loaded:
        return record.key
    is_same = present.canary is not None and present.canary.without_growth() == record.key.without_growth()
    return present.canary if is_same else None


def _may_go_on_serving(stored: StoredModel, present: InProcess, default: VersionRecord | None) -> bool:
    """Whether the version that serves now may do so until its replacement has loaded."""
    serving = present.serving
    if serving is None or not stored.versions or stored.is_unloaded:
        return False
    if serving.version in stored.damaged_versions:  # It is reported as failed.
        return False
    if stored.damage is not None:  # The pin is unknown, so nothing changes.
        return is_ready(stored, serving)
    if stored.is_mounted:  # What replaces it may not fit this process's GPU.
        return True
    is_deleted = serving.version not in stored.versions
    return default is not None and not (is_deleted and default.key in present.failed)


def is_ready(stored: StoredModel, key: VersionKey) -> bool:
    record = stored.versions.get(key.version)
    return record is not None and record.key == key and record.state == "ready"


def answering_version(stored: StoredModel, asked: int) -> VersionRecord | None:
    """Returns the ready version that answers requests for a number, if there is one."""
    if stored.damage is not None or stored.is_unloaded:
        return None
    record = stored.versions.get(stored.record.renumbered.get(asked, asked))
    return record if record is not None and record.state == "ready" else None


def callable_numbers(stored: StoredModel) -> dict[int, VersionRecord]:
    """Returns each number that a request can name, lowest first, with the version that answers it."""
    if stored.damage is not None or stored.is_unloaded:
        return {}
    renumbered = stored.record.renumbered
    found = ((n, stored.versions.get(renumbered.get(n, n))) for n in sorted({*stored.versions, *renumbered}))
    return {number: record for number, record in found if record is not None and record.state == "ready"}


def routes(
    stored: StoredModel, serving: VersionKey | None, loaded: Collection[VersionKey]
) -> dict[int | None, VersionKey]:
    """Returns the loaded version that answers each number. None stands for a request with no number."""
    found: dict[int | None, VersionKey] = {} if serving is None else {None: serving}
    for number, record in callable_numbers(stored).items():
        if record.key in loaded:
            found[number] = record.key
        elif serving is not None and serving.without_growth() == record.key.without_growth():
            found[number] = serving  # The same version, until its wider plan has loaded here.
    return found


def version_for_request(stored: StoredModel, asked: int | None) -> VersionRecord:
    """Returns the ready version that should answer a request, or raises the error that the request gets."""
    record = default_version(stored) if asked is None else answering_version(stored, asked)
    if record is not None:
        return record
    name = stored.name
    if stored.damage is not None:
        raise UnavailableError(f"model {name!r} is damaged, and cannot serve; /admin/models/{name} says why")
    stored.check_exists()
    if stored.is_unloaded:
        raise NotFoundError(
            f"model {name!r} has no available versions: it is unloaded. POST /v2/repository/models/{name}/load "
            "serves it again"
        )
    if asked is None and (staged := _only_staged(stored)):
        raise NotFoundError(
            f"model {name!r} has no available versions here: version {staged} is staged. Call it by its number, "
            f"or make it the default with `trtserve promote {name} {staged}`"
        )
    number = awaited_number(stored) if asked is None else stored.record.renumbered.get(asked, asked)
    if asked is not None and asked != number and number not in stored.versions:
        raise NotFoundError(
            f"version {asked} of model {name!r} is not found: {why_not_callable(stored, asked)}"
        )
    if stored.version(number).state == "queued":
        raise UnavailableError(f"model {name!r} is still building version {number}; try again shortly")
    fault = "is damaged" if number in stored.damaged_versions else "failed to build"
    raise NotFoundError(
        f"model {name!r} has no available versions here: version {number} {fault}. /admin/models/{name} says why"
    )


def _only_staged(stored: StoredModel) -> int | None:
    """Returns the newest staged version of a model in which no other is ready, or on its way to that."""
    if stored.pinned is not None or any(record.state != "failed" for record in stored.released.values()):
        return None
    return max(
        (number for number in stored.staged if stored.versions[number].state != "failed"), default=None
    )


def why_not_callable(stored: StoredModel, asked: int) -> str:
    """Explains a number whose requests go to a version that has been deleted."""
    return (
        f"the last load of file:{asked}/ became version {stored.record.renumbered[asked]}, which is "
        f"gone; name no version, or load file:{asked}/ again"
    )


def awaited_number(stored: StoredModel) -> int:
    """Returns the version that would be the default if it were ready, or the newest if all are staged."""
    if stored.pinned is not None:
        return stored.pinned
    queued = [number for number, record in stored.released.items() if record.state == "queued"]
    return max(queued if queued and not stored.is_mounted else stored.released or stored.versions)


def is_damaged(stored: StoredModel) -> bool:
    """Whether damage leaves it unknown which version should serve, or keeps that version from serving."""
    if stored.damage is not None:
        return True
    if stored.is_unloaded or not (damaged := stored.damaged_versions - stored.staged):
        return False
    if stored.pinned is not None:
        return stored.pinned in damaged
    default = default_version(stored)
    return default is None or max(damaged) > default.version


def is_expected_to_serve(stored: StoredModel) -> bool:
    """Whether strict readiness waits for this model. It does not wait for an upload that never built."""
    return not stored.is_unloaded and (stored.is_mounted or default_version(stored) is not None)
