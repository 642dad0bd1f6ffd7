"""Folders in Hugging Face's layout around tiny graphs, and what NumPy says that each should answer."""

import io
import json
import string

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from tests import models

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    ":",
    "query",
    "cat",
    "dog",
    "Cat",
    *string.ascii_lowercase,
]
UNK, CLS, SEP = 1, 2, 3
WIDTH, POSITIONS = 8, 40
_random = np.random.default_rng(0)
TABLES = {
    name: _random.standard_normal(shape).astype(np.float32)
    for name, shape in {
        "words": (len(WORDS), WIDTH),
        "types": (2, WIDTH),
        "places": (POSITIONS, WIDTH),
    }.items()
}
HEAD = _random.standard_normal((WIDTH, 3)).astype(np.float32)
DENSE = _random.standard_normal((4, WIDTH)).astype(np.float32), _random.standard_normal(4).astype(np.float32)
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)

_TEXT_INPUTS = "int64[N,S] input_ids, int64[N,S] attention_mask, int64[N,S] token_type_ids"
_STATES = """
    zero = Constant<value_ints=[0]>()  one = Constant<value_ints=[1]>()  two = Constant<value_ints=[2]>()
    length = Shape<start=1, end=2>(input_ids)
    place = Slice(places, zero, length, zero)
    word = Gather(words, input_ids)  kind = Gather(types, token_type_ids)
    typed = Add(word, kind)  summed = Add(typed, place)  embedding = Tanh(summed)
    mask = Cast<to=1>(attention_mask)  column = Unsqueeze(mask, two)
    kept = Mul(embedding, column)  context = ReduceSum<keepdims=1>(kept, one)
    last_hidden_state = Add(embedding, context)
"""


def ids_of(text):
    return [WORDS.index(word) if word in WORDS else UNK for word in text.lower().replace(":", " : ").split()]


def states(first, second=None):
    """The token vectors for the ids of one text, or of a pair."""
    ids = [CLS, *first, SEP, *([] if second is None else [*second, SEP])]
    types = (np.arange(len(ids)) >= len(first) + 2).astype(int)
    own = np.tanh(TABLES["words"][ids] + TABLES["types"][types] + TABLES["places"][: len(ids)])
    return own + own.sum(0)


def unit(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def embedding(text, max_tokens=16):
    """What `embedder` answers."""
    return unit(states(ids_of(text)[: max_tokens - 2]).mean(0))


def write(folder, files):
    """Writes each value as JSON, unless it is text. None leaves a file out."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is not None:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def modules(*kinds):
    return [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(("Transformer", *kinds))
    ]


def text_files(architecture, **config):
    return {
        "config.json": {
            "model_type": "bert",
            "architectures": [architecture],
            "max_position_embeddings": POSITIONS,
        }
        | config,
        "tokenizer_config.json": {"do_lower_case": True, "model_max_length": 32},
        "vocab.txt": "\n".join(WORDS) + "\n",
    }


EMBEDDER_FILES = text_files("BertModel") | {
    "modules.json": modules("Pooling", "Normalize"),
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "sentence_bert_config.json": {"max_seq_length": 16},
    "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
}


def embedder(folder, changes=(), graph="onnx/model.onnx"):
    write(folder, EMBEDDER_FILES | dict(changes) | {graph: ""})
    text = f"({_TEXT_INPUTS}) => (float[N,S,{WIDTH}] last_hidden_state) {{ {_STATES} }}"
    models.save(folder / graph, text, 17, **TABLES)
    return folder


def add_dense(folder, name):
    save_file({"linear.weight": DENSE[0], "linear.bias": DENSE[1]}, folder / name / "model.safetensors")


def scorer(folder, labels):
    """A reranker if it has one label, and otherwise a classifier. Its logits are `states(...)[0] @ HEAD`."""
    write(folder, text_files("BertForSequenceClassification", id2label=dict(enumerate(labels))))
    text = f"""({_TEXT_INPUTS}) => (float[N,{len(labels)}] logits) {{
        {_STATES}
        first = Constant<value_int=0>()  start = Gather<axis=1>(last_hidden_state, first)
        logits = MatMul(start, head)
    }}"""
    models.save(folder / "model.onnx", text, 17, head=HEAD[:, : len(labels)], **TABLES)
    return folder


def colour_classifier(folder):
    """Its logits are the means of the scaled red, green and blue."""
    labels = dict(enumerate(("red", "green", "blue")))
    write(
        folder,
        {
            "config.json": {
                "model_type": "vit",
                "architectures": ["ViTForImageClassification"],
                "id2label": labels,
            },
            "preprocessor_config.json": {"size": 16, "image_mean": MEAN, "image_std": STD},
        },
    )
    text = """(float[N,C,H,W] pixel_values) => (float[N,3] logits) {
        logits = ReduceMean<axes=[2, 3], keepdims=0>(pixel_values)
    }"""
    models.save(folder / "model.onnx", text, 17)
    return folder


def colour_logits(colour):
    return (np.divide(colour, 255) - MEAN) / STD


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain_picture(colour, size=(30, 20)):
    return saved(Image.new("RGB", size, colour))
