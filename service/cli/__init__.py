"""The `trtserve` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import gc
import importlib
import json
import keyword
import logging
import sys
from types import ModuleType

from service import __version__

_COMMANDS = {
    "serve": "Serve the models in the data directory, and any given as arguments.",
    "convert": "Build a model into the engine cache.",
    "inspect": "Show a model's inputs, outputs and operators, and which nodes TensorRT supports.",
    "verify": "Compare a converted model with its original, by output or layer by layer.",
    "push": "Upload a model to a running server, and follow its build.",
    "models": "List a running server's models and versions, and which serve.",
    "promote": "Make a version a model's default, or a canary that takes a share of its requests.",
    "rollback": "Pin a model to an earlier version.",
    "unpin": "Let a model follow its newest ready version that is not staged.",
    "delete": "Delete one version of a model from a running server, or all of them.",
    "bench": "Measure a model's latency and throughput by batch size.",
    "make-benchmark": "Write an ONNX model of one operator, repeated, for `bench` to time.",
    "import": "Write a Caffe or Caffe2 model as ONNX.",
    "export-cpp": "Write a convolutional network as a C++ program that needs only Eigen.",
    "cache": "List or prune the engine cache.",
    "doctor": "Check the driver, the GPU and the libraries by building and running a tiny engine.",
}


def main() -> int:
    # Imported here, since `python -m service.cli` runs this file before it can check for shadowed packages.
    from converters.errors import OptionError
    from engines.errors import TrtserveError

    top = argparse.ArgumentParser(
        prog="trtserve",
        description="Turns ONNX models into checked, cached TensorRT engines, and serves them.",
        epilog="commands:\n" + "\n".join(f"  {name:16}{text}" for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"trtserve {__version__}")
    top.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see `trtserve COMMAND --help`")
    name = top.parse_args(sys.argv[1:2]).command
    command = _import_command(name)
    parser = argparse.ArgumentParser(prog=f"trtserve {name}", description=_COMMANDS[name], allow_abbrev=False)
    command.configure(parser)
    arguments = parser.parse_intermixed_args(sys.argv[2:])
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        return int(command.run(arguments) or 0)
    except (TrtserveError, OSError) as error:
        print(f"trtserve {name}: {error}", file=sys.stderr)
        if getattr(arguments, "json", False):
            print(json.dumps({"error": str(error)}))
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        return 130


def _import_command(name: str) -> ModuleType:
    """Imports only the chosen command, which keeps build-only libraries out of the server."""
    module = f"{name}_" if keyword.iskeyword(name) else name.replace("-", "_")
    # What the imports make lives as long as the process. Scanning it would add a quarter to their time.
    gc.disable()
    try:
        return importlib.import_module(f"service.cli.{module}")
    finally:
        gc.freeze()
        gc.enable()
