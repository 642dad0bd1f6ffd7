"""INT8 and FP8 over FP16: where Q/DQ go, how ranges are chosen, and what TensorRT then fuses."""

import numpy as np
import onnx
import pytest

import trtserve
from converters.precision.calibration import BINS, entropy_share, percentile_share
from converters.precision.half import Half
from converters.precision.nan_guards import guarded_products
from converters.precision.placement import feed_forward_pairs, find_residuals, widest_convolutions
from converters.precision.qdq import Qdq, calibrated_tensors
from converters.precision.scales import FP8, INT8, activation_scale, quantize
from converters.precision.weights import Weights
from converters.probe.runnable import RunnableGraph
from converters.probe.samples import Samples, read_samples
from converters.target import Target
from converters.tensorrt.kernels import has_fused_attention
from engines.cuda.discovery import Gpu, find_gpus
from engines.loading import open_runner
from engines.signature import InputSpec, Range, Signature
from engines.tensorrt.library import TENSORRT_RTX
from tests import models
from tests.converters.test_precision import DENSE, error, normal

ATTENTION = """(float[N,S,64] x, int64[N,S] mask) => (float[N,S,64] y)
    <int64[4] heads = {0, 0, 2, 32}, int64[3] flat = {0, 0, 64}, int64[2] axes = {1, 2}, float zero = {0},
     float far = {-3.4028235e38}, float scale = {0.177}> {
    q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q2 = Transpose<perm = [0, 2, 1, 3]>(q1) q = Mul(q2, scale)
    k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k = Transpose<perm = [0, 2, 3, 1]>(k1)
    v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm = [0, 2, 1, 3]>(v1)
    seen = Cast<to = 9>(mask) spread = Unsqueeze(seen, axes) penalty = Where(spread, zero, far)
    scores = MatMul(q, k) masked = Add(scores, penalty) p = Softmax<axis = -1>(masked)
    nan = IsNaN(p) guarded = Where(nan, zero, p)
    a0 = MatMul(guarded, v) a1 = Transpose<perm = [0, 2, 1, 3]>(a0) a = Reshape(a1, flat) y = MatMul(a, wo)
}"""
"""As PyTorch exports scaled_dot_product_attention."""
PROJECTIONS = {name: normal(64, 64, seed=n) / 8 for n, name in enumerate(("wq", "wk", "wv", "wo"))}


def save_samples(folder, **arrays):
    np.savez(folder / "samples.npz", **arrays)
    return folder / "samples.npz"


def named(text, **weights):
    """A model whose nodes are named after their results."""
    model = models.model(text, **weights)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def test_attention_stays_fused_and_masked_tokens_have_no_weight(convert, tmp_path):
    samples = save_samples(tmp_path, x=normal(16, 8, 64), mask=np.ones((16, 8), int))
    plans = {
        precision: convert(ATTENTION, PROJECTIONS, 17, precision=precision, samples=samples, dim="S=1:8:128")
        for precision in ("fp16", "int8", "fp8")
    }
    x, mask = normal(1, 8, 64, seed=9), np.array([[1] * 5 + [0] * 3])
    for plan in plans.values():
        assert (has_fused_attention(plan), plan.verification.passed) == (True, True)
        assert plan.engine.activation_bytes <= 1.2 * plans["fp16"].engine.activation_bytes
        with open_runner(plan.emulation()) as runner:
            one, other = (
                runner.run({"x": np.where(mask[..., None], x, filler), "mask": mask})["y"]
                for filler in (x, -3 * x)
            )
        assert np.array_equal(one[:, :5], other[:, :5])
    assert any("not to Ampere" in note for note in plans["fp8"].engine.notes)


@pytest.mark.gpu
def test_an_int8_engine_gives_zeros_for_a_row_with_every_key_masked(convert, tmp_path):
    samples = save_samples(tmp_path, x=normal(16, 8, 64), mask=np.ones((16, 8), int))
    text = ATTENTION.replace("-3.4028235e38", "-inf")
    plan = convert(text, PROJECTIONS, 17, precision="int8", samples=samples, dim="S=1:8:16")
    inputs = {"x": normal(2, 8, 64, seed=9), "mask": np.array([[1] * 5 + [0] * 3, [0] * 8])}
    with trtserve.load(plan) as model:
        y = model.run(inputs)["y"]
    assert (plan.verification.engine_executed, y[1].any()) == (True, False)
    assert error(y, models.original(tmp_path / "model.onnx")(inputs)["y"]) < 0.1


def test_the_moved_nan_guard_gives_the_same_zeros_and_hides_no_nan(tmp_path):
    text = """(float[3,4] s, float[4,2] v) => (float[3,2] y) <float zero = {0}> {
        p = Softmax(s) nan = IsNaN(p) guarded = Where(nan, zero, p) y = MatMul(guarded, v)
    }"""
    model, s, v = named(text), normal(3, 4), normal(4, 2)
    s[1], v[2, 1] = -np.inf, np.nan
    with RunnableGraph(model, tmp_path) as original:
        half = Half("fp16", model, original.types, Weights(model, tmp_path), {})
        expected = original.reference.run({"s": s, "v": v})["y"]
    lowered = half.rewrite(model, {"y", "guarded"}, emulate=False)
    with RunnableGraph(lowered, tmp_path) as moved:
        np.testing.assert_allclose(moved.reference.run({"s": s, "v": v})["y"], expected, atol=3e-3)
    assert "guarded" not in [node.name for node in lowered.graph.node]
    assert (expected[1, 0], np.isnan(expected[:, 1]).all()) == (0, True)


@pytest.mark.parametrize(
    ("scores", "values", "is_moved"),
    [("[3,4]", "[4,2]", True), ("[4]", "[4,2]", False), ("[3,4]", "[4]", False)],
)
def test_a_nan_guard_stays_where_an_operand_is_a_vector(scores, values, is_moved):
    text = f"""(float{scores} s, float{values} v) => (float[] y) <float zero = {{0}}> {{
        p = Softmax(s) nan = IsNaN(p) guarded = Where(nan, zero, p) y = MatMul(guarded, v)
    }}"""
    assert guarded_products(named(text)) == ({"y": "p"} if is_moved else {})


def test_only_the_inputs_of_layers_with_fp32_weights_are_calibrated():
    text = """(float16[N,4,4,4] x) => (float[] y) {
        c = Conv(x, half) s = Add(c, x) wide = Cast<to = 1>(s) scores = MatMul(wide, wide) y = MatMul(scores, w)
    }"""
    model = named(text, half=normal(4, 4, 1, 1).astype(np.float16), w=normal(4, 4))
    assert calibrated_tensors(model, find_residuals(model.graph)) == {"scores"}


def test_a_table_alone_is_quantized_with_no_activation_to_calibrate(convert, tmp_path):
    text = "(int64[N] ids) => (float[N,64] y) { rows = Gather(table, ids) y = Tanh(rows) }"
    samples = save_samples(tmp_path, ids=np.arange(16))
    plan = convert(text, {"table": normal(1024, 64)}, precision="int8", samples=samples)
    assert (plan.engine.lowered_nodes, plan.verification.passed) == (1, True)


@pytest.mark.parametrize(
    ("nodes", "is_mask"),
    [
        ("penalty = Mul(x, far) m = MatMul(penalty, w) y = Softmax(m)", True),
        ("m = Gather(table, ids) s = Add(m, x) y = Softmax(s)", True),
        ("scaled = Mul(x, far) m = MatMul(scaled, w) y = Tanh(m)", False),
        ("m = MatMul(x, w) penalty = Mul(x, far) s = Add(m, penalty) y = Softmax(s)", False),
    ],
)
def test_a_mask_constant_is_never_quantized(tmp_path, nodes, is_mask):
    text = f"(float[N,256] x, int64[N] ids) => (float[N,256] y) <float far = {{-10000}}> {{ {nodes} }}"
    model = named(text, w=normal(256, 256), table=np.triu(np.full((256, 256), -1e4, "f"), 1))
    ranges = dict.fromkeys(("x", "penalty", "scaled"), 1.0)
    lowered, kept = Qdq(INT8, model, Weights(model, tmp_path), ranges, {}).candidates()
    assert ("m" in lowered, "mask" in kept.get("m", "")) == (not is_mask, is_mask)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("a = Conv(x, w) r = Relu(a) b = Conv(r, w) y = Add(b, x)", ("b", "x")),
        ("a = Conv(x, w) b = Conv(a, w) n = BatchNormalization(b, c, c, c, c) y = Add(x, n)", ("b", "x")),
        ("a = Conv(x, w) b = Conv(a, w) s = Conv(x, w) y = Add(s, b)", ("b", "s")),
        ("a = Conv(x, w) y = Add(a, c)", None),
        ("a = Conv(x, w) r = Relu(a) y = Add(r, x)", None),
        ("a = MatMul(x, w) y = Add(a, x)", None),
    ],
)
def test_only_the_skip_connection_of_a_convolution_is_a_residual(nodes, expected):
    model = named(f"(float[N,4,4,4] x) => (float[] y) {{ {nodes} }}", w=normal(4, 4, 1, 1), c=normal(4))
    found = find_residuals(model.graph).get("y")
    assert (found and (found.convolution, found.tensor)) == expected


def test_a_residual_shares_its_quantizer_and_the_widest_convolution_stays_in_fp16(convert, tmp_path):
    text = """(float[N,3,32,32] x) => (float[N,32,8,8] y) {
        [stem] wide = Conv(x, stem) p = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(wide)
        [first] a = Conv<pads = [1, 1, 1, 1]>(p, w) r = Relu(a) b = Conv<pads = [1, 1, 1, 1]>(r, w) [add] y = Add(b, p)
    }"""
    weights = {"stem": normal(32, 3, 1, 1), "w": normal(32, 32, 3, 3) / 17}
    plan = convert(text, weights, precision="int8", samples=save_samples(tmp_path, x=normal(8, 3, 32, 32)))
    ((node, reason),) = [(entry.node, entry.reason) for entry in plan.engine.kept_in_fp32]
    assert (node, "largest" in reason, reason.endswith("it runs in FP16")) == ("stem", True, True)
    graph = onnx.load(plan.directory / plan.manifest.segments[0].emulation_file).graph
    nodes = {node.name: node for node in graph.node}
    assert nodes["add"].input[1] == nodes["first"].input[0]
    assert [node.op_type for node in graph.node].count("QuantizeLinear") == 2


def test_the_widest_convolutions_and_feed_forward_pairs_are_found():
    convolutions = named("(float[] x) => (float[] c) { a = Conv(x, w) b = Conv(a, w) c = Conv(b, w) }").graph
    shapes = {"x": (3,), "a": (100,), "b": (50,), "c": (50,)}
    assert widest_convolutions(convolutions, shapes, "abc") == ["a", "b"]
    text = """(float[N,4] x) => (float[N,4] y) {
        up = MatMul(x, wide) s = Sigmoid(up) act = Mul(up, s) down = MatMul(act, narrow)
        forked = MatMul(down, wide) other = MatMul(forked, narrow) total = ReduceSum(forked) y = Add(other, total)
    }"""
    graph = named(text, wide=normal(4, 16), narrow=normal(16, 4)).graph
    assert feed_forward_pairs(graph, {tensor.name: tensor for tensor in graph.initializer}) == {"up": "down"}


@pytest.mark.parametrize("form", [INT8, FP8])
def test_scales_in_fp16_are_positive_and_clip_nothing(form):
    weights = normal(6, 50) * np.array([0, 1e-9, 1e-4, 1, 100, 1e4], "f")[:, None]
    values, scales, _ = quantize(weights, 0, form=form, in_fp16=True)
    assert np.array_equal(scales.astype(np.float16), scales)
    assert (scales > 0).all()
    assert all(error(values[row].astype("f") * scales[row], weights[row]) < 0.04 for row in range(2, 6))
    assert 1 / activation_scale(1e-9, form, in_fp16=True) < np.finfo(np.float16).max


def test_percentile_and_entropy_clip_outliers_and_nothing_else():
    def histogram(values):
        return np.histogram(np.abs(values), BINS, (0, np.abs(values).max()))[0]

    even, spiked = histogram(np.linspace(0, 1, 500_000)), histogram(np.append(normal(500_000), 40))
    assert min(percentile_share(even, 99.99), entropy_share(even)) > 0.99
    assert 40 * percentile_share(spiked, 99.99) == pytest.approx(3.9, abs=0.1)
    assert 3 < 40 * entropy_share(spiked) < 8
    assert entropy_share(histogram(np.array([0, 0, 1.0]))) == 1


def test_an_outlier_in_the_calibration_is_clipped_because_held_out_rows_gain(convert, tmp_path):
    x, weights = normal(4000, 16), {"a": normal(16, 16), "b": normal(16, 16, seed=1)}
    x[0, 0] = 60
    plan = convert(DENSE, weights, precision="int8", samples=save_samples(tmp_path, x=x))
    notes = " ".join(plan.engine.notes)
    assert "calibrated on 3936 rows of the samples, and judged on the 64 that were held out" in notes
    assert ("are set by" in notes, "are set by min and max" in notes) == (True, False)
    assert plan.engine.lowered_nodes == 2
    with open_runner(plan.emulation()) as runner:
        unseen = {"x": normal(64, 16, seed=3)}
        assert error(runner.run(unseen)["y"], models.original(tmp_path / "model.onnx")(unseen)["y"]) < 0.04


def test_held_out_rows_do_not_calibrate_and_too_few_are_not_held_out(convert, tmp_path):
    x, text = normal(8, 16), "(float[N,16] x) => (float[N,16] y) { y = MatMul(x, a) }"
    x[2] *= 20  # This row is held out, and so is clipped.
    with pytest.raises(trtserve.ConversionError, match="nothing in the model can be lowered to int8"):
        convert(text, {"a": normal(16, 16)}, precision="int8", samples=save_samples(tmp_path, x=x))
    plan = convert(text, {"a": normal(16, 16)}, precision="int8", samples=save_samples(tmp_path, x=x[3:4]))
    assert any("judged on the same samples" in note for note in plan.engine.notes)


@pytest.mark.parametrize(
    ("rows", "count", "is_batched", "held"),
    [
        (Range(1, 8, 64), 7, True, None),
        (Range(1, 8, 64), 12, True, [2, 6, 10]),
        (Range(2, 2, 2), 17, True, [4, 5, 12, 13]),
        (Range(1, 2, 64), 16, False, [4, 5, 12, 13]),
    ],
)
def test_samples_are_split_between_whole_requests(tmp_path, rows, count, is_batched, held):
    model = models.model("(float[N] x) => (float[N] y) { y = Relu(x) }")
    signature = Signature((InputSpec("x", "FP32", (rows,)),), (), rows.max, None if is_batched else "no")
    halves = Samples(read_samples(save_samples(tmp_path, x=np.arange(count))), model).split(signature)
    assert (halves and halves[1].first("x").tolist()) == held
    assert not halves or set(halves[0].first("x").tolist()).isdisjoint(held)


@pytest.mark.parametrize(
    ("capability", "architecture", "has_fp8"),
    [
        ((8, 6), "portable", False),
        ((7, 5), "current", False),
        ((9, 0), "sm80", False),
        ((8, 9), "portable", True),
    ],
)
def test_a_target_without_fp8_names_those_with_it(capability, architecture, has_fp8):
    target = Target(TENSORRT_RTX, "tensorrt-rtx", Gpu(0, "GPU", capability, 1 << 33, "13.0"), architecture)
    if has_fp8:
        assert target.require_fp8() is None
    else:
        with pytest.raises(
            trtserve.ConversionError, match=r"has no FP8.*Ada.*Hopper.*Blackwell.*trtserve convert"
        ):
            target.require_fp8()


def test_a_model_in_int8_is_not_called_fp8(convert):
    text = """(float[N,4] x) => (float[N,4] y) <float s = {0.1}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
    }"""
    with pytest.raises(trtserve.ConversionError, match="already quantized, and not to FP8"):
        convert(text, precision="fp8")


@pytest.mark.gpu
def test_an_fp8_engine_runs_or_the_gpu_is_said_to_lack_it(convert, tmp_path):
    weights, samples = (
        {"a": normal(16, 16), "b": normal(16, 16, seed=1)},
        save_samples(tmp_path, x=normal(32, 16)),
    )
    if find_gpus()[0].capability < (8, 9):
        with pytest.raises(trtserve.ConversionError, match="has no FP8"):
            convert(DENSE, weights, precision="fp8", samples=samples)
    else:
        plan = convert(DENSE, weights, precision="fp8", samples=samples)
        assert (plan.verification.engine_executed, plan.engine.lowered_nodes) == (True, 2)
        assert 0.01 < plan.verification.max_error < 0.15
