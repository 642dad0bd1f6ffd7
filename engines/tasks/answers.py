"""Turns a task's output tensor into embeddings, scores, ranks and labels."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from engines.datatypes import Array
from engines.errors import DeviceError, InputError
from engines.task_spec import Scoring

_SMALLEST_NORM = 1e-12


class Label(TypedDict):
    label: str
    score: float


def check_finite(rows: Array, field: str) -> None:
    """Raises DeviceError for a NaN or an infinity, which would otherwise be ranked or stored as an answer."""
    if not (is_finite := np.isfinite(rows)).all():
        index = int(is_finite.all(axis=1).argmin())
        raise DeviceError(
            f"the model's answer for {field}[{index}] is not a finite number; if its precision is lower than "
            "FP32, serve it with precision=fp32"
        )


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions is not None and not 0 < dimensions <= width:
        raise InputError(f"`dimensions` is {dimensions}; ask for 1 to {width}, or leave it out")


def normalized(embeddings: Array) -> Array:
    norms = np.linalg.norm(embeddings, axis=1, keepdims=True)
    return np.asarray(embeddings / np.maximum(norms, _SMALLEST_NORM))


def shortened(embeddings: Array, dimensions: int | None, *, is_normalized: bool) -> Array:
    """Keeps the first dimensions. Normalized embeddings are then normalized again."""
    check_dimensions(dimensions, embeddings.shape[1])
    if dimensions is None or dimensions == embeddings.shape[1]:
        return embeddings
    kept = np.ascontiguousarray(embeddings[:, :dimensions])
    return normalized(kept) if is_normalized else kept


def scores_of(logits: Array, scoring: Scoring) -> Array:
    """Computes in 64 bits, in which a sigmoid still tells large logits apart."""
    values = logits.astype(np.float64)
    if scoring == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -values)))
    if scoring == "softmax":
        weights = np.exp(values - values.max(axis=-1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
    return values


def best_first(logits: Array, top_n: int | None) -> list[int]:
    """Returns the indexes of the highest values. Equal values keep their order."""
    order: list[int] = np.argsort(-logits, kind="stable")[:top_n].tolist()
    return order


def top_labels(logits: Array, scoring: Scoring, names: Sequence[str], top_n: int | None) -> list[list[Label]]:
    """Returns each row's best labels. A class with no name is called as transformers calls it."""
    return [
        [
            Label(label=names[at] if at < len(names) else f"LABEL_{at}", score=float(scores[at]))
            for at in best_first(row, top_n)
        ]
        for row, scores in zip(logits, scores_of(logits, scoring), strict=True)
    ]
