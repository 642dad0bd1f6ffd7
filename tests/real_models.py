"""all-MiniLM-L6-v2 and ResNet-50 with their published weights, and real sentences and pictures for them."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

MINILM, RESNET = "Xenova/all-MiniLM-L6-v2", "microsoft/resnet-50"
ANY_SENTENCE = r"[A-Z].+?[.!?](?= [A-Z])"
MILITARY_UNIFORM = 652
"""ImageNet's class for the portrait that `pictures` starts with."""


def download(repository, file):
    """From the hub or its local cache. Skips the test where neither has the file, except in CI."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def minilm_tokenizer():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(download(MINILM, "tokenizer.json")))
    tokenizer.no_padding()
    return tokenizer


def sentence_texts(count, max_tokens, pattern):
    """Sentences of the Python language reference that match the pattern, and have at least 8 of MiniLM's tokens."""
    from pydoc_data.topics import topics

    tokenizer = minilm_tokenizer()
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = dict.fromkeys(re.findall(pattern, text))
    chosen = [each for each in found if 8 <= len(tokenizer.encode(each).ids) <= max_tokens][:count]
    assert len(chosen) == count
    return chosen


def sentences(count, max_tokens, pattern=r"[A-Z][a-z]+ [\w ,]+\."):
    """MiniLM's inputs for sentences of the Python language reference, one request each.

    The default `pattern` finds plain ones, which are short. ANY_SENTENCE also finds those with other punctuation.
    """
    tokenizer = minilm_tokenizer()
    chosen = [np.array([tokenizer.encode(text).ids]) for text in sentence_texts(count, max_tokens, pattern)]
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in chosen
    ]


def pictures(count):
    """ResNet-50's inputs for the portrait of Grace Hopper that matplotlib ships, and for seeded crops of it."""
    from matplotlib import cbook
    from PIL import Image

    random, requests = np.random.default_rng(0), []
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as photo:
        for number in range(count):
            side = int(random.integers(128, 512)) if number else 512
            left, top = (int(random.integers(0, size - side + 1)) for size in photo.size)
            crop = photo.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
            pixels = (np.asarray(crop) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
            requests.append({"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")})
    return requests


def write_resnet(path):
    """The hub has the weights and no ONNX file. This is the graph that PyTorch exports, batch norms folded."""
    from safetensors.numpy import load_file

    weights, graph = load_file(download(RESNET, "model.safetensors")), helper.make_graph([], "resnet", [], [])

    def node(operator, *inputs, output=None, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                graph.initializer.append(numpy_helper.from_array(value, f"w{len(graph.initializer)}"))
            names.append(value if isinstance(value, str) else graph.initializer[-1].name)
        graph.node.append(helper.make_node(operator, names, [output or f"t{len(graph.node)}"], **attributes))
        return graph.node[-1].output[0]

    def conv(x, layer, stride=1):
        gain, bias, mean, variance = (
            weights[f"{layer}.normalization.{name}"]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        scale, kernel = gain / np.sqrt(variance + np.float32(1e-5)), weights[f"{layer}.convolution.weight"]
        folded, pads = (kernel * scale[:, None, None, None], bias - mean * scale), [kernel.shape[-1] // 2] * 4
        return node("Conv", x, *folded, strides=[stride] * 2, pads=pads)

    x = node("Relu", conv("pixel_values", "resnet.embedder.embedder", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            y = node("Relu", conv(node("Relu", conv(x, f"{name}.layer.0")), f"{name}.layer.1", stride))
            shortcut = x if block else conv(x, f"{name}.shortcut", stride)
            x = node("Relu", node("Add", conv(y, f"{name}.layer.2"), shortcut))
    features = node("Flatten", node("GlobalAveragePool", x))
    node(
        "Gemm",
        features,
        weights["classifier.1.weight"],
        weights["classifier.1.bias"],
        output="logits",
        transB=1,
    )
    graph.input.append(
        helper.make_tensor_value_info("pixel_values", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])
    )
    graph.output.append(helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1000]))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
