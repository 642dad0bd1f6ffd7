"""Runs a plan's segments in order, handing tensors from one to the next."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import NamedTuple

from engines.datatypes import Tensors
from engines.errors import InnerRangeError, InputError, RunMemoryBusyError
from engines.host_memory import run_memory_error
from engines.plan import Segment
from engines.runner import BlockingRunner, Interrupt, Runner, Wanted
from engines.signature import Signature

logger = logging.getLogger("trtserve")

_MAX_CACHED_ROUTES = 64


class _Step(NamedTuple):
    """A segment that leads to some of the wanted outputs."""

    segment: Segment
    runner: Runner
    wanted: frozenset[str]
    """The segment's outputs that the caller or a later step reads."""
    last_used: frozenset[str]
    """The segment's inputs that nothing reads after it."""


class SegmentedRunner(BlockingRunner):
    def __init__(
        self,
        signature: Signature,
        segments: Sequence[tuple[Segment, Runner]],
        open_original: Callable[[], Runner] | None = None,
    ) -> None:
        """`open_original` gives the whole model, for inputs that make an inner tensor outgrow its engine."""
        self._open_original = open_original
        self._original: Runner | None = None
        self._output_names = list(signature.output_by_name)
        self._segments = segments
        self.warm_up_runs = max((runner.warm_up_runs for _, runner in segments), default=1)
        self._all_outputs = frozenset(self._output_names)
        self._route_to = lru_cache(_MAX_CACHED_ROUTES)(partial(_route_to, segments=segments))

    def run(self, inputs: Tensors, interrupt: Interrupt | None = None, wanted: Wanted = None) -> Tensors:
        known, names = dict(inputs), self._all_outputs if wanted is None else frozenset(wanted)
        for segment, runner, step_wanted, last_used in self._route_to(names):
            given = {name: known[name] for name in segment.signature.input_by_name}
            # Checked also where the CPU stands in for TensorRT, so that the limits are the same.
            if segment.backend == "tensorrt" and (miss := _miss(segment.signature, given)):
                known.clear()
                return self._run_original(inputs, interrupt, wanted, miss)
            try:
                known.update(runner.run(given, interrupt, step_wanted))
            except RunMemoryBusyError as error:
                # To the segment, this run's earlier tensors looked like another request's. The arena rounds
                # a block up to a power of two, so a tensor may hold twice its size.
                own_bytes = 2 * sum(array.nbytes for name, array in known.items() if name not in inputs)
                raise run_memory_error(error.held_bytes - own_bytes) from None
            for name in last_used:
                del known[name]
        return {
            name: known[name].copy() if name in inputs else known[name]
            for name in self._output_names
            if name in names
        }

    def capture_graphs(self) -> None:
        for _, runner in self._segments:
            runner.capture_graphs()

    def layer_times_ms(self) -> dict[str, float]:
        return {name: ms for _, runner in self._segments for name, ms in runner.layer_times_ms().items()}

    def close(self) -> None:
        with ExitStack() as stack:
            for _, runner in self._segments:
                stack.callback(runner.close)
            if self._original is not None:
                stack.callback(self._original.close)

    def _run_original(
        self, inputs: Tensors, interrupt: Interrupt | None, wanted: Wanted, miss: str
    ) -> Tensors:
        if self._open_original is None:
            raise InnerRangeError(
                f"{miss}; build for this shape with `shape`, or with `fallback` and `grow` on"
            )
        if self._original is None:
            self._original = self._open_original()
            logger.warning(
                "%s, so ONNX Runtime answers such requests; build for this shape with `shape`", miss
            )
        return self._original.run(inputs, interrupt, wanted)


def _route_to(outputs: frozenset[str], segments: Sequence[tuple[Segment, Runner]]) -> list[_Step]:
    """Returns the steps that lead to these outputs, in the order in which they run."""
    needed, steps = outputs, []
    for segment, runner in reversed(segments):
        if wanted := needed.intersection(segment.signature.output_by_name):
            inputs = frozenset(segment.signature.input_by_name)
            steps.append(_Step(segment, runner, wanted, inputs - needed))
            needed |= inputs
    return steps[::-1]


def _miss(signature: Signature, given: Tensors) -> str | None:
    """Returns how the tensors lie outside what an engine was built for, or None."""
    try:
        signature.check(given)
    except InputError as error:
        detail = str(error).partition(";")[0].partition(": ")[0]
        return f"these inputs give an inner tensor a size that trtserve did not foresee ({detail})"
    return None
