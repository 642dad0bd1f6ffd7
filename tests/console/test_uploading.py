"""The upload form, as a new user meets it."""

import re

import onnx
import psutil
import pytest

from tests import models
from tests.console.conftest import IS_FIREFOX, PHONE
from tests.server import until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser
gives_a_folder = pytest.mark.skipif(IS_FIREFOX, reason="Playwright can give Firefox no folder")


@pytest.fixture(scope="module")
def tuned(server, tmp_path_factory):
    path = models.save(tmp_path_factory.mktemp("tuned") / "model.onnx", models.RELU)
    server.deploy("model", path, max_batch_size=256, workspace="512MiB", queue_delay_ms=2.5, grow="false")


def uploads(console):
    return [url for url in console.requests if re.search(r"/admin/models/[^/]+$", url)]


def write_folder(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    return folder


def drop(console, *paths):
    """Drops as the operating system does, which alone gives a page a folder's entries."""
    session = console.page.context.new_cdp_session(console.page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 300, "data": data})


class TestWithTheServerHeldUp:
    """The worker is suspended once the form has been checked, so that an upload stays under way."""

    @pytest.fixture
    def start(self, console, server):
        worker = psutil.Process(server.worker_pid)

        def start_upload(name, path):
            page = console.open(server.url, f"upload/{name}")
            with page.expect_response("**/upload-check"):
                page.get_by_label("Model files").set_input_files(path)
            expect(page.get_by_text("More options")).to_be_visible()
            page.route("**/upload-check", lambda route: route.fulfill(json={"faults": {}}))
            worker.suspend()
            console.press("Upload and build")
            return worker

        yield start_upload
        worker.resume()

    def test_cancel_at_100_percent_leaves_no_version(self, console, server, start, relu):
        worker = start("late", relu)
        expect(console.page.get_by_text("Storing · 100%")).to_be_visible()
        console.press("Cancel")
        worker.resume()
        expect(console.page.locator("form").get_by_role("alert")).to_contain_text(
            "version 1 of late was made, and has been deleted"
        )
        assert server.admin.get("/models/late").status_code == 404
        expect(console.card("Files")).to_contain_text(relu.name)

    def test_to_stop_waiting_is_said_to_be_too_late(self, console, start, relu):
        worker = start("later", relu)
        expect(console.page.get_by_text("Storing · 100%")).to_be_visible()
        console.press("Cancel")
        console.press("Stop waiting")
        expect(console.page.locator("form").get_by_role("alert")).to_contain_text("too late to cancel")
        worker.resume()

    def test_cancel_before_the_end_leaves_no_version(self, console, server, start, tmp_path):
        (large := tmp_path / "large.onnx").write_bytes(bytes(16 << 20))
        worker = start("early", large)
        expect(console.page.get_by_text("Uploading ·")).to_be_visible()
        console.press("Cancel")
        expect(console.page.locator("form").get_by_role("alert")).to_have_text("The upload was cancelled.")
        worker.resume()
        console.wait_for_polls(1)
        assert server.admin.get("/models/early").status_code == 404

    def test_an_upload_that_ends_leaves_another_form_alone(self, console, start, relu):
        worker, page = start("first", relu), console.page
        expect(page.get_by_text("Storing · 100%")).to_be_visible()
        console.go("upload/second")
        page.get_by_label("max_batch_size", exact=True).fill("3")
        worker.resume()
        expect(page.get_by_text("Uploaded version 1 of first")).to_be_visible()
        expect(page.get_by_role("heading", level=1)).to_have_text("New version of second")
        expect(page.get_by_label("max_batch_size", exact=True)).to_have_value("3")


def test_each_model_has_its_own_form_with_its_serving_options(console, server, tuned, relu):
    page = console.open(server.url, "upload/other")
    page.get_by_label("Model files").set_input_files(relu)
    page.get_by_text("More options").click()
    page.get_by_label("tf32", exact=True).select_option("false")
    console.go("upload/model")
    for name, value in {
        "max_batch_size": "256",
        "workspace": "512MiB",
        "tf32": "true",
        "grow": "false",
    }.items():
        expect(page.get_by_label(name, exact=True)).to_have_value(value)
    expect(page.get_by_text("More options")).to_have_text("More options · set: queue_delay_ms, grow")
    expect(console.card("Files").get_by_role("listitem")).to_have_count(0)
    page.get_by_label("Model files").set_input_files(relu)
    console.press("Upload and build")
    expect(page.get_by_text("Version 2 runs in")).to_be_visible()
    assert server.status("model", 2)["options"] == server.status("model", 1)["options"]
    console.go("upload/other")
    expect(page.get_by_text("More options")).to_contain_text("set: tf32")
    expect(console.card("Files")).to_contain_text(relu.name)


def test_a_name_that_is_taken_warns_of_the_switch_and_of_what_breaks(console, server, tuned, tmp_path):
    renamed = models.save(
        tmp_path / "model.onnx", "(float[N,3] pixels) => (float[N,3] y) { y = Abs(pixels) }"
    )
    page = console.open(server.url, "upload")
    page.get_by_label("Model files").set_input_files(renamed)
    page.get_by_label("max_batch_size", exact=True).fill("64")
    for words in ("All traffic will switch", 'input "x" is gone', '"pixels" is new', "from 256 to 64"):
        expect(page.get_by_role("note")).to_contain_text(words)
    page.get_by_label("Model name").fill("separate")
    expect(page.get_by_role("note")).to_have_count(0)
    expect(page.get_by_label("workspace")).to_have_value("4GiB")


def test_a_missing_weight_file_is_asked_for_and_unused_files_stay_behind(console, server, tmp_path):
    folder = write_folder(tmp_path / "wide model", "README.md", "onnx/notes.txt")
    models.save_with_weight_file(folder / "onnx/m.onnx")
    (folder / "onnx/w.bin").rename(tmp_path / "w.bin")
    page = console.open(server.url, "upload")
    page.get_by_label("max_batch_size", exact=True).fill("5")
    page.get_by_label("Model files").set_input_files([folder / "onnx/m.onnx", folder / "README.md"])
    console.press("Upload and build")
    expect(page.get_by_role("alert")).to_have_text("Add the weight file w.bin, which m.onnx needs.")
    expect(page.get_by_label("Model files")).to_be_focused()
    assert uploads(console) == []
    page.get_by_label("Model files").set_input_files(tmp_path / "w.bin")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(console.card("Files")).to_contain_text("README.mdUnused, so not sent")
    console.press("Upload and build")
    expect(console.card("Versions")).to_contain_text("Serving")
    status = server.status("m", 1)
    assert (sorted(status["files"]), status["engine"]["max_batch_size"]) == (["m.onnx", "w.bin"], 5)


def test_weight_files_are_found_wherever_a_graph_names_them(console, server, tmp_path):
    built = models.model(
        """(bool c, float[2] x) => (float[2] y) {
        k = Constant<value = float[2] {1, 2}>()
        y = If(c) <then_branch = a () => (float[2] p) <float[2] w = {3, 4}> { p = Add(x, w) },
                   else_branch = b () => (float[2] q) { q = Add(x, k) }>
    }""",
        large=models.TABLE.repeat(20_000),
    )
    tensors = built.graph.node[0].attribute[0].t, built.graph.node[1].attribute[0].g.initializer[0]
    for tensor, location in zip(tensors, ("é/constant.bin", "branch.bin"), strict=True):
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
    whole = built.SerializeToString()
    contents = {"whole.onnx": whole, "cut.onnx": whole[:-99], "page.onnx": b"<html>", "empty.onnx": b""}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    page = console.open(server.url, token=None)
    page.evaluate(
        "document.body.append(Object.assign(document.createElement('input'), {type: 'file', multiple: true}))"
    )
    page.locator("[type=file]").set_input_files([tmp_path / name for name in contents])
    outlines = page.locator("[type=file]").evaluate(
        "async (input) => Promise.all([...input.files].map((await import('/console/onnx.js')).readOutline))"
    )
    assert outlines == [
        {"weights": ["é/constant.bin", "branch.bin"], "inputs": ["c", "x"], "outputs": ["y"]},
        None,
        None,
        None,
    ]


def test_each_mistake_is_shown_at_its_field_before_any_file_is_sent(console, server, relu):
    console.page.set_viewport_size(PHONE)
    page = console.open(server.url, "upload")
    page.get_by_label("Model files").set_input_files(relu)
    for label, wrong, right, words in (
        ("Model name", "_resnet", "resnet", "cannot start with “_”; use up to 128 letters"),
        ("Model name", "my model", "resnet", "cannot hold a space"),
        ("Model name", "mounted", " resnet ", "use another name"),
        ("max_batch_size", "sixteen", " 16 ", "write a whole number in digits"),
        ("dim", "N=8:4:2", "", "MIN <= OPT <= MAX"),
    ):
        field = page.get_by_label(label, exact=True)
        page.locator("details").evaluate("node => { node.open = true; }")
        field.fill(wrong)
        page.get_by_text("More options").click()
        page.get_by_role("button", name="Upload and build").press("Enter")
        expect(field).to_be_focused()
        expect(field).to_have_accessible_description(re.compile(words))
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        assert console.fits_the_width()
        field.fill(right)
        expect(page.get_by_role("alert")).to_have_count(0)
    assert uploads(console) == []


@gives_a_folder
def test_a_dropped_folder_is_uploaded_under_its_name(console, server, tmp_path):
    folder = write_folder(tmp_path / "wide model", ".git/config", "onnx/.DS_Store")
    models.save_with_weight_file(folder / "onnx/m.onnx")
    console.open(server.url)
    expect(console.card("Models")).to_be_visible()
    drop(console, folder)
    expect(console.card("Files").locator("li code")).to_have_text(["onnx/m.onnx", "onnx/w.bin"])
    console.press("Upload and build")
    expect(console.card("Versions")).to_contain_text("Serving")
    assert server.status("wide-model", 1)["files"] == ["onnx/m.onnx", "onnx/w.bin"]


@gives_a_folder
@pytest.mark.parametrize("how", ["dropped", "chosen"])
def test_a_hugging_face_folder_is_sent_with_no_onnx_file(console, server, tmp_path, how):
    names = ["1_Pooling/config.json", "config.json", "model.safetensors.index.json"]
    names += [f"model-{n}-of-120.safetensors" for n in range(120)]
    folder = write_folder(tmp_path / how, *names, "pytorch_model.bin", ".git/HEAD", ".gitattributes")
    page = console.open(server.url, "upload")
    expect(console.card("Files")).to_be_visible()
    if how == "dropped":
        drop(console, folder)
    else:
        page.get_by_label("Choose a folder").set_input_files(folder)
    console.press("Upload and build")
    expect(console.card("Versions")).to_be_visible()
    assert sorted(server.status(how, 1)["files"]) == sorted(names)
    page.goto("about:blank")
    until(lambda: server.admin.delete(f"/models/{how}").status_code == 204)


def test_the_form_has_its_options_while_the_server_is_away(console, server, relu):
    console.expects_lost_requests = True
    console.page.route("**/openapi.json", lambda route: route.abort())
    page = console.open(server.url, "upload")
    expect(console.card("Build")).to_contain_text("will appear here as soon as it answers")
    page.unroute("**/openapi.json")
    expect(page.get_by_label("max_batch_size", exact=True)).to_be_visible()
    console.go("")
    page.route("**/admin/**", lambda route: route.abort())
    console.go("upload")
    page.get_by_label("max_batch_size", exact=True).fill("7")
    page.get_by_label("Model files").set_input_files(relu)
    console.press("Upload and build")
    expect(page.locator("form").get_by_role("alert")).to_contain_text("No file was sent")
    expect(page.locator("form").get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_label("max_batch_size", exact=True)).to_have_value("7")
