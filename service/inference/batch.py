"""Runs one batch, and gives each of its requests its share of the outputs or its own error."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

from engines.datatypes import Tensors
from engines.errors import DeviceError, DeviceLostError, InputError, RunStoppedError, TrtserveError
from engines.padding import holds_nan, trim
from engines.runner import Interrupt, Runner
from service.inference.layout import Layout, Padder
from service.inference.queue import QueuedRequest
from service.inference.request import InferResult

logger = logging.getLogger("trtserve")


class Run:
    """One execution of a batch. A worker thread makes it, and the event loop may interrupt it."""

    __slots__ = ("batch", "interrupt", "layout", "outputs")

    def __init__(self, batch: Sequence[QueuedRequest], layout: Layout | None = None) -> None:
        self.batch, self.layout, self.interrupt = batch, layout, Interrupt()
        self.outputs = _outputs_to_fetch(batch, layout)

    def stop_if_unwanted(self) -> None:
        """Interrupts the run if no caller waits for it any more."""
        if not any(request.is_wanted for request in self.batch):
            self.interrupt.set()

    def submit(self, runner: Runner) -> None:
        shapes = None
        if self.layout is not None:
            shapes = self.layout.shapes
            for floor in self.layout.signature.floors:  # Each request met them, and the padded batch may not.
                floor.check(shapes)
        runner.submit([request.inputs for request in self.batch], self.interrupt, shapes, self.outputs)

    def split_outputs(self, outputs: Tensors, started_at: float) -> None:
        """Gives each request the rows that belong to it of the outputs that it wants, cut to its own length."""
        batch, finished_at = self.batch, time.perf_counter()
        own_rows = sum([request.rows for request in batch])
        rows, length, padding = own_rows, batch[0].length, None
        if layout := self.layout:
            rows, length, padding = layout.rows, layout.length, layout.signature.padding
        is_whole = len(batch) == 1 and layout is None
        if not is_whole:
            _check_sizes(outputs, rows, length, padding.outputs if padding else {})
        # The proof needs padded positions to stay finite, since a weight of 0 does not hide a NaN.
        may_hold_nan = padding is not None and any(r.length != length for r in batch) and holds_nan(outputs)
        start = own_tokens = 0
        for request in batch:
            end = start + request.rows
            own = outputs if is_whole else {name: array[start:end] for name, array in outputs.items()}
            if padding and request.length != length:
                own = trim(padding, own, request.length)
                if may_hold_nan and holds_nan(own):
                    raise DeviceError("the answer to a padded request holds a NaN")
            # A view of an output that only another request wants would keep all of that output in memory.
            if request.outputs is not None:
                own = {name: array for name, array in own.items() if name in request.outputs}
            request.outcome = InferResult(
                own, request.rows, own_rows, request.arrived_at, started_at, finished_at
            )
            own_tokens += request.rows * (request.length or 1)
            start = end
        tokens = rows * (length or 1)
        batch[0].batch_tokens = (tokens, tokens - own_tokens)


def recover(
    runner: Runner, run: Run, error: Exception, start: Callable[[Run], None], padder: Padder | None = None
) -> None:
    """Handles a failed run, on a runner with nothing in flight. Never raises.

    A shared batch is run again in halves, and a lone request without its padding, so that only the caller at fault
    gets an error. `start` is told of each of those runs. A batch that was stopped on purpose is not run again.
    """
    batch = run.batch
    if isinstance(error, DeviceLostError | RunStoppedError):
        for request in batch:  # An error each, since a shared one would gather every caller's traceback.
            request.outcome = type(error)(str(error))
        return
    if len(batch) > 1 or run.layout is not None:
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            if wanted := [request for request in half if request.is_wanted]:
                layout = padder.layout(wanted, may_round=False) if padder else None
                _run_again(runner, Run(wanted, layout), start, padder)
        return
    if isinstance(error, TrtserveError) and not isinstance(error, InputError):
        logger.error("a request failed: %s", error)
    if isinstance(error, TrtserveError):
        error.__traceback__ = error.__context__ = None  # Their frames would keep the whole batch in memory.
    batch[0].outcome = error


def _run_again(runner: Runner, run: Run, start: Callable[[Run], None], padder: Padder | None) -> None:
    try:
        start(run)
        started_at = time.perf_counter()
        run.submit(runner)
        run.split_outputs(runner.collect(), started_at)
    except Exception as error:
        recover(runner, run, error, start, padder)


def _outputs_to_fetch(batch: Sequence[QueuedRequest], layout: Layout | None) -> frozenset[str] | None:
    """Returns the outputs that any of the requests wants, or None for all of them.

    An integer or a boolean cannot show a NaN that padding caused. So if a padded request wants one, the
    floating-point outputs are fetched too, for `split_outputs` to check.
    """
    names: set[str] = set()
    for request in batch:
        if request.outputs is None:
            return None
        names.update(request.outputs)
    if layout is not None:
        floats = {spec.name for spec in layout.signature.outputs if spec.type.kind == "float"}
        padded = (request for request in batch if request.length != layout.length)
        if not all(floats.issuperset(request.outputs or ()) for request in padded):
            names |= floats
    return frozenset(names)


def _check_sizes(
    outputs: Tensors, rows: int, length: int, padded_axes: Mapping[str, tuple[int, ...]]
) -> None:
    """Raises unless the outputs can be cut as the proofs say."""
    for name, array in outputs.items():
        if array.shape[:1] != (rows,):
            raise DeviceError(f"output {name!r} has shape {list(array.shape)} for a batch of {rows} rows")
        for axis in padded_axes.get(name, ()):
            if array.shape[axis : axis + 1] != (length,):
                raise DeviceError(f"output {name!r} has shape {list(array.shape)} for a length of {length}")
