"""Data directories that real servers stored: copied to make many models, or shared with the first release."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server import Server

CPU = ("--backend", "onnxruntime")
FIRST_RELEASE = "50a5390"


def seed(data_dir, *paths):
    """Stores the files as versions 1, 2 and so on of the model `m`."""
    with Server(data_dir, *CPU) as server:
        for path in paths:
            server.deploy("m", path)


def copy_model(data_dir, name):
    return shutil.copytree(data_dir / "models/m", data_dir / "models" / name)


def first_release(tmp_path):
    """Unpacks the first release, and returns the keywords with which `Server` runs it."""
    archive = subprocess.run(
        ["git", "archive", FIRST_RELEASE], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {FIRST_RELEASE}")
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
    return {"env": {"PYTHONPATH": str(release)}, "command": [sys.executable, "-P", "-m", "service.cli"]}
