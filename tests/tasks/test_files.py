"""Which files make up a model, and what is read from them."""

import json

import pytest

from converters.errors import ConversionError, OptionError
from converters.files.folder import read_given, read_uploaded
from converters.hub import hub_id_of, parse_address
from converters.model_files import choose_graph
from converters.recipe import Recipe
from converters.tasks.companions import Companions
from converters.tasks.reading import read_task
from service.version_options import VersionOptions
from tests.tasks import folders
from tests.tasks.folders import EMBEDDER_FILES, modules, text_files

BARE = text_files("BertModel")
POOLING = "1_Pooling/config.json"
CUT = {"config_sentence_transformers.json": {"truncate_dim": 3}}


def read(tmp_path, files, **options):
    folders.write(tmp_path, files)
    present = {name: tmp_path / name for name, content in files.items() if content is not None}
    return read_task(Companions(present), Recipe.parse(options))


def image_files(processor, model_type="vit", architecture="ViTForImageClassification"):
    config = {"model_type": model_type, "architectures": [architecture]}
    return {"config.json": config, "preprocessor_config.json": processor}


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("onnx/model_quantized.onnx onnx/model.onnx onnx/model_O4.onnx model.safetensors", "onnx/model.onnx"),
        ("onnx/model_qint8_avx512.onnx model.safetensors", "model.safetensors"),
        ("Model.ONNX other.onnx", "Model.ONNX"),
        ("bge.onnx bge_q4.onnx bge-int8.onnx bge_fp16.onnx bge_8bit.onnx bge_half.onnx", "bge.onnx"),
        ("model.safetensors.index.json pytorch_model.bin", "model.safetensors.index.json"),
    ],
)
def test_the_graph_that_is_chosen(names, chosen):
    assert choose_graph(names.split(), "it") == chosen


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("model_quantized.onnx model_uint8.onnx", "no ONNX file with the model's own precision"),
        ("model_optimized.onnx", "no ONNX file with the model's own precision"),
        ("encoder.onnx decoder.onnx", "several ONNX files"),
        ("pytorch_model.bin config.json", "only as a pickle"),
        ("README.md", "no .onnx file"),
    ],
)
def test_no_graph_is_guessed(names, cause):
    with pytest.raises(ConversionError, match=cause):
        choose_graph(names.split(), "it")


def test_a_repositorys_address_and_id(tmp_path):
    assert parse_address("o/r") == parse_address("o/r/") == ("o/r", None, None)
    assert parse_address("o/r@refs/pr/3") == ("o/r", "refs/pr/3", None)
    assert (
        hub_id_of(tmp_path / f"models--BAAI--bge-v1.5/snapshots/{'0' * 40}/onnx/model.onnx")
        == "BAAI/bge-v1.5"
    )
    assert hub_id_of(tmp_path) is None


def test_one_model_has_one_digest_however_it_comes(tmp_path):
    folder = folders.embedder(tmp_path / "m", {"README.md": "A card."})
    folders.write(folder / "onnx", BARE)  # Copies, as Optimum leaves them.
    renamed = folders.embedder(tmp_path / "renamed")
    (renamed / "modules.json").rename(renamed / "Modules.JSON")
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    sources = [
        read_given([folder], None),
        read_given([folder / "onnx"], None),
        read_given([renamed], None),
        read_given([folder / "onnx/model.onnx"], "embed"),
        read_uploaded(files, None),
        read_uploaded({f"top\\{name}": path for name, path in files.items()}, None),
        read_uploaded(read_given([folder], None).files, None),
    ]
    assert len({source.digest for source in sources}) == 1
    assert sorted(sources[0].companions) == sorted(EMBEDDER_FILES)

    alone = read_given([folder / "onnx/model.onnx"], None)
    assert not alone.companions
    assert alone.digest == read_given([folder], "none").digest == read_uploaded(files, "none").digest
    folders.write(folder, {POOLING: {"pooling_mode": "cls"}})
    assert read_given([folder], None).digest not in (sources[0].digest, alone.digest)


def test_an_export_into_a_folder_called_onnx_keeps_its_own_files(tmp_path):
    folders.write(tmp_path, {"config.json": {"of": "another program"}})
    folder = folders.scorer(tmp_path / "onnx", ["score"])
    assert read_given([folder], None).companions["config.json"] == folder / "config.json"


def test_the_options_of_a_task_change_no_other_models_identity():
    plain = VersionOptions.parse({})
    assert not {"task", "pooling", "normalize", "max_tokens", "hub_id"} & plain.model_dump().keys()
    assert VersionOptions.parse({"task": " None "}).for_files(has_companions=False) == plain
    with pytest.raises(OptionError, match="pooling: this is for a text or image task"):
        VersionOptions.parse({"pooling": "mean"}).for_files(has_companions=False)


@pytest.mark.parametrize(
    ("options", "precision"), [({}, "auto"), ({"precision": "fp32"}, "fp32"), ({"task": "none"}, "fp32")]
)
def test_a_task_is_built_in_auto_unless_told_otherwise(options, precision):
    assert Recipe.parse(options).for_files(has_companions=True).precision == precision


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        (EMBEDDER_FILES, {}, ("embed", "mean", True, 16)),
        (
            EMBEDDER_FILES,
            {"pooling": "CLS", "normalize": "False", "max_tokens": 40},
            ("embed", "cls", False, 40),
        ),
        (EMBEDDER_FILES | {"modules.json": modules("Pooling")}, {}, ("embed", "mean", False, 16)),
        (EMBEDDER_FILES | {"sentence_bert_config.json": None}, {}, ("embed", "mean", True, 32)),
        (
            EMBEDDER_FILES | {"sentence_bert_config.json": {"max_seq_length": 99}},
            {},
            ("embed", "mean", True, 40),
        ),
        (
            EMBEDDER_FILES | {POOLING: {"pooling_mode": ["max", "lasttoken"]}},
            {},
            ("embed", "max+last", True, 16),
        ),
        (
            EMBEDDER_FILES | {POOLING: '\ufeff{"pooling_mode_cls_token": true}\r\n'},
            {},
            ("embed", "cls", True, 16),
        ),
        (EMBEDDER_FILES | CUT, {}, ("embed", "mean", False, 16)),
        (EMBEDDER_FILES | CUT, {"normalize": True}, ("embed", "mean", True, 16)),
        (BARE, {"pooling": "max"}, ("embed", "max", True, 32)),
        (
            BARE | {"tokenizer_config.json": {"model_max_length": 1e30}},
            {"pooling": "max"},
            ("embed", "max", True, 40),
        ),
        (
            text_files("RobertaModel", model_type="roberta") | {"tokenizer_config.json": {}},
            {"pooling": "mean"},
            ("embed", "mean", True, 38),
        ),
        (text_files("BertForSequenceClassification", id2label={0: "x"}), {}, ("rerank", None, False, 32)),
        (text_files("BertForSequenceClassification"), {}, ("classify", None, False, 32)),
    ],
)
def test_what_the_files_say(tmp_path, files, options, expected):
    task = read(tmp_path, files, **options).spec
    assert (task.kind, task.pooling, task.is_normalized, task.text.max_tokens) == expected


@pytest.mark.parametrize(
    ("config", "scoring"),
    [
        ({}, "softmax"),
        ({"problem_type": "multi_label_classification"}, "sigmoid"),
        ({"problem_type": "regression"}, "none"),
        ({"id2label": {0: "spam"}}, "sigmoid"),
    ],
)
def test_a_classifiers_scores(tmp_path, config, scoring):
    files = text_files("BertForSequenceClassification", **config)
    assert read(tmp_path, files, task="classify").spec.scoring == scoring


@pytest.mark.parametrize(
    ("files", "resize", "crop", "resample"),
    [
        (image_files({"size": 224}), (224, 224), (224, 224), 2),
        (image_files({"size": 224, "crop_pct": 0.875}, "resnet"), 256, (224, 224), 3),
        (
            image_files({"size": 384, "feature_extractor_type": "ConvNextFeatureExtractor"}),
            (384, 384),
            (384, 384),
            3,
        ),
        (image_files({"size": {"shortest_edge": 256}, "resample": None}, "dinov2"), 256, (224, 224), 3),
        (image_files({"size": [30, 40], "resample": 0}), (30, 40), (30, 40), 0),
    ],
)
def test_how_pictures_are_resized(tmp_path, files, resize, crop, resample):
    image = read(tmp_path, files).spec.image
    assert (image.resize, image.crop, image.resample) == (resize, crop, resample)


@pytest.mark.parametrize(
    ("files", "options", "advice"),
    [
        (BARE, {}, "set `pooling` to mean, cls, last or max"),
        (image_files({}, "dinov2", "Dinov2Model"), {}, "set `pooling` to cls, mean or max"),
        (text_files("BertForMaskedLM"), {}, "Set `task`"),
        (text_files("GPT2LMHeadModel"), {}, "Set `task`"),
        (text_files("BertForTokenClassification"), {"task": "classify"}, "task=none"),
        (text_files("BertForSequenceClassification"), {"task": "rerank"}, "has 2 labels"),
        (text_files("BertForSequenceClassification"), {"normalize": True}, "are for task=embed"),
        (EMBEDDER_FILES | {"modules.json": None}, {"pooling": "mean"}, "modules.json, which is missing"),
        (text_files("BertForSequenceClassification", id2label={1: "a", 2: "b"}), {}, "from 0"),
        (EMBEDDER_FILES, {"max_tokens": 41}, "has 40 positions"),
        (EMBEDDER_FILES | {POOLING: None}, {}, "filename=1_Pooling/config.json"),
        (EMBEDDER_FILES | {POOLING: {"include_prompt": False}}, {}, "set `pooling`"),
        (EMBEDDER_FILES | {"modules.json": modules("Pooling", "LayerNorm")}, {}, "LayerNorm module"),
        (
            EMBEDDER_FILES | {"modules.json": [{"type": "custom_st.Transformer"}]},
            {},
            "no code of a model's is run",
        ),
        (
            EMBEDDER_FILES | {"modules.json": modules("Pooling", "Dense"), "2_Dense/config.json": {}},
            {},
            "pickle",
        ),
        (EMBEDDER_FILES | {"sentence_bert_config.json": {"query_length": 8}}, {}, "'query_length'"),
        (
            EMBEDDER_FILES | {"config.json": json.dumps(BARE["config.json"])[:-1]},
            {},
            "'config.json' cannot be read",
        ),
        (EMBEDDER_FILES | {"modules.json": "version https://git-lfs.github.com/spec/v1"}, {}, "git lfs pull"),
        ({"config.json": {"architectures": ["T5EncoderModel"]}}, {"pooling": "mean"}, "set `max_tokens`"),
        (image_files({"image_processor_type": "EfficientNetImageProcessor"}), {}, "task=none"),
        (image_files({"size": {"shortest_edge": 224}}), {}, "one size"),
        (image_files({}) | {"tokenizer.json": {}}, {}, "both a tokenizer"),
    ],
)
def test_an_open_choice_is_refused_with_the_option_to_set(tmp_path, files, options, advice):
    with pytest.raises(ConversionError) as refusal:
        read(tmp_path, files, **options)
    assert advice in str(refusal.value)
