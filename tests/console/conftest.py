import os
import shutil

import pytest

from tests import models
from tests.server import TOKEN, Server

KEY = "test-key"
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def browser():
    """Ends with its module, since Playwright keeps an event loop running that other tests would meet."""
    if not (path := shutil.which("chromium")):
        assert not os.environ.get("CI"), "install chromium"
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("console")
    for name in ("mounted", "<b>broken"):
        (root / "repository" / name / "1").mkdir(parents=True)
    models.save(root / "repository/mounted/1/model.onnx", models.RELU)
    flags = ["--backend", "onnxruntime", "--api-key", KEY, "--model-repository", root / "repository"]
    with Server(root / "data", *flags) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        yield running


class Console:
    """A tab that notes every request and every error."""

    def __init__(self, context):
        self.page = page = context.new_page()
        self.requests, self.errors, self.expected_statuses = [], [], set()
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type in ("error", "warning") and self.errors.append(line.text))

    def open(self, url, place="", token=TOKEN):
        self.url = url
        self.page.goto(f"{url}/#/{place}")
        if token:
            self.page.get_by_label("Admin token").fill(token)
            self.page.keyboard.press("Enter")
        return self.page

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def copied(self, language):
        self.press(language)
        self.press("Copy")
        return self.page.evaluate("navigator.clipboard.readText()")

    def wait_for_polls(self, count):
        for _ in range(count):
            self.page.wait_for_event("response", lambda response: response.url.endswith("/admin/server"))


@pytest.fixture
def console(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(60_000)
        yield (tab := Console(context))
    assert [url for url in tab.requests if not url.startswith(f"{tab.url}/") or TOKEN in url] == []
    expected = [f"status of {status} " for status in tab.expected_statuses]
    assert [error for error in tab.errors if not any(words in error for words in expected)] == []
