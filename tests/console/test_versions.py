"""Versions that are gone, failed or unloaded; the question before a deletion; and the cache."""

import pytest

from tests import models
from tests.console.conftest import PHONE
from tests.gpu_server import GpuServer
from tests.server import ones, until
from tests.service.test_verify import STACK, W1, W2

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def kept(server, tmp_path_factory):
    """The model `kept`, whose version 1 has been deleted, and whose version 3 serves."""
    path = models.save(tmp_path_factory.mktemp("kept") / "model.onnx", models.scale(7))
    for max_batch_size in (2, 3, 4):
        server.deploy("kept", path, max_batch_size=max_batch_size)
    server.admin.delete("/models/kept/versions/1").raise_for_status()


def labelled(row):
    """The cells of a row, by the labels that are drawn above them."""
    script = """(cells) => cells
        .filter((cell) => getComputedStyle(cell, "::before").content !== "none")
        .map((cell) => [cell.dataset.label, cell.innerText])"""
    return dict(row.locator("td").evaluate_all(script))


def test_the_question_closes_with_its_page(console, server, kept):
    page = console.open(server.url)
    for before, asking in (("", "Delete model"), ("models/kept/2", "Delete: version 3")):
        console.go(before)
        console.go("models/kept/3")
        console.press(asking)
        expect(page.get_by_role("dialog")).to_be_visible()
        page.evaluate("history.back()")
        expect(page.get_by_role("dialog")).to_have_count(0)
    console.wait_for_polls(1)
    assert server.status("kept", 3)["state"] == "ready"


def test_no_other_version_stands_in_for_one_that_is_gone(console, server, kept):
    page = console.open(server.url)
    for number, words in ((1, "It has been deleted."), (9, "or was never made"), ("x", "or was never made")):
        console.go(f"models/kept/{number}/try")
        expect(page.get_by_role("alert")).to_contain_text(f"kept has no version {number}.")
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(console.card("Request")).to_have_count(0)
    page.get_by_role("link", name="Open version 3, which serves").click()
    expect(console.card("Signature")).to_contain_text("1\u20134")


def test_an_unloaded_model_says_so_and_is_loaded_from_try_it(console, server, kept):
    server.http.post("/v2/repository/models/kept/unload", headers=server.admin.headers).raise_for_status()
    page = console.open(server.url, "models/kept/2/try")
    expect(page.get_by_text("kept is unloaded, and refuses every request")).to_be_visible()
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    expect(console.card("Request")).not_to_contain_text("a request loads it")
    console.press("Load the model")
    console.press("Send")
    expect(console.card("Answer")).to_contain_text("Version 2")


def test_a_versions_warnings_are_shown(console, server, kept):
    page = console.open(server.url, "models/kept/2")
    expect(console.card("Versions").get_by_role("row", name="v2")).to_contain_text("1 warning")
    expect(page.get_by_role("note")).to_contain_text("for the callers of version 3")
    expect(page.get_by_role("note").get_by_role("listitem")).to_have_text(
        server.status("kept", 2)["warnings"]
    )


def test_the_cache_names_each_engines_version_and_last_request_on_a_phone(console, server, kept, tmp_path):
    server.deploy("idle", models.save(tmp_path / "model.onnx", models.scale(8)))
    server.answer("kept", x=ones(1, 3))
    console.page.set_viewport_size(PHONE)
    console.open(server.url, "cache")
    for name, last_request in (
        ("kept v3", "just now"),
        ("idle v1", "None"),
        ("No version; built from model.onnx", "None"),
    ):
        row = console.card("Engines").locator("tbody tr", has_text=name).first
        expect(row).to_be_visible()
        assert (labelled(row)["Model"].replace("\n", " "), labelled(row)["Last request"]) == (
            name,
            last_request,
        )
    assert console.fits_the_width()


def test_a_failed_version_is_corrected_from_its_page(console, server, relu):
    console.page.set_viewport_size(PHONE)
    page = console.open(server.url, "upload/mistyped")
    page.get_by_label("Model files").set_input_files(relu)
    page.get_by_text("More options").click()
    page.get_by_label("shape", exact=True).fill("z=1x3")
    console.press("Upload and build")
    expect(page.get_by_role("alert")).to_contain_text("Version 1 failed to build")
    assert console.fits_the_width()
    console.press("Correct and upload again")
    expect(page.get_by_label("shape", exact=True)).to_have_value("z=1x3:1x3:1x3")
    expect(console.card("Files")).to_contain_text(relu.name)


@pytest.mark.simulated
def test_an_engine_that_differs_on_the_gpu_has_its_report_and_the_cache_names_the_sound_one(
    console, data_dir, tmp_path
):
    with GpuServer(data_dir, tmp_path, spoil_node="two") as server:
        server.deploy_scale("m", 2)
        assert server.upload("m", models.save(tmp_path / "s.onnx", STACK, w1=W1, w2=W2)).status_code == 422
        assert server.status("m", 2)["verification"]["passed"] is False
        page = console.open(server.url, "models/m/2/try")
        expect(page.get_by_role("alert")).to_contain_text("Version 1 goes on serving")
        expect(console.card("Verification")).to_contain_text("The engine was compared")
        expect(console.card("Verification").get_by_role("row", name="y Differs")).to_be_visible()
        until(
            lambda: (
                server.infer("m", x=ones(8, 3))
                and console.card("Batch size").locator("strong").inner_text() == "8"
            )
        )
        page.get_by_role("link", name="Engine cache").click()
        expect(console.card("Engines").get_by_role("row", name="m v1")).to_contain_text("just now")
        page.goto("about:blank")
