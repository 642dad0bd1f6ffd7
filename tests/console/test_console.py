"""The console, in a real browser, against real servers."""

import json
import re
from urllib.parse import urlsplit

import numpy as np
import onnx
import pytest

from service.version_options import VersionOptions
from tests import models
from tests.console.conftest import KEY
from tests.gpu_server import GpuServer
from tests.server import TOKEN, Server, ones, until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser

HOSTILE = '</script><img src=x onerror=alert(1)> \'"$(echo no) `echo no` $HOME \\n é😀\nEND\n"data":['


def test_a_model_from_upload_to_deletion(console, downloads, data_dir, tmp_path):
    with Server(data_dir) as server:
        page = console.open(server.url, "upload")
        expect(page.get_by_text("No GPU is in use.")).to_be_visible()
        page.get_by_label("Model files").set_input_files(models.save(tmp_path / "m.onnx", models.scale(2)))
        console.press("Upload and build")
        expect(console.card("Versions").get_by_role("progressbar")).to_be_visible()
        expect(console.card("Versions")).to_contain_text("Serving")
        last_line = server.admin.get("/models/m/versions/1/log").text.splitlines()[-1]
        expect(page.get_by_role("log")).to_contain_text(last_line.partition(" ")[2])
        page.get_by_role("link", name="Details").click()
        expect(console.card("Signature")).to_contain_text("xFP321\u201364 \u00d7 3")
        expect(console.card("Verification")).to_contain_text("No TensorRT engine was run")
        expect(console.card("What runs where")).to_contain_text("TensorRTONNX Runtime on the CPU")
        page.on("download", lambda download: download.save_as(downloads / download.suggested_filename))
        console.press("Download engine: version 1")
        engine, saved = server.admin.get("/models/m/versions/1/engine").content, downloads / "m-1.engine"
        until(lambda: console.wait_for_polls(1) or (saved.exists() and saved.read_bytes() == engine))

        server.deploy("m", tmp_path / "m.onnx")
        expect(page.get_by_text("Version 2 runs in")).to_be_visible()
        console.press("Roll back: version 1")
        console.press("Roll back")
        expect(console.card("Versions")).to_contain_text("Serving, pinned")
        assert server.infer("m", x=ones(1, 3)).json()["model_version"] == "1"
        console.press("Delete: version 1")
        expect(page.get_by_role("dialog")).to_contain_text("Version 2 will serve instead")
        console.press("Cancel")
        assert server.status("m", 1)["state"] == "ready"
        console.expected_statuses = {404}  # A poll may cross a deletion.
        console.press("Delete model")
        console.press("Delete")
        expect(page.get_by_text("No models yet")).to_be_visible()
        page.get_by_role("link", name="Engine cache").click()
        page.get_by_role("button", name="Delete engine").click()
        console.press("Delete")
        expect(console.card("Disk")).to_contain_text("0 engines")
        assert server.admin.get("/engines").json()["engines"] == []
        page.goto("about:blank")


def test_an_upload_takes_dropped_weights_samples_labels_and_every_option(console, server, tmp_path):
    function = models.save_with_weight_file(tmp_path / "wide.onnx")
    np.savez(tmp_path / "real.npz", x=ones(4, 3))
    (tmp_path / "names.txt").write_text("".join(f"class{n}\n" for n in range(500)))
    page = console.open(server.url)
    expect(console.card("Models")).to_be_visible()
    page.evaluate(
        """(files) => {
            const dataTransfer = new DataTransfer();
            for (const [name, data] of files) dataTransfer.items.add(new File([new Uint8Array(data)], name));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }""",
        [[name, list((tmp_path / name).read_bytes())] for name in ("w.bin", "wide.onnx", "real.npz")],
    )
    page.get_by_label("Add labels").set_input_files(tmp_path / "names.txt")
    page.get_by_placeholder("Output name").fill("y")
    page.get_by_text("More options").click()
    for name in VersionOptions.model_fields:
        expect(page.get_by_label(name, exact=True)).to_be_visible()
    page.get_by_label("tf32", exact=True).select_option("false")
    page.get_by_label("dim", exact=True).fill("N=1:2:7")
    page.get_by_label("workspace").fill("lots")
    console.press("Upload and build")
    expect(page.get_by_role("alert")).to_contain_text("workspace:")
    page.get_by_label("workspace").fill("1GiB")
    console.press("Upload and build")
    expect(console.card("Versions")).to_contain_text("Serving")

    status = server.status("wide", 1)
    assert status["verification"]["samples"] == "real"
    assert [status["options"][name] for name in ("tf32", "dim", "workspace")] == [False, ["N=1:2:7"], 1 << 30]
    request = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 1, 1]}],
        "outputs": [{"name": "y", "parameters": {"classification": 1}}],
    }
    [best] = server.http.post("/v2/models/wide/infer", json=request).json()["outputs"][0]["data"]
    assert best.endswith(f":class{function(ones(1, 3)).argmax()}")


def test_awkward_names_and_values_survive_the_page_and_the_copied_code(console, server, tmp_path):
    tensors = "int64[N] {}, float[N,3,H,W] {}, string[N] {}"
    built = models.model(
        f"({tensors.format(*'abc')}) => ({tensors.format(*'xyz')}) "
        "{ x = Identity(a) y = Identity(b) z = Identity(c) }"
    )
    built.graph.input[0].name = built.graph.node[0].input[0] = HOSTILE
    built.graph.output[0].name = built.graph.node[0].output[0] = f"out {HOSTILE}"
    onnx.save(built, tmp_path / "odd.onnx")
    server.deploy("odd", tmp_path / "odd.onnx", max_batch_size=2, dim=["H=1:2:512", "W=1:2:512"])
    page = console.open(server.url, "models/odd/1/try")
    console.press("Send")
    expect(console.card("Answer")).to_contain_text('"a"')
    assert console.card("Answer").locator("code").first.text_content() == f"out {HOSTILE}"
    assert page.locator("main img").count() == 0

    page.get_by_label("Values of </script>").fill(str(2**63 - 1))
    page.get_by_label("Values of b").fill("[[NaN], [-Infinity], [0.5]]")
    page.get_by_label("Values of c").fill(json.dumps(HOSTILE))
    for side in (1, 512):
        page.get_by_label("Shape of b").fill(f"1, 3, {side}, {side}")
        console.press("Send")
        expect(console.card("Answer")).to_contain_text(f"3 \u00d7 {side} \u00d7 {side}")
        x, y, z = console.card("Answer").locator("pre").all_text_contents()
        assert (x, json.loads(z)) == (str(2**63 - 1), HOSTILE) and y.startswith("NaN, -Infinity, 0.5")
        x, y, z = (output["data"] for output in json.loads(console.run_copied("curl").stdout)["outputs"])
        assert (x, z) == ([2**63 - 1], [HOSTILE])
        np.testing.assert_array_equal(y, [np.nan, -np.inf, 0.5] * side**2)
    printed = console.run_copied("Python").stdout
    assert f"out {HOSTILE} [1] [{2**63 - 1}]" in printed and "[nan, -inf, 0.5, nan" in printed
    page.get_by_label("Shape of b").fill("1, 3, 100, 100")
    page.get_by_label("Values of b").focus()
    page.evaluate("text => navigator.clipboard.writeText(text)", str(list(range(30_000))))
    page.keyboard.press("ControlOrMeta+v")
    assert json.loads(console.run_copied("curl").stdout)["outputs"][1]["data"] == list(range(30_000))
    page.get_by_role("button", name="Clear the").click()
    page.get_by_label("Values of b").fill("__import__('os')")
    expect(console.card("Request")).to_contain_text("is not a number")
    expect(console.card("As code")).to_be_hidden()


def test_a_failed_build_says_why_in_plain_text(console, server, relu):
    name = '"><img src=x>'
    page = console.open(server.url, "upload/failing")
    page.get_by_label("Model files").set_input_files(relu)
    page.get_by_label("Add labels").set_input_files({"name": name, "mimeType": "text/plain", "buffer": b"a"})
    page.get_by_placeholder("Output name").fill(name)
    console.press("Upload and build")
    for role in ("alert", "log"):
        expect(page.get_by_role(role)).to_contain_text(f"are given for the output '{name}'")
    expect(page.get_by_role("heading", level=1)).to_have_text("failing Failed")
    assert page.locator("main img").count() == 0


def test_by_keyboard_alone_while_the_page_polls(console, server):
    page, console.expected_statuses = console.open(server.url, token=None), {401}

    def tab_to(locator):
        expect(locator).to_be_visible()
        for _ in range(40):
            page.keyboard.press("Tab")
            if locator.evaluate("node => node === document.activeElement"):
                return
        raise AssertionError(f"Tab does not reach {locator}")

    expect(page.get_by_label("Admin token")).to_be_focused()
    page.keyboard.type(f"{KEY}\n")
    expect(page.get_by_role("alert")).to_have_text("That is not the admin token.")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type(f"{TOKEN}\n")
    for link in (console.card("Models").get_by_text("mounted"), page.get_by_role("link", name="Try it")):
        tab_to(link)
        page.keyboard.press("Enter")
    tab_to(page.get_by_label("Values of x"))
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("-1, 2")
    console.wait_for_polls(2)
    page.keyboard.type("5, 3")
    tab_to(page.get_by_role("button", name="Send"))
    page.keyboard.press("Enter")
    expect(console.card("Answer").locator("pre")).to_have_text("0.0, 25.0, 3.0")
    assert page.evaluate("localStorage.length + document.cookie.length") == 0
    console.press("Sign out")
    expect(page.get_by_label("Admin token")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_repository_models_and_live_charts_behind_a_prefix(console, server):
    def forward(route):
        path = urlsplit(route.request.url).path.removeprefix("/under/here")
        route.fulfill(response=route.fetch(url=server.url + path))

    console.page.route("**/under/here/**", forward)
    server.http.post("/v2/repository/models/mounted/unload", headers=server.admin.headers).raise_for_status()
    page = console.open(f"{server.url}/under/here")
    console.card("Models").get_by_role("link", name="<b>broken").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot name a model")
    page.get_by_role("link", name="mounted").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("mounted Unloaded")
    expect(console.card("Signature")).to_contain_text("FP32")
    expect(page.get_by_role("button", name=re.compile("Delete"))).to_have_count(0)
    console.press("Load")
    expect(page.get_by_role("heading", level=1)).to_have_text("mounted Serving")
    page.on("response", lambda _: server.answer("mounted", x=ones(5, 3)))
    expect(console.card("Batch size").locator("strong")).to_have_text("5")
    assert console.card("Throughput").locator(".line").first.get_attribute("d").startswith("M")
    page.get_by_role("link", name="Try it").click()
    expect(console.card("As code")).to_contain_text(f"{server.url}/under/here/v2/models/mounted/infer")
    page.unroute_all(behavior="ignoreErrors")
    page.close()


def test_errors_that_are_retried_and_damaged_records_are_shown(console, data_dir, relu, times):
    with Server(data_dir, f"cached={relu}", f"damaged={relu}", "--backend", "onnxruntime"):
        pass
    (data_dir / "models/damaged/model.json").write_text("{")
    (data_dir / "engines").rename(data_dir / "aside")
    (data_dir / "engines").touch()  # So every load and every build meets an error of the operating system.
    with Server(data_dir, "--backend", "onnxruntime") as server:
        assert server.upload("new", times(2), wait=False).status_code == 202
        page = console.open(server.url)
        console.expected_statuses = {404, 500}  # For the signatures, which are kept with the engines.
        for name, standing, words in (
            ("damaged", "Damaged", "model.json is damaged"),
            ("cached", "Retrying", r"Version 1 did not load, .*Not a directory.*Failed tries: \d"),
            ("new", "Retrying", r"Version 1 did not build, .*Not a directory.*Failed tries: \d"),
        ):
            page.get_by_role("link", name="Overview").click()
            row = console.card("Models").get_by_role("row", name=name)
            expect(row).to_contain_text(standing)
            row.get_by_role("link").click()
            expect(page.get_by_role("alert")).to_contain_text(re.compile(words))
        page.goto("about:blank")


@pytest.mark.simulated
def test_gpu_memory_is_shown(console, data_dir, shared_data_dir):
    with GpuServer(data_dir, shared_data_dir) as server:
        server.deploy_scale("m", 2)
        about = server.admin.get("/server").json()
        assert about["versions"][0]["gpu_bytes"] == server.metric("trtserve_model_gpu_bytes") > 0
        page = console.open(server.url)
        expect(console.card("GPU memory")).to_contain_text(about["gpus"][0]["name"])
        expect(console.card("Models")).to_contain_text("on the GPU")
        expect(page.get_by_text("No GPU")).to_have_count(0)
        page.goto("about:blank")
