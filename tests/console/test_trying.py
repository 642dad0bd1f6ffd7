"""Try it: values as people paste them, requests that hang, old answers, and the copied code."""

import json

import numpy as np
import psutil
import pytest

from tests import models

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser

MATRIX = np.array([[1, -0.5, np.nan], [1e-7, np.inf, -np.inf]], np.float32)
READ = {
    ".5 -.5 +2 1. 007 1.E3 \u22123 0. 00": ("0.5 -0.5 2 1 7 1E3 -3 0 0", None),
    "[1. 2.]": ("1 2", [2]),
    "\ufeff1;2\r\n3\t4\u00a0": ("1 2 3 4", None),
    "(1, 2)": ("1 2", None),
    str(MATRIX): ("1e+00 -5e-01 NaN 1e-07 Infinity -Infinity", [2, 3]),
    repr(MATRIX): ("1e+00 -5e-01 NaN 1e-07 Infinity -Infinity", [2, 3]),
    repr(np.array([2**64 - 1], np.uint64)): (str(2**64 - 1), [1]),
    repr(list(np.array([1.5, 2], np.float32))): ("1.5 2.0", [2]),
    "np.array([[True], [np.False_]], dtype=bool)": ("true false", [2, 1]),
    "tensor([[0.1000, 2.]], device='cuda:0', grad_fn=<AddBackward0>)": ("0.1000 2", [1, 2]),
    repr(np.array(["it's", "a]b", "dtype=x"])): ('"it\'s" "a]b" "dtype=x"', [3]),
    repr([b"caf\xc3\xa9", "a\\b\n"]): ('"café" "a\\\\b\\n"', [2]),
    "[[1, 2], [3]]": ("1 2 3", None),
}
REFUSED = {
    repr(np.zeros(5000)): "left out in printing",
    "1.2.3": "not a number",
    ".": "not a number",
    "'": "not a number",
}


@pytest.fixture(scope="module")
def wide(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("tried") / "m.onnx"
    text = "(float[N,3] x) => (float[N,3000] y) { y = Tile(x, times) }"
    server.deploy("tried", models.save(path, text, times=np.array([1, 1000])), max_batch_size=4)


def test_values_are_read_as_numpy_python_and_pytorch_print_them(console, server):
    results = console.open(server.url, token=None).evaluate(
        """async (texts) => {
            const { readValues } = await import("./console/values.js");
            return texts.map((text) => { try { return readValues(text); } catch (error) { return error.message; } });
        }""",
        [*READ, *REFUSED],
    )
    assert [(" ".join(each["values"]), each["shape"]) for each in results[: len(READ)]] == list(READ.values())
    for message, words in zip(results[len(READ) :], REFUSED.values(), strict=True):
        assert words in message


def test_a_paste_is_answered_and_the_answer_grows_old(console, server, wide):
    page, answer = console.open(server.url, "models/tried/1/try"), console.card("Answer")
    page.get_by_label("Values of x").fill(repr(np.array([[1, 2, 0.5], [4, 5, 6]], np.float32)))
    expect(page.get_by_label("Shape of x")).to_have_value("2, 3")
    console.press("Send")
    expect(answer).to_contain_text("1.0, 2.0, 0.5")
    for label, text in (("Values of x", ".5"), ("Shape of x", "(1, 3)")):
        expect(answer).to_contain_text("there and back")
        page.get_by_label(label).fill(text)
        expect(answer).to_contain_text("Old answer")
        console.press("Send")
    expect(answer).to_contain_text("and 2,952 more values")


def test_a_request_that_hangs_is_cancelled(console, server, wide):
    page, worker = console.open(server.url, "models/tried/1/try"), psutil.Process(server.worker_pid)
    expect(console.card("Request")).to_be_visible()
    worker.suspend()
    try:
        page.get_by_role("button", name="Send").press("Enter")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(console.card("Answer")).to_contain_text("The request was cancelled")
    finally:
        worker.resume()
    page.keyboard.press("Enter")
    expect(console.card("Answer")).to_contain_text("there and back")


def test_the_copied_python_prints_the_whole_answer_or_the_servers_error(console, server, wide):
    page = console.open(server.url, "models/tried/1/try")
    page.get_by_label("Values of x").fill("1 2 3")
    assert json.loads(console.run_copied("Python").stdout.removeprefix("y [1, 3000]")) == [1, 2, 3] * 1000
    page.get_by_label("Shape of x").fill("5, 3")
    refused = console.run_copied("Python")
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    assert refused.stderr.startswith("HTTP 400") and "max_batch_size" in refused.stderr
