"""Decides what a model is for, from its files and the user's options. Where they leave a choice open, it refuses."""

from dataclasses import dataclass, field

from converters.errors import TaskError
from converters.recipe import Recipe
from converters.tasks import modules
from converters.tasks.companions import TENSORS_ALONE, Companions, ModelConfig
from converters.tasks.image_processor import PROCESSOR_FILE, read_image_spec
from converters.tasks.modules import MODULES_FILE, Layer, Normalize, Truncate
from converters.tasks.tokenizer import max_tokens, tokenizer_config
from engines.task_spec import ImageSpec, Scoring, TaskKind, TaskSpec, TextSpec

_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_OPTION_NAMES = {"lasttoken": "last"}
"""Where the option `pooling` spells a mode otherwise than sentence-transformers."""


@dataclass(frozen=True)
class Reading:
    """A task, and what must be added to the model's graph for it."""

    spec: TaskSpec
    model: ModelConfig
    pooling: tuple[str, ...] = ()
    layers: list[Layer] = field(default_factory=list)
    lowers_case: bool = False


def read_task(files: Companions, recipe: Recipe) -> Reading:
    model = files.read_or_defaults("config.json", ModelConfig)
    library, kind = modules.library_config(files), _kind(files, model, recipe)
    transformer = modules.transformer_config(files)
    text: TextSpec | None = None
    image: ImageSpec | None = None
    if PROCESSOR_FILE in files:
        _check_takes_only_images(files, recipe, kind)
        image = read_image_spec(files, model)
    else:
        longest = max_tokens(files, model, transformer.max_seq_length, recipe.max_tokens)
        prompts = {name: prompt or "" for name, prompt in library.prompts.items()}
        if (default := library.default_prompt_name) is not None and default not in prompts:
            raise TaskError(f"the default prompt {default!r} is not among the model's prompts; add it")
        sent = tokenizer_config(files).model_input_names
        text = TextSpec(
            longest,
            prompts=prompts,
            default_prompt=prompts.get(default or "", ""),
            has_token_types=sent is None or "token_type_ids" in sent,
        )
    if kind != "embed":
        _check_scores(files, model, recipe, kind)
        spec = TaskSpec(kind, text, image, scoring="sigmoid" if kind == "rerank" else _scoring(model))
        return Reading(spec, model, lowers_case=transformer.do_lower_case)
    pooling, layers = _pooling(files, recipe, takes_images=image is not None), _layers(files, recipe)
    if library.truncate_dim is not None:  # The library cuts last, and does not normalize again.
        layers += [Truncate(library.truncate_dim), *[Normalize()] * bool(recipe.normalize)]
    is_normalized = layers[-1:] == [Normalize()]
    spec = TaskSpec(kind, text, image, pooling="+".join(pooling), is_normalized=is_normalized)
    return Reading(spec, model, pooling, layers, transformer.do_lower_case)


def _kind(files: Companions, model: ModelConfig, recipe: Recipe) -> TaskKind:
    if recipe.task is not None and recipe.task != "none":
        return recipe.task
    is_cross_encoder = modules.library_config(files).model_type == "CrossEncoder"
    if recipe.pooling or (modules.has_pooling(files) and not is_cross_encoder):
        return "embed"
    if model.architecture.endswith("ForSequenceClassification") and len(model.labels) == 1:
        return "rerank"
    if model.architecture.endswith(_CLASSIFIERS):
        return "classify"
    if model.architecture.endswith("Model") and not model.architecture.endswith("HeadModel"):
        return "embed"
    what = f"it is a {model.architecture}" if model.architecture else "no config.json names its architecture"
    raise TaskError(
        f"the model's files give no task that is implemented: {what}. Set `task` to embed, rerank or classify "
        f"if that is what the model does, or {TENSORS_ALONE}"
    )


def _check_takes_only_images(files: Companions, recipe: Recipe, kind: TaskKind) -> None:
    if any(name.startswith(("tokenizer", "vocab")) for name in files.paths):
        raise TaskError(
            f"the model has both a tokenizer and a {PROCESSOR_FILE}, and only models of text alone or images "
            f"alone are implemented; {TENSORS_ALONE}"
        )
    if kind == "rerank" or recipe.max_tokens:
        raise TaskError("task=rerank and `max_tokens` are for text, and this model takes images")


def _check_scores(files: Companions, model: ModelConfig, recipe: Recipe, kind: TaskKind) -> None:
    if recipe.pooling is not None or recipe.normalize is not None:
        raise TaskError(f"`pooling` and `normalize` are for task=embed, and the task is {kind}; drop them")
    files.path("config.json")
    modules.check_is_alone(files)
    if model.architecture and not model.architecture.endswith(_CLASSIFIERS):
        raise TaskError(
            f"task={kind} needs a classifier of whole texts or images, and the model is a {model.architecture}; "
            f"use task=embed, or {TENSORS_ALONE}"
        )
    if kind == "rerank" and len(model.labels) != 1:
        raise TaskError(
            f"task=rerank needs one score for a pair, and the model has {len(model.labels)} labels; use "
            "task=classify"
        )


def _scoring(model: ModelConfig) -> Scoring:
    """As in the pipelines of transformers."""
    if model.problem_type == "regression":
        return "none"
    is_multi_label = model.problem_type == "multi_label_classification"
    return "sigmoid" if is_multi_label or len(model.labels) == 1 else "softmax"


def _pooling(files: Companions, recipe: Recipe, *, takes_images: bool) -> tuple[str, ...]:
    choices = "cls, mean or max" if takes_images else "mean, cls, last or max"
    if recipe.pooling is None:
        if modes := modules.pooling_modes(files):
            return tuple(_OPTION_NAMES.get(mode, mode) for mode in modes)
        raise TaskError(
            f"the model's files do not say how its tokens are pooled into an embedding; set `pooling` to "
            f"{choices}, as the model's card says (--pooling on a command line), or {TENSORS_ALONE}"
        )
    if takes_images and recipe.pooling == "last":
        raise TaskError(f"pooling=last is for text; use {choices}")
    return (recipe.pooling,)


def _layers(files: Companions, recipe: Recipe) -> list[Layer]:
    layers = modules.layers_after_pooling(files)
    ends_normalized = layers[-1:] == [Normalize()]
    normalizes = (
        (ends_normalized or MODULES_FILE not in files) if recipe.normalize is None else recipe.normalize
    )
    return layers[: len(layers) - ends_normalized] + [Normalize()] * normalizes
