"""Runs a request that has more rows than a batch as several requests."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from msgspec import structs

from engines.datatypes import Tensors
from engines.errors import DeviceError, InputError
from service.inference.model import Done, Handle, Model, ModelWrapper, infer, wait_for_room
from service.inference.request import InferRequest, InferResult

_PIECES_AT_ONCE = 3
"""Enough to keep a GPU's two slots busy. More would only make other callers wait."""


class PiecewiseModel(ModelWrapper):
    """A Model that takes up to `max_rows` rows. The inner model's rows must be proved independent."""

    def __init__(self, inner: Model, max_rows: int) -> None:
        signature = inner.signature
        self._min_rows = max(spec.dims[0].min for spec in signature.inputs)
        self._batch_rows = min(spec.dims[0].max for spec in signature.inputs)
        inputs = tuple(
            structs.replace(spec, dims=(structs.replace(spec.dims[0], max=max_rows), *spec.dims[1:]))
            for spec in signature.inputs
        )
        super().__init__(inner, structs.replace(signature, inputs=inputs))

    def submit(self, request: InferRequest, done: Done) -> Handle | None:
        counts = {len(array) for array in request.inputs.values()}
        if (rows := max(counts)) <= self._batch_rows:
            return self._inner.submit(request, done)
        if len(counts) > 1:
            raise InputError(f"a request of over {self._batch_rows} rows needs equally many in every input")
        pieces = -(-rows // self._batch_rows)
        if rows // pieces < self._min_rows:
            raise InputError(
                f"{rows} rows cannot be cut into pieces of {self._min_rows} to {self._batch_rows}"
            )
        cuts = [rows * number // pieces for number in range(pieces + 1)]
        return _Pieces(self._inner, request, cuts, done)


class _Pieces:
    """One request on its way through the model. It is that request's handle."""

    def __init__(self, model: Model, request: InferRequest, cuts: list[int], done: Done) -> None:
        self._model, self._request, self._rows = model, request, cuts[-1]
        self._outputs: Tensors = {}
        self._task = asyncio.create_task(self._run(pairwise(cuts), done))

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self, spans: Iterator[tuple[int, int]], done: Done) -> None:
        lanes: list[asyncio.Task[float]] = []
        try:
            # The deadline bounds only the wait to start, so it applies to the first piece alone.
            first = await self._run_piece(*next(spans), self._request.deadline)
            lanes += (asyncio.create_task(self._run_lane(spans)) for _ in range(_PIECES_AT_ONCE))
            finished_at = max(await asyncio.gather(*lanes))
        except Exception as error:
            done(error)
        else:
            done(replace(first, outputs=self._outputs, rows=self._rows, finished_at=finished_at))
        finally:
            for lane in lanes:
                lane.cancel()

    async def _run_lane(self, spans: Iterator[tuple[int, int]]) -> float:
        """Runs pieces until none is left. Returns when the last one finished."""
        finished_at = -math.inf
        for start, end in spans:
            size_bytes = sum(array[start:end].nbytes for array in self._request.inputs.values())
            await wait_for_room(self._model, size_bytes)
            finished_at = (await self._run_piece(start, end, math.inf)).finished_at
            await asyncio.sleep(0)  # A piece that ran on the event loop has not let other requests in.
        return finished_at

    async def _run_piece(self, start: int, end: int, deadline: float) -> InferResult:
        inputs = {name: array[start:end] for name, array in self._request.inputs.items()}
        result = await infer(self._model, replace(self._request, inputs=inputs, deadline=deadline))
        for name in self._request.outputs:
            array = result.outputs[name]
            if name not in self._outputs:
                self._outputs[name] = np.empty((self._rows, *array.shape[1:]), array.dtype)
            place = self._outputs[name][start:end]
            if array.shape != place.shape:
                raise DeviceError(f"output {name!r} has shape {list(array.shape)} for {end - start} rows")
            place[...] = array
        return replace(result, outputs={})
