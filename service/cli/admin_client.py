"""How a command reaches a running server's admin routes: its flags, its token, and its errors."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx

from converters.errors import OptionError
from engines.errors import TrtserveError
from service.auth import read_token, token_path
from service.cli.arguments import add_flags, add_json_flag, given
from service.errors import RequestError
from service.settings import Settings
from service.store.layout import check_name

_TIMEOUT = httpx.Timeout(600, connect=10)


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server. Default %(default)s")
    add_json_flag(parser)
    title = "token (for a server on this machine, the data directory's is the default)"
    add_flags(parser, Settings, title, only=("admin_token", "data_dir"))


def model_name(arguments: argparse.Namespace) -> str:
    name: str = arguments.name.strip()
    try:
        check_name(name)
    except RequestError as error:
        raise OptionError(str(error)) from None
    return name


def version_number(text: str) -> int:
    """Reads a VERSION argument."""
    digits = text.strip().lower().removeprefix("v")
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 18 and int(digits)):
        raise argparse.ArgumentTypeError(
            f"{text[:40]!r} is no version; `trtserve models NAME` lists the numbers"
        )
    return int(digits)


@contextmanager
def connect(arguments: argparse.Namespace) -> Iterator[httpx.Client]:
    """Gives a client that carries the admin token. A failure to reach the server becomes a TrtserveError."""
    url = arguments.url.strip() if "://" in arguments.url else f"http://{arguments.url.strip()}"
    try:
        headers = {"authorization": f"Bearer {_token(arguments, url)}"}
        with httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT) as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        if isinstance(error, TrtserveError):
            raise
        raise TrtserveError(
            f"cannot talk to {url} ({error}); check --url, and that the server runs"
        ) from None


def document(response: httpx.Response) -> Any:
    """Returns an answer's JSON, or None if it has no content. Raises the error that the server gave."""
    found = None if response.status_code == 204 else response.json()
    if not response.is_success:
        fault = found.get("error") if isinstance(found, dict) else None
        raise TrtserveError(f"the server answered {response.status_code}: {fault or response.text[:200]}")
    return found


def get_model(client: httpx.Client, name: str) -> Any:
    return document(client.get(f"/admin/models/{name}"))


def put_serving(client: httpx.Client, name: str, **choice: object) -> Any:
    """Sets the default version and the canary, and returns the model's document."""
    return document(client.put(f"/admin/models/{name}/serving", json=choice))


def _token(arguments: argparse.Namespace, url: str) -> str:
    settings = Settings.from_environment(given(arguments, Settings))
    if settings.admin_token:
        return settings.admin_token
    path = token_path(settings.data_dir)
    # This machine's token is not sent elsewhere unless the user points at it.
    if path.exists() and (arguments.data_dir or urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")):
        return read_token(path)
    raise OptionError("give the server's token with --admin-token or TRTSERVE_ADMIN_TOKEN")
