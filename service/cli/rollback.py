"""`trtserve rollback`: pins a model to an earlier version."""

import argparse

from engines.errors import TrtserveError
from service.cli.admin_client import (
    add_server_flags,
    connect,
    get_model,
    model_name,
    put_serving,
    version_number,
)
from service.cli.release_report import Document, print_change


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The version stays pinned until `trtserve unpin` or `trtserve promote`. Any canary ends."
    parser.add_argument("name", metavar="NAME", help="the model")
    parser.add_argument(
        "version",
        metavar="VERSION",
        nargs="?",
        type=version_number,
        help="Default: the ready version before the default, passing over staged ones",
    )
    add_server_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    name = model_name(arguments)
    with connect(arguments) as client:
        before = get_model(client, name)
        number = arguments.version or _previous(before)
        if any(version["version"] == number and version.get("staged") for version in before["versions"]):
            raise TrtserveError(
                f"version {number} is staged, and has never been the default; to make it that, run "
                f"`trtserve promote {name} {number}`"
            )
        after = put_serving(client, name, version=number)
    print_change(before, after, as_json=arguments.json)


def _previous(model: Document) -> int:
    """Returns the version to go back to. A canary beside the oldest version is rolled back to that version."""
    if number := model.get("previous") or (model.get("canary") and model["default"]):
        return int(number)
    name = model["name"]
    if "previous" not in model:
        raise TrtserveError(f"this server is too old to choose; give a VERSION from `trtserve models {name}`")
    raise TrtserveError(
        f"{name} has no ready version before its default, staged ones apart; `trtserve models {name}` lists them"
    )
