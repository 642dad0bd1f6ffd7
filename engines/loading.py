"""From a plan to a runner."""

from contextlib import ExitStack

import numpy as np

from engines.datatypes import Array, Tensors
from engines.errors import InputError, PlanError
from engines.plan import Plan, Segment
from engines.runner import Runner
from engines.segmented_runner import SegmentedRunner
from engines.signature import Corner, InputSpec, Signature


def open_runner(plan: Plan, device_index: int = 0) -> Runner:
    """The caller holds the plan (see `engines.plan.hold`), and closes the runner."""
    with ExitStack() as stack:
        opened = [
            (segment.signature, stack.enter_context(_open_segment(plan, segment, device_index)))
            for segment in plan.manifest.segments
        ]
        stack.pop_all()
    if len(opened) == 1 and _same_tensors(opened[0][0], plan.signature):
        return opened[0][1]
    return SegmentedRunner(plan.signature, opened)


def warm_up(runner: Runner, signature: Signature) -> None:
    """Pays the first run's costs, in every slot, before a caller can."""
    inputs: Tensors = {spec.name: filler(spec, "opt") for spec in signature.inputs}
    try:
        for _ in range(runner.slots):
            runner.submit([inputs])
        for _ in range(runner.slots):
            runner.collect()
    except InputError:
        pass  # Some models take only real data. Their first caller warms them.


def filler(spec: InputSpec, corner: Corner) -> Array:
    """The plainest valid input: ones, or the first entry of a table."""
    shape = spec.shape_at(corner)
    if spec.values is not None:
        return np.array([value.at(corner) for value in spec.values], spec.type.dtype).reshape(shape)
    return np.full(shape, "a" if spec.type.kind == "bytes" else spec.table_size is None, spec.type.dtype)


def _same_tensors(one: Signature, other: Signature) -> bool:
    return (
        one.input_by_name.keys() == other.input_by_name.keys()
        and one.output_by_name.keys() == other.output_by_name.keys()
    )


def _open_segment(plan: Plan, segment: Segment, device_index: int) -> Runner:
    # Each runtime takes tens of megabytes to import, so a server imports only the ones it runs.
    if segment.engine_file and plan.runs_on != "onnxruntime":
        from engines.flavours import FLAVOURS
        from engines.tensorrt_runner import TensorRTRunner

        engine = plan.directory / segment.engine_file
        return TensorRTRunner(FLAVOURS[plan.runs_on], engine, segment.signature, device_index)
    if segment.graph_file is None:
        raise PlanError("the plan holds an engine for a GPU and no graph; convert the model on this host")
    from engines.onnx_runner import OnnxRunner

    return OnnxRunner(plan.directory / segment.graph_file)
