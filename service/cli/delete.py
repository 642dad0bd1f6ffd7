"""`trtserve delete`: deletes one version of a model, or all of them."""

import argparse

from service.cli.admin_client import (
    add_server_flags,
    connect,
    document,
    get_model,
    model_name,
    version_number,
)
from service.cli.display import print_json
from service.cli.release_report import print_change


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "If the default is deleted, the newest ready version that is not staged takes its place."
    parser.add_argument("name", metavar="NAME", help="the model")
    parser.add_argument(
        "version", metavar="VERSION", nargs="?", type=version_number, help="Default: every one"
    )
    add_server_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    name, number = model_name(arguments), arguments.version
    with connect(arguments) as client:
        before = get_model(client, name)
        document(client.delete(f"/admin/models/{name}" + (f"/versions/{number}" if number else "")))
        response = client.get(f"/admin/models/{name}")
        after = None if response.status_code == 404 else document(response)
    deleted = [number] if number else [version["version"] for version in before["versions"]]
    if arguments.json:
        print_json({"deleted": deleted, **(after or {"name": name, "serving": None, "versions": []})})
        return
    print(f"Deleted version{'s' * (len(deleted) > 1)} {', '.join(map(str, deleted))} of {name}.")
    if after is None:
        print(f"No version of {name} is left, so none serves.")
    else:
        print_change(before, after, as_json=False)
