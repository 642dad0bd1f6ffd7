"""The text and image routes of a real server, whose models came as a folder, an upload and a push."""

import base64
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from service.http.routes.tasks import TASK_PATHS
from tests import models
from tests.server import TOKEN, Server, cli
from tests.service.stored import CPU
from tests.tasks import folders
from tests.tasks.folders import HEAD, embedding, ids_of, plain_picture, states, unit

LABELS = ["sad", "<b>calm</b>", "glad"]
DOCUMENTS = ["a dog", "cat cat", "", "x y z"]
LONG = " ".join("abcdefghij" * 5)


def upload(server, name, folder, **options):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = [("model", (str(path.relative_to(folder)), path.read_bytes())) for path in paths]
    return server.admin.post(f"/models/{name}", params={"wait": True}, files=files, data=options)


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def serve_flags(root):
    return (root / "tiny-v1.5", *CPU, "--precision", "fp32", "--hub-id", "acme/Tiny", "--max-queue", 8)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module")
def server(root):
    folders.embedder(root / "tiny-v1.5")
    with Server(root / "data", *serve_flags(root)) as running:
        for name, folder in {
            "ranker": folders.scorer(root / "ranker", ["score"]),
            "mood": folders.scorer(root / "mood", LABELS),
        }.items():
            assert upload(running, name, folder, precision="fp32").status_code == 201
        colours = folders.colour_classifier(root / "colours")
        pushed = cli("push", "colours", colours, "--url", running.url, "--admin-token", TOKEN)
        assert pushed.returncode == 0, pushed.stderr
        assert "classify image" in pushed.stdout
        running.deploy("relu", models.save(root / "relu.onnx", models.RELU))
        yield running


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def embeddings(server, **body):
    data = post(server, "/v1/embeddings", **body)["data"]
    assert [entry["index"] for entry in data] == list(range(len(data)))
    return [entry["embedding"] for entry in data]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("model", [None, "tiny-v1.5", " Tiny-V1.5 ", "acme/tiny", "acme/Tiny:1"])
def test_openais_form(server, model):
    texts = ["A cat", "", "😊 猫", LONG]
    answer = post(server, "/v1/embeddings", model=model, input=texts, user="u", dimensions=None)
    assert_close([entry["embedding"] for entry in answer["data"]], list(map(embedding, texts)))
    assert (answer["model"], answer["usage"]) == ("tiny-v1.5", {"prompt_tokens": 26, "total_tokens": 26})


def test_base64_dimensions_and_prompts(server):
    (encoded,) = embeddings(server, input="a cat", encoding_format="BASE64", dimensions=3)
    assert_close(np.frombuffer(base64.b64decode(encoded), "<f4"), unit(embedding("a cat")[:3]))
    assert_close(embeddings(server, input="dog", prompt_name="query"), [embedding("query: dog")])
    assert_close(embeddings(server, input="dog", prompt="cat "), [embedding("cat dog")])


def test_the_forms_of_other_servers(server):
    infinitys = {"input": "cat", "model": "default/not-specified", "dimensions": 0, "modality": "text"}
    assert_close(post(server, "/embeddings", **infinitys)["data"][0]["embedding"], embedding("cat"))
    found = post(server, "/embed", inputs=[LONG], normalize=True, truncation_direction="Left")
    assert_close(found, [embedding(LONG[-27:])])
    assert server.http.get("/health").status_code == 200
    listed = {model["id"]: model["task"]["kind"] for model in server.http.get("/v1/models").json()["data"]}
    assert listed == {"tiny-v1.5": "embed", "ranker": "rerank", "mood": "classify", "colours": "classify"}
    assert server.http.get("/v1/models/acme/Tiny").json()["id"] == "tiny-v1.5"


def test_a_body_with_a_bom_and_no_content_type(server):
    response = server.http.post("/embed", content=b'\xef\xbb\xbf{"inputs": "cat"}\r\n')
    assert_close(response.json(), [embedding("cat")])
    assert response.headers["trtserve-model-version"] == "1"


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_coheres_form(server, path):
    logits = np.array([states(ids_of("cat"), ids_of(text)[:2])[0] @ HEAD[:, 0] for text in DOCUMENTS])
    best, documents = np.argsort(-logits)[:3].tolist(), [{"text": DOCUMENTS[0], "id": 7}, *DOCUMENTS[1:]]
    body = {"query": "cat", "documents": documents, "top_n": 3, "max_tokens_per_doc": 2}

    results = post(server, path, **body, return_documents=True)["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [
        (i, DOCUMENTS[i]) for i in best
    ]
    assert_close([each["relevance_score"] for each in results], 1 / (1 + np.exp(-logits[best])))
    raw = post(server, path, **body, raw_scores=True)["results"]
    assert_close([each["relevance_score"] for each in raw], logits[best])


def test_reranking_texts(server):
    logits = [states(ids_of("dog"), ids_of(text))[0] @ HEAD[:, 0] for text in DOCUMENTS]
    found = post(server, "/rerank", query="dog", texts=DOCUMENTS, raw_scores=True, return_text=True)
    assert [each["text"] for each in found] == [DOCUMENTS[index] for index in np.argsort(logits)[::-1]]
    assert_close([each["score"] for each in found], sorted(logits, reverse=True))


def test_classifying_text(server):
    (answer,) = post(server, "/v1/classify", input=["a cat"], top_n=2)["data"]
    weights = np.exp(states(ids_of("a cat"))[0] @ HEAD)
    best = np.argsort(-weights)[:2]
    assert [each["label"] for each in answer["labels"]] == [LABELS[index] for index in best]
    assert_close([each["score"] for each in answer["labels"]], weights[best] / weights.sum())


def test_classifying_pictures_as_urls_and_as_files(server):
    colours = [(250, 0, 9), (3, 200, 90), (0, 10, 255)]
    files = list(map(plain_picture, colours))
    by_url = post(server, "/v1/classify", input=list(map(data_url, files)), raw_scores=True)
    parts = [("image", ("p.png", file)) for file in files]
    by_form = server.http.post("/v1/classify", data={"model": "colours", "raw_scores": "True"}, files=parts)
    assert by_form.json() == by_url
    for colour, entry in zip(colours, by_url["data"], strict=True):
        scores = {each["label"]: each["score"] for each in entry["labels"]}
        found = [scores[name] for name in ("red", "green", "blue")]
        np.testing.assert_allclose(found, folders.colour_logits(colour), atol=1e-2)


def test_the_tensor_routes_go_on_working(server):
    ids = np.array([[folders.CLS, 7, folders.SEP]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    assert_close(server.answer("tiny-v1.5", **inputs)[0], states([7]))
    assert [each["name"] for each in server.http.get("/v2/models/colours").json()["inputs"]] == [
        "pixel_values"
    ]
    assert_close(server.answer("colours", pixel_values=np.full((1, 3, 16, 16), 0.5, np.float32)), [[0.5] * 3])


def test_large_and_small_requests_side_by_side_keep_their_order(server):
    """The large ones have more lengths than the queue has places."""
    seeded = random.Random(0)
    sentences = [" ".join(seeded.choices("abcdefgh", k=seeded.randrange(20))) for _ in range(2000)]

    def ask(texts):
        while (response := server.http.post("/embed", json={"inputs": texts})).status_code == 503:
            pass
        assert_close(response.json(), list(map(embedding, texts)))

    assert_close(embeddings(server, input=sentences), list(map(embedding, sentences)))
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(ask, [sentences, sentences[::-3], *([each] for each in sentences[:40])]))


RED = data_url(plain_picture("red"))
REFUSALS = [
    ("/v1/embeddings", {"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length=False"),
    ("/v1/embeddings", {"input": [9906, 1917]}, 400, "/v2/models/NAME/infer"),
    ("/v1/embeddings", {"input": ["a", None]}, 400, "input[1] is not a string"),
    ("/v1/embeddings", {"input": ["a", "b\ud83d"]}, 400, "input[1] has half of a UTF-16 pair"),
    ("/v1/embeddings", {"input": ["a", LONG], "truncate": False}, 400, "input[1] has 52 tokens"),
    ("/v1/embeddings", {"input": []}, 400, "from 1 to 2,048"),
    ("/v1/embeddings", {"input": [""] * 2049}, 400, "2,049 entries"),
    ("/v1/embeddings", {"input": ["a" * (2**20 + 1)]}, 400, "input[0] has 1,048,577 characters"),
    ("/v1/embeddings", {"input": [0] * 2_000_001}, 413, "commas"),
    ("/v1/embeddings", {"input": "a", "dimensions": 9}, 400, "1 to 8"),
    ("/v1/embeddings", {"input": "a", "prompt_name": "passage"}, 400, "['query']"),
    ("/v1/embeddings", {"input": "a", "promt": "x"}, 400, "did you mean 'prompt'"),
    ("/v1/embeddings", {"input": ["a", RED]}, 400, "input[1] is a picture"),
    ("/v1/embeddings", {"input": RED.replace("image/png", "")}, 400, "takes text"),
    (
        "/v1/embeddings",
        {"input": "http://localhost/a.png", "modality": "image"},
        400,
        "input[0] is a picture",
    ),
    ("/v1/rerank", {"query": "a", "documents": [RED]}, 400, "documents[0] is a picture"),
    ("/v1/rerank", {"query": "a", "documents": ["a"], "max_chunks_per_doc": 9}, 400, "not scored in chunks"),
    ("/v1/embeddings", {"input": "a", "model": "text-embedding-3-small"}, 404, "['tiny-v1.5']"),
    ("/v1/embeddings", {"input": "a", "model": "other/Tiny"}, 404, "is not found"),
    ("/v1/embeddings", {"input": "a", "model": "ranker"}, 400, "/v1/rerank"),
    ("/v1/embeddings", {"input": "a", "model": "relu"}, 400, "takes only tensors"),
    ("/embed", {"inputs": "a", "normalize": False}, 400, "normalize=false"),
    ("/v1/rerank", {"query": "a", "documents": ["a", {"title": "b"}]}, 400, "documents[1]"),
    ("/v1/rerank", {"query": LONG, "documents": ["a"], "truncate": False}, 400, "with the query"),
    (
        "/v1/classify",
        {"model": "colours", "input": [RED, "http://localhost/a.png"]},
        400,
        "input[1] is not a",
    ),
    ("/v1/classify", {"input": [RED, RED[:-40]]}, 400, "input[1] is damaged"),
    ("/v1/classify", {"input": [RED, RED + "!"]}, 400, "input[1] is not base64"),
]


@pytest.mark.parametrize(("path", "body", "status", "cause"), REFUSALS, ids=[each[3] for each in REFUSALS])
def test_a_refusal_names_its_cause(server, path, body, status, cause):
    response = server.http.post(path, content=json.dumps(body))
    error = response.json()["error"]
    assert response.status_code == status
    assert cause in (error["message"] if path == "/v1/embeddings" else error)


def test_a_triton_config_is_refused_for_a_model_with_a_task(server):
    load = {"parameters": {"config": '{"max_batch_size": 4}'}}
    response = server.http.post("/v2/repository/models/mood/load", json=load, headers=server.admin.headers)
    assert (response.status_code, "takes no config" in response.text) == (400, True)


def test_the_proxy_retries_every_route():
    site = (Path(__file__).parents[2] / "deploy/nginx.conf").read_text()
    retried = re.search(r"location ~ (\S+)", site)[1]
    assert [path for path in TASK_PATHS if not re.search(retried, path)] == []


def test_a_request_counts_once_with_all_its_rows(server):
    def counted():
        (stats,) = server.http.get("/v2/models/mood/stats").json()["model_stats"]
        return np.array(
            [stats["inference_count"], *(stats["inference_stats"][k]["count"] for k in ("success", "fail"))]
        )

    before = counted()
    post(server, "/v1/classify", model="mood", input=DOCUMENTS)
    server.http.post("/v1/classify", json={"model": "mood", "input": LONG, "truncate": False})
    assert (counted() - before).tolist() == [4, 1, 1]


def test_a_staged_version_with_another_pooling_warns_and_is_called_by_number(server, root):
    status = upload(
        server, "tiny-v1.5", root / "tiny-v1.5", pooling="cls", serve="false", like_serving="true"
    )
    assert status.json()["warnings"] == ["The task's 'pooling' changes from 'mean' to 'cls'."]
    by_cls = unit(states(ids_of("cat"))[0])
    assert_close(embeddings(server, model="tiny-v1.5:2", input="cat"), [by_cls])
    assert_close(embeddings(server, input="cat"), [embedding("cat")])

    server.admin.put(
        "/models/tiny-v1.5/serving", json={"version": 1, "canary": {"version": 2, "percent": 50}}
    )
    answers = [server.http.post("/embed", json={"inputs": "cat"}) for _ in range(40)]
    server.admin.delete("/models/tiny-v1.5/versions/2")
    assert {answer.headers["trtserve-model-version"] for answer in answers} == {"1", "2"}
    for answer in answers:
        assert_close(
            answer.json(), [by_cls if answer.headers["trtserve-model-version"] == "2" else embedding("cat")]
        )


def test_the_same_folder_adds_no_version_and_an_api_key_guards_the_routes(server, root):
    with Server(root / "data", *serve_flags(root), "--api-key", "k") as replica:
        assert [each["version"] for each in replica.admin.get("/models/tiny-v1.5").json()["versions"]] == [1]
        refused = replica.http.post("/v1/embeddings", json={"input": "cat"})
        assert (refused.status_code, set(refused.json()["error"])) == (
            401,
            {"message", "type", "param", "code"},
        )
        replica.http.headers["authorization"] = "Bearer k"
        assert_close(embeddings(replica, input="cat"), [embedding("cat")])
