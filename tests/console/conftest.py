import os
import shutil
import subprocess
import sys

import pytest

from tests import models
from tests.server import TOKEN, Server

KEY = "test-key"
IS_FIREFOX = os.environ.get("CONSOLE_BROWSER") == "firefox"
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
PREFERENCES = {"dom.events.testing.asyncClipboard": True, "browser.download.folderList": 2}
PHONE = {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """Where files are saved. Firefox is told of it directly, since Playwright does not hear of its downloads."""
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(downloads):
    """Ends with its module, since Playwright keeps an event loop running that other tests would meet."""
    if not (path := shutil.which("firefox" if IS_FIREFOX else "chromium")):
        assert not IS_FIREFOX, "install firefox"
        assert not os.environ.get("CI"), "install chromium"
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        if IS_FIREFOX:
            yield playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=path,
                firefox_user_prefs=PREFERENCES | {"browser.download.dir": str(downloads)},
            )
        else:
            yield playwright.chromium.launch(
                executable_path=path, args=FLAGS, chromium_sandbox=os.geteuid() != 0
            )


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
        self.expects_lost_requests = False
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

    def run_copied(self, language):
        code = self.copied(language)
        assert TOKEN not in code and KEY not in code
        program = ["sh"] if language == "curl" else [sys.executable, "-"]
        env = {**os.environ, "TRTSERVE_API_KEY": KEY, "no_proxy": "*"}
        return subprocess.run(program, input=code, env=env, capture_output=True, text=True)

    def go(self, place):
        self.page.evaluate("place => { location.hash = `#/${place}`; }", place)

    def fits_the_width(self):
        return self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def wait_for_polls(self, count):
        for _ in range(count):
            self.page.wait_for_event("response", lambda response: response.url.endswith("/admin/server"))


@pytest.fixture
def console(browser):
    with browser.new_context(
        permissions=[] if IS_FIREFOX else ["clipboard-read", "clipboard-write"]
    ) as context:
        context.set_default_timeout(60_000)
        yield (tab := Console(context))
    assert [url for url in tab.requests if not url.startswith(f"{tab.url}/") or TOKEN in url] == []
    expected = [f"status of {status} " for status in tab.expected_statuses]
    expected += ["net::ERR_"] if tab.expects_lost_requests else []
    assert [error for error in tab.errors if not any(words in error for words in expected)] == []
