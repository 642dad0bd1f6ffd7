"""Stages a model for a build: exports it if need be, and adds to its graph what its task needs."""

import tempfile
from pathlib import Path

import numpy as np
from msgspec import structs
from onnx import ModelProto
from tokenizers import Tokenizer

from converters.errors import TaskError
from converters.files.stage import Staged, check_unchanged, stage
from converters.graph.walk import opset, sort_nodes
from converters.recipe import EIGHT_BITS, Recipe
from converters.repairs.opset import upgrade_opset
from converters.source import Source
from converters.tasks.companions import TENSORS_ALONE, Companions
from converters.tasks.edges import add_pixel_scaling, check_logits, prepare_for_text
from converters.tasks.embedding import add_embedding
from converters.tasks.examples import image_samples, text_samples
from converters.tasks.exporting import export
from converters.tasks.reading import Reading, read_task
from converters.tasks.tokenizer import add_lowercasing, check_vocabulary, read_tokenizer, truncation_side
from engines.datatypes import Tensors
from engines.task_spec import IS_UNSCALED, PIXELS, TOKENIZER_FILE, TaskSpec, TextSpec
from engines.tasks.text import TextEncoder

_OLDEST_OPSET = 11


def stage_with_task(source: Source, recipe: Recipe, samples: Tensors | None, directory: Path) -> Staged:
    """Like `stage`, for a source with companions. The tokenizer of a model of text is left in the directory."""
    files = Companions(source.companions)
    reading = None if recipe.task == "none" else read_task(files, recipe)
    with tempfile.TemporaryDirectory(dir=directory) as name:
        if source.framework == "onnx":
            model = stage(source, directory)
        else:
            model = stage(export(source, reading.spec if reading else None, Path(name)), directory)
            check_unchanged(source)
        if reading is None:
            return Staged(model, samples)
        task = reading.spec
        if task.text:
            text = _save_tokenizer(files, reading, task.text, Path(name, TOKENIZER_FILE), directory)
            task = structs.replace(task, text=text)
    model = _with_task(model, reading, recipe)
    if samples is None and recipe.precision not in EIGHT_BITS:  # Calibration needs the user's own traffic.
        samples = _examples(model, task, directory)
    elif samples is not None and PIXELS in samples and task.image:
        samples[IS_UNSCALED] = np.zeros(samples[PIXELS].shape[:1], bool)
    return Staged(model, samples, task, {"logits": reading.model.labels} if task.kind == "classify" else {})


def _save_tokenizer(
    files: Companions, reading: Reading, text: TextSpec, exported: Path, directory: Path
) -> TextSpec:
    """Takes the tokenizer that an export wrote, or else reads one. Returns the spec with its side of truncation."""
    tokenizer = (
        Tokenizer.from_file(str(exported)) if exported.exists() else read_tokenizer(files, reading.model)
    )
    check_vocabulary(tokenizer, reading.model)
    if reading.lowers_case:
        add_lowercasing(tokenizer)
    tokenizer.save(str(directory / TOKENIZER_FILE), pretty=False)
    return structs.replace(text, truncation_side=truncation_side(files, tokenizer))


def _with_task(model: ModelProto, reading: Reading, recipe: Recipe) -> ModelProto:
    if opset(model) < _OLDEST_OPSET:
        if (upgraded := upgrade_opset(model)) is None:
            raise TaskError(
                f"a task needs opset {_OLDEST_OPSET} or later; export the model again, or {TENSORS_ALONE}"
            )
        model = upgraded
    task = reading.spec
    if task.text:
        prepare_for_text(model, task.text.max_tokens, recipe)
    if task.image:
        add_pixel_scaling(model, task.image)
    if task.kind == "embed":
        add_embedding(model, reading)
    else:
        check_logits(model, len(reading.model.labels))
    sort_nodes(model.graph)
    return model


def _examples(model: ModelProto, task: TaskSpec, directory: Path) -> Tensors:
    if task.image:
        return image_samples(task.image)
    assert task.text is not None
    tensors = text_samples(TextEncoder(directory / TOKENIZER_FILE, task.text), in_pairs=task.kind == "rerank")
    return {value.name: tensors[value.name] for value in model.graph.input}
