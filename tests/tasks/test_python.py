"""Tasks through `trtserve.convert` and `trtserve.load`, and the graphs that are added for them."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import trtserve
from converters.build.staging import stage_model
from converters.files.folder import read_given
from converters.files.stage import save_graph
from converters.recipe import Recipe
from converters.tasks import exporting
from tests.tasks import folders
from tests.tasks.folders import DENSE, HEAD, ids_of, modules, states, unit

TEXTS = ["a cat", "", "dog b c d e"]
POOLINGS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}


def test_a_dense_layer_and_a_shorter_embedding(tmp_path):
    changes = {
        "modules.json": modules("Pooling", "Dense", "Normalize"),
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "config_sentence_transformers.json": {"truncate_dim": 3},
    }
    folders.add_dense(folder := folders.embedder(tmp_path / "m", changes), "2_Dense")
    staged = stage_model(read_given([folder], None), Recipe(), tmp_path)
    session = onnxruntime.InferenceSession(save_graph(staged.model, tmp_path / "staged.onnx"))

    ids = np.array([[folders.CLS, 7, folders.SEP]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    expected = unit(np.tanh(DENSE[0] @ states([7]).mean(0) + DENSE[1]))[:3]
    np.testing.assert_allclose(session.run(["embedding"], inputs)[0][0], expected, atol=1e-5)
    assert not staged.task.is_normalized


@pytest.mark.parametrize("backend", ["auto", pytest.param("tensorrt-rtx", marks=pytest.mark.gpu)])
def test_every_pooling_is_right_and_may_be_padded(tmp_path, shared_data_dir, backend):
    changes = {"modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode": list(POOLINGS)}}
    folder = folders.embedder(tmp_path / "m", changes)
    plan = trtserve.convert(folder, precision="fp32", tf32=False, backend=backend, data_dir=shared_data_dir)
    assert plan.engine.padding, plan.engine.padding_reason
    assert (len(plan.engine.segments), plan.verification.samples) == (1, "real")

    with trtserve.load(plan) as model:
        found = model.embed(TEXTS)
        with pytest.raises(trtserve.InputError, match="called with `embed`"):
            model.classify(TEXTS)
        with pytest.raises(trtserve.InputError, match="put brackets"):
            model.embed("a cat")
    expected = [np.concatenate([pool(states(ids_of(text))) for pool in POOLINGS.values()]) for text in TEXTS]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_reranker(tmp_path, shared_data_dir):
    folder = folders.scorer(tmp_path / "m", ["score"])
    plan = trtserve.convert(folder, precision="fp32", backend="onnxruntime", data_dir=shared_data_dir)
    with trtserve.load(plan) as model:
        found = model.rerank("cat", TEXTS, raw_scores=True)
        with pytest.raises(trtserve.InputError, match="`query` must be one str"):
            model.rerank(None, TEXTS)
    expected = [states(ids_of("cat"), ids_of(text))[0] @ HEAD[:, 0] for text in TEXTS]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("backend", ["auto", pytest.param("tensorrt-rtx", marks=pytest.mark.gpu)])
def test_one_engine_takes_pictures_and_the_originals_tensor(tmp_path, shared_data_dir, backend):
    plan = trtserve.convert(
        folders.colour_classifier(tmp_path / "m"), backend=backend, data_dir=shared_data_dir
    )
    assert (len(plan.engine.segments), plan.engine.batching) == (1, True)
    (path := tmp_path / "red.png").write_bytes(folders.plain_picture((200, 10, 10)))
    pixels = np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32) + 1

    with trtserve.load(plan) as model:
        best = model.classify([path, folders.plain_picture((0, 0, 250))], top_n=1)
        logits = model.run({"pixel_values": pixels})["logits"]
    assert [labels[0]["label"] for labels in best] == ["red", "blue"]
    np.testing.assert_allclose(logits, pixels.mean((2, 3)), atol=2e-3)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"dim": "S=1:4:8"}, "lower `max_tokens`"),
        ({}, {"shape": "input_ids=1x4:1x8:8x16"}, "from 1 to 16 tokens"),
        (
            folders.text_files("BertModel", vocab_size=30522),
            {},
            "the tokenizer that the model was trained with",
        ),
        (folders.text_files("BertModel", vocab_size=20), {}, "has 36 tokens"),
    ],
)
def test_what_could_not_take_every_text_is_refused(tmp_path, changes, options, cause):
    source = read_given([folders.embedder(tmp_path / "m", changes)], None)
    with pytest.raises(trtserve.ConversionError, match=cause):
        stage_model(source, Recipe.parse(options), tmp_path)


def test_a_server_and_a_build_of_tensors_import_nothing_for_tasks():
    names = {"PIL", "safetensors", "tokenizers", "torch", "transformers"}
    code = (
        f"import sys, service.cli.serve, converters.build.steps; print(*{names} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == ""


def test_without_the_extra_the_error_gives_the_command(tmp_path, monkeypatch):
    folder = folders.write(tmp_path / "m", folders.EMBEDDER_FILES | {"model.safetensors": ""})
    monkeypatch.setattr(exporting, "find_spec", lambda name: None)
    with pytest.raises(trtserve.ConversionError, match=r"pip install 'trtserve\[export\]'"):
        stage_model(read_given([folder], None), Recipe(), tmp_path)
