"""A runner returns, and brings to the host, only the outputs that are wanted."""

from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engines.loading import open_runner, warm_up
from engines.onnx_runner import OnnxRunner
from engines.row_by_row import RowByRow
from engines.runner import RunnerOptions
from tests import models
from tests.gpu_sim import control

TWO = """(float[N,64] x) => (float[N,64] large, float[N,1] small) <int64[1] axes = {1}> {
    large = Neg(x)
    small = ReduceMax(large, axes)
}"""
SPLIT = """(float[N,2,2] x) => (float[N,2,2] first, float[N,2,2] inner, float[N] last) {
    first = Neg(x)
    inner = Relu(x)
    d = Det(inner)
    last = Tanh(d)
}"""
CHOICES = [["small"], ["large"], ["large", "small"], None]


def answer(x, wanted):
    outputs = {"large": -x, "small": (-x).max(1, keepdims=True)}
    return {name: outputs[name] for name in wanted or outputs}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert_allclose(found[name], array, atol=1e-5, err_msg=name)


def size_bytes(outputs):
    return sum(array.nbytes for array in outputs.values())


@pytest.mark.parametrize("wrap", [lambda runner: runner, RowByRow], ids=["whole", "row by row"])
def test_on_the_cpu(tmp_path, wrap):
    x = np.random.default_rng(0).random((3, 64), np.float32)
    with wrap(OnnxRunner(models.save(tmp_path / "model.onnx", TWO))) as runner:
        for wanted in CHOICES * 2:
            assert_same(runner.run({"x": x}, wanted=wanted), answer(x, wanted))


def test_on_the_cpu_with_a_type_that_numpy_lacks(tmp_path):
    text = "(float[2] x) => (bfloat16[2] a, float[2] b) { a = Cast<to = 16>(x) b = Neg(x) }"
    with OnnxRunner(models.save(tmp_path / "model.onnx", text)) as runner:
        assert_same(runner.run({"x": np.ones(2, np.float32)}, wanted=["b"]), {"b": [-1, -1]})


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
def test_no_batch_gets_an_earlier_ones_output_as_graphs_take_over(convert, adapter, backend, caplog):
    pytest.importorskip(backend.replace("-", "_"))
    random, expected = np.random.default_rng(0), deque()
    with open_runner(convert(TWO, backend=backend), RunnerOptions(slots=2, cuda_graphs=3)) as runner:
        for _ in range(120):
            x, wanted = random.random((random.integers(1, 5), 64), np.float32), CHOICES[random.integers(4)]
            runner.submit([{"x": x}], wanted=wanted)
            expected.append(answer(x, wanted))
            if len(expected) == 2:
                assert_same(runner.collect(), expected.popleft())
    assert "launches plainly" not in caplog.text


@pytest.mark.simulated
@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
def test_the_warm_ups_graphs_serve_any_outputs_and_download_only_those(convert, backend):
    plan, x = convert(TWO, backend=backend), np.ones((8, 64), np.float32)
    with open_runner(plan, RunnerOptions(slots=2)) as runner:
        warm_up(runner, plan.signature)
        for wanted in CHOICES:
            control.reset()
            for _ in range(2):
                runner.submit([{"x": x}], wanted=wanted)
            for _ in range(2):
                assert_same(runner.collect(), answer(x, wanted))
            assert control.downloaded_bytes() == 2 * size_bytes(answer(x, wanted))
            assert control.calls("cuGraphLaunch") + control.calls("rtx_graph_launch") == 2
            assert control.violations() == []


@pytest.mark.simulated
def test_a_new_graph_is_checked_on_the_outputs_that_were_not_wanted_too(convert, caplog, monkeypatch):
    plan, x = convert(TWO, backend="tensorrt"), np.ones((1, 64), np.float32)
    monkeypatch.setenv("GPU_SIM_IDLE_REPLAY", "1")
    with open_runner(plan) as runner:
        for _ in range(4):
            assert_same(runner.run({"x": x}, wanted=["small"]), answer(x, ["small"]))
    assert "different values for output 'large'" in caplog.text


@pytest.mark.simulated
def test_an_output_sized_by_the_data_may_stay_on_the_device(convert):
    text = "(float[1,4] x) => (int64[2,?] at, float[1,4] y) { at = NonZero(x) y = Neg(x) }"
    with open_runner(convert(text, backend="tensorrt")) as runner:
        for number, row in enumerate([[0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1], [1, 0, 0, 0]] * 2):
            x = np.array([row], np.float32)
            expected = {"y": -x} if number % 3 else {"at": np.array(np.nonzero(x))}
            control.reset()
            assert_same(runner.run({"x": x}, wanted=list(expected)), expected)
            assert control.downloaded_bytes() == size_bytes(expected)


@pytest.mark.simulated
def test_a_split_model_downloads_what_is_wanted_and_what_leads_to_it(convert, tmp_path):
    plan, x = convert(SPLIT, backend="tensorrt"), np.random.default_rng(0).random((3, 2, 2), np.float32)
    assert [segment.backend for segment in plan.manifest.segments] == ["tensorrt", "onnxruntime", "tensorrt"]
    expected = models.original(tmp_path / "model.onnx")({"x": x})
    cases = [(["first"], 48), (["inner"], 48), (["last"], 60), (["inner", "last"], 60), (None, 108)]
    with open_runner(plan, RunnerOptions(cuda_graphs=0)) as runner:
        for wanted, downloaded_bytes in cases:
            control.reset()
            assert_same(runner.run({"x": x}, wanted=wanted), {n: expected[n] for n in wanted or expected})
            assert control.downloaded_bytes() == downloaded_bytes
