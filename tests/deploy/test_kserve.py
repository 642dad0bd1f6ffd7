"""The KServe runtimes. KServe's controller does not run, so these do its part with the container."""

import os

import pytest
import yaml

from tests import models
from tests.deploy.container import answer, started
from tests.deploy.programs import DEPLOY, ROOT, run
from tests.server import Server, until

pytestmark = pytest.mark.deploy

FOLDER = DEPLOY / "kserve"


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir()))
def test_each_fits_its_definition(namespace, crds, name):
    document = read(name)
    namespace.apply(document)
    document["spec"]["misspelt"] = True
    assert "misspelt" in namespace.apply(document, ok=False)


@pytest.mark.parametrize("name", ["runtime.yaml", "runtime-repository.yaml"])
def test_restricted_pod_security_admits_the_container(namespace, name):
    spec = {field: read(name)["spec"][field] for field in ("containers", "volumes")}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "predictor"}, "spec": spec}
    namespace.apply(pod, "--dry-run=server")
    del spec["containers"][0]["securityContext"]
    assert "violates PodSecurity" in namespace.apply(pod, "--dry-run=server", ok=False)


def test_the_example_serves_a_bare_model_under_the_services_name(tmp_path):
    runtime, service = read("runtime.yaml"), read("inference-service.yaml")
    name, model = service["metadata"]["name"], service["spec"]["predictor"]["model"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["modelFormat"]["name"] == runtime["spec"]["supportedModelFormats"][0]["name"]
    [container] = runtime["spec"]["containers"]
    container["args"] = [each.replace("{{.Name}}", name) for each in container["args"] + model["args"]]
    container["ports"] = model["ports"]
    (tmp_path / "models").mkdir()
    models.save(tmp_path / "models/model.onnx", models.scale(2))
    with started(container, tmp_path) as http:
        assert answer(http, name) == [2, 2, 2]
        assert http.get(f"/v2/models/{name}/config").json()["max_batch_size"] == 32


def test_the_other_runtime_serves_a_triton_repository(tmp_path):
    (tmp_path / "models/triple/1").mkdir(parents=True)
    models.save(tmp_path / "models/triple/1/model.onnx", models.scale(3))
    with started(read("runtime-repository.yaml")["spec"]["containers"][0], tmp_path) as http:
        assert answer(http, "triple") == [3, 3, 3]


def test_the_repository_runtime_is_not_ready_while_one_of_its_models_has_failed(tmp_path):
    for name in ("triple", "broken"):
        (tmp_path / "models" / name / "1").mkdir(parents=True)
    models.save(tmp_path / "models/triple/1/model.onnx", models.scale(3))
    (tmp_path / "models/broken/1/model.onnx").write_text("not a model")
    [container] = read("runtime-repository.yaml")["spec"]["containers"]
    with started(container, tmp_path, gets_ready=False) as http:
        until(lambda: "ready on" in (tmp_path / "server.log").read_text())
        assert answer(http, "triple") == [3, 3, 3]
        reply = http.get(container["readinessProbe"]["httpGet"]["path"])
        assert reply.status_code == 503 and "did not load" in reply.text


def test_kserves_own_clients_check_health_and_infer(tmp_path, data_dir):
    if not (python := os.environ.get("KSERVE_PYTHON")):
        pytest.skip("needs KSERVE_PYTHON, an interpreter that has kserve; see docs/deployment.md")
    model = models.save(tmp_path / "double.onnx", models.scale(2))
    with Server(data_dir, model, "--backend", "onnxruntime", "--grpc-port", 0) as server:
        run(python, "-m", "tests.deploy.kserve_client", server.url, server.grpc_address, cwd=ROOT)
