"""Runs the tutorial's shell blocks in one shell, and compares what they print with the outputs shown."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

import pytest

from tests import real_models
from tests.deploy.programs import ROOT, free_ports
from tests.server import COMMAND

STEP = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
END_OF_STEP = "-- end of step --"
RELEASES, SENTENCES = (ROOT / "docs/tutorial.md").read_text().split("Embed sentences\n")


def matches(shown, printed):
    """`...` stands for any text, and the width of a gap does not matter."""
    parts = " ".join(shown.split()).split("...")
    return re.fullmatch(".*".join(map(re.escape, parts)), " ".join(printed.split()))


def require(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def test_from_a_model_file_to_a_rollback(tmp_path):
    check_blocks(tmp_path, RELEASES)


@pytest.mark.hub
def test_from_a_hub_id_to_the_openai_client(tmp_path):
    require(find_spec("transformers"), "the extra `export`")
    real_models.download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    check_blocks(tmp_path, SENTENCES)


def check_blocks(tmp_path, text):
    require(shutil.which("curl") and shutil.which("jq"), "curl and jq")
    (programs := tmp_path / "bin").mkdir()
    for name, command in {"python": [sys.executable], "trtserve": COMMAND}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (programs / name).chmod(0o755)
    [port] = free_ports(1)
    text = text.replace("8000", str(port))
    steps = STEP.findall(text)
    assert len(steps) == text.count("```sh") > 0
    assert sum(bool(shown) for _, shown in steps) == text.count("```text")

    script = "".join(f"{commands}test $? = 0; echo '{END_OF_STEP}'\n" for commands, _ in steps)
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "no_proxy": "*"}
    env["TRTSERVE_DATA_DIR"] = str(tmp_path / "data")
    if inherited := os.environ.get("PYTHONPATH"):
        env["PYTHONPATH"] += f":{inherited}"
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=tmp_path,
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            output, complaints = shell.communicate(timeout=600)
        finally:
            with suppress(ProcessLookupError):  # A step that fails leaves the server running.
                os.killpg(shell.pid, signal.SIGKILL)

    assert shell.returncode == 0, output + complaints + (tmp_path / "server.log").read_text()
    for (commands, shown), printed in zip(steps, output.split(END_OF_STEP)[:-1], strict=True):
        assert matches(shown, printed), f"{commands}printed:{printed}"
