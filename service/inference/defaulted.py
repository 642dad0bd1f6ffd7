"""Triton's `optional`: an input that a request leaves out takes the model's default."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from engines.datatypes import Array, Tensors
from engines.errors import InputError
from engines.signature import InputSpec
from service.inference.model import Done, Handle, Model, ModelWrapper
from service.inference.request import InferRequest


class DefaultedModel(ModelWrapper):
    """A Model that completes each request for the model inside, which needs every input."""

    def __init__(self, inner: Model, defaults: Tensors) -> None:
        super().__init__(inner, inner.signature)
        self._defaults = defaults

    def submit(self, request: InferRequest, done: Done) -> Handle | None:
        sent, signature = request.inputs, self._inner.signature
        rows = {
            signature.input_by_name[name].dims[0].name: len(sent[name]) for name in sent if signature.batching
        }
        inputs = {
            spec.name: sent[spec.name]
            if spec.name in sent
            else _with_rows(self._defaults[spec.name], spec, rows)
            for spec in signature.inputs
        }
        if len(sent) < len(inputs):
            try:
                signature.check(inputs)
            except InputError as error:
                omitted = [name for name in inputs if name not in sent]
                raise InputError(
                    f"the request must send {omitted}, since the default does not fit: {error}"
                ) from None
        key = tuple(_contents(sent.get(name)) for name in self._defaults) if signature.batching else None
        return self._inner.submit(replace(request, inputs=inputs, batch_key=key), done)


def _with_rows(default: Array, spec: InputSpec, rows: dict[str | None, int]) -> Array:
    """Repeats a default of one row, if its first axis has the name of one that was sent. `rows` has their sizes."""
    axis = spec.dims[0].name if spec.dims else None
    is_tied = axis is not None and axis in rows and len(default) == 1
    return np.repeat(default, rows[axis], 0) if is_tied else default


def _contents(array: Array | None) -> Hashable:
    if array is None:
        return None
    return tuple(array.flat) if array.dtype == object else array.tobytes()
