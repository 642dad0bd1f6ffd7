"""What a build process is asked to do."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from converters.recipe import DEFAULT_MAX_BATCH_SIZE, Recipe
from converters.source import Source
from converters.target import Target

CONVERTER_VERSION = 1
"""Raised whenever the same inputs would give another plan, so that older entries are not reused."""
IMPORTER_VERSION = 1
"""Like CONVERTER_VERSION, for Caffe and Caffe2 models alone."""
TASK_VERSION = 1
"""Like CONVERTER_VERSION, for the models that come with Hugging Face files."""
PLAN_REVISION = 2
"""Raised when a plan that an earlier release cached may be wrong. Such a plan is replaced under its own key.

Revision 1 shared batches without a proof, lowered the precision of ids, left activations uncounted, and
assumed that an unknown operator's work follows its shapes.
"""

_TRIAL_SHARE = 16
"""Verification runs two rows on two runtimes, beside the weights and the builder."""


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def with_input_shapes(source: Source, recipe: Recipe) -> tuple[Source, Recipe]:
    """Hands `shape` to a legacy model's import. A plain shape only completes the model, so its batch stays open."""
    if not source.is_legacy or not (shapes := recipe.ranges("shape")):
        return source, recipe
    sizes = {
        name: tuple(r.min if r.min == r.max else None for r in ranges) for name, ranges in shapes.items()
    }
    ranged = tuple(text for text, name in zip(recipe.shape, shapes, strict=True) if None in sizes[name])
    changes: dict[str, object] = {"shape": ranged}
    if not (ranged or recipe.dim or recipe.max_batch_size):
        changes["max_batch_size"] = max(DEFAULT_MAX_BATCH_SIZE, *(r[0].max for r in shapes.values()))
    return replace(source, input_shapes={**source.input_shapes, **sizes}), recipe.model_copy(update=changes)


class Growth(msgspec.Struct, frozen=True, omit_defaults=True):
    """Bounds that the guessed ranges should widen to cover. A bound on any other range is ignored."""

    dims: dict[str, dict[int, tuple[int, int]]] = {}
    """The least and the greatest size, by input and axis."""
    values: dict[str, list[tuple[int, int]]] = {}
    """The least and the greatest value of each element, by shape input."""


@dataclass(frozen=True)
class Narrowing:
    """How far the guessed ranges must shrink for an engine to be built, or for its activations to fit."""

    share: float
    """How much of the largest batch's size may remain."""
    lowers_batch: bool
    """Whether the batch gives way too, once every other range ends at its usual size."""
    reason: str
    lowers_usual: bool = False
    """Whether the usual sizes give way last. Set where there would otherwise be no engine at all."""


@dataclass(frozen=True)
class Guessing:
    """Everything that moves the guessed ranges away from what the graph suggests."""

    narrowing: Narrowing | None = None
    growth: Growth | None = None
    growth_narrowing: Narrowing | None = None
    run_bytes: int | None = None
    """The most that one row may take in a trial, where --build-memory is too small for the usual budget."""


@dataclass(frozen=True)
class Job:
    source: Source
    recipe: Recipe
    target: Target
    timing_cache: Path
    needs_samples: bool = False
    """Set where generated inputs give no signature that the samples fit, or a run on them does not end."""
    room_bytes: int | None = None
    """The GPU memory to narrow guessed ranges to. Set only where the usual plan does not fit in that memory."""
    narrowing: Narrowing | None = None
    """Found by the build itself, and so not part of the key."""
    growth: Growth | None = None
    growth_narrowing: Narrowing | None = None
    """Like `narrowing`, but only what `growth` adds gives way."""
    memory_bytes: int | None = None
    """The build's memory to narrow guessed ranges to. Set only where the usual plan's build needs more."""

    @property
    def guessing(self) -> Guessing:
        run_bytes = self.memory_bytes and self.memory_bytes // _TRIAL_SHARE
        return Guessing(self.narrowing, self.growth, self.growth_narrowing, run_bytes)

    @property
    def samples_shape_plan(self) -> bool:
        """Whether the samples decide the plan. Otherwise they only verify the plan, and are not part of the key."""
        if self.source.companions and self.recipe.task != "none":  # A task brings examples of its own.
            return True
        return self.source.samples is not None and (self.needs_samples or self.recipe.precision != "fp32")

    @property
    def key_parts(self) -> dict[str, str]:
        identity = {"model": self.source.digest, "converter": str(CONVERTER_VERSION)}
        if self.source.is_legacy:
            identity["import"] = f"{IMPORTER_VERSION} {sorted(self.source.input_shapes.items())}"
        if self.source.companions:
            identity["reading"] = str(TASK_VERSION)
        if self.source.optional_inputs:
            identity["optional"] = repr(self.source.optional_inputs)
        if self.samples_shape_plan:
            identity["samples"] = str(self.source.samples_digest)
        if self.room_bytes is not None:
            identity["room"] = f"{self.room_bytes} for a batch of {self.recipe.max_batch_size or 'any size'}"
        if self.memory_bytes is not None:
            identity["memory"] = (
                f"{self.memory_bytes} for a batch of {self.recipe.max_batch_size or 'any size'}"
            )
        if self.growth is not None:
            identity["growth"] = json.dumps(msgspec.to_builtins(self.growth, str_keys=True), sort_keys=True)
        return identity | self.recipe.key_parts() | self.target.key_parts()

    @property
    def key(self) -> str:
        return short_digest(self.key_parts)

    @property
    def check_name(self) -> str:
        """Names a stored verification. There is one for each kind of hardware, and each set of samples."""
        return short_digest([self.target.gpu.kind if self.target.gpu else "cpu", self.source.samples_digest])
