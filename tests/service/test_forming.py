"""Which lengths share a batch, which bucket it takes, and how a runner's overhead is measured."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.errors import InputError
from engines.runner import BlockingRunner, Interrupt
from engines.signature import InputSpec, Padding, Range, Signature
from service.inference import overhead
from service.inference.forming import bucket, lengths_to_join
from service.inference.queue import BatchQueue, QueuedRequest

GPU, CPU = 1000, 8
"""A batch's overhead, in tokens."""


@pytest.mark.parametrize(
    ("rows_by_length", "oldest", "overhead_tokens", "joined"),
    [
        ({12: 31, 500: 1}, 500, GPU, [500]),
        ({12: 31, 500: 1}, 12, GPU, [12]),
        ({12: 31, 94: 1}, 94, GPU, [94]),
        ({12: 1, 94: 31}, 94, GPU, [12, 94]),
        ({8: 1, 94: 1}, 8, GPU, [8, 94]),
        ({8: 1, 94: 1}, 8, CPU, [8]),
        ({10: 8, 14: 8, 60: 8, 70: 8}, 14, GPU, [10, 14]),
        ({10: 8, 14: 8, 60: 8, 70: 8}, 60, GPU, [60, 70]),
        ({20: 1, 21: 3, 30: 1}, 21, CPU, [20, 21]),
        ({20: 1, 21: 1}, 20, 0, [20]),
        ({19: 5, 20: 64, 21: 5}, 20, GPU, [20]),
        ({20: 40, 21: 40}, 20, GPU, [20]),  # They need two batches either way.
    ],
)
def test_lengths_join_where_padding_costs_less_than_a_batch(rows_by_length, oldest, overhead_tokens, joined):
    assert lengths_to_join(rows_by_length, oldest, 64, overhead_tokens) == joined


@pytest.mark.parametrize(
    ("sent", "limits", "overhead_tokens", "rounded"),
    [
        ((1, 9), (64, 512), GPU, (1, 16)),
        ((3, 17), (64, 512), GPU, (4, 32)),
        ((11, 43), (64, 512), GPU, (12, 48)),
        ((1, 260), (64, 512), GPU, (1, 320)),
        ((16, 260), (64, 512), GPU, (16, 264)),
        ((61, 257), (64, 512), GPU, (61, 257)),
        ((5, 35), (6, 40), GPU, (6, 40)),
        ((16, 32), (64, 512), GPU, (16, 32)),
        ((3, 2), (64, 512), 4, (3, 2)),
        ((33, 1), (64, 1), GPU, (64, 1)),
        ((33, 1), (64, 1), 60, (40, 1)),
        ((33, 1), (64, 1), 5, (33, 1)),
    ],
)
def test_a_bucket_is_as_coarse_as_the_overhead_pays_for(sent, limits, overhead_tokens, rounded):
    assert bucket(*sent, *limits, overhead_tokens) == rounded


@given(st.integers(1, 64), st.integers(1, 500), st.floats(0, 1e6))
def test_a_bucket_holds_the_batch_within_the_limits_and_costs_little(rows, length, overhead_tokens):
    more_rows, longer = bucket(rows, length, 64, 500, overhead_tokens)
    assert rows <= more_rows <= 64 and length <= longer <= 500
    assert more_rows * longer - rows * length <= 3 / 8 * overhead_tokens + 1e-6


@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 300), st.sampled_from(["a", "b", None])), max_size=80
    ),
    st.sampled_from([3, 16, 1000]),
    st.sampled_from([0, CPU, GPU, 1e9]),
)
def test_no_request_starves_or_is_taxed(sent, max_rows, overhead_tokens):
    queue = BatchQueue(max_rows, 1000, math.inf)
    waiting = [
        QueuedRequest({}, rows, group, rows * length, at, length=length)
        for at, (rows, length, group) in enumerate(sent)
    ]
    for request in waiting:
        queue.put(request)
    while waiting:
        batch = queue.take(overhead_tokens)
        assert batch[0] is waiting[0] and len(set(batch)) == len(batch)
        assert sum(request.rows for request in batch) <= max_rows
        assert {request.group for request in batch} == {batch[0].group}
        assert batch[0].group is not None or len(batch) == 1
        longest = max(request.length for request in batch)
        for length in {request.length for request in batch}:  # Running the shorter ones apart would not pay.
            assert (
                sum(r.rows for r in batch if r.length <= length) * (longest - length) <= overhead_tokens / 4
            )
        waiting = [request for request in waiting if request not in batch]
        assert len(queue) == len(waiting)


def test_a_long_queue_is_read_only_near_the_oldest_length():
    class Watched(Counter):
        def __getitem__(self, length):
            read.add(length)
            return super().__getitem__(length)

    read = set()
    assert 2500 in lengths_to_join(Watched(range(5000)), 2500, 64, GPU)
    assert len(read) < 128


class Clocked(BlockingRunner):
    """Moves a clock by what a run would take."""

    def __init__(self, cost_s):
        self.now_s, self._cost_s, self._runs = 0.0, cost_s, 0

    def run(self, inputs, interrupt=None, wanted=None):
        self._runs += 1
        self.now_s += self._cost_s(inputs["x"].size, self._runs)
        return {}

    close = layer_times_ms = None


def refuse(tokens, run):
    raise InputError("only real data")


@pytest.mark.parametrize(
    ("cost_s", "least", "most"),
    [
        (lambda tokens, run: 1e-3 + 1e-6 * tokens, 999, 1001),
        (lambda tokens, run: 2e-3 + 2.5e-4 * tokens, 7.9, 8.1),
        (lambda tokens, run: (2e-3 + 2.5e-4 * tokens) * (5 if run < 5 else 1), 7.9, 8.1),
        (lambda tokens, run: 1e-3 + 1e-6 * tokens + 5 * (run == 3), 999, 1001),
        (lambda tokens, run: max(1e-3, 1e-6 * tokens), 1000, 1200),
        (lambda tokens, run: 1e-3, 64 * 512, 1e7),
        (lambda tokens, run: 1 + 0.1 * tokens, 9.9, 10.1),
        (lambda tokens, run: 1e-9 * tokens**2, 0, 0),
        (refuse, 0, 0),
    ],
    ids=[
        "gpu",
        "cpu",
        "busy at first",
        "one stall",
        "latency floor",
        "flat",
        "slow",
        "no overhead",
        "refused",
    ],
)
def test_the_overhead_is_measured(monkeypatch, cost_s, least, most):
    spec = InputSpec("x", "UINT8", (Range(1, 8, 64), Range(1, 128, 512)))
    signature, runner = Signature((spec,), (), 64, None, padding=Padding({"x": 1}, {})), Clocked(cost_s)
    monkeypatch.setattr(overhead, "perf_counter", lambda: runner.now_s)
    assert least <= np.round(overhead.measure_overhead_bytes(runner, signature, Interrupt()), 3) <= most
