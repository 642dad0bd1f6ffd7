"""Triton's `reshape`: a tensor has one shape on the wire and another in the model."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from engines.errors import TrtserveError
from engines.signature import Signature
from service.inference.model import Done, Handle, Model, ModelWrapper
from service.inference.request import InferRequest, InferResult

T = TypeVar("T")


@dataclass(frozen=True)
class Reshape:
    """Both shapes have the batch, if there is one. The sizes at their -1s are the same, in order."""

    wire: list[int]
    model: list[int]


def is_same_size(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two shapes hold equally many values for any sizes at their -1s, which pair up in order."""

    def runs(dims: Sequence[int]) -> list[int]:
        cuts = [-1, *(axis for axis, size in enumerate(dims) if size == -1), len(dims)]
        return [math.prod(dims[start + 1 : end]) for start, end in itertools.pairwise(cuts)]

    return runs(one) == runs(other)


def carry(sizes: Sequence[T], source: Sequence[int], target: Sequence[int]) -> list[T | int]:
    """Returns `target`, with each -1 replaced by the size that `sizes` has at the matching -1 of `source`."""
    varying = (size for size, dim in zip(sizes, source, strict=True) if dim == -1)
    return [next(varying) if dim == -1 else dim for dim in target]


@dataclass(frozen=True)
class Reshapes:
    """The tensors of one model that are reshaped, by name."""

    inputs: Mapping[str, Reshape]
    outputs: Mapping[str, Reshape]

    def around(self, request: InferRequest, done: Done) -> tuple[InferRequest, Done]:
        """Returns the request in the model's shapes, and a `done` that puts the answer in the wire's."""
        if self.inputs:
            inputs = dict(request.inputs)
            for name, reshape in self.inputs.items():
                if (array := inputs.get(name)) is not None:
                    inputs[name] = array.reshape(carry(array.shape, reshape.wire, reshape.model))
            request = replace(request, inputs=inputs)
        if self.outputs:
            done = partial(self._reshape_outputs, request.outputs, done)
        return request, done

    def _reshape_outputs(self, wanted: Collection[str], done: Done, outcome: InferResult | Exception) -> None:
        if isinstance(outcome, Exception):
            return done(outcome)
        outputs = dict(outcome.outputs)
        for name in self.outputs.keys() & wanted & outputs.keys():
            reshape, shape = self.outputs[name], outputs[name].shape
            if len(shape) != len(reshape.model) or carry(shape, reshape.model, reshape.model) != list(shape):
                message = (
                    f"output {name!r} has the shape {list(shape)}, but its config's reshape expects "
                    f"{reshape.model}; correct the config"
                )
                return done(TrtserveError(message))
            outputs[name] = outputs[name].reshape(carry(shape, reshape.model, reshape.wire))
        return done(replace(outcome, outputs=outputs))


class ReshapedModel(ModelWrapper):
    """A Model that shows callers the signature of a Triton config, and reshapes tensors for the model inside."""

    def __init__(self, inner: Model, signature: Signature, reshapes: Reshapes) -> None:
        super().__init__(inner, signature)
        self._reshapes = reshapes

    def submit(self, request: InferRequest, done: Done) -> Handle | None:
        return self._inner.submit(*self._reshapes.around(request, done))
