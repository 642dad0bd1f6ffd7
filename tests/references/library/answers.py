"""What sentence-transformers and transformers answer, with their defaults, in FP32 on the CPU."""

import base64
from functools import lru_cache

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers.image_utils import load_image


@lru_cache(1)
def _loaded(kind, model):
    if kind in ("embed", "rerank"):
        loader = SentenceTransformer if kind == "embed" else CrossEncoder
        return loader(model, device="cpu", model_kwargs={"dtype": torch.float32})
    return transformers.pipeline(kind, model, device="cpu", dtype=torch.float32)


def _opened(files):
    return [load_image(base64.b64encode(file).decode()) for file in files]


def embed(model, texts, **options):
    return _loaded("embed", model).encode(texts, batch_size=1, **options)


def rerank(model, query, documents):
    """Returns logits."""
    pairs = [(query, document) for document in documents]
    return _loaded("rerank", model).predict(pairs, batch_size=1, activation_fn=torch.nn.Identity())


def classify_texts(model, texts):
    return _loaded("text-classification", model)(texts, top_k=None, truncation=True)


def classify_pictures(model, files):
    return _loaded("image-classification", model)(_opened(files), top_k=1000)


def embed_pictures(model, files):
    """Returns each picture's first token."""
    return np.array([each[0][0] for each in _loaded("image-feature-extraction", model)(_opened(files))])


def tensors(kind, model, entries):
    """Returns the network's own inputs and outputs for one padded batch."""
    loaded = _loaded(kind, model)
    if kind.startswith("image"):
        inputs = loaded.image_processor(_opened(entries), return_tensors="pt")
    else:
        inputs = loaded.tokenizer(entries, padding=True, return_tensors="pt")
    with torch.no_grad():
        outputs = (loaded[0].auto_model if kind in ("embed", "rerank") else loaded.model)(**inputs)
    return [{n: v.numpy() for n, v in each.items() if torch.is_tensor(v)} for each in (inputs, outputs)]


def tokens(folder, entries, max_length):
    """Returns the ids and the type ids of each text or pair."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"truncation": True, "max_length": max_length, "return_token_type_ids": True}
    found = [tokenizer([entry], **options) for entry in entries]
    return [(each["input_ids"][0], each["token_type_ids"][0]) for each in found]


def pixels(folder, files):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return np.asarray(processor(_opened(files))["pixel_values"])
