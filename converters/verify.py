"""Compares a plan with the user's original model, at its smallest, usual and largest shapes."""

from collections.abc import Iterator

import numpy as np

from converters.comparison import compare
from converters.reference import Reference, Trial
from converters.report import OutputError, Verification
from engines.errors import BackendError, InputError
from engines.loading import open_runner, warm_up
from engines.plan import Plan
from engines.runner import RunnerOptions
from engines.signature import Signature


def verify(plan: Plan, device_index: int, reference: Reference, random_reason: str | None) -> Verification:
    """The errors, not yet judged. Raises PlanError if this host cannot load the plan."""
    signature = plan.signature
    executed = plan.runs_on != "onnxruntime" and any(s.engine_file for s in plan.manifest.segments)
    try:
        runner = open_runner(plan, RunnerOptions(device_index))
    except BackendError:
        if reference.can_run or executed or not plan.engine_path:
            raise
        return Verification(reason=reference.rejection)  # The engine is still of use to a host with a GPU.
    with runner:
        if random_reason or not reference.settle_style(signature.inputs):
            warm_up(runner, signature)
            rejects = f"the original model rejects every generated input: {reference.rejection}"
            reason = random_reason or (rejects if reference.can_run else reference.rejection)
            return Verification(reason=reason, engine_executed=executed)
        errors = dict.fromkeys(signature.output_by_name, OutputError())
        shapes = []
        for trial in _trials(signature, reference, on_gpu=executed):
            shapes.append({name: list(array.shape) for name, array in trial.inputs.items()})
            try:
                outputs = runner.run(trial.inputs)
                found = {name: compare(trial.outputs[name], outputs[name]) for name in errors}
            except InputError as error:
                found = dict.fromkeys(errors, OutputError(1.0, cosine=0.0, fault=f"at {shapes[-1]}, {error}"))
            errors = {name: error.worse(found[name]) for name, error in errors.items()}
    return Verification(engine_executed=executed, outputs=errors, shapes=shapes)


def _trials(signature: Signature, reference: Reference, *, on_gpu: bool) -> Iterator[Trial]:
    seen = set()
    for trial in _candidates(signature, reference, on_gpu=on_gpu):
        if trial is not None:
            values = [trial.inputs[spec.name].tobytes() for spec in signature.inputs if spec.values]
            if (key := (*(array.shape for array in trial.inputs.values()), *values)) not in seen:
                seen.add(key)
                yield trial


def _candidates(signature: Signature, reference: Reference, *, on_gpu: bool) -> Iterator[Trial | None]:
    specs, most = signature.inputs, signature.max_batch_size
    yield reference.attempt(specs, "min")
    yield reference.attempt(specs, "opt")
    if not signature.batching:
        yield reference.attempt(specs, "max")
        return
    # A full batch of the largest rows can take a CPU minutes. Rows are independent, so two will do.
    yield reference.attempt(specs, "min", most)
    yield (largest := reference.attempt(specs, "max", max(specs[0].dims[0].min, 2)))
    if largest and on_gpu:
        order = np.arange(most) % len(largest.inputs[specs[0].name])
        yield Trial(*({n: a[order] for n, a in side.items()} for side in (largest.inputs, largest.outputs)))
