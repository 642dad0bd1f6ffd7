"""A config's parameters, accelerator and instances, in real servers, and in what an earlier release stored."""

import ast
import json
import select
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest

from tests import models
from tests.gpu_server import GpuServer
from tests.server import Server, ones, until
from tests.service.repository_calls import load, states
from tests.service.stored import CPU, first_release
from tests.service.test_model_repository import put
from tests.service.test_triton_config import FP16, accelerator, parameter

NAMES = {0: "cat", 1: "dog"}
SQUARE = "(float[N,3] x) => (float[N,3] y) <float[3,3] w = {1, 0, 0, 0, 2, 0, 0, 0, 4}> { y = MatMul(x, w) }"
COUNTS_TO = """(int64 steps) => (float y) <float zero = {0}, float one = {1}, bool yes = {1}> {
    y = Loop(steps, yes, zero) <body = count(int64 i, bool more, float sum) => (bool again, float next) {
        again = Identity(more)
        next = Add(sum, one)
    }>
}"""


def config_of(server, name):
    return server.http.get(f"/v2/models/{name}/config").json()


def parameters_of(server, name):
    return {key: each["string_value"] for key, each in config_of(server, name)["parameters"].items()}


def names_of(server, name):
    return ast.literal_eval(parameters_of(server, name)["metadata"])["names"]


def instances_of(server, name):
    return [(each["kind"], each["count"], each["gpus"]) for each in config_of(server, name)["instance_group"]]


def named(path):
    return models.save_with_metadata(path, names=str(NAMES))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = (home := tmp_path_factory.mktemp("settings")) / "repository"
    named(root / "bare/1/model.onnx")
    named(root / "own/1/model.onnx")
    put(root / "own", parameter("metadata", "mine") + parameter("trtserve.tf32", "false"))
    put(root / "half", accelerator(precision_mode="fp16", max_workspace_size_bytes=1 << 20), v1=SQUARE)
    put(root / "twice", "instance_group { count: 2 kind: KIND_CPU }", v1=COUNTS_TO)
    (root / "torch/1").mkdir(parents=True)
    (root / "torch/1/model.pt").touch()
    with Server(home / "data", *CPU, "--model-repository", root, named(home / "given.onnx")) as running:
        yield running


def test_metadata_comes_from_the_file_unless_the_config_gives_it(server, tmp_path):
    server.deploy("uploaded", named(tmp_path / "m.onnx"))
    assert [names_of(server, name) for name in ("bare", "given", "uploaded")] == [NAMES] * 3
    assert parameters_of(server, "own") == {"metadata": "mine", "trtserve.tf32": "false"}
    assert parameters_of(server, "half") == {}


def test_a_load_that_changes_only_a_parameter_takes_effect(server, relu):
    for value in ("a", "b", "b"):
        config = {"parameters": {"note": {"string_value": value}}}
        assert load(server, "sent", config, {"1/model.onnx": relu.read_bytes()}).status_code == 200
        assert parameters_of(server, "sent") == {"note": value}
    assert len(server.admin.get("/models/sent").json()["versions"]) == 2


def test_the_accelerator_sets_the_build(server):
    engine = server.status("half", 1)["engine"]
    assert (engine["precision"], engine["workspace_bytes"]) == ("fp16", 1 << 20)
    (tensorrt,) = config_of(server, "half")["optimization"]["execution_accelerators"].popitem()[1]
    assert tensorrt["parameters"] == {"precision_mode": "FP16", "max_workspace_size_bytes": "1048576"}


def test_a_second_instance_answers_while_the_first_is_busy(server):
    assert instances_of(server, "twice") == [("KIND_CPU", 2, [])]
    endless = json.dumps(
        {"inputs": [{"name": "steps", "datatype": "INT64", "shape": [1], "data": [1 << 60]}]}
    )
    busy = HTTPConnection(server.address)
    busy.request("POST", "/v2/models/twice/infer", endless)
    try:
        assert [server.answer("twice", steps=np.int64([3])).item() for _ in range(20)] == [3] * 20
        assert not select.select([busy.sock], [], [], 0)[0]
    finally:
        busy.close()


def test_another_back_end_is_known_by_its_file(server):
    ((state, reason),) = states(server, "torch")
    assert (state, "torch.onnx.export" in reason) == ("UNAVAILABLE", True)


@pytest.mark.simulated
def test_instances_on_a_gpu_host(data_dir, shared_data_dir, tmp_path):
    root = tmp_path / "repository"
    put(root / "cpu", "instance_group { kind: KIND_CPU }", v1=models.scale(2))
    put(root / "three", "instance_group { count: 3 kind: KIND_GPU gpus: 0 }", v1=models.scale(2))
    put(root / "wide", "instance_group { count: 64 }", v1=models.scale(2))
    flags = ("--model-repository", root, "--gpu-memory", "16MiB")
    with GpuServer(data_dir, shared_data_dir, *flags) as server, ThreadPoolExecutor(8) as pool:
        status = server.status("cpu", 1)
        assert (status["runs_on"], status["engine"]["target"]) == ("onnxruntime", "cpu")
        assert (server.factor("cpu"), instances_of(server, "cpu")) == (2, [("KIND_CPU", 1, [])])
        assert server.admin.get("/models/cpu/versions/1/engine").status_code == 404
        assert (server.gpu.live()["engines"], instances_of(server, "three")) == (3, [("KIND_GPU", 3, [0])])
        answers = pool.map(lambda k: server.answer("three", x=k * ones(1, 3))[0, 0], range(200))
        assert list(answers) == list(range(0, 400, 2))
        assert "Its 64 instances each hold a copy" in server.status("wide", 1)["error"]


@pytest.mark.simulated
def test_gpus_chooses_the_device_and_only_its_spares_make_room(data_dir, shared_data_dir, times):
    flags = ("--devices", "0,1", "--gpu-memory", "2.5MiB")
    with GpuServer(data_dir, shared_data_dir, *flags, devices=2) as server:

        def add(name, gpu, factor):
            config = {"instance_group": [{"gpus": [gpu]}]}
            return load(server, name, config, {"1/model.onnx": times(factor).read_bytes()}).status_code

        assert [add("left", 0, 2), add("right", 1, 2), add("right", 1, 3)] == [200] * 3
        assert [add("left", 0, 3), add("left", 0, 2), server.factor("left/versions/2")] == [200, 200, 3]
        assert instances_of(server, "right") == [("KIND_GPU", 1, [1])]
        assert (add("other", 1, 2), add("third", 1, 2)) == (200, 422)
        assert "unloaded to make room" not in server.log


def test_a_mounted_version_keeps_its_identity_and_growth_when_more_of_its_config_is_read(data_dir, tmp_path):
    text = "instance_group { count: 2 }" + accelerator(precision_mode="FP32") + parameter("note", "a")
    root = put(tmp_path / "repository/m", text, v1="(float[N,S] x) => (float[N,S] y) { y = Relu(x) }").parent
    with Server(data_dir, *CPU, "--model-repository", root) as server:
        server.answer("m", x=ones(1, 600))
        until(lambda: server.status("m", 1)["growth"]["builds"])
    record = json.loads((path := record_path(data_dir, "m")).read_text())
    earlier = {
        key: value for key, value in record["config"].items() if key not in ("parameters", "instances")
    }
    path.write_text(json.dumps(record | {"config": earlier}))
    with Server(data_dir, *CPU, "--model-repository", root) as server:
        assert (parameters_of(server, "m"), instances_of(server, "m")[0][1]) == ({"note": "a"}, 2)
    after = json.loads(path.read_text())
    assert [after[key] for key in ("stamp", "growth")] == [record[key] for key in ("stamp", "growth")]
    assert after["engine"]["key"] == record["engine"]["key"]


def test_what_the_first_release_stored_gets_the_settings_that_it_ignored(data_dir, tmp_path):
    root = tmp_path / "repository"
    named(root / "plain/1/model.onnx")
    put(root / "noted", "instance_group { count: 2 }" + parameter("note", "a"), v1=models.RELU)
    put(root / "half", FP16, v1=SQUARE)
    onnx = (root / "plain/1/model.onnx").read_bytes()
    both = dict.fromkeys(("1/model.onnx", "2/model.onnx"), onnx)
    served = {"parameters": {"note": {"string_value": "a"}}, "instance_group": [{"count": 2}]}
    on_cpu, every = {"instance_group": [{"kind": "KIND_CPU"}]}, {"version_policy": {"all": {}}}
    loads = {
        "empty": ({}, {"1/model.onnx": onnx}),
        "served": (served | every, both),
        "pair": (on_cpu | every, both),
        "single": (on_cpu, {"1/model.onnx": onnx}),
    }

    def identities(server):
        for name, (config, files) in loads.items():
            assert load(server, name, config, files).status_code == 200
        listed = server.admin.get("/models").json()["models"]
        return {each["name"]: [v["engine"]["key"] for v in each["versions"]] for each in listed}

    flags = (*CPU, "--model-repository", root)
    with Server(data_dir, *flags, **first_release(tmp_path)) as server:
        before = identities(server)
        assert parameters_of(server, "plain") == {}
    stamps = {name: stamp_of(data_dir, name) for name in ("plain", "noted")}
    with Server(data_dir, *flags) as server:
        assert names_of(server, "plain") == names_of(server, "empty") == NAMES
        after = identities(server)
        assert identities(server) == after
        for name in ("noted", "served"):
            assert (parameters_of(server, name)["note"], instances_of(server, name)[0][1]) == ("a", 2)
        assert server.status("half", 1)["engine"]["precision"] == "fp16"
        assert "pair version 2 was stored when KIND_CPU" in server.log
    assert {name for name in before if before[name] != after[name]} == {"half", "single"}
    assert stamps == {name: stamp_of(data_dir, name) for name in stamps}


def record_path(data_dir, name):
    return next(data_dir.glob(f"triton/*/{name}/1/version.json"))


def stamp_of(data_dir, name):
    return json.loads(record_path(data_dir, name).read_text())["stamp"]
