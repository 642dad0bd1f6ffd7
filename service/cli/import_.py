"""`trtserve import`: writes a Caffe or Caffe2 model as ONNX."""

import argparse

from converters.build.inspection import describe_edge
from converters.files.read import load_model, read_local
from converters.hub import local_path
from converters.job import with_input_shapes
from converters.options import user_path
from converters.recipe import Recipe
from engines.files import write_atomically
from service.cli.arguments import add_flags, add_json_flag, check_output, given
from service.cli.display import print_json, print_table, tensor_rows


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs=2,
        metavar="FILE",
        help="a deploy prototxt and a caffemodel, or a predict_net and an init_net, in either order",
    )
    parser.add_argument(
        "-o", "--output", type=user_path, required=True, metavar="FILE", help="the ONNX file to write"
    )
    add_json_flag(parser)
    add_flags(parser, Recipe, "input shapes, to add to or replace those in the net", only=("shape",))


def run(arguments: argparse.Namespace) -> None:
    recipe = Recipe.parse(given(arguments, Recipe))
    source, _ = with_input_shapes(read_local(*map(local_path, arguments.files)), recipe)
    check_output(arguments.output, source)
    model = load_model(source)
    write_atomically(arguments.output, model.SerializeToString())
    report = {"output": str(arguments.output), "framework": source.framework, **describe_edge(model)}
    if arguments.json:
        print_json(report)
    else:
        print_table(("", ""), [("wrote", report["output"]), *tensor_rows(report)])
