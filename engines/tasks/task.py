"""A plan's task, opened, and what the task changes for callers who send tensors."""

from dataclasses import dataclass

import numpy as np
from msgspec import structs

from engines.datatypes import Tensors
from engines.plan import Manifest, Plan
from engines.signature import Signature
from engines.task_spec import IS_UNSCALED, PIXELS, TOKENIZER_FILE, TaskSpec
from engines.tasks.text import TextEncoder


@dataclass(frozen=True)
class Task:
    spec: TaskSpec
    encoder: TextEncoder | None
    """None for a model of images."""


def open_task(plan: Plan) -> Task | None:
    if (spec := plan.manifest.task) is None:
        return None
    return Task(spec, TextEncoder(plan.directory / TOKENIZER_FILE, spec.text) if spec.text else None)


def scales_pixels(manifest: Manifest) -> bool:
    """Whether the plan has the input IS_UNSCALED, which callers who send tensors do not see."""
    return manifest.task is not None and manifest.task.image is not None


def as_original(signature: Signature, manifest: Manifest) -> Signature:
    """Returns a plan's signature with only the inputs that its original has."""
    if not scales_pixels(manifest):
        return signature
    return structs.replace(signature, inputs=tuple(s for s in signature.inputs if s.name != IS_UNSCALED))


def as_scaled(inputs: Tensors) -> Tensors:
    """Completes the original's inputs, whose pixels the caller has scaled already."""
    return {**inputs, IS_UNSCALED: np.zeros(len(inputs[PIXELS]), bool)}
