"""Chooses the nodes to lower: all that may be, less the most sensitive, until the answers hold."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence

import numpy as np
from onnx import ModelProto, TensorProto

from converters.errors import ConversionError
from converters.parsing import RefusedError
from converters.precision.half import KNOWN_SENSITIVE, Half
from converters.precision.int8 import Int8
from converters.precision.weights import Weights
from converters.reference import Trial
from converters.subject import Subject
from converters.verify import Measured, measure
from engines.datatypes import Tensors
from engines.plan import LeftOut

logger = logging.getLogger("trtserve")

_MARGIN = 0.9
"""The share of the tolerance that is spent here. The rest is for a GPU's own rounding, and for new inputs."""
_MOST_GROUPS = 64


class Lowering:
    def __init__(
        self, subject: Subject, precision: str, inputs: Sequence[Tensors], barred: Collection[str]
    ) -> None:
        """`inputs` are what ranges are measured on. The nodes in `barred` run outside TensorRT."""
        self.precision, self._subject = precision, subject
        model, weights = subject.model, Weights(subject.model, subject.directory)
        floats = [name for name, code in subject.types.items() if code == TensorProto.FLOAT]
        peaks = subject.peaks([name for name in floats if name not in weights.tensors], inputs)
        self._method = (
            Int8(model, weights, peaks)
            if precision == "int8"
            else Half(precision, model, subject.types, weights, peaks)
        )
        worth, kept = self._method.candidates()
        self.lowered = {name: value for name, value in worth.items() if name not in barred}
        self._kept = {name: reason for name, reason in kept.items() if name not in barred}

    def apply(self, model: ModelProto, *, emulate: bool) -> ModelProto:
        return self._method.rewrite(model, self.lowered, emulate=emulate)

    def keep(self, names: Collection[str], reason: str) -> None:
        for name in self.lowered.keys() & set(names):
            del self.lowered[name]
            self._kept[name] = reason

    def build(self, model: ModelProto, attempt: Callable[[ModelProto], memoryview]) -> memoryview:
        """A node that TensorRT refuses only once it is lowered stays in the engine, in FP32."""
        operators = {node.name: node.op_type for node in model.graph.node}
        while True:
            try:
                return attempt(self.apply(model, emulate=False))
            except RefusedError as error:
                refusals = error.refusals
            if not (mine := [name for name in self.lowered if name in operators]):
                raise RefusedError(refusals)
            kinds = {operators[name] for refusal in refusals for name in mine if name == refusal.node}
            if not kinds:
                attempt(model)  # Raises if lowering is not the trouble.
                kinds = self._unbuildable(model, attempt, {name: operators[name] for name in mine})
            self.keep(
                [name for name in mine if operators[name] in kinds],
                f"TensorRT refuses it in {self.precision}",
            )

    def _unbuildable(
        self, model: ModelProto, attempt: Callable[[ModelProto], memoryview], operators: dict[str, str]
    ) -> set[str]:
        for kind in sorted(set(operators.values())):
            try:
                attempt(
                    self._method.rewrite(model, {n for n in operators if operators[n] == kind}, emulate=False)
                )
            except RefusedError:
                return {kind}
        return set(operators.values())

    def kept(self) -> tuple[LeftOut, ...]:
        """Those that were measured to need it come first."""
        found = (
            LeftOut(n.name, n.op_type, self._kept[n.name])
            for n in self._subject.model.graph.node
            if n.name in self._kept
        )
        return tuple(sorted(found, key=lambda entry: entry.reason == KNOWN_SENSITIVE))

    def require_some(self) -> None:
        if not self.lowered:
            reasons = "; ".join(
                f"{entry.node!r} ({entry.operator}): {entry.reason}" for entry in self.kept()[:5]
            )
            raise ConversionError(
                f"nothing in the model can be lowered to {self.precision} "
                f"({reasons or 'TensorRT runs no FP32 layer of a kind that is lowered'}). Use precision=fp32, or "
                "raise `tolerance` if that is what held it back"
            )

    def tune(self, trials: Sequence[Trial], tolerance: float, progress: Callable[[float], None]) -> None:
        """The first trial and the worst rank the layers, and all of them judge the result."""
        goal, names = _MARGIN * tolerance, list(self.lowered)
        measured = self._measure(names, trials) if names else None
        if measured is None or (error := _worst(measured)) <= goal:
            return
        ranking = [trials[0], *(trial for trial in trials[1:] if trial.inputs is measured.worst_inputs)]
        logger.info(
            "with every layer in %s the error is %.3g, so the most sensitive are kept", self.precision, error
        )
        groups = [
            group.tolist() for group in np.array_split(np.array(names, object), min(len(names), _MOST_GROUPS))
        ]
        alone: list[float] = []
        for group in groups:
            alone.append(_worst(self._measure(group, ranking)))
            progress(0.7 * len(alone) / len(groups))
        # Errors add up in squares, so those go first that cost the most for what they save.
        order = sorted(
            range(len(groups)), key=lambda g: -(alone[g] ** 2) / sum(map(self.lowered.__getitem__, groups[g]))
        )

        def holds(count: int) -> bool:
            return _worst(self._measure([name for g in order[count:] for name in groups[g]], trials)) <= goal

        count = bisect_left(range(len(groups)), True, 1, key=holds)
        if count == len(groups) == 1 and error <= tolerance:
            return
        for g in order[:count]:
            self.keep(
                groups[g],
                f"it is among the most sensitive: lowered alone, it gives an error of {alone[g]:.2g}",
            )

    def _measure(self, names: Collection[str], trials: Sequence[Trial]) -> Measured:
        model = self._method.rewrite(self._subject.model, set(names), emulate=True)
        with Subject(model, self._subject.directory) as candidate:
            if candidate.runner is None:
                raise ConversionError(
                    f"the model cannot be checked in {self.precision}: {candidate.reference.rejection}"
                )
            return measure(candidate.runner, trials)


def _worst(measured: Measured) -> float:
    return max(math.inf if error.fault else error.relative_l2 for error in measured.errors.values())
