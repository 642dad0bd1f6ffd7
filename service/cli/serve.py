"""`trtserve serve`: runs the server."""

import argparse
import logging
import os
from pathlib import Path

from converters.errors import OptionError
from engines.errors import TrtserveError
from service.cli.arguments import MODEL_HELP, add_build_flags, add_flags, given
from service.cli.curl_example import curl_example
from service.cli.served_files import served_files
from service.lifecycle.manager import ModelManager
from service.process.start import serve
from service.settings import Settings
from service.telemetry.logs import configure_logs
from service.version_options import VersionOptions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Every flag is also an environment variable: --data-dir is TRTSERVE_DATA_DIR."
    parser.add_argument(
        "models",
        nargs="*",
        metavar="[NAME=]MODEL",
        help=f"{MODEL_HELP}; or a TensorRT engine. Served under its stem or its repository's name, unless named",
    )
    add_flags(parser, Settings, "server")
    add_build_flags(parser, VersionOptions, "build options, for the models named here")


def run(arguments: argparse.Namespace) -> int:
    settings = Settings.from_environment(given(arguments, Settings))
    configure_logs(settings.log_format)
    options = VersionOptions.from_environment(given(arguments, VersionOptions))
    samples = arguments.samples or (
        Path(text) if (text := os.environ.get("TRTSERVE_SAMPLES", "").strip()) else None
    )
    if (given(arguments, VersionOptions) or arguments.samples) and not arguments.models:
        raise OptionError("build options apply to the models named on this command line, and there is none")
    paths = served_files(arguments.models, options.task)

    def show_examples(manager: ModelManager, url: str) -> None:
        logging.getLogger("trtserve").info("the console is at %s/", url)
        for name in paths:
            if loaded := manager.status(name).serving:
                line = curl_example(url, loaded, bool(settings.api_key))
                print(f"\nTry it:\n\n{line}\n", flush=True)

    if settings.log_format == "text":
        serve(settings, paths, options, samples, show_examples)
        return 0
    try:
        serve(settings, paths, options, samples, lambda manager, url: None)
    except (TrtserveError, OSError) as error:
        logging.getLogger("trtserve").error("%s", error)
        return 2 if isinstance(error, OptionError) else 1
    return 0
