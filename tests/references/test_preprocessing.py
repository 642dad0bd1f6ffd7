"""Our reading of tokenizers and image processors, against that of transformers. No model is built."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from converters.errors import TaskError
from converters.model_files import companions_among
from converters.tasks import image_processor
from converters.tasks.companions import Companions, ModelConfig
from converters.tasks.tokenizer import read_tokenizer, truncation_side
from engines.task_spec import PIXELS, TextSpec
from engines.tasks.images import image_tensors
from engines.tasks.text import TextEncoder, TextOptions
from tests.references.texts import PAIRS, TEXTS

pytestmark = pytest.mark.references

CASED = "google-bert/bert-base-cased"
OF_BERTS_KIND = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    CASED,
    "google-bert/bert-base-multilingual-cased",
    "dslim/bert-base-NER",
]
OTHERS = [
    "Xenova/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "openai-community/gpt2",
]
MAX_TOKENS = 63
"""Odd, so that two long texts cannot have the same share."""


def _files(folder):
    return Companions({path.name: path for path in folder.iterdir()})


@pytest.fixture
def check_tokenizer(library, tmp_path):
    def check(model, without=None, **settings):
        source = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*"))
        (folder := tmp_path / "model").mkdir()
        for name in set(companions_among([path.name for path in source.iterdir()])) - {without}:
            (folder / name).write_bytes((source / name).read_bytes())
        if settings:
            config = folder / "tokenizer_config.json"
            config.write_text(
                json.dumps((json.loads(config.read_text()) if config.exists() else {}) | settings)
            )
        files = _files(folder)
        tokenizer = read_tokenizer(files, files.read("config.json", ModelConfig))
        tokenizer.save(str(saved := tmp_path / "tokenizer.json"), pretty=False)
        encoder = TextEncoder(saved, TextSpec(MAX_TOKENS, truncation_side(files, tokenizer)))
        entries, wrong = [*TEXTS, *PAIRS], []
        for entry, expected in zip(
            entries, library("answers.tokens", str(folder), entries, MAX_TOKENS), strict=True
        ):
            *query, ids = encoder.split([entry] if isinstance(entry, str) else entry)
            if expected[0] and (row := tuple(encoder.row(ids, TextOptions(), "text", *query))) != expected:
                wrong.append(f"{str(entry)[:80]!r}\n  gives {row}\n  not   {expected}")
        assert len(wrong) == 0, wrong[0]

    return check


@pytest.mark.parametrize("model", OF_BERTS_KIND + OTHERS)
def test_a_published_tokenizer(model, check_tokenizer):
    check_tokenizer(model)


@pytest.mark.parametrize("model", OF_BERTS_KIND)
def test_a_tokenizer_from_its_vocabulary_alone(model, check_tokenizer):
    check_tokenizer(model, without="tokenizer.json")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (CASED, {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False}),
        (CASED, {"truncation_side": "left"}),
        (CASED, {"extra_special_tokens": {"image_token": "azy"}}),
        (CASED, {"additional_special_tokens": ["yped"]}),
        (CASED, {"cls_token": "[unused1]", "sep_token": "[unused2]"}),
        ("FacebookAI/roberta-base", {"add_prefix_space": True}),
        ("openai-community/gpt2", {"add_prefix_space": True}),
        ("openai-community/gpt2", {"add_bos_token": True, "add_eos_token": True}),
    ],
)
def test_a_tokenizer_whose_config_differs_from_its_file(model, settings, check_tokenizer):
    check_tokenizer(model, **settings)


@pytest.fixture
def check_processor(library, pictures, tmp_path):
    def check(
        settings, model_type="vit", names=("portrait JPEG", "landscape JPEG", "small PNG", "palette PNG")
    ):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        (tmp_path / image_processor.PROCESSOR_FILE).write_text(json.dumps(settings))
        spec = image_processor.read_image_spec(_files(tmp_path), ModelConfig(model_type))
        sent, files = zip(*(pictures[name] for name in names), strict=True)
        scale, offset = (np.reshape(values, (3, 1, 1)) for values in (spec.scale, spec.offset))
        found = np.concatenate([image_tensors(file, "image", spec)[PIXELS] for file in sent]) * scale + offset
        np.testing.assert_allclose(
            found, library("answers.pixels", str(tmp_path), files), rtol=1e-6, atol=1e-5
        )

    return check


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": 200, "resample": 1, "do_normalize": False},
        {"size": 200, "do_center_crop": True, "crop_size": 161, "image_mean": 0.4, "image_std": 0.2},
        {"size": {"shortest_edge": 100}, "do_center_crop": True, "crop_size": {"height": 131, "width": 117}},
        {"do_center_crop": True, "do_rescale": False, "crop_size": 224},
    ],
    ids=["defaults", "size", "crop", "crop past the edge", "unscaled"],
)
@pytest.mark.parametrize("name", image_processor._CLASSES)
def test_each_class_of_image_processor(name, settings, check_processor):
    crops = settings.get("do_center_crop")
    is_refused = (name == "ConvNext" and crops) or (name == "Siglip" and "size" in settings and not crops)
    with pytest.raises(TaskError, match="not implemented") if is_refused else nullcontext():
        check_processor({"image_processor_type": f"{name}ImageProcessor", **settings})


@pytest.mark.parametrize(
    "model_type", [each for types in image_processor._MODEL_TYPES.values() for each in types]
)
def test_an_image_processor_that_names_no_class(model_type, check_processor):
    check_processor({}, model_type)


@pytest.mark.parametrize("converts", [False, True])
def test_every_kind_of_picture(converts, check_processor, pictures):
    check_processor({"image_processor_type": "ViTImageProcessor", "do_convert_rgb": converts}, names=pictures)
