"""Starts the `trtserve` command, after checking the system, and that no module shadows one of trtserve's packages.

This file lies outside those packages, since they cannot be imported where either check fails.
"""

import importlib.util
import sys
from pathlib import Path

_CLIENT_COMMANDS = ("push", "models", "promote", "rollback", "unpin", "delete")
"""These only call a server, so they also run on macOS. Windows lacks modules that they import."""


def describe_unsupported_system(command: str | None = None) -> str | None:
    """Returns an error message if the command, or with none the library, cannot run on this operating system."""
    system: str = sys.platform
    if system == "linux" or (system == "darwin" and command in _CLIENT_COMMANDS):
        return None
    name, fix = {
        "darwin": (
            "macOS",
            "on a Linux host or in Docker, and send it models from here with `trtserve push`",
        ),
        "win32": ("Windows", "under WSL 2, in Docker or on a Linux host"),
    }.get(system, (system, "on a Linux host"))
    return f"trtserve needs Linux, and this is {name}; run it {fix}."


def describe_shadowing(*packages: str) -> str | None:
    """Returns an error message if Python would import another module in place of one of these packages."""
    for name in packages:
        ours = Path(__file__).with_name(name) / "__init__.py"
        spec = importlib.util.find_spec(name)
        if spec is None or not ours.exists():
            continue
        found = Path(spec.origin or next(iter(spec.submodule_search_locations or [name])))
        if found.resolve() != ours.resolve():
            theirs = found.parent if found.name == "__init__.py" else found
            return f"{theirs} shadows trtserve's own package {name!r}; rename it, or take its folder off sys.path"
    return None


def exit_if_shadowed(*packages: str) -> None:
    if message := describe_shadowing(*packages):
        sys.exit(f"trtserve: {message}")


def main() -> int:
    if refusal := describe_unsupported_system(sys.argv[1] if sys.argv[1:] else None):
        sys.exit(refusal)
    exit_if_shadowed("service", "converters", "engines")
    import service.cli

    return service.cli.main()
