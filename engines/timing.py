"""Times a runner, from arrays on the host to arrays on the host."""

import time

from engines.datatypes import Tensors
from engines.runner import Runner

_FEWEST_RUNS = 3


def latencies_s(runner: Runner, inputs: Tensors, seconds: float) -> list[float]:
    """One batch at a time."""
    for _ in range(runner.warm_up_runs):
        runner.run(inputs)
    found: list[float] = []
    until = time.perf_counter() + seconds
    while (started := time.perf_counter()) < until or len(found) < _FEWEST_RUNS:
        runner.run(inputs)
        found.append(time.perf_counter() - started)
    return found


def batches_per_second(runner: Runner, inputs: Tensors, seconds: float) -> float:
    """With every slot kept full, as a saturated server keeps them."""

    def cycle(fewest: int, seconds: float) -> float:
        count, started = 0, time.perf_counter()
        for _ in range(runner.slots - 1):
            runner.submit([inputs])
        while count < fewest or time.perf_counter() < started + seconds:
            runner.submit([inputs])
            runner.collect()
            count += 1
        for _ in range(runner.slots - 1):
            runner.collect()
        return (count + runner.slots - 1) / (time.perf_counter() - started)

    cycle(runner.warm_up_runs * runner.slots, 0)
    return cycle(_FEWEST_RUNS, seconds)
