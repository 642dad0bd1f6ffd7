"""`trtserve verify`: compares a converted model with its original."""

import argparse
from typing import Any

import msgspec

from converters.converter import Converter
from converters.errors import ConversionError, VerificationError
from converters.files.read import read_local
from converters.host import HostOptions
from converters.hub import local_path
from converters.process import Monitor
from converters.recipe import Recipe
from converters.report import OutputError, Verification, describe_verdict
from converters.source import Source
from service.cli.arguments import (
    add_build_flags,
    add_flags,
    add_json_flag,
    add_model,
    given,
    read_model,
)
from service.cli.display import build_monitor, print_json, print_table

_FIGURES = ("relative_l2", "max_abs", "cosine", "new_nans", "agreement", "score_error")
_HEADINGS = ("relative L2", "largest error", "cosine", "new NaNs", "agreement", "score error")
_LAYERS_AROUND = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 1 unless the converted model is shown to match the original."
    add_model(parser)
    parser.add_argument(
        "--layers", action="store_true", help="compare every tensor, and name the first that diverges"
    )
    parser.add_argument(
        "--against",
        metavar="MODEL",
        help="compare the original with this ONNX model, which another tool converted",
    )
    add_json_flag(parser)
    add_build_flags(parser, Recipe)
    add_flags(parser, HostOptions, "host")


def run(arguments: argparse.Namespace) -> int:
    recipe = Recipe.parse(given(arguments, Recipe))
    converter = HostOptions.from_environment(given(arguments, HostOptions)).converter(serving=False)
    source, layers = read_model(arguments), list[dict[str, Any]]()
    job = converter.job(source, recipe)
    with build_monitor(show_log=arguments.verbosity is not None) as monitor:
        if arguments.against:
            other = read_local(local_path(arguments.against))
            found, layers = converter.examine("compare_with", job, monitor, other, arguments.layers)
            verification = found.judged(recipe.allowed_error_for(quantized=found.quantized))
        else:
            verification = _verify(converter, source, recipe, monitor, explain_any_failure=arguments.layers)
            job = converter.job(source, recipe)  # precision=auto has now been settled.
            if arguments.layers:
                layers = converter.examine("compare_layers", job, monitor)
    first = next(
        (layer for layer in layers if layer["fault"] or _size(layer) > job.recipe.allowed_error), None
    )
    if arguments.json:
        extra = {"first_divergence": first, "layers": layers} if arguments.layers else {}
        print_json({"verification": msgspec.to_builtins(verification), **extra})
    else:
        _print(verification, layers, first)
    return int(not verification.passed)


def _verify(
    converter: Converter, source: Source, recipe: Recipe, monitor: Monitor, *, explain_any_failure: bool
) -> Verification:
    try:
        with converter.convert(source, recipe, monitor) as plan:
            return plan.verification
    except VerificationError as error:
        return error.verification
    except ConversionError as error:
        if not explain_any_failure:
            raise
        return Verification(passed=False, reason=str(error))


def _size(layer: dict[str, Any]) -> float:
    return msgspec.convert(layer, OutputError).size


def _figure(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.7g}" if key in ("cosine", "agreement") else f"{value:.3g}"


def _print(verification: Verification, layers: list[dict[str, Any]], first: dict[str, Any] | None) -> None:
    def figures(entry: dict[str, Any]) -> list[str]:
        return [_figure(key, entry[key]) for key in _FIGURES]

    if layers:
        at = layers.index(first or max(layers, key=_size))
        shown = layers[max(at - _LAYERS_AROUND, 0) : at + _LAYERS_AROUND + 1]
        rows = ((">" if x is layers[at] else "", x["node"], x["operator"], *figures(x)) for x in shown)
        print_table(("", "node", "operator", *_HEADINGS), rows)
        finding = f"first to diverge: {first['node']} ({first['operator']})" if first else "none diverges"
        print_table(("",), [(f"{len(layers)} tensors compared; {finding}",), ("",)])
    if outputs := msgspec.to_builtins(verification.outputs):
        print_table(("output", *_HEADINGS), ((name, *figures(entry)) for name, entry in outputs.items()))
    print_table(("",), [(describe_verdict(msgspec.to_builtins(verification)),)])
