"""`trtserve promote`: makes a version the default, or a canary."""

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
from service.cli.release_report import print_change


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The version is pinned only if a newer one would otherwise serve. Any canary ends."
    parser.add_argument("name", metavar="NAME", help="the model")
    parser.add_argument(
        "version", metavar="VERSION", type=version_number, help="a ready version, staged or not"
    )
    parser.add_argument(
        "--percent",
        type=_percent,
        metavar="P",
        help="make it a canary that answers P of every 100 requests which name no version, and pin the default",
    )
    add_server_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    name = model_name(arguments)
    with connect(arguments) as client:
        before = get_model(client, name)
        if arguments.percent is None:
            after = put_serving(client, name, version=arguments.version, pin=False)
        elif (default := before.get("default") or before["serving"]) is None:
            raise TrtserveError(
                f"no version of {name} serves, so there is nothing to share; leave out --percent"
            )
        else:
            canary = {"version": arguments.version, "percent": arguments.percent}
            after = put_serving(client, name, version=default, canary=canary)
    print_change(before, after, as_json=arguments.json)


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.strip().removesuffix("%"))) <= 100:
            return int(percent) if percent.is_integer() else percent
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a number from 0 to 100, such as 10 or 0.5")
