"""FP16, BF16 and INT8, through TensorRT's real builder."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import trtserve
from converters.build.steps import build
from converters.files.read import read_local
from converters.job import Job
from converters.recipe import Recipe
from converters.target import Target, choose_target
from converters.tensorrt.kernels import has_fused_attention
from engines.cache import EngineCache
from engines.loading import open_runner
from engines.plan import Plan, read_manifest
from engines.tensorrt.library import TENSORRT_RTX
from tests import models
from tests.server import cli

DENSE = (
    "(float[N,16] x) => (float[N,16] y) { [first] h = MatMul(x, a) r = Relu(h) [second] y = MatMul(r, b) }"
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def kept(plan):
    return {entry.node: entry.reason for entry in plan.engine.kept_in_fp32}


@pytest.fixture
def samples(tmp_path):
    def samples(**arrays):
        np.savez(tmp_path / "samples.npz", **arrays)
        return tmp_path / "samples.npz"

    return samples


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("fp16", 1e-5, 1e-3), ("bf16", 1e-3, 1e-2), ("int8", 2e-3, 5e-2), ("fp8", 1e-2, 1e-1)],
)
def test_the_cpu_rounds_the_weights_and_the_edge_keeps_its_types(
    convert, samples, tmp_path, precision, least, most
):
    weights = {"a": normal(16, 16), "b": normal(16, 16, seed=1)}
    plan = convert(
        DENSE, weights, opset=11, precision=precision, samples=samples(x=normal(64, 16).astype(float))
    )
    assert (plan.engine.precision, plan.verification.samples, plan.engine.batching) == (
        precision,
        "real",
        True,
    )
    assert plan.verification.emulated
    x = normal(8, 16, seed=5).clip(-3, 3)
    with trtserve.load(plan) as model:
        y = model.run({"x": x})["y"]
    assert y.dtype == np.float32
    assert (
        least
        < error(y, models.original(tmp_path / "model.onnx")({"x": x})["y"])
        < min(most, plan.verification.max_error)
    )
    assert f"computes in FP32 from the {precision} weights" in plan.engine.notes[-1]


def test_nodes_that_would_overflow_fp16_are_kept_and_named(convert, samples):
    text = """(float[N,4] x) => (float[N,4] y) <float k = {500}> {
        [small] h = Relu(x) [grow] g = Mul(h, k) [shrink] d = Div(g, k) y = Tanh(d)
    }"""
    assert kept(convert(text, precision="fp16")) == {}
    plan = convert(text, precision="fp16", samples=samples(x=300 * np.ones((4, 4))))
    assert list(kept(plan)) == ["grow", "shrink"]
    assert "reaches 1.5e+05, and would overflow FP16" in kept(plan)["grow"]
    with trtserve.load(plan) as model:
        assert model.run({"x": [[300, 0, -1, 200]]})["y"].tolist() == [[1, 0, 0, 1]]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_mask_of_the_largest_float_stays_finite_though_no_sample_is_padded(convert, samples, precision):
    text = """(float[N,4] x, float[N,4] mask) => (float[N,4] y) <float least = {-3.4028235e38}, float one = {1}> {
        off = Sub(one, mask) [penalty] p = Mul(off, least) r = Relu(x) s = Add(r, p) y = Softmax(s)
    }"""
    plan = convert(text, precision=precision, samples=samples(x=normal(4, 4), mask=np.ones((4, 4))))
    assert "would overflow" in kept(plan)["penalty"]
    with trtserve.load(plan) as model:
        assert model.run({"x": [[1, 2, 3, 4]], "mask": [[0, 0, 0, 0]]})["y"].tolist() == [[0.25] * 4]


def test_an_epsilon_still_guards_its_division(convert):
    text = """(float[N,4] x) => (float[N,4] y) <int64[1] axes = {1}, float eps = {1e-12}> {
        r = Relu(x) n = ReduceL2(r, axes) c = Clip(n, eps) s = Shape(x) e = Expand(c, s) y = Div(r, e)
    }"""
    with trtserve.load(convert(text, precision="fp16")) as model:
        assert model.run({"x": [[0, 0, 0, 0]]})["y"].tolist() == [[0] * 4]


def test_ranges_are_measured_on_every_row_of_the_samples(convert, samples):
    x = normal(2000, 4)
    x[1017] = 1e6
    text = "(float[N,4] x) => (float[N,4] y) { [wide] t = Tanh(x) y = Neg(t) }"
    assert list(kept(convert(text, precision="fp16", samples=samples(x=x)))) == ["wide"]


def test_the_most_sensitive_layer_is_kept_until_the_tolerance_holds(convert, samples):
    a, b = normal(16, 16), normal(16, 16, seed=1)
    a[:, 0], b[0] = 1000 * a[:, 0], 0  # An outlier that the second layer ignores, but that sets its scale.
    plan = convert(DENSE, {"a": a, "b": b}, precision="int8", samples=samples(x=normal(64, 16)))
    assert (list(kept(plan)), plan.engine.lowered_nodes) == (["second"], 1)
    assert plan.verification.max_error < 0.05


def test_where_nothing_can_be_lowered_the_build_says_so(convert, samples):
    weights, path = {"a": normal(16, 16), "b": normal(16, 16)}, samples(x=normal(8, 16))
    with pytest.raises(
        trtserve.ConversionError, match=r"nothing in the model can be lowered to int8.*'first'"
    ):
        convert(DENSE, weights, precision="int8", samples=path, tolerance=1e-6)
    with pytest.raises(trtserve.ConversionError, match="give `samples`"):
        convert(DENSE, weights, precision="int8")


def test_a_quantized_model_passes_through_without_samples(convert):
    text = """(float[N,4] x) => (float[N,4] y) <float s = {0.1}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
    }"""
    plan = convert(text, precision="int8")
    assert (plan.engine.lowered_nodes, "already in int8" in plan.engine.notes[0]) == (0, True)


def test_a_split_model_is_lowered_on_both_sides_of_the_cut(convert):
    plan = convert(
        "(float[N,3,3] x) => (float[N] y) { r = Sigmoid(x) d = Det(r) y = Tanh(d) }", precision="fp16"
    )
    assert (plan.engine.lowered_nodes, len(plan.engine.segments)) == (2, 3)


@st.composite
def layers(draw):
    """A layer's text, its weights' shapes, and the shape of one row."""
    size = st.integers(1, 6)
    kind, outputs = draw(st.sampled_from(["Gemm", "MatMul", "Conv", "ConvTranspose"])), draw(size)
    if kind in ("Gemm", "MatMul"):
        row = draw(st.tuples(size) | st.tuples(size, size, size))
        axis, flipped = draw(st.integers(1, len(row))), kind == "Gemm" and draw(st.booleans())
        shape = (math.prod(row[axis - 1 :]), outputs)
        product = (
            f"y = Gemm<transB = {int(flipped)}>(f, w, b)"
            if kind == "Gemm"
            else "p = MatMul(f, w) y = Add(p, b)"
        )
        return (
            f"f = Flatten<axis = {axis}>(x) {product}",
            shape[:: -1 if flipped else 1],
            outputs,
            row,
            shape[0],
        )
    groups, channels, kernel = draw(st.integers(1, 2)), draw(size), draw(st.integers(1, 3))
    stride, pad = draw(st.integers(1, 2)), draw(st.integers(0, kernel // 2))
    attributes = f"group = {groups}, strides = {[stride] * 2}, pads = {[pad] * 4}"
    shape = (groups * outputs, channels) if kind == "Conv" else (groups * channels, outputs)
    row = (groups * channels, draw(st.integers(3, 8)), draw(st.integers(3, 8)))
    return (
        f"y = {kind}<{attributes}>(x, w, b)",
        (*shape, kernel, kernel),
        groups * outputs,
        row,
        channels * kernel**2,
    )


@pytest.mark.parametrize("backend", ["onnxruntime", "portable", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
@settings(max_examples=10)
@given(layers())
def test_layers_agree_across_back_ends_and_precisions(shared_data_dir, backend, precision, layer):
    graph, weight_shape, outputs, row, fan_in = layer
    random, recipe = np.random.default_rng(0), Recipe(precision=precision, max_batch_size=8)
    x, calibration = (random.uniform(-1, 1, (rows, *row)).astype("f") for rows in (8, 64))
    weights = {
        "w": random.uniform(-1, 1, weight_shape) / math.sqrt(fan_in),
        "b": random.uniform(-1, 1, outputs),
    }
    target = Target(None, "onnxruntime")
    if backend != "onnxruntime":
        target = choose_target("auto", EngineCache(shared_data_dir / "engines"), serving=True)
    # The simulated TensorRT builds with RTX too.
    has_no_int8_convolution = target.flavour and TENSORRT_RTX.version().startswith("1.5.")
    assume(not (has_no_int8_convolution and precision == "int8" and "Conv" in graph))
    with tempfile.TemporaryDirectory() as name:
        # The Neg can be lowered even where the layer cannot, as ConvTranspose to BF16 in TensorRT-RTX.
        text = f"(float[N,{','.join(map(str, row))}] x) => (float[] out) {{ {graph} out = Neg(y) }}"
        path = models.save(
            Path(name, "m.onnx"), text, **{key: array.astype("f") for key, array in weights.items()}
        )
        np.savez(Path(name, "s.npz"), x=calibration)
        (directory := Path(name, "plan")).mkdir()
        job = Job(
            read_local(path).with_samples(Path(name, "s.npz")), recipe, target, shared_data_dir / "timing"
        )
        assert build(job, directory).judged(recipe.allowed_error).passed
        plan = Plan(directory, read_manifest(directory), target.runs_on)
        assert plan.runs_engine == (backend == "gpu")
        assert (plan.manifest.lowered_nodes > 0) == (precision != "fp32")
        with open_runner(plan.emulation() or plan) as runner:
            actual, expected = runner.run({"x": x})["out"], models.original(path)({"x": x})["out"]
    assert error(actual, expected) < recipe.allowed_error
    assert np.mean((actual - expected) ** 2) < 0.005


def tokens(seed, rows, length):
    ids = np.random.default_rng(seed).integers(1000, 30000, (rows, length))
    ids[:, 0], ids[:, -1] = 101, 102
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("precision", "most_mb", "least_cosine"), [("fp16", 55, 0.9999), ("int8", 55, 0.98)])
def test_minilm_is_small_and_holds_on_new_inputs(minilm, data_dir, samples, precision, most_mb, least_cosine):
    options = {}
    if precision == "int8":  # Ranking the layers takes dozens of runs, so the inputs are kept small.
        options = {"samples": samples(**tokens(0, 8, 32)), "dim": "sequence_length=1:32:48"}
    plan = trtserve.convert(minilm, data_dir=data_dir, precision=precision, **options)
    with open_runner(plan.emulation() or plan) as runner:
        (actual,) = runner.run(tokens(1, 16, 48)).values()
    (expected,) = models.original(minilm)(tokens(1, 16, 48)).values()
    assert (
        np.vdot(actual, expected.astype(float)) / np.linalg.norm(actual) / np.linalg.norm(expected)
        > least_cosine
    )
    assert plan.engine_path.stat().st_size < most_mb * 1e6
    assert has_fused_attention(plan)


def deep(depth=6):
    """A stack of dense layers, as its text and its weights."""
    nodes = " ".join(f"[layer{n}] h{n + 1} = MatMul(h{n}, w{n})" for n in range(depth))
    weights = {f"w{n}": normal(32, 32, seed=n) / 6 for n in range(depth)}
    return f"(float[N,32] h0) => (float[N,32] h{depth}) {{ {nodes} }}", weights


def test_tuning_leaves_a_margin_for_sums_in_fp16(convert):
    emulated = convert(*deep(), precision="fp16", backend="onnxruntime").verification.max_error
    plan = convert(*deep(), precision="fp16", backend="onnxruntime", tolerance=1.2 * emulated)
    assert 0 < plan.engine.lowered_nodes < 6
    assert 1.4 * plan.verification.max_error < 1.2 * emulated


@pytest.mark.simulated
def test_the_simulated_engine_errs_more_than_the_emulation(convert):
    emulated = convert(*deep(), precision="fp16", backend="onnxruntime").verification.max_error
    assert 1.3 * emulated < convert(*deep(), precision="fp16").verification.max_error < 3 * emulated


@pytest.mark.simulated
def test_an_engine_that_misses_its_tolerance_is_built_again_with_more_in_fp32(convert, data_dir, monkeypatch):
    monkeypatch.setenv("GPU_SIM_FP16_SUM_ERROR", "7")
    plan = convert(*deep(), precision="fp16", data_dir=data_dir)
    assert (plan.verification.passed, 0 < plan.engine.lowered_nodes < 6) == (True, True)
    assert any("so it was built again" in note for note in plan.engine.notes)
    assert all("the engine missed the tolerance" in reason for reason in kept(plan).values())


@pytest.mark.simulated
def test_a_plan_from_a_host_with_no_gpu_is_rebuilt_if_it_misses_on_one(data_dir, monkeypatch, tmp_path):
    path = models.save(tmp_path / "deep.onnx", deep()[0], **deep()[1])
    result = cli("convert", path, "--precision", "fp16", "--data-dir", data_dir, env={"GPU_SIM_DEVICES": "0"})
    assert "6 nodes in fp16" in result.stdout
    monkeypatch.setenv("GPU_SIM_FP16_SUM_ERROR", "7")
    plan = trtserve.convert(path, precision="fp16", data_dir=data_dir, backend="tensorrt-rtx")
    assert plan.key in result.stdout
    assert (plan.cache_hit, plan.verification.passed, plan.engine.lowered_nodes < 6) == (False, True, True)


@pytest.mark.simulated
def test_rebuilding_ends_where_no_choice_of_layers_holds(convert, data_dir, monkeypatch):
    monkeypatch.setenv("GPU_SIM_FP16_SUM_ERROR", "200")
    with pytest.raises(trtserve.ConversionError, match="verification failed"):
        convert(*deep(), precision="fp16", data_dir=data_dir)


def test_the_scores_behind_a_label_are_held_to_the_tolerance(convert, samples):
    text = DENSE.replace("(float[N,16] y)", "(int64[N,1] label)").replace(
        "}", "label = ArgMax<axis = 1>(y) }"
    )
    a, b = normal(16, 16), normal(16, 16, seed=1)
    a[:, 0], b[0] = 1000 * a[:, 0], 0
    assert list(
        kept(convert(text, {"a": a, "b": b}, precision="int8", samples=samples(x=normal(4, 16))))
    ) == ["second"]
