"""Says which of a model's versions serve, and why, from the documents of the admin routes.

A server of an earlier release leaves out the fields on staging, canaries and warnings.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from service.cli.display import print_json, printable

Document: TypeAlias = Mapping[str, Any]


def print_change(before: Document, after: Document, *, as_json: bool) -> None:
    """Prints how a model stands after a command, and warns of what a new default or a canary changes."""
    if as_json:
        print_json(after)
        return
    if (tried := before.get("canary")) and tried["version"] != (after.get("canary") or {}).get("version"):
        print(f"The canary of version {tried['version']} has ended.")
    print_serving(after)
    watched = [after["canary"]["version"]] if after.get("canary") else []
    watched += [after["serving"]] if after["serving"] != before["serving"] else []
    for version in after["versions"]:
        if version["version"] in watched:
            print_warnings(version)


def print_serving(model: Document) -> None:
    for sentence in (_default_sentence(model), *_other_sentences(model)):
        print(printable(sentence))


def print_warnings(version: Document) -> None:
    for warning in version.get("warnings", ()):
        versions = f"version {version['version']} against version {version['compared_with']}"
        print(printable(f"warning: {versions}: {warning}"), file=sys.stderr)


def why_not_serving(model: Document, version: Document) -> str:
    """Explains why a ready version is not the one that serves."""
    if version.get("staged"):
        return "it is staged"
    if model["pinned"] not in (None, version["version"]):
        return f"the model is pinned to version {model['pinned']}"
    if model["unloaded"]:
        return "the model is unloaded"
    if (model["serving"] or 0) > version["version"]:
        return f"version {model['serving']} is newer"
    return "it did not load" if version["error"] else "it is still loading"


def _default_sentence(model: Document) -> str:
    name, serving, pinned = model["name"], model["serving"], model["pinned"]
    default = model.get("default", serving)
    if model["unloaded"]:
        return f"No version of {name} serves: it is unloaded, until POST /v2/repository/models/{name}/load."
    if default is not None and default != serving:
        error = next(version["error"] for version in model["versions"] if version["version"] == default)
        meanwhile = (
            f"No version of {name} serves" if serving is None else f"Version {serving} of {name} serves"
        )
        fault = f"did not load: {error}" if error else "is still loading."
        return f"{meanwhile} on the server that answered, since the default, version {default}, {fault}"
    if serving is None:
        return f"No version of {name} serves: {_why_none_serves(model)}."
    if model.get("error"):
        return f"Version {serving} of {name} serves on the server that answered, until that stops: {model['error']}."
    if model["read_only"]:
        return f"Version {serving} of {name} serves, from --model-repository."
    if pinned is not None:
        return (
            f"Version {serving} of {name} serves. It is pinned: a later push does not replace it until "
            f"`trtserve unpin {name}`."
        )
    return f"Version {serving} of {name} serves. It is not pinned: a later push replaces it, unless staged."


def _why_none_serves(model: Document) -> str:
    if model.get("error"):
        return str(model["error"])
    if model["pinned"] is not None:
        return f"it is pinned to version {model['pinned']}, which is not ready; promote another, or unpin it"
    if model["read_only"] and model["versions"]:
        return f"its highest, version {model['versions'][-1]['version']}, is not ready"
    is_staged = any(each.get("staged") and each["state"] == "ready" for each in model["versions"])
    return "none is ready" + ", apart from staged ones" * is_staged


def _other_sentences(model: Document) -> Iterator[str]:
    name, canary = model["name"], model.get("canary")
    if canary and not model["unloaded"]:
        yield (
            f"Version {canary['version']} is a canary, with {canary['percent']:g}% of the requests that name no "
            f"version. `trtserve promote {name} {canary['version']}` makes it the default, and "
            f"`trtserve rollback {name} {model['default'] or model['pinned']}` ends it."
        )
    if model.get("canary_error"):
        yield f"The canary takes no requests on the server that answered: {model['canary_error']}"
    for version in model["versions"]:
        number, is_unbuilt = version["version"], version["state"] not in ("ready", "failed")
        is_newer = number > (model.get("default") or model["serving"] or 0)
        if is_unbuilt and is_newer and model["pinned"] is None and not version.get("staged"):
            yield f"Version {number} is being built, and will take over once it is ready."
        if (
            version.get("staged")
            and version["state"] == "ready"
            and not (canary and canary["version"] == number)
        ):
            reach = "answers only by its number" if number in version["answers_for"] else "takes no requests"
            yield f"Version {number} is staged: it {reach}. `trtserve promote {name} {number}` makes it the default."
