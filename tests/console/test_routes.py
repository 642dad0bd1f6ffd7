"""The routes that the console stands on."""

import re

import httpx
import pytest

from service.telemetry.ledger import Ledger
from service.telemetry.totals import version_totals
from tests import models
from tests.server import Server, ones, until


def test_the_files_are_open_and_all_else_is_shut(data_dir):
    with Server(data_dir, "--backend", "onnxruntime", "--api-key", "key") as server:
        page = server.http.get("/")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        files = re.findall(r'(?:href|src)="([^"]+)"', page.text)
        assert {server.http.get(f"/{file}").status_code for file in files} == {200}
        for path, status in (("/console/routes.py", 404), ("/console/..%2Froutes.py", 401), ("/v2", 401)):
            assert server.http.get(path).status_code == status
        assert server.http.get("/admin/server", headers={"authorization": "Bearer key"}).status_code == 401


def test_workers_share_an_id_and_their_counts(data_dir, relu):
    with Server(data_dir, relu, "--backend", "onnxruntime", "--workers", 2) as server:

        def ask():
            return httpx.get(
                f"{server.url}/admin/server", headers=server.admin.headers, trust_env=False
            ).json()

        until(lambda: ask()["workers"] == 2)
        server.answer("relu", x=ones(5, 3))
        answers = [ask() for _ in range(8)]
    assert len({answer["id"] for answer in answers}) == 1
    for [counts] in (answer["versions"] for answer in answers):
        assert (counts["requests"], counts["batch_rows"], sum(counts["latencies"])) == (1, 5, 1)


def test_a_signature_and_a_log_are_read_without_a_load(data_dir, tmp_path):
    image = models.save(tmp_path / "m.onnx", "(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Relu(x) }")
    with Server(data_dir, "--backend", "onnxruntime") as server:
        key = server.deploy("m", image, max_batch_size=2)["engine"]["key"]
        server.deploy("m", image, max_batch_size=4)
        until(lambda: not server.admin.get("/server").json()["versions"][0]["loaded"])
        [x] = server.admin.get("/models/m/versions/1/signature").json()["inputs"]
        assert [dim["max"] for dim in x["dims"]] == [2, 3, 8, 8]
        assert x["example"] == {"shape": [1, 3, 8, 8], "data": [1], "repeat": 192}
        until(lambda: server.admin.delete(f"/engines/{key}").status_code == 204)
        assert server.admin.get("/models/m/versions/1/signature").status_code == 404
        assert len(server.admin.get("/engines").json()["engines"]) == 1
        log = "/models/m/versions/1/log"
        assert server.admin.get(log, params={"tail": 9}).content == server.admin.get(log).content[-9:]


@pytest.mark.parametrize("seconds", [0.00003, 0.0007, 0.104, 0.26, 7.0, 290.0])
def test_a_latency_is_counted_to_within_one_percent(seconds):
    ledgers = [Ledger(), Ledger()]
    for ledger in ledgers:
        with ledger.counting("m", 1) as counts:
            counts.succeeded(1, 0, seconds / 4, seconds * 3 / 4, 0)
    assert version_totals(ledgers)["m", 1].latency_counts() == [(pytest.approx(seconds, rel=0.01), 2)]


def test_an_upload_is_checked_without_its_files(server):
    def faults(name="new", size_bytes=0, **options):
        planned = {"name": name, "options": options, "size_bytes": size_bytes}
        return server.admin.post("/upload-check", json=planned).json()["faults"]

    assert faults(precision=" FP16 ", dim="N=1:2:4\r\n\r\nS=8", workspace="1 GiB", serve="false") == {}
    found = faults("_resnet", 1 << 60, max_batch_size="sixteen", dim="N=4:2:1", tf32="true", batch="4")
    assert found.keys() == {"name", "model", "max_batch_size", "dim", "batch"}
    assert "--model-repository" in faults("mounted")["name"]
    assert server.admin.post("/upload-check", json={"options": 1}).status_code == 400
    assert server.admin.get("/models/new").status_code == 404


def test_the_rows_of_a_model_that_does_not_batch_are_counted(server, tmp_path):
    mixing = models.save(tmp_path / "m.onnx", "(float[N,3] x) => (float[N,3] y) { y = Softmax<axis=0>(x) }")
    assert not server.deploy("mixing", mixing)["engine"]["batching"]
    server.answer("mixing", x=ones(8, 3))
    [counts] = [each for each in server.admin.get("/server").json()["versions"] if each["name"] == "mixing"]
    assert (counts["batches"], counts["batch_rows"]) == (1, 8)
    [triton] = server.http.get("/v2/models/mixing/stats").json()["model_stats"]
    assert (triton["inference_count"], triton["batch_stats"][0]["batch_size"]) == (1, 1)
