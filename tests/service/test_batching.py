"""The queue's policy, and what a failed batch does to its callers."""

import time
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from engines.errors import InputError, RunStoppedError
from engines.runner import BlockingRunner
from engines.signature import Floor, InputSpec, OutputSpec, Padding, Range, Signature
from service.errors import UnavailableError
from service.inference.batch import Run, recover
from service.inference.grouping import Grouper
from service.inference.layout import Padder
from service.inference.queue import BatchQueue, QueuedRequest
from service.inference.request import InferRequest
from service.inference.worker import CurrentRun, Pump


def request_of(rows=1, group="a", value=0):
    return QueuedRequest({"x": np.full(rows, value)}, rows, group, 10, time.perf_counter())


def test_a_batch_is_the_oldest_request_and_what_fits_beside_it():
    queue = BatchQueue(4, 100, 1000)
    waiting = [
        request_of(*how) for how in [(2, "a"), (1, "b"), (3, "a"), (2, "a"), (1, None), (1, None), (1, "b")]
    ]
    for request in waiting:
        queue.put(request)
    queue.close()
    batches = [[waiting.index(request) for request in batch] for batch in iter(queue.take, [])]
    assert batches == [[0, 3], [1, 6], [2], [4], [5]]


def queue_of(*sent, delay_s=0.0):
    """Takes the group and the length of each request."""
    queue = BatchQueue(4, 100, 1000, delay_s)
    waiting = [replace(request_of(group=group), length=length) for group, length in sent]
    for request in waiting:
        queue.put(request)
    return queue, waiting


def due_now(queue):
    return queue.gather(time.perf_counter())


def test_rows_that_cannot_join_do_not_fill_a_batch_and_a_full_group_passes_one_that_waits():
    queue, waiting = queue_of(*[(group, 0) for group in "abbbcc"], delay_s=600)
    assert due_now(queue) == []
    queue.put(last := request_of(group="b"))
    assert (queue.take(), due_now(queue)) == ([*waiting[1:4], last], [])
    queue.put(lone := request_of(group=None))
    assert (queue.take(), due_now(queue), len(queue)) == ([lone], [], 3)


def test_a_full_group_never_passes_a_request_that_is_due():
    queue, waiting = queue_of(*[(group, 0) for group in "abbbb"])
    assert (due_now(queue), due_now(queue)) == (waiting[:1], waiting[1:])


def test_a_group_is_no_longer_full_once_a_caller_leaves():
    queue, waiting = queue_of(*[("a", length) for length in (3, 4, 5, 6)], delay_s=600)
    queue.withdraw(waiting[1])
    assert (due_now(queue), len(queue)) == ([], 3)


def test_the_parts_of_a_full_batch_that_was_cut_do_not_wait_again():
    queue, waiting = queue_of(*[("a", length) for length in (5, 90, 5, 200)], delay_s=600)
    assert [due_now(queue) for _ in range(3)] == [waiting[::2], [waiting[1]], [waiting[3]]]
    queue.put(request_of())
    assert due_now(queue) == []


@pytest.mark.parametrize("limits", [(2, 1000), (100, 25)])
def test_the_queue_is_bounded_in_requests_and_in_bytes(limits):
    queue = BatchQueue(4, *limits)
    for _ in range(2):
        queue.put(request_of())
        queue.put(request_of())
        with pytest.raises(UnavailableError, match="queue is full"):
            queue.put(request_of())
        assert len(queue.take()) == 2


class Picky(BlockingRunner):
    def run(self, inputs, interrupt=None, wanted=None):
        if 3 in inputs["x"]:
            raise InputError("no threes")
        return {"y": inputs["x"] * 10}

    close = layer_times_ms = None


def test_only_the_caller_at_fault_gets_the_error():
    batch = [request_of(rows=1 + value % 2, value=value) for value in range(6)]
    recover(Picky(), Run(batch), InputError("no threes"), lambda run: None)
    outcomes = [request.outcome for request in batch]
    results = [str(each) if isinstance(each, Exception) else each.outputs["y"].tolist() for each in outcomes]
    assert results == [[0], [10, 10], [20], "no threes", [40], [50, 50]]


def test_a_batch_that_was_stopped_is_not_run_again():
    batch, runs = [request_of(), request_of()], []
    recover(Picky(), Run(batch), RunStoppedError("stopped"), runs.append)
    assert (runs, [type(request.outcome) for request in batch]) == ([], [RunStoppedError] * 2)


@pytest.mark.parametrize(("wanted", "is_stopped"), [((True, False), False), ((False, False), True)])
def test_a_run_is_stopped_only_once_all_its_callers_have_left(wanted, is_stopped):
    run = Run([replace(request_of(), is_wanted=each) for each in wanted])
    run.stop_if_unwanted()
    assert run.interrupt.is_set == is_stopped


DIMS = (Range(1, 1, 8), Range(1, 4, 20))
PADDED = Signature(
    (InputSpec("x", "INT64", DIMS), InputSpec("mask", "INT64", DIMS), InputSpec("other", "INT64", DIMS)),
    (),
    8,
    None,
    padding=Padding({"x": 1, "mask": 1}, {"y": (1,)}, "mask"),
)


def masked(mask, other=20, first=1):
    mask = np.array(mask)
    x = np.arange(first, first + mask.size).reshape(mask.shape)
    return {"x": x, "mask": mask, "other": np.ones((len(mask), other), np.int64)}


@pytest.mark.parametrize(
    ("inputs", "batch_key", "joins", "length"),
    [
        (masked([[1, 1, 0], [0, 1, 0]]), None, True, 3),
        (masked([[1, 1]], other=5), None, False, 2),
        (masked([[1, 1]]), "another", False, 2),
        (masked([[0, 0]]), None, False, 0),
        (masked([[1, 2]]), None, False, 0),
        (masked([[1, 1], [1, 1]]) | {"other": np.ones((1, 20))}, None, False, 0),
    ],
)
def test_only_the_padded_length_may_differ_in_a_group(inputs, batch_key, joins, length):
    grouper = Grouper(PADDED)
    usual, _ = grouper.group_and_length(InferRequest(masked([[1, 1]]), ()), 1)
    found = grouper.group_and_length(InferRequest(inputs, (), batch_key=batch_key), len(inputs["x"]))
    assert (found[0] == usual, found[1]) == (joins, length)


class Recorder(BlockingRunner):
    def __init__(self, answer):
        self.shapes, self._answer = [], answer

    def run(self, inputs, interrupt=None, wanted=None):
        self.shapes.append(inputs["x"].shape)
        return {"y": self._answer(inputs["x"])}

    close = layer_times_ms = None


def hates_zeros(x):
    if not x.all():
        raise InputError("no zeros")
    return x


def pump_all(runner, signature, sent):
    queue, grouper, waiting = BatchQueue(8, 100, 1 << 20), Grouper(signature), []
    for at, inputs in enumerate(sent):
        group, length = grouper.group_and_length(InferRequest(inputs, ()), rows := len(inputs["x"]))
        waiting.append(QueuedRequest(inputs, rows, group, 100, at, length=length))
        queue.put(waiting[-1])
    queue.close()
    pump = Pump(runner, queue, CurrentRun(), len, pytest.fail, Padder(signature, 1e6, uses_buckets=True))
    while pump.step():
        pass
    assert [r.outcome.outputs["y"].tolist() for r in waiting] == [inputs["x"].tolist() for inputs in sent]
    return waiting


MIXED = [masked([[1] * 3] * 2), masked([[1] * 5], first=20), masked([[1] * 17] * 2, first=40)]


def test_a_padded_batch_stays_in_range_and_counts_only_its_callers_rows():
    runner = Recorder(lambda x: x)
    waiting = pump_all(runner, PADDED, [*MIXED, masked([[0, 0]] * 3)])
    assert runner.shapes == [(8, 20), (3, 2)]
    assert [request.outcome.batch_rows for request in waiting] == [5, 5, 5, 3]
    assert [request.batch_tokens for request in waiting] == [(160, 115), None, None, (3, 0)]


@pytest.mark.parametrize(
    ("answer", "sent", "shapes"),
    [
        (hates_zeros, MIXED, [(8, 20), (2, 3), (3, 17), (1, 5), (2, 17)]),
        (hates_zeros, MIXED[1:2], [(1, 16), (1, 5)]),
        (lambda x: x[:, :5], MIXED[1:2], [(1, 16), (1, 5)]),
    ],
)
def test_padding_never_causes_an_error(answer, sent, shapes, caplog):
    pump_all(runner := Recorder(answer), PADDED, sent)
    assert (runner.shapes, "a padded batch failed" in caplog.text) == (shapes, True)


def test_padding_never_takes_a_size_past_another_that_must_cover_it():
    signature = structs.replace(PADDED, floors=(Floor(("other", 1), (("x", 1),)),))
    pump_all(runner := Recorder(lambda x: x), signature, [masked([[1] * 5], other=6)])
    assert runner.shapes == [(1, 5)]


@pytest.mark.parametrize(("spreads", "shapes"), [(True, [(1, 16), (1, 5)]), (False, [(1, 16)])])
def test_a_nan_that_padding_may_have_caused_is_never_an_answer(spreads, shapes):
    def answer(x):
        y = np.where(x == 0, np.nan, x)
        return y + 0 * y.sum() if spreads else y

    pump_all(runner := Recorder(answer), PADDED, MIXED[1:2])
    assert runner.shapes == shapes


class Labeller(BlockingRunner):
    """Gives scores that any padding turns to NaN if `is_fragile`, and a label that hides the NaN."""

    def __init__(self, is_fragile):
        self.runs, self._is_fragile = [], is_fragile

    def run(self, inputs, interrupt=None, wanted=None):
        x = inputs["x"]
        self.runs.append((x.shape[1], wanted and sorted(wanted)))
        y = x * (np.nan if self._is_fragile and not x.all() else 1.0)
        outputs = {"y": y, "first": y[:, 0], "label": y[:, 0] > 0}
        return {name: outputs[name] for name in wanted or outputs}

    close = layer_times_ms = None


@pytest.mark.parametrize(
    ("sent", "is_fragile", "runs"),
    [
        ([(5, ["first"])], False, [(16, ["first"])]),
        ([(5, ["first"]), (16, ["label"])], False, [(16, ["first", "label"])]),
        ([(5, ["first"]), (6, None)], False, [(16, None)]),
        ([(5, ["first"])], True, [(16, ["first"]), (5, ["first"])]),
        ([(5, ["label"])], True, [(16, ["first", "label", "y"]), (5, ["label"])]),
    ],
)
def test_a_batch_fetches_what_its_requests_want_and_what_can_show_a_nan(sent, is_fragile, runs):
    types = {"y": "FP64", "first": "FP64", "label": "BOOL"}
    signature = structs.replace(PADDED, outputs=tuple(OutputSpec(*each, (-1,)) for each in types.items()))
    queue, runner = BatchQueue(8, 100, 1 << 20), Labeller(is_fragile)
    waiting = [QueuedRequest(masked([[1] * n]), 1, (), 100, 0, length=n, outputs=names) for n, names in sent]
    for request in waiting:
        queue.put(request)
    queue.close()
    pump = Pump(runner, queue, CurrentRun(), len, pytest.fail, Padder(signature, 1e6, uses_buckets=True))
    while pump.step():
        pass
    assert runner.runs == runs
    for request in waiting:
        assert list(request.outcome.outputs) == list(request.outputs or types)
        assert all((array > 0).all() for array in request.outcome.outputs.values())
