"""A loaded plan, as a Python program calls it: with tensors or, if it has a task, with text or images."""

import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from converters.converter import Conversion
from engines.datatypes import Array, Tensors
from engines.errors import InputError, TrtserveError
from engines.padding import join_rows
from engines.runner import Runner
from engines.task_spec import ImageSpec, TaskKind
from engines.tasks.answers import Label, check_finite, scores_of, shortened, top_labels
from engines.tasks.pieces import Pieces
from engines.tasks.task import Task, as_original, as_scaled, open_task, scales_pixels
from engines.tasks.text import TextEncoder, TextOptions, Texts

Entry: TypeAlias = str | bytes | os.PathLike[str]
"""A sentence or, for a model of images, a picture's path or the bytes of its file."""
_Rows: TypeAlias = tuple[Sequence[int], Callable[[list[int]], Tensors]]
"""Each entry's length, and a function from some of their indexes to the model's inputs."""


class Session:
    """A loaded plan. Any thread may call it; calls take turns."""

    def __init__(self, runner: Runner, plan: Conversion) -> None:
        self.signature = as_original(plan.signature, plan.manifest)
        self._manifest, self._task = plan.manifest, open_task(plan)
        self._runner: Runner | None = runner
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, ArrayLike]) -> Tensors:
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"run takes a dict of arrays, with the keys {list(self.signature.input_by_name)}"
            )
        arrays = {name: self._as_array(name, value) for name, value in inputs.items()}
        self.signature.check(arrays)
        return self._run(as_scaled(arrays) if scales_pixels(self._manifest) else arrays)

    def embed(
        self,
        inputs: Sequence[Entry],
        *,
        dimensions: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
    ) -> Array:
        """Returns one embedding for each text or picture."""
        task = self._task_for("embed")
        rows = self._answer(task, inputs, "inputs", TextOptions(prompt, prompt_name, truncate))
        return shortened(rows, dimensions, is_normalized=task.spec.is_normalized)

    def rerank(
        self, query: str, documents: Sequence[str], *, raw_scores: bool = False, truncate: bool = True
    ) -> Array:
        """Returns each document's score for the query, in the documents' order: a sigmoid, or the logit."""
        task = self._task_for("rerank")
        if not isinstance(query, str):
            raise InputError("`query` must be one str")
        logits = self._answer(task, documents, "documents", TextOptions(truncate=truncate), query)
        return scores_of(logits[:, 0], "none" if raw_scores else task.spec.scoring)

    def classify(
        self, inputs: Sequence[Entry], *, top_n: int = 5, truncate: bool = True
    ) -> list[list[Label]]:
        """Returns the best labels for each text or picture, each as {"label": ..., "score": ...}."""
        task = self._task_for("classify")
        if top_n < 1:
            raise InputError(f"`top_n` is {top_n}; ask for at least 1")
        logits = self._answer(task, inputs, "inputs", TextOptions(truncate=truncate))
        return top_labels(logits, task.spec.scoring, self._manifest.labels[task.spec.output], top_n)

    def close(self) -> None:
        with self._lock:
            self._runner = None

    def _task_for(self, kind: TaskKind) -> Task:
        if self._task is None or self._task.spec.kind != kind:
            own = self._task.spec.kind if self._task else "run"
            raise InputError(
                f"this model is called with `{own}`; convert its folder with task={kind!r} to {kind}"
            )
        return self._task

    def _answer(
        self, task: Task, entries: Sequence[Entry], field: str, options: TextOptions, query: str | None = None
    ) -> Array:
        if isinstance(entries, str | bytes | os.PathLike):
            raise InputError(f"`{field}` is a list; put brackets around a single entry")
        if task.spec.image is not None:
            lengths, tensors = _image_rows(task.spec.image, list(entries), field)
        else:
            assert task.encoder is not None
            lengths, tensors = self._text_rows(task.encoder, list(entries), field, options, query)
        pieces, order, parts = Pieces(lengths, self.signature), list[int](), []
        while pieces:
            order += (indexes := pieces.take(math.inf))
            parts.append(self._run(tensors(indexes))[task.spec.output])
        rows: Array = np.concatenate(parts)[np.argsort(order)]
        check_finite(rows, field)
        return rows

    def _text_rows(
        self,
        encoder: TextEncoder,
        entries: Sequence[Entry],
        field: str,
        options: TextOptions,
        query: str | None,
    ) -> _Rows:
        strings = [entry for entry in entries if isinstance(entry, str)]
        if len(strings) < len(entries):
            raise InputError(f"the model takes text, so every entry of `{field}` must be a str")
        texts = Texts(encoder, strings, field, options, query)
        texts.tokenize_to(len(strings))
        return texts.lengths, partial(texts.tensors, signature=self.signature)

    def _run(self, inputs: Tensors) -> Tensors:
        with self._lock:
            if self._runner is None:
                raise TrtserveError(
                    "the model is closed; call run inside the `with trtserve.load(plan)` block"
                )
            return self._runner.run(inputs)

    def _as_array(self, name: str, value: ArrayLike) -> Array:
        """Converts plain numbers to the input's type. An array keeps its own type, and is refused if that is wrong."""
        try:
            array = np.asarray(value)
        except ValueError:
            raise InputError(f"input {name!r} is ragged; pad its rows to one length") from None
        if (spec := self.signature.input_by_name.get(name)) is None:
            return array
        if spec.type.kind == "bytes" and array.dtype.kind in "SUTO":
            texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
            return np.array(texts, object).reshape(array.shape)
        if isinstance(value, np.ndarray | np.generic) or array.dtype.kind not in "biuf":
            return array
        converted = array.astype(spec.type.dtype)
        if spec.type.kind != "float" and (converted != array).any():
            raise InputError(f"input {name!r} holds values that are not {spec.datatype}")
        return converted


def _image_rows(spec: ImageSpec, entries: Sequence[Entry], field: str) -> _Rows:
    from engines.tasks.images import check_images, image_tensors

    files = []
    for index, entry in enumerate(entries):
        if not isinstance(entry, str | os.PathLike | bytes):
            raise InputError(
                f"{field}[{index}] is a {type(entry).__name__}; give a path, or the bytes of a file"
            )
        files.append(entry if isinstance(entry, bytes) else Path(entry).read_bytes())
    check_images(files, field, spec)

    def tensors(indexes: list[int]) -> Tensors:
        return join_rows([image_tensors(files[index], f"{field}[{index}]", spec) for index in indexes])

    return [1] * len(files), tensors
