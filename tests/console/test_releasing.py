"""Staging, canaries, promotion and rollback."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from tests import models
from tests.console.conftest import PHONE
from tests.server import ones, until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser
DURATION = re.compile(r"\d m?s$")


@pytest.fixture(scope="module")
def double(server, tmp_path_factory):
    """The file of the model `live`, which has two versions of it."""
    path = models.save(tmp_path_factory.mktemp("double") / "model.onnx", models.scale(2))
    for _ in range(2):
        server.deploy("live", path)
    return path


def choose(server, version, **more):
    server.admin.put("/models/live/serving", json={"version": version, **more}).raise_for_status()


def release(server):
    model = server.admin.get("/models/live").json()
    return model["serving"], model["pinned"], model["canary"]


def confirm(console, verb):
    console.page.get_by_role("dialog").get_by_role("button", name=verb, exact=True).press("Enter")


@contextmanager
def load(server):
    """Counts the answers by version. Any other outcome fails the test."""
    answered, stop = Counter(), Event()

    def call():
        while not stop.wait(0.05):
            answered[server.infer("live", x=ones(1, 3)).raise_for_status().json()["model_version"]] += 1

    with ThreadPoolExecutor() as pool:
        caller = pool.submit(call)
        try:
            yield answered
        finally:
            stop.set()
            caller.result()


def test_a_staged_version_goes_through_canary_promotion_and_rollback_under_load(console, server, double):
    def answers_only(version):
        before = answered.copy()
        until(lambda: (answered - before).total() > 5)
        assert (answered - before)[version] >= (answered - before).total() - 1  # One was under way.

    choose(server, None)
    console.page.set_viewport_size(PHONE)
    page = console.open(server.url, "upload/live")
    dialog, summary = page.get_by_role("dialog"), page.locator(".heading p")
    with load(server) as answered:
        page.get_by_label("Model files").set_input_files(double)
        page.get_by_label("max_batch_size", exact=True).fill("8")
        page.get_by_role("radio", name="Serve it").press("ArrowDown")
        expect(page.get_by_role("note")).to_contain_text("no traffic will switch")
        console.press("Upload and build")
        page.get_by_role("link", name="Try it").click()
        expect(summary).to_contain_text("it is the newest ready version that is not staged")
        console.press("Send")
        expect(console.card("Answer")).to_contain_text("Version 3")
        assert answered.keys() == {"2"}

        console.press("Canary: version 3")
        expect(dialog).to_contain_text("The batch size drops from 64 to 8")
        for typed in ("half", "101", ""):
            dialog.get_by_label("Percent").fill(typed)
            page.keyboard.press("Enter")
            expect(dialog.get_by_role("alert")).to_contain_text("from 0 to 100")
        dialog.get_by_label("Percent").fill(" 50 %")
        page.keyboard.press("Enter")
        expect(summary).to_contain_text("version 3 answers 50% as a canary")
        assert release(server) == (2, 2, {"version": 3, "percent": 50})
        until(lambda: answered["3"])
        assert console.fits_the_width()
        console.go("models/live/2/try")
        expect(console.card("As code")).to_contain_text("live/versions/2/infer")
        console.press("Delete: version 3")
        expect(dialog).to_contain_text("The canary ends. Version 2 stays pinned")
        confirm(console, "Cancel")

        console.press("Promote: version 3")
        expect(dialog).to_contain_text("The batch size drops from 64 to 8")
        confirm(console, "Promote")
        expect(summary).to_contain_text("Version 3 runs in")
        expect(console.card("Canary")).to_have_count(0)
        assert release(server) == (3, None, None)
        answers_only("3")

        console.press("Roll back: version 2")
        confirm(console, "Roll back")
        expect(summary).to_contain_text("pinned to version 2")
        expect(summary).to_contain_text("Version 2 runs in")
        answers_only("2")
        expect(console.card("As code")).to_contain_text("live/infer")
        console.press("Delete: version 2")
        expect(dialog).to_contain_text("The pin is cleared")
        expect(dialog).to_contain_text("The batch size drops from 64 to 8")
        confirm(console, "Cancel")

        console.press("Unpin")
        expect(dialog).to_contain_text("Version 3 will serve instead")
        confirm(console, "Unpin")
        expect(summary).to_contain_text("Version 3 runs in")
        assert release(server) == (3, None, None)


def test_a_canary_is_counted_beside_the_default_over_one_period(console, server, double):
    def send(version, answered, failed):
        statuses = [
            server.infer(f"live/versions/{version}", x=ones(1, width)).status_code
            for width in [3] * answered + [4] * failed
        ]
        assert statuses == [200] * answered + [400] * failed

    choose(server, 2, canary={"version": 1, "percent": 10})
    send(2, 9, 1)
    send(1, 1, 2)
    page = console.open(server.url, "models/live")
    expect(console.card("Canary")).to_contain_text("Before that, version 1 failed 2 requests")
    send(2, 7, 0)
    send(1, 3, 1)
    for role, cells in (("v1 Canary", ["10%", "3", "1 (25%)"]), ("v2 Default", ["90%", "7", "0"])):
        row = console.card("Canary").get_by_role("row", name=role)
        expect(row.get_by_role("cell")).to_have_text([role, *cells, DURATION, DURATION])
    console.press("Change the share")
    page.keyboard.type("0,5\n")
    expect(console.card("Versions")).to_contain_text("Canary, 0.5%")
    listing = server.admin.get("/models").json()
    live = next(each for each in listing["models"] if each["name"] == "live")
    live["canary_error"] = "it does not fit"
    live["versions"].append(live["versions"][0] | {"version": 9, "state": "queued", "progress": 0})
    page.route("**/admin/models", lambda route: route.fulfill(json=listing))
    expect(console.card("Canary").get_by_role("alert")).to_contain_text("It does not fit")
    expect(page.locator(".heading")).not_to_contain_text("as a canary")
    for name, notes in (("Unpin", 1), ("Delete: version 2", 1), ("Roll back: version 1", 0)):
        console.press(name)
        expect(page.get_by_role("dialog").get_by_text("Version 9 is being built")).to_have_count(notes)
        confirm(console, "Cancel")
    page.unroute("**/admin/models")
    expect(console.card("Versions")).not_to_contain_text("v9")
    console.press("End the canary")
    confirm(console, "End")
    expect(console.card("Canary")).to_have_count(0)
    assert release(server) == (2, 2, None)


def test_an_action_does_not_undo_what_was_done_since_its_question(console, server, double):
    page = console.open(server.url)
    for name, verb in (
        ("Canary: version 1", "Start"),
        ("Delete: version 1", "Delete"),
    ):
        choose(server, 2)
        console.go("models/live")
        expect(console.card("Versions").get_by_role("row", name="v2")).to_contain_text("Serving, pinned")
        console.press(name)
        choose(server, 1)
        confirm(console, verb)
        expect(page.locator("#notices")).to_contain_text("Nothing was done")
        assert release(server) == (1, 1, None)
        console.press("Dismiss")
        console.go("")
