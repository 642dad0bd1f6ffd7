"""macOS and Windows, played by a Python that has their name and lacks what they lack."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.server import TOKEN, Server

ROOT = Path(__file__).parents[1]
LINUX_ALONE = "memfd_create pidfd_open sched_getaffinity sched_setscheduler SCHED_BATCH O_PATH O_TMPFILE"
PRETEND = {
    # These two would look for parts of a Mac's Python, so they come first.
    "darwin": "import os, sysconfig, urllib.request; sysconfig.get_config_vars(); "
    f"[vars(os).pop(n, None) for n in {LINUX_ALONE.split()}]",
    "win32": "sys.modules.update(fcntl=None, resource=None, uvloop=None)",
    "freebsd14": "pass",
}
COMMAND = "import _trtserve_start; sys.exit(_trtserve_start.main())"


def on(system, code, *arguments):
    code = f"import pathlib, sys; {PRETEND[system]}; sys.platform = {system!r}; {code}"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("system", "arguments", "words"),
    [
        ("darwin", "serve", "macOS; run it on a Linux host or in Docker"),
        ("darwin", "convert push", "macOS"),
        ("darwin", "doctor", "macOS"),
        ("darwin", "", "macOS"),
        ("win32", "serve", "Windows; run it under WSL 2"),
        ("win32", "push m m.onnx", "Windows"),
        ("freebsd14", "serve", "freebsd14"),
    ],
)
def test_the_command_refuses_in_one_sentence(system, arguments, words):
    done = on(system, COMMAND, *arguments.split())
    (sentence,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert sentence.startswith(f"trtserve needs Linux, and this is {words}")


@pytest.mark.parametrize("system", PRETEND)
def test_the_import_refuses_with_the_same_sentence(system):
    last_line = on(system, "import trtserve").stderr.splitlines()[-1]
    assert last_line == f"ImportError: {on(system, COMMAND).stderr.strip()}"


def test_a_mac_can_push_to_a_server(data_dir, relu):
    with Server(data_dir, "--backend", "onnxruntime") as server:
        for arguments in (("push", "m", relu), ("promote", "m", 1)):
            done = on("darwin", COMMAND, *arguments, "--url", server.url, "--admin-token", TOKEN)
            assert done.returncode == 0, done.stderr
        assert server.status("m", 1)["state"] == "ready"
