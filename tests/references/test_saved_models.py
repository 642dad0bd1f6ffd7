"""Small models that the libraries save here, with the modules and file formats that the published ones lack."""

import json

import numpy as np
import pytest

from tests.references.calls import embeddings, engine_of
from tests.references.texts import TEXTS

pytestmark = pytest.mark.references

CASED = "google-bert/bert-base-cased"
EVERY_MODE = ["lasttoken", "mean", "weightedmean", "cls", "mean_sqrt_len_tokens", "max"]
PROMPTS = {"prompts": {"query": "Query: ", "passage": "Passage: "}, "default_prompt_name": "passage"}
LIMIT = 1e-4


@pytest.fixture
def save(library, tmp_path):
    def save(like, *arguments, **options):
        library("saving.network", str(tmp_path / "base"), like)
        library(
            "saving.sentence_model", str(tmp_path / "model"), str(tmp_path / "base"), *arguments, **options
        )
        return tmp_path / "model"

    return save


@pytest.fixture
def check(serve, library, compare):
    def check(name, folder, *flags, texts=TEXTS, requests=({},)):
        with serve(name, folder, *flags) as server:
            for options in requests:
                expected = library("answers.embed", str(folder), texts, **options)
                compare(name, "embedding", embeddings(server, texts, **options), expected, LIMIT)
            engine = engine_of(server, name)
            assert engine["padding"], engine["padding_reason"]

    return check


def test_every_pooling_mode_with_prompts(save, check):
    folder = save(CASED, EVERY_MODE, transformer={"max_seq_length": 48, "do_lower_case": True}, **PROMPTS)
    requests = [
        {},
        {"prompt_name": "query"},
        {"prompt_name": "document"},
        {"prompt": ""},
        {"prompt": "Mine: "},
    ]
    check("every-pooling-mode", folder, requests=requests)


def test_dense_layers_in_bfloat16_and_a_shortened_embedding(save, check):
    layers = [(24, "Tanh", True), "normalize", (20, "GELU", True), (16, "Identity", False), "normalize"]
    check(
        "dense-bfloat16", save("FacebookAI/roberta-base", ["mean"], layers, dtype="bfloat16", truncate_dim=12)
    )


def test_the_older_file_formats_in_float16(save, check):
    folder = save(CASED, ["cls", "max", "mean"], [(16, "ReLU", True), "normalize"], dtype="float16")
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = f"sentence_transformers.models.{module['type'].rpartition('.')[2]}"
    flags = {f"pooling_mode_{mode}": True for mode in ("mean_tokens", "max_tokens", "cls_token")}
    dense = {"in_features": 96, "out_features": 16, "bias": True}
    for name, document in {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
        "config_sentence_transformers.json": {"__version__": {"sentence_transformers": "2.0.0"}},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **flags},
        "2_Dense/config.json": {**dense, "activation_function": "torch.nn.modules.activation.ReLU"},
    }.items():
        (folder / name).write_text(json.dumps(document))
    (folder / "3_Normalize/config.json").unlink()
    check("older-float16", folder)


def test_sharded_weights_of_a_masked_language_model(library, tmp_path, check):
    library("saving.network", str(tmp_path), CASED, shard_size="100KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    check("sharded", tmp_path, "--pooling", "mean", "--no-normalize")


def test_the_encoder_of_t5(save, check):
    check("t5", save("google-t5/t5-small", ["mean"], ["normalize"], transformer={"max_seq_length": 200}))


def test_the_last_token_of_gpt2(save, check):
    folder = save("openai-community/gpt2", ["lasttoken", "weightedmean"], transformer={"max_seq_length": 200})
    check("gpt2", folder, texts=[text for text in TEXTS if text])  # GPT-2 makes no token of an empty text.


def test_a_repository_with_its_own_onnx_file(serve, library, compare):
    """It lacks modules.json, so its longest input is the tokenizer's, which the original's files shorten."""
    texts, model = [text for text in TEXTS if len(text) < 500], "Xenova/all-MiniLM-L6-v2"
    expected = library("answers.embed", "sentence-transformers/all-MiniLM-L6-v2", texts)
    with serve("own-onnx", f"hf://{model}", "--pooling", "mean") as server:
        compare(model, "embedding", np.array(embeddings(server, texts)), expected, 1e-5)
