"""Runs a request's rows in pieces, only a few at a time, so that other requests get their turns in between."""

import asyncio
import math
from dataclasses import replace
from operator import attrgetter

import numpy as np

from engines.datatypes import Array
from engines.tasks.pieces import Pieces
from service.inference.model import Model, infer, wait_for_room
from service.inference.request import InferRequest, InferResult
from service.tasks.preparing import Rows

_PIECE_S = 0.05
_MIN_PIECE_TOKENS = 256
"""Fewer would waste a CPU's matrix products."""
_PIECES_AHEAD = 2
_MAX_BATCHES_AHEAD = 3
"""Enough to keep a GPU's two slots busy."""


class Pace:
    """How many tokens one version runs in the time that a piece should take, as its last batch showed."""

    def __init__(self) -> None:
        self.piece_tokens: float = _MIN_PIECE_TOKENS

    def note(self, result: InferResult, length: int) -> None:
        taken_s = max(result.finished_at - result.started_at, 1e-6)
        self.piece_tokens = max(result.batch_rows * length * _PIECE_S / taken_s, _MIN_PIECE_TOKENS)


async def run_rows(model: Model, pace: Pace, rows: Rows, request: InferRequest) -> InferResult:
    """Runs all the rows through the model, and returns their answers in the caller's order.

    `request` gives the deadline and the one output to fetch. Its inputs are not used.
    """
    run = _Run(model, pace, rows, request)
    return await (run.run_piece([0]) if len(rows.lengths) == 1 else run.run_all())


class _Run:
    def __init__(self, model: Model, pace: Pace, rows: Rows, request: InferRequest) -> None:
        self._model, self._pace, self._rows, self._request = model, pace, rows, request
        self._running: dict[asyncio.Task[InferResult], list[int]] = {}
        self._tokens_ahead = self._rows_ahead = 0
        self._has_started = False

    async def run_piece(self, indexes: list[int]) -> InferResult:
        inputs = await self._rows.tensors(indexes)
        if self._has_started:  # A full queue refuses only a request's first piece.
            await wait_for_room(self._model, sum(array.nbytes for array in inputs.values()))
        # The deadline bounds only the wait to start, so it applies to the first piece alone.
        deadline = math.inf if self._has_started else self._request.deadline
        self._has_started = True
        result = await infer(self._model, replace(self._request, inputs=inputs, deadline=deadline))
        if not result.is_out_of_range:
            self._pace.note(result, self._rows.lengths[indexes[0]])
        return result

    async def run_all(self) -> InferResult:
        (name,), results, order = self._request.outputs, list[InferResult](), list[int]()
        pieces = Pieces(self._rows.lengths, self._model.signature)
        try:
            while pieces or self._running:
                while pieces and self._may_run_ahead():
                    indexes = pieces.take(self._pace.piece_tokens)
                    self._running[asyncio.create_task(self.run_piece(indexes))] = indexes
                    self._count_ahead(indexes, 1)
                ended, _ = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                for task in ended:
                    results.append(task.result())
                    order += (indexes := self._running.pop(task))
                    self._count_ahead(indexes, -1)
        finally:
            for task in self._running:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Or asyncio would log it. The caller hears of the first error.
        output: Array = np.concatenate([result.outputs[name] for result in results])[np.argsort(order)]
        return replace(
            min(results, key=attrgetter("started_at")),
            outputs={name: output},
            rows=len(order),
            finished_at=max(result.finished_at for result in results),
            is_out_of_range=any(result.is_out_of_range for result in results),
        )

    def _may_run_ahead(self) -> bool:
        max_rows = _MAX_BATCHES_AHEAD * self._model.signature.max_batch_size
        return self._tokens_ahead < _PIECES_AHEAD * self._pace.piece_tokens and self._rows_ahead < max_rows

    def _count_ahead(self, indexes: list[int], sign: int) -> None:
        self._rows_ahead += sign * len(indexes)
        self._tokens_ahead += sign * len(indexes) * self._rows.lengths[indexes[0]]
