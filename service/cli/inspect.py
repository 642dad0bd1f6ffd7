"""trtserve inspect"""

import argparse
from typing import Any

from converters.host import HostOptions
from engines.sizes import format_size
from service.cli.arguments import MODEL_HELP, add_flags, add_json_flag, given, model_path
from service.cli.display import build_monitor, print_json, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_json_flag(parser)
    add_flags(parser, HostOptions, "host", only=("backend", "data_dir"))


def run(arguments: argparse.Namespace) -> None:
    converter = HostOptions.from_environment(given(arguments, HostOptions)).converter(serving=False)
    call = (model_path(arguments.model), converter.target)
    with build_monitor(show_log=False) as monitor:
        report = converter.isolated("converters.inspection:inspect_model", call, monitor)
    if arguments.json:
        print_json(report)
        return
    rows = [("model", f"{report['model']}, {format_size(report['size_bytes'])}, opset {report['opset']}")]
    rows += [("weights", name) for name in report["weight_files"]]
    rows += [(side, _tensor(tensor)) for side in ("input", "output") for tensor in report[f"{side}s"]]
    rows.append(("operators", ", ".join(f"{name} {count}" for name, count in report["operators"].items())))
    print_table(("", ""), rows + _verdict(report["tensorrt"]))


def _tensor(tensor: dict[str, Any]) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in tensor["shape"] or ())
    shape = "of any shape" if tensor["shape"] is None else f"[{sizes}]"
    return f"{tensor['name']}: {tensor['datatype']} {shape}"


def _verdict(tensorrt: dict[str, Any] | None) -> list[tuple[str, str]]:
    if tensorrt is None:
        return [("tensorrt", "not asked, since the back end is onnxruntime")]
    if not tensorrt["refused"]:
        return [("tensorrt", f"{tensorrt['parser']} parses every node")]
    return [
        ("refused", f"{r['node']} ({r['operator']}): {r['reason']}" if r["node"] else r["reason"])
        for r in tensorrt["refused"]
    ]
