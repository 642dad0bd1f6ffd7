"""Exports a model of transformers to ONNX, and checks the result against PyTorch. Needs the extra `export`."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_gelu
from transformers.masking_utils import eager_mask

from converters.errors import TaskError
from converters.tasks.companions import TENSORS_ALONE
from converters.tasks.examples import SENTENCES, example_pictures
from converters.tasks.image_processor import PROCESSOR_FILE
from engines.datatypes import Tensors
from engines.onnx_runner import OnnxRunner
from engines.task_spec import PIXELS, TOKENIZER_FILE, ImageSpec, TaskSpec
from engines.tasks.images import pixels_of
from engines.tasks.text import TEXT_INPUTS

logger = logging.getLogger("trtserve")

_OPSET = 18
"""The oldest that the exporter writes. From 20 it has a Gelu that ONNX Runtime does not fuse."""
_MAX_ERROR = 1e-3
_MAX_CHECKED_TOKENS = 512
_NO_CODE = {"trust_remote_code": False, "local_files_only": True}


class _ByPosition(torch.nn.Module):  # type: ignore[misc]
    """Takes and returns plain tensors, as the exporter needs."""

    def __init__(self, model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        answer = self.model(**dict(zip(self.inputs, tensors, strict=True)), return_dict=True)
        return tuple(answer[name] for name in self.outputs)


def export_pretrained(folder: Path, task: TaskSpec | None, graph: Path) -> None:
    """With no task, exports the class that config.json names, with every tensor that it returns."""
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    transformers.AttentionMaskInterface.register("eager", _mask_if_needed)
    takes_images = (folder / PROCESSOR_FILE).exists()
    with _failing_as("transformers cannot load the model"):
        model, has_pooler = _load(folder, task)
        if takes_images:
            example, *checks = _image_requests(folder, task.image if task else None)
        else:
            example, *checks = _text_requests(folder, task, graph.with_name(TOKENIZER_FILE))
    with _failing_as("PyTorch cannot export the model"), torch.no_grad():
        answer = model(**dict(zip(example, _as_torch(example), strict=True)), return_dict=True)
        outputs = [name for name, value in answer.items() if isinstance(value, torch.Tensor)]
        if task is not None and not (takes_images and has_pooler):
            outputs = [name for name in outputs if name != "pooler_output"]
        wrapped = _ByPosition(model, list(example), outputs).eval()
        axes = {0: "batch"} if takes_images else {0: "batch", 1: "sequence"}
        torch.onnx.export(
            wrapped,
            _as_torch(example),
            graph,
            input_names=list(example),
            output_names=outputs,
            dynamic_shapes=(tuple(dict(axes) for _ in example),),
            opset_version=_OPSET,
            custom_translation_table={torch.ops.aten.gelu.default: _gelu},
            verbose=False,
        )
        _compare(wrapped, graph, checks)


def _gelu(x: Any, approximate: str = "none") -> Any:
    """Multiplies in an order that ONNX Runtime fuses. The exporter's own order takes BERT up to a tenth longer."""
    if approximate != "none":
        return aten_gelu(x, approximate)
    half, one, root_of_two = (op.CastLike(op.Constant(value_float=value), x) for value in (0.5, 1.0, 2**0.5))
    return op.Mul(op.Mul(x, half), op.Add(op.Erf(op.Div(x, root_of_two)), one))


def _mask_if_needed(**arguments: Any) -> Any:
    """Leaves out a mask that hides nothing, as transformers does except in an export. ViT adds one in each layer."""
    hides_nothing = arguments.get("attention_mask") is None and arguments.get("local_size") is None
    return None if hides_nothing and arguments.get("allow_is_bidirectional_skip") else eager_mask(**arguments)


def _load(folder: Path, task: TaskSpec | None) -> tuple[Any, bool]:
    """Returns the model, and whether it has weights for a pooler."""
    config = transformers.AutoConfig.from_pretrained(folder, **_NO_CODE)
    config.use_cache = False
    architecture = (config.architectures or [""])[0]
    if getattr(config, "auto_map", None) and not hasattr(transformers, architecture):
        raise TaskError(
            f"the model is a {architecture}, whose code comes with it and is never run; export it to ONNX yourself"
        )
    if task is None or task.kind != "embed":
        loader: Any = getattr(transformers, architecture, None)
    else:
        # A T5 that was saved without its decoder no longer says that it is an encoder-decoder.
        takes_encoder = config.is_encoder_decoder or architecture.endswith("EncoderModel")
        loader = transformers.AutoModelForTextEncoding if takes_encoder else transformers.AutoModel
    if not hasattr(loader, "from_pretrained"):
        raise TaskError(f"config.json names no class of transformers in `architectures`: {architecture!r}")
    model, found = loader.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        output_loading_info=True,
        **_NO_CODE,
    )
    missing = sorted(found["missing_keys"])
    is_embedder = task is not None and task.kind == "embed"
    if needed := [name for name in missing if not (is_embedder and name.startswith("pooler."))]:
        raise TaskError(
            f"the weights lack {needed[:3]}, which transformers would fill with random numbers; give the files of "
            "a model that was trained for this task"
        )
    return model.eval(), not missing


def _text_requests(folder: Path, task: TaskSpec | None, tokenizer_file: Path) -> list[Tensors]:
    """Saves the tokenizer as transformers builds it. Returns an example, and requests of other shapes."""
    if not [file for pattern in ("tokenizer.json", "vocab.*", "*.model") for file in folder.glob(pattern)]:
        raise TaskError(f"the model has no tokenizer and no {PROCESSOR_FILE}; give the one that it needs")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_NO_CODE)
    if task is not None:
        if not tokenizer.is_fast:
            raise TaskError(f"the model's tokenizer is written in Python, and not served; {TENSORS_ALONE}")
        tokenizer.backend_tokenizer.save(str(tokenizer_file))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    longest = min(task.text.max_tokens, _MAX_CHECKED_TOKENS) if task and task.text else 64

    def request(*texts: str) -> Tensors:
        encoded = tokenizer(
            list(texts), padding=True, truncation=True, max_length=longest, return_attention_mask=True
        )
        return {name: np.array(encoded[name], np.int64) for name in TEXT_INPUTS if name in encoded}

    return [
        request(*SENTENCES[:2]),
        request(*SENTENCES[2:5]),
        request("ok"),
        request(" ".join(SENTENCES * 2)),
    ]


def _image_requests(folder: Path, spec: ImageSpec | None) -> list[Tensors]:
    """Checks our reading of the image processor. Returns an example, and requests of other shapes."""
    pictures = example_pictures()[:3]
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **_NO_CODE)
    pixels = np.asarray(processor(pictures)[PIXELS], np.float32)
    if spec is not None:
        scale, offset = (np.reshape(values, (3, 1, 1)) for values in (spec.scale, spec.offset))
        ours = np.stack([pixels_of(picture, spec) for picture in pictures]) * scale + offset
        if ours.shape != pixels.shape or not np.allclose(ours, pixels, atol=_MAX_ERROR):
            raise TaskError(
                f"{PROCESSOR_FILE} makes transformers prepare pictures in a way that is not implemented; "
                f"{TENSORS_ALONE}"
            )
    return [{PIXELS: pixels[:2]}, {PIXELS: pixels[2:]}]


def _compare(model: _ByPosition, graph: Path, requests: Sequence[Tensors]) -> None:
    worst = 0.0
    with OnnxRunner(graph) as runner:
        for request in requests:
            found = runner.run(request)
            for name, tensor in zip(model.outputs, model(*_as_torch(request)), strict=True):
                expected = tensor.numpy()
                error = float(np.linalg.norm(found[name] - expected)) / max(
                    float(np.linalg.norm(expected)), 1
                )
                if not error <= _MAX_ERROR:
                    raise TaskError(
                        f"the exported graph's {name!r} differs from PyTorch's by {error:.2g}; export the model "
                        "to ONNX yourself, and give that file"
                    )
                worst = max(worst, error)
    logger.info("exported with PyTorch %s, whose answers the graph matches to %.2g", torch.__version__, worst)


def _as_torch(request: Tensors) -> tuple[Any, ...]:
    return tuple(map(torch.tensor, request.values()))


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except (TaskError, MemoryError):
        raise
    except Exception as error:  # Both libraries raise errors of every kind.
        logger.info("%s", what, exc_info=error)
        reason = " ".join(str(error.__cause__ or error).split())[:400]
        raise TaskError(f"{what} ({reason}); check its files, or give it as an ONNX file") from None
