"""What callers can notice of a version, and how that differs between two versions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from converters.report import TaskReport
from engines.signature import InputSpec, OutputSpec, Range


class Interface(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stored with a version, so that it can be compared without being loaded. Fields are only ever added."""

    inputs: tuple[InputSpec, ...]
    """With the ranges that a request may have."""
    outputs: tuple[OutputSpec, ...]
    engine_dims: dict[str, tuple[Range, ...]] = {}
    """The ranges that each input's engine is built for, which are narrower where they are a guess."""
    max_batch_size: int = 1
    max_request_rows: int = 1
    precision: str | None = None
    unbatched_reason: str | None = None
    unpadded_reason: str | None = None
    labels: dict[str, str] = {}
    """A digest of the names of the classes, for each output that has them."""
    task: TaskReport | None = None
    embedder: str | None = None
    """A digest of the model's files, where it embeds."""
    hub_id: str | None = None


class Change(NamedTuple):
    text: str
    breaks_every_request: bool = False
    """Whether no request can be valid for both versions."""


def changes(old: Interface, new: Interface) -> list[Change]:
    """Returns what callers of `old` would lose, or find altered, in `new`. A wider limit is no change."""
    if old == new:
        return []
    inputs = list(_input_changes(old, new))
    if old.task and new.task:  # Requests of text or images name no tensor.
        inputs = [Change(change.text) for change in inputs]
    return [*_task_changes(old, new), *inputs, *_output_changes(old, new), *_serving_changes(old, new)]


def _task_changes(old: Interface, new: Interface) -> Iterator[Change]:
    if (was := old.task) is None:
        return
    if (now := new.task) is None or (now.kind, now.takes) != (was.kind, was.takes):
        successor = f"{now.kind} {now.takes}" if now else "tensors alone"
        yield Change(f"The task changes from {was.kind} {was.takes} to {successor}.", True)
        return
    for name in TaskReport.__struct_fields__:
        if (before := getattr(was, name)) != (after := getattr(now, name)):
            yield Change(f"The task's {name!r} changes from {before!r} to {after!r}.")
    if old.hub_id and old.hub_id != new.hub_id:
        yield Change(f"The hub id {old.hub_id!r} may no longer name the model; set `hub_id` to keep it.")
    if old.embedder != new.embedder:
        yield Change("The model's files differ, so its embeddings may not be comparable with stored ones.")


def _input_changes(old: Interface, new: Interface) -> Iterator[Change]:
    before, after = ({spec.name: spec for spec in each.inputs} for each in (old, new))
    for name, spec in before.items():
        if name not in after:
            yield Change(f"Input {name!r} is gone.", not spec.is_optional)
    for name, spec in after.items():
        was = before.get(name)
        if was is None and not spec.is_optional:
            yield Change(f"Input {name!r} is new, and required.", True)
        elif was is not None:
            if was.is_optional and not spec.is_optional:
                yield Change(f"Input {name!r} is no longer optional.")
            if was.datatype != spec.datatype:
                text = f"Input {name!r} changes from {was.datatype} to {spec.datatype}."
                yield Change(text, not (was.is_optional and spec.is_optional))
            yield from _shape_changes(old, new, was, spec)
            yield from _value_changes(was, spec)


def _shape_changes(old: Interface, new: Interface, was: InputSpec, now: InputSpec) -> Iterator[Change]:
    name, rows = now.name, _row_limits(old, new)
    if len(was.dims) != len(now.dims) or any(map(_are_disjoint, was.dims, now.dims)):
        text = f"Input {name!r} changes shape from {was.describe()} to {now.describe()}."
        yield Change(text, not (was.is_optional and now.is_optional))
    elif _narrows(was.dims, now.dims, rows):
        yield Change(f"Input {name!r} narrows from {was.describe()} to {now.describe()}.")
    elif _narrows(built := old.engine_dims.get(name, ()), builds := new.engine_dims.get(name, ()), rows):
        yield Change(
            f"The engine for input {name!r} narrows from {_describe(built)} to {_describe(builds)}, so a "
            "request outside that is slower until the engine has grown."
        )


def _value_changes(was: InputSpec, now: InputSpec) -> Iterator[Change]:
    if now.values and now.has_value_range:
        if not (was.values and was.has_value_range):
            yield Change(f"The values of input {now.name!r} are now limited to {_describe(now.values)}.")
        elif _narrows(was.values, now.values):
            yield Change(
                f"The values of input {now.name!r} narrow from {_describe(was.values)} to "
                f"{_describe(now.values)}."
            )
    if was.table_size and now.table_size and now.table_size < was.table_size:
        yield Change(
            f"The table that input {now.name!r} indexes shrinks from {was.table_size} entries to "
            f"{now.table_size}."
        )


def _output_changes(old: Interface, new: Interface) -> Iterator[Change]:
    before, after = ({spec.name: spec for spec in each.outputs} for each in (old, new))
    yield from (Change(f"Output {name!r} is gone.") for name in before if name not in after)
    for name, spec in after.items():
        if (was := before.get(name)) is None:
            yield Change(f"Output {name!r} is new.")
            continue
        if was.datatype != spec.datatype:
            yield Change(f"Output {name!r} changes from {was.datatype} to {spec.datatype}.")
        if was.shape != spec.shape:
            yield Change(f"Output {name!r} changes shape from {list(was.shape)} to {list(spec.shape)}.")
        if name in old.labels and new.labels.get(name) != old.labels[name]:
            yield Change(f"Output {name!r} {'has other' if name in new.labels else 'loses its'} labels.")
    if before.keys() == after.keys() and list(before) != list(after):
        yield Change(f"The order of the outputs changes from {list(before)} to {list(after)}.")


def _serving_changes(old: Interface, new: Interface) -> Iterator[Change]:
    batches, requests = _row_limits(old, new)
    if new.max_batch_size < old.max_batch_size:
        yield Change(f"The batch size drops from {old.max_batch_size} to {new.max_batch_size}.")
    if new.max_request_rows < old.max_request_rows and requests != batches:
        yield Change(
            f"The rows that one request may have (max_request_rows) drop from {old.max_request_rows} to "
            f"{new.max_request_rows}."
        )
    if old.precision and new.precision and old.precision != new.precision:
        yield Change(f"The precision changes from {old.precision} to {new.precision}.")
    if new.unbatched_reason and not old.unbatched_reason:
        yield Change(f"Batching is lost, so requests run one by one: {new.unbatched_reason}.")
    elif new.unpadded_reason and not (old.unpadded_reason or old.unbatched_reason):
        yield Change(f"Padding is lost, so only equal lengths share a batch: {new.unpadded_reason}.")


def _row_limits(old: Interface, new: Interface) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the old and the new limit on a batch's rows, and then those on a request's."""
    return (old.max_batch_size, new.max_batch_size), (old.max_request_rows, new.max_request_rows)


def _narrows(old: Sequence[Range], new: Sequence[Range], rows: Sequence[tuple[int, int]] = ()) -> bool:
    """Whether any range is narrower. A first axis that follows `rows` is left to the sentence on rows."""
    for axis, (was, now) in enumerate(zip(old, new, strict=False)):
        follows_rows = axis == 0 and (was.max, now.max) in rows
        if now.min > was.min or (now.max < was.max and not follows_rows):
            return True
    return False


def _are_disjoint(one: Range, other: Range) -> bool:
    return one.max < other.min or other.max < one.min


def _describe(ranges: Sequence[Range]) -> str:
    return f"[{', '.join(map(str, ranges))}]"
