"""`trtserve unpin`: lets a model follow its newest ready version again."""

import argparse

from service.cli.admin_client import add_server_flags, connect, get_model, model_name, put_serving
from service.cli.release_report import print_change


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Staged versions stay staged. Any canary ends."
    parser.add_argument("name", metavar="NAME", help="the model")
    add_server_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    name = model_name(arguments)
    with connect(arguments) as client:
        before = get_model(client, name)
        after = put_serving(client, name, version=None)
    print_change(before, after, as_json=arguments.json)
