"""`trtserve models`: lists a running server's models and versions, and says which serve."""

import argparse

import httpx

from service.cli.admin_client import add_server_flags, connect, document, get_model, model_name
from service.cli.display import print_json, print_table, printable
from service.cli.release_report import Document, print_serving, print_warnings

_COLUMNS = (
    "model",
    "version",
    "state",
    "role",
    "precision",
    "batch",
    "answered",
    "failed",
    "mean ms",
    "created",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The counts are those of the server that answers, since it started."
    parser.add_argument("name", metavar="NAME", nargs="?", help="one model, with its errors and warnings")
    add_server_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    name = None if arguments.name is None else model_name(arguments)
    with connect(arguments) as client:
        found = get_model(client, name) if name else document(client.get("/admin/models"))
        if arguments.json:
            print_json(found)
            return
        counts = _counts(client)
    if not (models := [found] if name else found["models"]):
        print("The server has no models; add one with `trtserve push NAME MODEL`.")
        return
    print_table(_COLUMNS, [_row(model, version, counts) for model in models for version in model["versions"]])
    if name:
        print_serving(found)
        for version in found["versions"]:
            if version["error"]:
                print(printable(f"Version {version['version']}: {version['error']}"))
            is_canary = version["version"] == (found.get("canary") or {}).get("version")
            if is_canary or version.get("staged") or version["version"] >= (found["serving"] or 0):
                print_warnings(version)


def _counts(client: httpx.Client) -> dict[tuple[str, int], Document]:
    entries = document(client.get("/v2/models/stats"))["model_stats"]
    return {(entry["name"], int(entry["version"])): entry["inference_stats"] for entry in entries}


def _row(model: Document, version: Document, counts: dict[tuple[str, int], Document]) -> list[object]:
    engine, traffic = version["engine"] or {}, ["", "", ""]
    if counted := counts.get((model["name"], version["version"])):
        answered = counted["success"]["count"]
        mean_ms = f"{counted['success']['ns'] / answered / 1e6:.2f}" if answered else ""
        traffic = [answered, counted["fail"]["count"], mean_ms]
    return [
        model["name"],
        version["version"],
        "unloaded" if model["unloaded"] and version["state"] == "ready" else version["state"],
        _role(model, version),
        engine.get("precision", ""),
        engine.get("max_batch_size", ""),
        *traffic,
        version["created"],
    ]


def _role(model: Document, version: Document) -> str:
    number, canary, roles = version["version"], model.get("canary"), []
    if number == model["serving"]:
        roles.append("serving")
    if number == model["pinned"]:
        roles.append("pinned")
    if canary and number == canary["version"]:
        roles.append(f"canary {canary['percent']:g}%" + (" (not loaded)" if model["canary_error"] else ""))
    if version.get("staged"):
        roles.append("staged")
    return ", ".join(roles)
