from contextlib import ExitStack

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trtserve
from converters.build.preparation import prepare
from converters.build.repair import BATCH_REPAIR
from converters.files.read import read_local
from converters.files.stage import stage
from converters.graph.walk import all_nodes
from converters.job import Job
from converters.probe.runnable import RunnableGraph
from converters.recipe import Recipe
from converters.target import Target
from engines.tensorrt.library import TENSORRT_RTX
from tests import models

RANDOM = np.random.default_rng(0)


def whole(plan):
    return [segment.backend for segment in plan.engine.segments] == ["tensorrt"]


@pytest.mark.parametrize(
    "text",
    [
        "(float[1,2,3] x) => (float[1,6] y) <int64[2] s = {1, 6}> { r = Relu(x) y = Reshape(r, s) }",
        "(float[N,2,3] x) => (float[?,6] y) <int64[2] s = {1, 6}> { y = Reshape(x, s) }",
        """(float[1,2,3] x) => (float[1,2,3] y) <int64[2] rows = {2, 3}, int64[3] back = {1, 2, 3}> {
            f = Reshape(x, rows) p = Softmax(f) y = Reshape(p, back)
        }""",
        """(float[1,2,3] x) => (float[1,3,3] y) <float[1,1,3] token = {7, 8, 9}> {
            y = Concat<axis = 1>(token, x)
        }""",
    ],
)
def test_a_batch_1_export_becomes_batchable(convert, tmp_path, text):
    plan = convert(text, max_batch_size=5)
    assert (plan.engine.repairs, plan.engine.batching, whole(plan)) == ([BATCH_REPAIR], True, True)
    assert (plan.engine.max_batch_size, plan.signature.outputs[0].shape[0]) == (5, -1)
    x, original = RANDOM.standard_normal((5, 2, 3), np.float32), models.original(tmp_path / "model.onnx")
    with trtserve.load(plan) as model:
        assert_allclose(
            model.run({"x": x})["y"], [original({"x": row[None]})["y"][0] for row in x], rtol=1e-5
        )


@pytest.mark.parametrize("graph", ["m = ReduceMax(x) y = Div(x, m)", "y = Transpose(x)"])
def test_one_that_cannot_be_batched_is_served_as_it_is(convert, graph):
    plan = convert(f"(float[1,3] x) => (float[?,?] y) {{ {graph} }}")
    assert (plan.engine.repairs, plan.engine.max_batch_size, plan.verification.passed) == ([], 1, True)
    assert "one row at a time" in plan.engine.notes[-1]


def test_a_batch_is_not_opened_where_rows_would_meet_for_a_rare_value(convert):
    plan = convert(
        """(float[1,4] x) => (float[1,4] y) <int64[1] flat = {4}, int64[2] back = {1, 4}, float gap = {-999},
            int64[2] shift = {1, -1}> {
            f = Reshape(x, flat) [previous] p = Pad(f, shift) missing = Equal(f, gap)
            filled = Where(missing, p, f) y = Reshape(filled, back)
        }"""
    )
    assert (plan.engine.repairs, plan.engine.max_batch_size) == ([], 1)
    assert "node 'previous' (Pad) works across the rows" in plan.engine.batching_reason


@pytest.mark.parametrize(
    ("groups", "repairs"),
    [
        ("r = Mod(s, three) c = Equal(r, zero) k = Where(c, three, one)", []),
        ("c = Greater(s, limit) k = Where(c, three, one)", []),
        ("k = Gather(shape, zero)", [BATCH_REPAIR]),
        ("k = Identity(three)", [BATCH_REPAIR]),
    ],
)
def test_opening_a_batch_writes_in_no_size_that_varies(convert, tmp_path, groups, repairs):
    plan = convert(
        f"""(float[1,S,6] x) => (float[1,S,6] y) <int64[1] zero = {{0}}, int64[1] one = {{1}},
            int64[1] three = {{3}}, int64[1] last = {{-1}}, int64[1] limit = {{5}}> {{
            shape = Shape(x) s = Gather(shape, one) {groups} sizes = Concat<axis = 0>(k, last)
            g = Reshape(x, sizes) p = Softmax(g) y = Reshape(p, shape)
        }}""",
        dim="S=1:4:8",
    )
    x = RANDOM.standard_normal((1, 6, 6), np.float32)
    with trtserve.load(plan) as model:
        expected = models.original(tmp_path / "model.onnx")({"x": x})["y"]
        assert_allclose(model.run({"x": x})["y"], expected, rtol=1e-5)
    assert plan.engine.repairs == repairs


def test_a_repair_that_loses_the_proof_is_dropped(monkeypatch, tmp_path):
    def mix_for_a_rare_value(runnable, refused, inputs):
        return models.model(
            """(float[N] x) => (float[N] y) <float k = {6}, float rare = {1e30}> {
                m = ReduceMax(x) big = Greater(m, rare) p = Mul(x, k) y = Where(big, m, p)
            }"""
        )

    text = "(float[N] x) => (float[N] y) <float[2,2] m = {2, 0, 0, 3}> { d = Det(m) y = Mul(x, d) }"
    monkeypatch.setattr("converters.build.repair._REPAIRS", {"mixed": mix_for_a_rare_value})
    source = read_local(models.save(tmp_path / "m.onnx", text))
    job = Job(source, Recipe(), Target(TENSORRT_RTX, "onnxruntime", None, "portable"), tmp_path / "timing")
    with ExitStack() as opened:
        prepared = prepare(
            job, opened.enter_context(RunnableGraph(stage(source, tmp_path), tmp_path)), opened
        )
    assert (bool(prepared.splitter.refused), prepared.repairs, prepared.signature.batching) == (
        True,
        [],
        True,
    )


@pytest.mark.parametrize("options", [{"max_batch_size": 1}, {"shape": "x=1x3"}])
def test_a_user_who_asks_for_one_row_gets_it(convert, options):
    assert convert("(float[1,3] x) => (float[1,3] y) { y = Relu(x) }", **options).engine.repairs == []


def test_constants_are_folded_where_that_lets_tensorrt_take_a_node(convert):
    plan = convert(
        """(float[N] x) => (float[N] y) <float[2,2] m = {2, 0, 0, 3}, double half = {0.5}> {
            d = Det(m) wide = Cast<to = 11>(d) h = Mul(wide, half) k = Cast<to = 1>(h) y = Mul(x, k)
        }"""
    )
    assert (plan.engine.repairs, whole(plan)) == (["folded constants"], True)
    with trtserve.load(plan) as model:
        assert model.run({"x": [1, 2]})["y"].tolist() == [3, 6]


def test_an_int32_bias_is_folded_to_float(convert):
    if TENSORRT_RTX.version().startswith("1.5."):
        pytest.skip("TensorRT-RTX 1.5 builds no INT8 convolution")
    text = """(float[N,2,4,4] x) => (float[N,3,4,4] y) <float s = {0.05}, float bs = {0.0025}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        wd = DequantizeLinear(w, s, z) bd = DequantizeLinear(b, bs) y = Conv(d, wd, bd)
    }"""
    plan = convert(
        text, {"w": RANDOM.integers(-99, 99, (3, 2, 1, 1), np.int8), "b": np.int32([100, 200, 300])}
    )
    assert (plan.engine.repairs, whole(plan)) == (["folded INT32 biases to float"], True)


@pytest.mark.parametrize(("kind", "zero"), [("int8", -128), ("int8", 7), ("uint8", 0), ("uint8", 131)])
def test_a_quantizer_with_a_zero_point_rounds_alike_in_one_engine(convert, tmp_path, kind, zero):
    plan = convert(f"""(float[N,600] x) => (float[N,600] y) <float s = {{0.25}}, {kind} z = {{{zero}}}> {{
        n = Neg(x) q = QuantizeLinear(n, s, z) d = DequantizeLinear(q, s, z) y = Abs(d)
    }}""")
    assert (len(plan.engine.repairs), whole(plan), plan.engine.batching) == (1, True, True)
    x = np.arange(-600, 600, dtype=np.float32).reshape(2, 600) / 8  # Every tie, and past both ends.
    with trtserve.load(plan) as model:
        assert_array_equal(model.run({"x": x})["y"], models.original(tmp_path / "model.onnx")({"x": x})["y"])


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(n, s) d = DequantizeLinear(q, s)",
        "q = QuantizeLinear(n, scales, zeros) d = DequantizeLinear(q, scales, zeros)",
        "q = QuantizeLinear(n, s) t = Transpose<perm = [0, 1]>(q) d = DequantizeLinear(t, s)",
        """m = ReduceMax<keepdims = 0>(n) c = Greater(m, s) d = If(c) <
            then_branch = a () => (float[N,2] u) <uint8 z = {0}> {
                k = Identity(z) q = QuantizeLinear(n, s, k) u = DequantizeLinear(q, s, k)
            },
            else_branch = b () => (float[N,2] v) { v = Neg(n) }>""",
    ],
)
def test_tensorrt_never_gets_a_quantizer_to_uint8_which_it_would_take_for_int8(convert, body):
    constants = "float s = {0.5}, float[2] scales = {0.5, 0.5}, uint8[2] zeros = {0, 0}"
    plan = convert(f"(float[N,2] x) => (float[N,2] y) <{constants}> {{ n = Neg(x) {body} y = Neg(d) }}")
    for segment in plan.manifest.segments:
        graph = onnx.load(plan.directory / segment.graph_file, load_external_data=False)
        assert segment.backend != "tensorrt" or "QuantizeLinear" not in {n.op_type for n in all_nodes(graph)}
    with trtserve.load(plan) as model:
        assert model.run({"x": [[-100, 3]]})["y"].tolist() == [[-100, 0]]


def test_int8_asks_no_samples_of_a_model_whose_quantizers_became_floats(convert):
    text = """(float[N,2] x) => (float[N,2] y) <float s = {0.5}, uint8 z = {3}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Neg(d)
    }"""
    plan = convert(text, precision="int8")
    assert (whole(plan), plan.engine.lowered_nodes) == (True, 0)


def test_a_repaired_quantized_model_with_a_stale_type_is_lowered(convert):
    text = """(float[N,4] x) => (float[N,4] y) <float s = {0.05}, int8 z = {3}, float[N,4] removed> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = MatMul(d, w)
    }"""
    plan = convert(text, {"w": RANDOM.standard_normal((4, 4), np.float32)}, precision="fp16")
    assert (whole(plan), plan.verification.passed, plan.engine.lowered_nodes > 0) == (True, True, True)


def test_a_dequantizer_on_another_grid_is_left_alone(convert):
    plan = convert("""(float[N,2] x) => (float[N,2] y) <float s = {0.5}, int8 z = {3}, int8 other = {5}> {
        n = Neg(x) q = QuantizeLinear(n, s, z) d = DequantizeLinear(q, s, other) y = Neg(d)
    }""")
    with trtserve.load(plan) as model:
        assert (plan.engine.repairs, model.run({"x": [[0, 1]]})["y"].tolist()) == ([], [[1, 2]])


def test_a_uint8_cast_moves_to_the_edge_and_the_types_stay(convert):
    plan = convert(
        """(uint8[N,4,4,3] x) => (uint8[N,4,4,3] y) {
            t = Transpose<perm = [0, 3, 1, 2]>(x) f = Cast<to = 1>(t) r = Relu(f)
            b = Cast<to = 2>(r) y = Transpose<perm = [0, 2, 3, 1]>(b)
        }"""
    )
    assert (plan.engine.repairs, whole(plan)) == (["moved UINT8 casts to the edge"], True)
    x = RANDOM.integers(0, 256, (2, 4, 4, 3), np.uint8)
    with trtserve.load(plan) as model:
        assert_array_equal(model.run({"x": x})["y"], x, strict=True)


def test_an_opset_too_old_to_run_is_upgraded(convert):
    plan = convert("(float[2,3] x) => (float[2,3] y) { y = Add(x, x) }", opset=6)
    assert (whole(plan), plan.verification.passed, "opset 6" in plan.engine.notes[0]) == (True, True, True)


def test_the_one_division_that_overflows_does_not_kill_the_process(convert):
    plan = convert("(int64[N] a, int64[N] b) => (int64[N] q, int64[N] r) { q = Div(a, b) r = Mod(a, b) }")
    with trtserve.load(plan) as model:
        outputs = model.run({"a": [-(2**63), 7, 7], "b": [-1, -1, 2]})
    assert (outputs["q"].tolist(), outputs["r"].tolist()) == ([-(2**63), -7, 3], [0, 0, 1])


def test_an_stft_step_of_zero_is_an_error_and_not_a_crash(convert):
    text = "(float[1,64,1] x, int64 step) => (float[1,?,9,2] y) <int64 n = {16}> { y = STFT(x, step, , n) }"
    with trtserve.load(convert(text)) as model:
        assert model.run({"x": np.ones((1, 64, 1), "f"), "step": 16})["y"].shape == (1, 4, 9, 2)
        with pytest.raises(trtserve.InputError):
            model.run({"x": np.ones((1, 64, 1), "f"), "step": 0})
