"""`trtserve inspect`: shows a model's tensors and operators, and which nodes TensorRT supports."""

import argparse
from typing import Any

from converters.build.inspection import describe
from converters.errors import ConversionError
from converters.host import HostOptions
from converters.job import with_input_shapes
from converters.recipe import Recipe
from engines.sizes import format_size
from service.cli.arguments import (
    add_build_flags,
    add_flags,
    add_json_flag,
    add_model,
    given,
    read_model,
)
from service.cli.display import build_monitor, print_json, print_table, split_rows, tensor_rows, warning_rows

_SPLIT_BELOW_BYTES = 1 << 30


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_json_flag(parser)
    parser.add_argument(
        "--split",
        action=argparse.BooleanOptionalAction,
        help="run a quick build to see which nodes TensorRT supports. On by default for models under 1GiB",
    )
    add_build_flags(parser, Recipe)
    add_flags(
        parser,
        HostOptions,
        "host",
        only=("backend", "data_dir", "build_memory", "build_timeout", "step_timeout", "plugin"),
    )


def run(arguments: argparse.Namespace) -> None:
    recipe = Recipe.parse({"optimization_level": 0} | given(arguments, Recipe))
    source, recipe = with_input_shapes(read_model(arguments), recipe)
    report: dict[str, Any] = describe(source, recipe) | {"builder": None, "segments": [], "repairs": []}
    report["tensorrt_share"] = None
    report["notes"] = ["TensorRT was not asked what it takes; pass --split"]
    if report["size_bytes"] < _SPLIT_BELOW_BYTES if arguments.split is None else arguments.split:
        converter = HostOptions.from_environment(given(arguments, HostOptions)).converter(serving=False)
        report["builder"] = converter.target.builder
        try:
            with build_monitor(show_log=arguments.verbosity is not None) as monitor:
                report |= converter.examine("try_split", converter.job(source, recipe), monitor)
        except ConversionError as error:
            report["notes"] = [f"it does not convert: {error}"]
    if arguments.json:
        print_json(report)
        return
    rows = [("model", f"{report['model']}, {format_size(report['size_bytes'])}, opset {report['opset']}")]
    rows += [("weights", name) for name in report["weight_files"]]
    rows += tensor_rows(report)
    rows.append(("operators", ", ".join(f"{name} {count}" for name, count in report["operators"].items())))
    print_table(
        ("", ""),
        [*warning_rows(report), *rows, ("builder", report["builder"] or "not asked"), *split_rows(report)],
    )
