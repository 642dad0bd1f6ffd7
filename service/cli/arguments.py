"""Adds flags for declared options, and reads the MODEL argument."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from converters.errors import OptionError
from converters.hub import local_path
from converters.options import Options, user_path
from converters.recipe import Recipe
from converters.source import Source

MODEL_HELP = (
    "an ONNX file, a Hugging Face model's folder, hf://OWNER/REPO, hf://OWNER/REPO/PATH.onnx, or the two files of "
    "a Caffe or Caffe2 model"
)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="+", metavar="MODEL", help=MODEL_HELP)


def add_flags(
    parser: argparse.ArgumentParser, options: type[Options], title: str, only: Collection[str] | None = None
) -> Any:
    group = parser.add_argument_group(title)
    for name, field in options.model_fields.items():
        if only is None or name in only:
            how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if not options.is_flag(name):
                how = {"action": "append" if options.is_repeatable(name) else "store", "metavar": "VALUE"}
            group.add_argument(f"--{name.replace('_', '-')}", default=None, help=field.description, **how)
    return group


def add_build_flags(
    parser: argparse.ArgumentParser, options: type[Options], title: str = "build options"
) -> None:
    add_flags(parser, options, title).add_argument(
        "--samples",
        type=user_path,
        metavar="FILE",
        help="An .npz of real inputs, one array per input, rows on axis 0. For verifying and calibrating.",
    )


def read_model(arguments: argparse.Namespace) -> Source:
    from converters.files.folder import read_given

    if len(arguments.model) > 2:
        raise OptionError(f"MODEL is {MODEL_HELP}; got {len(arguments.model)} files")
    task = Recipe.parse(given(arguments, Recipe)).task
    paths = [local_path(model, task) for model in arguments.model]
    return read_given(paths, task).with_samples(arguments.samples)


def check_output(output: Path, source: Source) -> None:
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise OptionError(f"-o: {output} must name a file in a folder that exists")
    if output.exists() and any(map(output.samefile, source.files.values())):
        raise OptionError(f"-o would overwrite the model's own file {output}; choose another name")


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document, and nothing else")


def given(arguments: argparse.Namespace, options: type[Options]) -> dict[str, Any]:
    return {
        name: value for name in options.model_fields if (value := getattr(arguments, name, None)) is not None
    }
