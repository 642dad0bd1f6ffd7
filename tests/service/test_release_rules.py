"""The pure parts of a release, as tables: the canary's share, what serves, and what a version changes."""

from dataclasses import replace
from itertools import accumulate

import pytest
from msgspec import structs

from converters.report import TaskReport
from engines.signature import InputSpec, OutputSpec, Range
from service.lifecycle import policy
from service.lifecycle.split import Split
from service.store.interface import Interface, changes
from service.store.records import CanaryRecord
from tests.service.test_policy import key, stored


@pytest.mark.parametrize("percent", [0, 0.5, 10, 33, 50, 90, 100])
def test_the_share_is_exact_and_follows_no_pattern(percent):
    split = Split(percent)
    draws = [split.draw() for _ in range(12_000)]
    assert max(abs(taken - n * percent / 100) for n, taken in enumerate(accumulate(draws), 1)) < 1
    for period in (2, 4, 10):
        for phase in range(period):
            own = draws[phase::period]
            assert 100 * sum(own) / len(own) == pytest.approx(percent, abs=9)


def test_a_draw_that_is_put_back_costs_no_share():
    split, taken = Split(10), 0
    for _ in range(200):
        split.put_back(split.draw())
        taken += split.draw()
    assert taken == 20


def model(letters, staged=(), canary=None, beside=1, **record):
    canary = canary and CanaryRecord(canary, 10, beside)
    return replace(stored(letters, **record), staged=frozenset(staged), canary_record=canary)


@pytest.mark.parametrize(
    ("found", "default", "canary"),
    [
        (model("rr", staged=[2]), 1, None),
        (model("rd", staged=[2]), 1, None),
        (model("-r", staged=[2], pinned=1), None, None),
        (model("rr", staged=[2], unloaded=True, first_since_unload=2), None, None),
        (model("rr", staged=[2], canary=2), 1, 2),
        (model("rrr", staged=[2], canary=2, pinned=1), 1, 2),
        (model("rrr", staged=[2], canary=2), 3, None),
        (model("rr", canary=2, pinned=2), 2, None),
        (model("r-", canary=2), 1, None),
        (model("r", canary=1), 1, None),
        (model("rr", staged=[2], canary=2, unloaded=True), None, None),
    ],
)
def test_the_default_and_the_canary(found, default, canary):
    versions = policy.default_version(found), policy.canary_version(found)
    assert [record and record.version for record in versions] == [default, canary]
    assert not policy.is_damaged(found)


@pytest.mark.parametrize(
    ("loaded", "wanted", "canary"), [([], {1}, None), ([1], {1, 2}, None), ([1, 2], {1, 2}, key(2))]
)
def test_a_canary_loads_after_its_default_and_takes_requests_once_loaded(loaded, wanted, canary):
    decision = policy.decide(
        model("rr", staged=[2], canary=2), policy.InProcess(loaded=list(map(key, loaded)))
    )
    assert ({each.version for each in decision.wanted}, decision.canary) == (wanted, canary)


def test_a_rollback_passes_over_staged_and_failed_versions():
    assert model("rfrr", staged=[3]).newest_ready(below=4).version == 1


def ids(rows=64, length=(1, 512), name="ids", datatype="INT64", **more):
    return InputSpec(name, datatype, (Range(1, 1, rows), Range(length[0], length[0], length[1])), **more)


SCORES, EXTRA = OutputSpec("scores", "FP32", (-1, 2)), OutputSpec("extra", "FP32", (-1,))
BASE = Interface(
    inputs=(ids(table_size=100),),
    outputs=(SCORES, EXTRA),
    engine_dims={"ids": ids(length=(1, 256)).dims},
    max_batch_size=64,
    max_request_rows=64,
    precision="fp32",
    labels={"scores": "a"},
)


@pytest.mark.parametrize(
    ("new", "said", "breaks"),
    [
        ({}, [], False),
        ({"inputs": (ids(256, (1, 999)),), "max_batch_size": 256, "max_request_rows": 256}, [], False),
        ({"inputs": (ids(), ids(name="mask", is_optional=True))}, [], False),
        ({"inputs": (ids(name="it's"),)}, ["'ids' is gone", '"it\'s" is new'], True),
        ({"inputs": (ids(datatype="INT32"),)}, ["'ids' changes from INT64 to INT32"], True),
        ({"inputs": (ids(length=(600, 600)),)}, ["shape from [1..64, 1..512] to [1..64, 600]"], True),
        ({"inputs": (ids(length=(1, 128)),)}, ["narrows from [1..64, 1..512] to [1..64, 1..128]"], False),
        ({"engine_dims": {"ids": ids(length=(1, 128)).dims}}, ["engine for input 'ids' narrows"], False),
        ({"inputs": (ids(table_size=50),)}, ["from 100 entries to 50"], False),
        ({"inputs": (ids(8),), "max_batch_size": 8, "max_request_rows": 8}, ["drops from 64 to 8"], False),
        ({"max_batch_size": 8}, ["batch size drops from 64 to 8"], False),
        ({"max_request_rows": 8}, ["(max_request_rows) drop from 64 to 8"], False),
        ({"outputs": (SCORES,)}, ["'extra' is gone"], False),
        ({"outputs": (EXTRA, SCORES)}, ["order of the outputs"], False),
        (
            {"outputs": (OutputSpec("scores", "FP16", (-1, 3)), EXTRA)},
            ["FP32 to FP16", "[-1, 2] to [-1, 3]"],
            False,
        ),
        ({"labels": {}}, ["'scores' loses its labels"], False),
        ({"labels": {"scores": "b"}}, ["'scores' has other labels"], False),
        ({"precision": "fp16"}, ["precision changes from fp32 to fp16"], False),
        ({"unbatched_reason": "rows mix", "unpadded_reason": "no batch"}, ["one by one: rows mix"], False),
        ({"unpadded_reason": "no mask"}, ["Padding is lost"], False),
    ],
)
def test_what_a_version_changes(new, said, breaks):
    found = changes(BASE, structs.replace(BASE, **new))
    assert len(found) == len(said), found
    assert all(part in change.text for part, change in zip(said, found, strict=True)), found
    assert any(change.breaks_every_request for change in found) == breaks


@pytest.mark.parametrize(
    ("new", "said", "breaks"),
    [
        ({"inputs": (ids(name="tokens"),)}, "Input 'ids' is gone", False),
        ({"inputs": (ids(datatype="INT32"),)}, "INT64 to INT32", False),
        ({"task": TaskReport(kind="classify", takes="image")}, "to classify image", True),
    ],
)
def test_callers_of_a_task_name_no_tensor(new, said, breaks):
    old = structs.replace(BASE, task=TaskReport(kind="classify", takes="text"))
    found = changes(old, structs.replace(old, **new))
    assert (said in found[0].text, any(change.breaks_every_request for change in found)) == (True, breaks)
