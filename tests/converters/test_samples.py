import zipfile

import numpy as np
import pytest

import trtserve
from converters.probe import samples as samples_module
from converters.probe.samples import Samples, read_samples
from tests import models

PAIR = "(float[N,3] x, int32[N] k) => (float[N,3] y) { y = Relu(x) }"
X, K = np.ones((4, 3)), np.arange(4)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "k": K}, "array 'arr_0' is no input, array 'x' is missing"),
        ({"x": np.ones(3), "k": K}, r"array 'x' has shape \[3\]"),
        ({"x": np.ones((0, 3)), "k": K}, "array 'x' has shape"),
        ({"x": X.astype(str), "k": K}, "array 'x' is <U"),
        ({"x": X * 1e300, "k": K}, "array 'x' holds 1e\\+300, which FP32 cannot"),
        ({"x": X, "k": K + 0.5}, "array 'k' holds 0.5, which INT32 cannot"),
        ({"x": X, "k": K + 2**40}, "array 'k' holds 1099511627776"),
        (
            {"x": np.array([[1], [1, 2]], object), "k": K},
            "array 'x' cannot be read.*Pickled objects are never read",
        ),
    ],
)
def test_a_wrong_array_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(trtserve.ConversionError, match=message):
        Samples(read_samples(tmp_path / "s.npz"), models.model(PAIR))


def test_what_is_no_npz_or_unpacks_too_large_is_refused(tmp_path, monkeypatch):
    np.save(tmp_path / "s.npy", X)
    with pytest.raises(trtserve.ConversionError, match=r"not a whole \.npz file"):
        Samples(read_samples(tmp_path / "s.npy"), models.model(PAIR))
    monkeypatch.setattr(samples_module, "SAMPLES_LIMIT_BYTES", 1 << 20)
    with zipfile.ZipFile(tmp_path / "s.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2 << 20))
    with pytest.raises(trtserve.ConversionError, match="unpack to 2 MiB, over the limit"):
        Samples(read_samples(tmp_path / "s.npz"), models.model(PAIR))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((4, 5)), "k": K}, r"input 'x' has shape \[4, 5\]"),
        ({"x": X, "k": K[:3]}, "differ in their number of rows"),
    ],
)
def test_samples_that_do_not_fit_fail_the_build(convert, tmp_path, arrays, message):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(trtserve.ConversionError, match=message):
        convert(PAIR, samples=tmp_path / "s.npz")


@pytest.mark.parametrize(
    ("text", "shape"), [("1,3", (9, 3)), ("1,3", (9, 1, 3)), ("2,3", (5, 3)), ("3", (9, 3))]
)
def test_rows_are_found_whatever_the_models_first_axis(convert, tmp_path, text, shape):
    np.savez_compressed(tmp_path / "s.npz", x=np.asfortranarray(np.random.default_rng(0).random(shape)))
    plan = convert(f"(float[{text}] x) => (float[{text}] y) {{ y = Neg(x) }}", samples=tmp_path / "s.npz")
    assert (plan.verification.passed, plan.verification.samples) == (True, "real")


def test_samples_are_in_the_key_only_where_they_shape_the_engine(convert, tmp_path, data_dir):
    def key(length, seed, **options):
        np.savez(tmp_path / "s.npz", x=np.random.default_rng(seed).random((4, length)))
        plan = convert(
            "(float[N,S] x) => (float[N,S] y) { y = Neg(x) }",
            data_dir=data_dir,
            samples=tmp_path / "s.npz",
            **options,
        )
        assert [4, length] in [shapes["x"] for shapes in plan.verification.shapes]
        return plan.key

    plain = convert("(float[N,S] x) => (float[N,S] y) { y = Neg(x) }", data_dir=data_dir).key
    assert key(7, 0) == key(9, 1) == plain
    assert key(2000, 0) == key(2000, 0) != plain
    assert key(7, 0, precision="fp16") != key(7, 1, precision="fp16")


def test_samples_verify_a_model_that_rejects_generated_inputs(convert, tmp_path):
    text = """(float[N,2] x, int64[N,1] i) => (float[N,1] y) <int64 k = {1000}> {
        j = Sub(i, k) y = GatherElements<axis = 1>(x, j)
    }"""
    assert (convert(text).verification.passed, convert(text).engine.batching) == (None, False)
    np.savez(tmp_path / "s.npz", x=np.random.default_rng(0).random((6, 2)), i=np.full((6, 1), 1001))
    plan = convert(text, samples=tmp_path / "s.npz")
    assert (plan.verification.passed, plan.engine.batching) == (True, True)


@pytest.mark.parametrize(
    ("text", "arrays", "shape"),
    [
        ("(float[T] x) => (float[T] y) { y = Softmax(x) }", {"x": np.eye(2, 900)}, [900]),
        (
            "(float[N,3] x, float k) => (float[N,3] y) { y = Mul(x, k) }",
            {"x": np.eye(20, 3), "k": np.ones(20)},
            [1, 3],
        ),
    ],
)
def test_whole_inputs_may_be_stacked(convert, tmp_path, text, arrays, shape):
    np.savez(tmp_path / "s.npz", **arrays)
    assert convert(text, samples=tmp_path / "s.npz").verification.shapes[0]["x"] == shape
