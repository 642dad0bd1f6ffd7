"""Models of text and images: uploading their folders, and trying them."""

import base64
import json
import re
import shutil

import pytest

from converters import model_files
from converters.model_files import choose_graph, companions_among, shards_among
from tests.console.conftest import IS_FIREFOX, PHONE
from tests.tasks import folders

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)>"
AWKWARD = "cat $(exit 3) `id` 'END' \"\\ \U0001f408 " + MARKUP


def deploy(server, name, folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = [("model", (str(path.relative_to(folder)), path.read_bytes())) for path in paths]
    options = {"precision": "fp32"}
    server.admin.post(f"/models/{name}?wait=true", files=files, data=options).raise_for_status()


def scores(console):
    return console.card("Answer").locator("li strong")


def shown(*values):
    return [f"{value:.4f}" for value in values]


def give(page, kind, name, content):
    """Pastes or drops a picture on the page."""
    script = """([kind, name, content]) => {
        const files = new DataTransfer();
        files.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt())], name, {type: "image/png"}));
        const event = new Event(kind, {bubbles: true, cancelable: true});
        document.body.dispatchEvent(Object.assign(event, {clipboardData: files, dataTransfer: files}));
    }"""
    page.evaluate(script, [kind, name, base64.b64encode(content).decode()])


def test_a_repositorys_folder_builds_from_the_files_it_needs_and_compares_sentences(
    console, server, tmp_path
):
    unused = ["pytorch_model.bin", "tf_model.h5", "weights.npz", "model.safetensors", "onnx/model_O4.onnx"]
    folder = folders.embedder(tmp_path / "tiny-MiniLM", dict.fromkeys([] if IS_FIREFOX else unused, "?"))
    console.expected_statuses = {400}
    console.page.set_viewport_size(PHONE)
    page = console.open(server.url, "upload")
    if IS_FIREFOX:  # Playwright can give Firefox no folder.
        deploy(server, folder.name, folder)
    else:
        for each in (folders.scorer(tmp_path / "mistaken", ["a"]), folder):
            page.get_by_label("Choose a folder").set_input_files(each)
            expect(page.get_by_label("Model name")).to_have_value(each.name)
        page.get_by_label("precision", exact=True).select_option("fp32")
        console.press("Upload and build")
        expect(console.card("Versions")).to_contain_text("Serving")
        assert {*server.status(folder.name, 1)["files"]} == {*folders.EMBEDDER_FILES, "onnx/model.onnx"}
    console.go(f"models/{folder.name}")
    for words in ("Embeds text", "16 tokens", "Poolingmean", "NormalizedYes", "8 values", "Promptsquery"):
        expect(console.card("Task")).to_contain_text(words)
    page.get_by_role("link", name="Try it").click()
    page.get_by_label("Sentences").fill("cat\n\ndog a\n")
    for choice, prefix in (("default", ""), (":query", "query: ")):
        page.get_by_label("Prompt").select_option(choice)
        expect(page.get_by_text("Old answer")).to_have_count(int(bool(prefix)))
        console.press("Send")
        cosine = folders.embedding(f"{prefix}cat") @ folders.embedding(f"{prefix}dog a")
        expect(scores(console)).to_have_text(shown(cosine))
    expect(console.card("Answer")).to_contain_text("2 embeddings of 8 values")
    assert console.fits_the_width()
    page.get_by_label("Sentences").evaluate("(box) => { box.value = 'a\\n'.repeat(2049); }")
    page.get_by_label("Sentences").dispatch_event("input")
    console.press("Send")
    expect(console.card("Answer").get_by_role("alert")).to_contain_text("2,048")
    console.press("Tensors")
    console.press("Send")
    expect(console.card("Answer")).to_contain_text("last_hidden_state")


def test_documents_are_ranked_and_stay_text_in_the_page_and_the_code(console, server, tmp_path):
    deploy(server, "ranks", folders.scorer(tmp_path, ["score"]))
    documents = ["dog", AWKWARD, "END"]
    request = {"model": "ranks", "query": AWKWARD, "documents": documents}
    results = server.http.post("/v1/rerank", json=request).json()["results"]
    page = console.open(server.url, "models/ranks/1/try")
    page.get_by_label("Query").fill(AWKWARD)
    page.get_by_label("Documents").fill("\n".join(documents))
    console.press("Send")
    expect(console.card("Answer").locator("li .wraps")).to_have_text([documents[r["index"]] for r in results])
    for language in ("curl", "Python"):
        assert json.loads(console.run_copied(language).stdout)["results"] == results
    give(page, "drop", "red.png", folders.plain_picture((255, 0, 0)))
    expect(page.locator("#notices")).to_contain_text("A picture is not a model")
    console.press("Dismiss")
    page.route("**/v1/rerank", lambda route: None)
    console.expects_lost_requests = True
    console.press("Send")
    console.press("Cancel")
    expect(console.card("Answer")).to_contain_text("The request was cancelled")


def test_pictures_are_chosen_pasted_and_dropped(console, server, tmp_path):
    folder = folders.colour_classifier(tmp_path / "colours")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("green", MARKUP))
    deploy(server, "colours", folder)
    console.expected_statuses = {400}
    console.page.set_viewport_size(PHONE)
    page = console.open(server.url, "models/colours/1/try")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    (tmp_path / "no ending").write_bytes(folders.plain_picture((255, 0, 0)))
    (tmp_path / "notes.png").write_text("no picture")
    page.get_by_label("Pictures").set_input_files([tmp_path / "no ending", tmp_path / "notes.png"])
    console.press("Send")
    expect(console.card("Answer").get_by_role("alert")).to_contain_text("input[1]")
    console.press("Remove notes.png")
    for count, (kind, colour) in enumerate((("paste", (0, 255, 0)), ("drop", (0, 0, 255))), 2):
        if kind == "drop":
            console.press("Tensors")
            page.get_by_role("link", name="Details").click()
        give(page, kind, f"{kind}.png", folders.plain_picture(colour))
        expect(console.card("Request").locator("img")).to_have_count(count)
    expect(console.card("Request").locator("img").first).to_have_js_property("naturalWidth", 128)
    console.press("Send")
    expect(console.card("Answer").locator("li:first-child .wraps")).to_have_text(["red", MARKUP, "blue"])
    assert console.fits_the_width()
    data = json.loads(console.run_copied("curl").stdout)["data"]
    expect(scores(console)).to_have_text(shown(*(each["score"] for row in data for each in row["labels"])))


def test_a_build_that_wants_pooling_leads_to_it_and_the_next_version_keeps_it(
    console, server, tmp_path, relu
):
    changes = (
        dict.fromkeys(folders.EMBEDDER_FILES) | folders.text_files("BertModel") | {"pytorch_model.bin": "?"}
    )
    folder = folders.embedder(tmp_path / "bare", changes, "model.onnx")
    shutil.rmtree(folder / "1_Pooling")
    page = console.open(server.url, "upload/bare")
    page.get_by_label("Model files").set_input_files(list(folder.iterdir()))
    expect(page.get_by_label("precision", exact=True)).to_have_value("auto")
    for name in ("task", "pooling", "normalize"):
        expect(page.get_by_label(name, exact=True)).to_be_visible()
        expect(page.get_by_label(name, exact=True)).to_have_value("")
    page.get_by_role("radio", name="Stage it").check()
    console.press("Upload and build")
    console.press("Correct and upload again")
    pooling = page.get_by_label("pooling", exact=True)
    expect(pooling).to_be_focused()
    pooling.select_option("cls")
    console.press("Upload and build")
    page.get_by_role("link", name="Try it").click()
    console.press("Send")
    expect(console.card("Answer")).to_contain_text("Version 2")
    expect(page.get_by_text("No version serves until a staged one is promoted")).to_be_visible()
    status = server.status("bare", 2)
    assert (status["staged"], status["options"]["precision"]) == (True, "auto")
    assert status["engine"]["task"]["pooling"] == "cls" and "pytorch_model.bin" not in status["files"]

    page.get_by_role("link", name="New version").click()
    expect(pooling).to_have_value("cls")
    page.get_by_label("Model files").set_input_files(relu)
    expect(page.get_by_role("note")).to_contain_text("requests of text will fail")
    expect(pooling).to_have_value("")


def test_the_console_picks_a_repositorys_files_as_the_server_does(console, server):
    shards = ["model.safetensors.index.json", "model-00001-of-00002.safetensors"]
    common = [
        *folders.EMBEDDER_FILES,
        *("merges.txt", "vocab.json", "added_tokens.json", "special_tokens_map.json", "spiece.model"),
        *("preprocessor_config.json", "2_Dense/model.safetensors", "2_Dense/pytorch_model.bin"),
        *("onnx/config.json", "openvino/openvino_model.bin", "flax_model.msgpack", "README.md"),
    ]
    source = server.http.get("/console/hub-files.js").text.replace("\\/", "/")
    for pattern in (each for each in vars(model_files).values() if isinstance(each, re.Pattern)):
        assert pattern.pattern.removeprefix(".*") in source, "copy this pattern to hub-files.js"
    page = console.open(server.url, token=None)
    script = "async (paths) => (await import('/console/hub-files.js')).hubFiles(paths)"
    for root, more in (
        ("", ["model.safetensors", "Tokenizer.JSON", "onnx/model_quantized.onnx"]),
        ("outer/", ["model.safetensors", "onnx/Model.onnx", *shards]),
        ("", [*shards, "encoder.onnx"]),
        ("", ["encoder.onnx", "encoder_q4.onnx", "onnx/model_O2.onnx", "model_optimized.onnx"]),
    ):
        names = common + more
        main = choose_graph(names, "here")
        others = [*companions_among(names).values()] + shards_among(names) * (main == shards[0])
        found = page.evaluate(script, [root + name for name in names])
        assert (found["main"], {*found["others"]}) == (root + main, {root + name for name in others})
