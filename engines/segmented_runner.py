"""Runs a plan's segments in order, handing tensors from one to the next."""

from collections.abc import Sequence
from contextlib import ExitStack

from engines.datatypes import Tensors
from engines.runner import BlockingRunner, Runner
from engines.signature import Signature


class SegmentedRunner(BlockingRunner):
    def __init__(self, signature: Signature, segments: Sequence[tuple[Signature, Runner]]) -> None:
        self._output_names = list(signature.output_by_name)
        self._segments = segments
        self.warm_up_runs = max((runner.warm_up_runs for _, runner in segments), default=1)

    def run(self, inputs: Tensors) -> Tensors:
        known = dict(inputs)
        for signature, runner in self._segments:
            known.update(runner.run({name: known[name] for name in signature.input_by_name}))
        return {name: known[name].copy() if name in inputs else known[name] for name in self._output_names}

    def layer_times_ms(self) -> dict[str, float]:
        return {name: ms for _, runner in self._segments for name, ms in runner.layer_times_ms().items()}

    def close(self) -> None:
        with ExitStack() as stack:
            for _, runner in self._segments:
                stack.callback(runner.close)
