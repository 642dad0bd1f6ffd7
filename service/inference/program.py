"""What an EngineModel's worker threads run: a plan, or the original graph that the plan keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from converters.errors import CancelledError, ConversionError
from converters.process import Monitor, run_isolated
from engines.datatypes import Tensors
from engines.errors import InputError, RunStoppedError
from engines.loading import open_original, open_runner, run_original_once
from engines.plan import Plan
from engines.runner import BlockingRunner, Interrupt, Runner, RunnerOptions, Wanted
from engines.signature import Signature

_TRIAL_LIMIT_S = 600


@dataclass(frozen=True)
class Program:
    signature: Signature
    open: Callable[[RunnerOptions], Runner]
    uses_gpu: bool
    is_for_usual_requests: bool
    """Whether the runner is warmed, and requests may share batches. Nothing is proved outside the ranges."""
    may_pad: bool = False
    """Whether a batch may hold more than its callers sent: a greater length, or added rows."""


def program_of(plan: Plan, why_unpadded: str | None) -> Program:
    """Returns the program that answers requests within the plan's ranges. It never falls back unseen."""
    open_plan = partial(open_runner, plan, may_use_original=False)
    signature = plan.signature.without_padding(why_unpadded) if why_unpadded else plan.signature
    return Program(
        signature, open_plan, plan.runs_engine, is_for_usual_requests=True, may_pad=not why_unpadded
    )


def original_of(plan: Plan) -> Program:
    """Returns the program that answers requests outside the plan's ranges."""
    return Program(
        plan.signature, lambda _: _OpenedAtFirstRun(plan), uses_gpu=False, is_for_usual_requests=False
    )


class _OpenedAtFirstRun(BlockingRunner):
    """Loads the original graph when it is first needed, since most models never get a request out of range."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._runner: Runner | None = None
        self._survives: dict[frozenset[tuple[str, int]], bool] = {}
        """By the axes that were empty."""

    def run(self, inputs: Tensors, interrupt: Interrupt | None = None, wanted: Wanted = None) -> Tensors:
        self._check_empty_axes(inputs, interrupt)
        if self._runner is None:
            self._runner = open_original(self._plan)
        return self._runner.run(inputs, interrupt, wanted)

    def _check_empty_axes(self, inputs: Tensors, interrupt: Interrupt | None) -> None:
        """Tries each new pattern of empty axes in another process. Several operators abort the process on one."""
        empty = frozenset(
            (name, axis)
            for name, array in inputs.items()
            for axis, size in enumerate(array.shape)
            if not size
        )
        if empty and empty not in self._survives:
            monitor, plan = Monitor(), Plan(self._plan.directory, self._plan.manifest, "onnxruntime")
            if interrupt is not None:
                interrupt.when_set(monitor.cancelled.set)
            try:
                run_isolated(run_original_once, (plan, inputs), monitor, _TRIAL_LIMIT_S)
                self._survives[empty] = True
            except CancelledError:
                raise RunStoppedError("the run was stopped") from None
            except ConversionError:
                self._survives[empty] = False
        if empty and not self._survives[empty]:
            raise InputError("ONNX Runtime cannot run this model on an empty input; send at least one value")

    def layer_times_ms(self) -> dict[str, float]:
        return self._runner.layer_times_ms() if self._runner else {}

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
