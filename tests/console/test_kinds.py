"""The console's pages for ensembles and Python models, in a real browser."""

import pytest

from tests.server import Server, until
from tests.service.ensemble_cases import ENSEMBLES, MEMBERS, X, tensors, write_ensemble, write_member
from tests.service.repository_calls import ADMIN, load
from tests.service.stored import CPU
from tests.service.test_triton_config import parameter

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser

NAMES_ITS_INPUTS = """
import numpy as np
import triton_python_backend_utils as backend

class TritonPythonModel:
    def execute(self, requests):
        sent = [" ".join(sorted(tensor.name() for tensor in request.inputs())) for request in requests]
        return [backend.InferenceResponse([backend.Tensor("y", np.array([names], object))]) for names in sent]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = (home := tmp_path_factory.mktemp("kinds")) / "repository"
    for name in ("scale", "sums"):
        write_member(root, name, *MEMBERS[name])
    (root / "scale/labels.txt").touch()
    for name in ("diamond", "open"):
        write_ensemble(root, name, ENSEMBLES[name])
    (root / "code/1").mkdir(parents=True)
    (root / "code/1/model.py").write_text(NAMES_ITS_INPUTS)
    edge = tensors(dims="1", kind="STRING") + tensors("extra", "", more="optional: true")
    (root / "code/config.pbtxt").write_text(edge + parameter("note", "a"))
    with Server(home / "data", *CPU, "--model-repository", root) as running:
        yield running


def test_an_ensemble_shows_its_steps_and_why_it_cannot_serve(console, server):
    page = console.open(server.url)
    expect(console.card("Models")).to_contain_text("3 steps of other models")
    page.get_by_role("link", name="diamond", exact=True).click()
    rows = console.card("Steps").locator("tbody tr")
    expect(rows).to_contain_text(
        ["sums v1 defaulttwice → athrice → b", "scale v1xy → twice", "scale v2 default"]
    )
    expect(console.card("Signature")).to_contain_text("total")
    until(lambda: server.infer("diamond", x=X) and rows.first.inner_text().endswith("s"))  # The member's p95.
    page.get_by_role("link", name="Try it").click()
    console.press("Send")
    expect(console.card("Answer")).to_contain_text("5.0, 5.0, 5.0")

    server.http.post("/v2/repository/models/sums/unload", headers=ADMIN)
    page.get_by_role("link", name="Details").click()
    expect(page.get_by_role("alert")).to_contain_text("Its member 'sums' cannot serve")
    expect(rows.first).to_contain_text("Unloaded")
    assert load(server, "sums").status_code == 200
    expect(page.get_by_role("alert")).to_have_count(0)
    rows.nth(1).get_by_role("link", name="scale").click()
    expect(page.get_by_role("navigation", name="Version 1")).to_be_visible()
    page.get_by_role("link", name="Engine cache").click()
    expect(console.card("Engines")).to_be_visible()


def test_a_python_model_is_described_and_tried(console, server):
    page = console.open(server.url, "models/code")
    expect(page.get_by_text("Version 1 runs in Python")).to_be_visible()
    expect(console.card("Python model")).to_contain_text("1/model.py")
    expect(console.card("Signature")).to_contain_text("In, optionalextra")
    page.get_by_role("link", name="Try it").click()
    console.press("Send")
    expect(console.card("Answer")).to_contain_text('"extra x"')
    page.get_by_label("Values of extra").fill("")
    console.press("Send")
    expect(console.card("Answer")).to_contain_text('"x"')
    page.get_by_role("link", name="Build log").click()
    expect(page.get_by_role("log")).to_be_visible()
    assert server.http.get("/v2/models/code/config").json()["parameters"] == {"note": {"string_value": "a"}}


def test_a_size_with_no_limit_starts_at_one(console, server):
    page = console.open(server.url, "models/open/1/try")
    expect(console.card("Request")).to_contain_text("1\u20138 \u00d7 any")
    expect(page.get_by_label("Shape of x")).to_have_value("1, 1")


def test_the_statistics_of_an_ensemble_name_its_members_entries(server):
    (entry,) = server.http.get("/v2/models/diamond/stats").json()["model_stats"]
    called = [(each["name"], each["version"]) for each in entry["ensemble_steps"]]
    assert called == [("sums", "1"), ("scale", "1"), ("scale", "2")]
    (member,) = server.http.get("/v2/models/sums/stats").json()["model_stats"]
    assert entry.keys() - member.keys() == {"ensemble_steps"}
