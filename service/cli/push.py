"""`trtserve push`: uploads a model to a running server, and waits for its build."""

import argparse
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from converters.errors import ConversionError
from converters.process import Progress
from engines.errors import TrtserveError
from service.cli.admin_client import add_server_flags, connect, document, get_model, model_name
from service.cli.arguments import add_build_flags, add_flags, add_model, given, read_model
from service.cli.display import print_json, print_summary, progress_bar
from service.cli.release_report import Document, print_serving, print_warnings, why_not_serving
from service.lifecycle.schedule import MAX_AWAITED_TRIES
from service.version_options import ReleaseOptions, UploadFields, VersionOptions

_POLL_S = 0.2
_CHUNK_BYTES = 1 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the name to serve it under")
    add_model(parser)
    add_server_flags(parser)
    add_flags(parser, ReleaseOptions, "release").add_argument(
        "--require-serving",
        action="store_true",
        help="Exit with 1 unless the new version is the default by the end.",
    )
    add_build_flags(parser, VersionOptions)


def run(arguments: argparse.Namespace) -> int:
    options = given(arguments, UploadFields)
    UploadFields.parse(options)
    name = model_name(arguments)
    source = read_model(arguments)
    if hub_id := VersionOptions.parse(given(arguments, VersionOptions)).for_source(source).hub_id:
        options["hub_id"] = hub_id
    files = [("model", label, path) for label, path in source.files.items()]
    files += [("samples", source.samples.name, source.samples)] if source.samples else []
    with connect(arguments) as client, progress_bar() as advance:
        document(client.get("/admin/engines"))  # A wrong token is found before gigabytes are sent.
        status = _follow_build(client, _upload(client, name, files, options, advance), advance)
        model = get_model(client, name)
    status.setdefault("serving", model["serving"])  # An older server does not say.
    if arguments.json:
        print_json(status)
    else:
        _print_outcome(model, status, is_like_serving=bool(arguments.like_serving))
    print_warnings(status)
    if status["error"]:
        print(f"warning: it did not load on the server that answered: {status['error']}", file=sys.stderr)
    if status["serving"] == status["version"]:
        return 0
    outcome = f"version {status['version']} does not serve, since {why_not_serving(model, status)}"
    if arguments.require_serving:
        print(f"trtserve push: {outcome}", file=sys.stderr)
    elif not status.get("staged"):
        print(f"warning: {outcome}", file=sys.stderr)
    return int(arguments.require_serving)


def _follow_build(client: httpx.Client, status: Any, advance: Progress) -> Any:
    """Returns a new version's status once it is ready, and any swap to it has ended."""
    path = f"/admin/models/{status['name']}/versions/{status['version']}"
    while status["state"] not in ("ready", "failed"):
        if status.get("failed_tries", 0) >= MAX_AWAITED_TRIES:
            raise _withdraw(client, status)
        advance(status["stage"] or status["state"], status["progress"])
        time.sleep(_POLL_S)
        status = document(client.get(path))
    if status["state"] == "failed":
        raise ConversionError(f"version {status['version']} failed: {status['error']}")
    return document(client.get(path, params={"wait": True}))


def _print_outcome(model: Document, status: Document, *, is_like_serving: bool) -> None:
    print(f"{status['name']} version {status['version']} is ready")
    print_summary(status)
    if inherited := status.get("inherited"):
        taken = ", ".join(inherited["options"]) or "nothing but defaults"
        print(f"Taken from version {inherited['version']}: {taken}.")
    elif is_like_serving:
        print("No version served, so --like-serving had no options to take.")
    print_serving(model)


def _withdraw(client: httpx.Client, status: Mapping[str, Any]) -> TrtserveError:
    """Deletes a version that the server's host keeps from building, so that it cannot go live unseen."""
    version, cause = status["version"], status["error"]
    if client.delete(f"/admin/models/{status['name']}/versions/{version}").is_success:
        return TrtserveError(f"version {version} failed, and was deleted: {cause}. Then push it again")
    outcome = "is built once it can be" if status.get("staged") else "goes live once it can be built"
    return TrtserveError(f"version {version} stays queued, and {outcome}: {cause}")


def _upload(
    client: httpx.Client,
    name: str,
    files: Sequence[tuple[str, str, Path]],
    options: Mapping[str, Any],
    advance: Progress,
) -> Any:
    total = sum(path.stat().st_size for _, _, path in files)
    fields = {key: value if isinstance(value, list) else str(value) for key, value in options.items()}
    request = client.build_request(
        "POST",
        f"/admin/models/{name}",
        data=fields,
        files=[(part, (label, _LazyFile(path))) for part, label, path in files],  # type: ignore[misc]
    )

    def counted() -> Iterator[bytes]:
        sent = 0
        for chunk in request.stream:  # type: ignore[union-attr]
            sent += len(chunk)
            advance("uploading", min(sent / total, 1))
            yield chunk

    return document(client.post(request.url, content=counted(), headers=request.headers))


class _LazyFile:
    """Open only while it is read, since a model may have more weight files than a process may open."""

    def __init__(self, path: Path) -> None:
        self._chunks = self._read(path)

    def read(self, size: int = -1) -> bytes:
        return next(self._chunks, b"")

    @staticmethod
    def _read(path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
