"""Runs a batch on a model that takes one row."""

import numpy as np

from engines.datatypes import Tensors
from engines.errors import InputError
from engines.runner import BlockingRunner, Interrupt, Runner, Wanted


class RowByRow(BlockingRunner):
    """Runs each row alone, and stacks the answers. Closing this runner closes the wrapped one."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def run(self, inputs: Tensors, interrupt: Interrupt | None = None, wanted: Wanted = None) -> Tensors:
        rows = range(max(map(len, inputs.values())))
        answers = [
            self._runner.run(
                {name: array[row : row + 1] for name, array in inputs.items()}, interrupt, wanted
            )
            for row in rows
        ]
        if any(array.shape[:1] != (1,) for answer in answers for array in answer.values()):
            raise InputError("an output does not have one row")
        try:
            return {name: np.concatenate([answer[name] for answer in answers]) for name in answers[0]}
        except ValueError:
            raise InputError("the rows' outputs differ in shape") from None

    def layer_times_ms(self) -> dict[str, float]:
        return self._runner.layer_times_ms()

    def close(self) -> None:
        self._runner.close()
