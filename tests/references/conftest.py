import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

from engines.cuda.discovery import find_gpus
from tests.server import Server

_DIFFERENCES = {}


@pytest.fixture(scope="session")
def library():
    """Calls "module.function" of the package `library`, in the reference libraries' own environment."""
    if "TASK_REFERENCES" not in os.environ:
        pytest.skip("needs the reference libraries, which `make task-check` installs")
    command = [Path(os.environ["TASK_REFERENCES"], "bin", "python"), "-m", "tests.references.library"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:

        def call(name, *arguments, **keywords):
            pickle.dump((name, arguments, keywords), process.stdin)
            process.stdin.flush()
            result, failure = pickle.load(process.stdout)
            assert failure is None, failure
            return result

        yield call


@pytest.fixture(scope="session")
def serve(library, tmp_path_factory):
    """Starts a server for one model, in FP32. Each name has a data directory, which TASK_DATA keeps between runs."""
    root = Path(os.environ.get("TASK_DATA") or tmp_path_factory.mktemp("tasks"))
    root.mkdir(parents=True, exist_ok=True)
    # With no GPU, ONNX Runtime gives the answers whatever the back end, so an engine would be built for nothing.
    backend = ["--no-tf32"] if find_gpus() else ["--backend", "onnxruntime"]

    def start(name, model, *flags):
        return Server(root / name, f"{name}={model}", "--precision", "fp32", *backend, *flags)

    return start


@pytest.fixture(scope="session")
def pictures(library):
    return library("pictures.pictures")


@pytest.fixture(scope="session")
def compare():
    """Compares value by value, and keeps the largest difference for the summary."""

    def compare(model, what, found, expected, limit):
        found, expected = np.asarray(found), np.asarray(expected)
        assert found.shape == expected.shape
        by_row = np.abs(found - expected).reshape(len(found), -1).max(axis=1)
        _DIFFERENCES[model, what] = max(by_row.max(), _DIFFERENCES.get((model, what), 0))
        assert by_row.max() <= limit, f"{what} of {model}, by row: {by_row}"

    return compare


def pytest_terminal_summary(terminalreporter):
    if _DIFFERENCES:
        terminalreporter.section("largest difference from the reference")
    for (model, what), difference in _DIFFERENCES.items():
        terminalreporter.line(f"{model:60} {what:20} {difference:.1e}")
