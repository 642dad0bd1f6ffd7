"""The same requests to real Triton and to trtserve, over the same models. `make triton-check` runs it.

The wording of errors is our own. Every other deliberate difference is in `triton_cases.DIFFERENCES`.
"""

import csv
import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from benchmarks import contenders
from tests import models
from tests.server import TOKEN, Server, until
from tests.service import triton_cases as cases

PEERS = Path(os.environ.get("TRITON_PEERS", ""))
pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not PEERS.name, reason="needs TRITON_PEERS, which `make triton-check` sets"),
]
CONFIG_KEYS = ("name", "max_batch_size", "version_policy")
TENSOR_KEYS = ("name", "data_type", "dims", "label_filename", "optional")


def repository(root, backend):
    for name, (graphs, config) in cases.MODELS.items():
        for number, graph in enumerate(graphs, 1):
            (folder := root / name / str(number)).mkdir(parents=True)
            models.save(folder / "model.onnx", graph)
            if backend == "python":
                shutil.copy(
                    Path(contenders.__file__).parent / "peers/triton_any_model.py", folder / "model.py"
                )
        (root / name / "config.pbtxt").write_text(f'backend: "{backend}"\n{config}')
        (root / name / "labels.txt").write_text(cases.LABELS)
    return root


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("ours")
    flags = ("--model-repository", repository(home / "models", "onnxruntime"), "--backend", "onnxruntime")
    with Server(home / "data", *flags) as running:
        yield running


@pytest.fixture(scope="module")
def ask(server, tmp_path_factory):
    """Sends a request to Triton and to trtserve, and returns both responses."""
    root = repository(tmp_path_factory.mktemp("triton"), "python")
    flags = ("--model-control-mode", "explicit", "--load-model", "*")
    always = {"Authorization": f"Bearer {TOKEN}", "Accept-Encoding": "identity"}
    with (
        contenders.start_triton(root, PEERS, None, *flags) as triton,
        httpx.Client(headers=always, timeout=120, trust_env=False) as client,
    ):
        yield lambda method, path, content, headers: [
            client.request(method, url + path, content=content, headers=headers)
            for url in (f"http://127.0.0.1:{triton.port}", server.url)
        ]


def meaning(response):
    """What a client can rely on."""
    headers, content = response.headers, response.content
    if response.status_code != 200:
        return response.status_code, list(response.json()), headers.get("accept-encoding")
    at = int(headers.get(cases.LENGTH, len(content)))
    document = json.loads(content[:at] or "null", parse_constant=str)
    if isinstance(document, list):
        return sorted(document, key=str)
    if document and "max_batch_size" in document:
        return {key: document[key] for key in CONFIG_KEYS} | {
            side: [{key: tensor.get(key) for key in TENSOR_KEYS} for tensor in document[side]]
            for side in ("input", "output")
        }
    if document and "platform" in document:
        return document | {"platform": None}
    if document and "outputs" in document:  # Triton's health checks have no body, and its clients read none.
        for output in document["outputs"]:
            if "data" not in output:
                output["bytes"] = content[at : (at := at + output["parameters"]["binary_data_size"])]
        assert at == len(content)
        document["outputs"].sort(key=lambda output: output["name"])
        return document, headers["content-type"], headers.get("content-encoding")
    return None


def compare(name, theirs, ours):
    if name in cases.DIFFERENCES:
        assert (theirs.status_code, ours.status_code) == cases.DIFFERENCES[name], (
            name,
            theirs.text,
            ours.text,
        )
    else:
        assert meaning(ours) == meaning(theirs), (name, theirs.text, ours.text)


@pytest.mark.parametrize("name", cases.INFERENCE | cases.DESCRIPTIONS)
def test_the_answer_is_the_same(ask, name):
    compare(name, *ask(*(cases.INFERENCE | cases.DESCRIPTIONS)[name]))


def test_every_extension_is_one_of_tritons(ask):
    theirs, ours = (response.json() for response in ask(*cases.get("/v2")))
    assert theirs.keys() == ours.keys() and set(ours["extensions"]) <= set(theirs["extensions"])


def test_statistics_have_the_same_form_and_count_the_same(ask):
    def form(value):
        if isinstance(value, dict):
            return {key: form(item) for key, item in value.items()}
        return list(map(form, value[:1])) if isinstance(value, list) else type(value)

    def counts(response):
        (entry,) = response.json()["model_stats"]
        return (
            entry["inference_count"],
            entry["execution_count"],
            entry["inference_stats"]["success"]["count"],
        )

    statistics = cases.get("/v2/models/scale/versions/1/stats")
    before = ask(*statistics)
    for _ in range(3):
        ask(*cases.INFERENCE["older version"])
    for earlier, later in zip(before, after := ask(*statistics), strict=True):
        assert [b - a for a, b in zip(counts(earlier), counts(later), strict=True)] == [6, 3, 3]
    assert form(after[0].json()) == form(after[1].json())


def test_unloading_and_loading_go_the_same_way(ask):
    for name, request in cases.LIFE_CYCLE.items():
        compare(name, *ask(*request))
        until(lambda: "UNLOADING" not in ask(*cases.control("index"))[0].text, 30)


@pytest.mark.parametrize(
    "flags",
    ["", "--async -b 2 --input-tensor-format json --output-tensor-format json"],
    ids=["binary", "json"],
)
def test_perf_analyzer_measures_it(server, tmp_path, flags):
    (runtime,) = PEERS.glob("lib/python*/site-packages/nvidia_pytriton.libs/libcudart*")
    (tmp_path / "libcudart.so.12").symlink_to(runtime)
    bounds = "--concurrency-range 2 --measurement-interval 500 --stability-percentage 999 --max-trials 5"
    done = subprocess.run(
        [
            PEERS / "bin/perf_analyzer",
            *f"-m scale -u {server.address} -f report.csv {bounds} {flags}".split(),
        ],
        cwd=tmp_path,
        env={"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0 and "Successful request count" in done.stdout, done.stdout
