"""The documents that say how a model and its versions stand."""

from collections import defaultdict
from typing import Any

import msgspec

from converters.job import PLAN_REVISION
from converters.target import Target
from service.lifecycle import policy
from service.lifecycle.grower import Grower
from service.lifecycle.members import Members
from service.lifecycle.status import ModelStatus
from service.store.interface import changes
from service.store.records import State, VersionRecord

_STATES: dict[str, State] = {"queued": "queued", "verifying": "verifying", "warming": "verifying"}
_NOT_PROVED = (
    "an earlier release built this engine; it is built again, and its rows proved, when it next loads"
)


def describe_model(status: ModelStatus, target: Target, grower: Grower, members: Members) -> dict[str, Any]:
    stored, numbers = status.stored, defaultdict[int, list[int]](list)
    for number, record in status.callable_numbers.items():
        numbers[record.version].append(number)
    canary, default = stored.canary, policy.default_version(stored)
    previous = (
        stored.newest_ready(below=stored.chosen.version) if stored.chosen and not stored.is_mounted else None
    )
    return {
        "name": stored.name,
        "serving": status.serving and status.serving.record.version,
        "default": default and default.version,
        "pinned": stored.pinned,
        "previous": previous and previous.version,
        "canary": canary and {"version": canary.version, "percent": canary.percent},
        "canary_error": status.canary_fault,
        "unloaded": stored.is_unloaded,
        "read_only": stored.is_mounted,
        "error": stored.damage,
        "callable_versions": list(status.callable_numbers),
        "versions": [
            _describe(status, each, target, grower, members, numbers[each.version])
            for each in stored.versions.values()
        ],
    }


def describe_version(
    status: ModelStatus, number: int, target: Target, grower: Grower, members: Members
) -> dict[str, Any]:
    record = status.stored.version(number)
    numbers = [asked for asked, answering in status.callable_numbers.items() if answering is record]
    return _describe(status, record, target, grower, members, numbers)


def _describe(
    status: ModelStatus,
    record: VersionRecord,
    target: Target,
    grower: Grower,
    members: Members,
    numbers: list[int],
) -> dict[str, Any]:
    state: State = record.state
    stage, fraction, error, failed_tries = None, float(record.state != "queued"), record.error, 0
    if failure := status.failure(record):  # It is tried again, so the version is not reported as failed.
        error, failed_tries = failure.message, failure.count
    elif record.state != "failed" and (progress := status.progress(record)):
        is_only_loading = not progress.is_new and progress.stage in ("queued", "warming")
        if not is_only_loading:
            stage, fraction = progress.stage, round(progress.fraction, 3)
            state = _STATES.get(stage, "building")
    record = _as_loaded_here(status, record)
    return {
        "name": record.name,
        "version": record.version,
        "state": state,
        "stage": stage,
        "progress": fraction,
        "error": error,
        "failed_tries": failed_tries,
        "serving": status.serving and status.serving.record.version,
        "staged": record.version in status.stored.staged,
        **_comparison(status, record),
        "answers_for": numbers,
        "kind": record.kind,
        "runs_on": _runs_on(record, target),
        "steps": msgspec.to_builtins(record.config.steps) if record.config else [],
        "fault": members.fault(record.name, numbers[0]) if numbers and record.kind == "ensemble" else None,
        "created": record.created,
        "files": record.files,
        "options": record.options,
        "inherited": msgspec.to_builtins(record.inherited),
        "growth": grower.describe(record),
        "engine": msgspec.to_builtins(record.engine),
        "verification": msgspec.to_builtins(record.verification),
    }


def _comparison(status: ModelStatus, record: VersionRecord) -> dict[str, Any]:
    if (interface := status.interface(record)) is None or (baseline := status.baseline(record)) is None:
        return {"warnings": [], "compared_with": None}
    number, before = baseline
    return {"warnings": [change.text for change in changes(before, interface)], "compared_with": number}


def _runs_on(record: VersionRecord, target: Target) -> str:
    if record.kind != "engine":
        return record.kind
    has_engine = record.engine is None or any(s.backend == "tensorrt" for s in record.engine.segments)
    return target.runs_on if has_engine and not record.is_for_cpu else "onnxruntime"


def _as_loaded_here(status: ModelStatus, record: VersionRecord) -> VersionRecord:
    """Returns the record with this host's report. The stored one may be from a host with another GPU."""
    if record.engine is None:
        return record
    if (loaded := status.loaded(record)) and (engine := loaded.engine):
        if record.engine.key == engine.key:
            engine = msgspec.structs.replace(engine, cache_hit=record.engine.cache_hit)
        return msgspec.structs.replace(record, engine=engine, verification=loaded.verification)
    if record.engine.revision < PLAN_REVISION:
        engine = msgspec.structs.replace(
            record.engine,
            batching=False,
            batching_reason=_NOT_PROVED,
            padding=False,
            padding_reason=_NOT_PROVED,
        )
        return msgspec.structs.replace(record, engine=engine)
    return record
