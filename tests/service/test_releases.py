"""Staged versions, canaries and warnings, through a real server's routes."""

import gzip
import json
import socket
from collections import Counter

import numpy as np
import pytest

from tests import models
from tests.server import Server, body, ones, until
from tests.service import grpc_calls
from tests.service.repository_calls import load
from tests.service.stored import copy_model

CALLS_TWICE = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        answers = []
        for request in requests:
            y = pb.get_input_tensor_by_name(request, "x").as_numpy()
            for _ in range(2):
                call = pb.InferenceRequest(model_name="split", requested_output_names=["y"], inputs=[pb.Tensor("x", y)])
                y = pb.get_output_tensor_by_name(call.exec(), "y").as_numpy()
            answers.append(pb.InferenceResponse([pb.Tensor("y", y)]))
        return answers
"""
TENSORS = {
    side: [{"name": n, "data_type": "TYPE_FP32", "dims": [3]}]
    for side, n in (("input", "x"), ("output", "y"))
}
RENAMED = "(float[N,3] pixels) => (float[N,3] y) { y = Relu(pixels) }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Version N of `m` multiplies by N + 1. Version 1 serves, and version 2, which takes 4 rows, is staged."""
    root = tmp_path_factory.mktemp("releases")
    (folder := root / "repository/caller/1").mkdir(parents=True)
    (folder / "model.py").write_text(CALLS_TWICE)
    (folder.parent / "config.pbtxt").write_text(
        'backend: "python" max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: [3] } '
        'output { name: "y" data_type: TYPE_FP32 dims: [3] }'
    )
    with Server(root / "data", *grpc_calls.GRPC, "--model-repository", root / "repository") as running:
        running.deploy("m", models.save(root / "two.onnx", models.scale(2)), max_batch_size=256)
        running.deploy(
            "m", models.save(root / "three.onnx", models.scale(3)), max_batch_size=4, serve=" False"
        )
        yield running


def put(server, name, version, canary=None, percent=25, **more):
    more |= {"canary": {"version": canary, "percent": percent}} if canary else {}
    return server.admin.put(f"/models/{name}/serving", json={"version": version, **more})


def copy(server, name):
    (made := copy_model(server.data_dir, ".copy")).rename(made.with_name(name))
    return name


def factor(server, route):
    return server.answer(route, x=ones(1, 3))[0, 0]


def failures(server, name):
    entries = server.admin.get("/server").json()["versions"]
    return {each["version"]: each["failures"] for each in entries if each["name"] == name}


def test_a_staged_version_never_becomes_the_default_by_itself(server):
    name = copy(server, "staged")
    status = server.status(name, 2)
    assert (status["state"], status["staged"], "serve" in status["options"]) == ("ready", True, False)
    assert (factor(server, name), factor(server, f"{name}/versions/2")) == (2, 3)
    assert put(server, name, None).json()["serving"] == 1
    assert (
        load(server, name, {"max_batch_size": 2}).status_code == 200
    )  # A config applies to version 1's files.
    assert factor(server, name) == 2

    for number in (3, 1):
        assert server.admin.delete(f"/models/{name}/versions/{number}").status_code == 204
    for refusal in (server.infer(name, x=ones(1, 3)), load(server, name), load(server, name, {})):
        assert (refusal.is_client_error, "staged" in refusal.text) == (True, True), refusal.text
    assert put(server, name, None).json()["serving"] is None
    assert put(server, name, None, canary=2).status_code == 409
    assert server.http.get(f"/v2/models/{name}/ready").status_code != 200
    assert server.http.get("/v2/health/ready").status_code == 200

    promoted = put(server, name, 2, pin=False).json()
    assert (promoted["serving"], promoted["pinned"], promoted["versions"][0]["staged"]) == (2, None, False)


def test_every_way_in_gives_the_canary_its_share(server):
    name, x = copy(server, "split"), ones(1, 3)
    model = put(server, name, 1, canary=2).json()
    assert (model["canary"], model["canary_error"]) == ({"version": 2, "percent": 25}, None)
    steps = [
        {"model_name": name, "model_version": -1, "input_map": {"x": a}, "output_map": {"y": b}}
        for a, b in (("x", "between"), ("between", "y"))
    ]
    config = {"platform": "ensemble", "max_batch_size": 4, "ensemble_scheduling": {"step": steps}, **TENSORS}
    assert load(server, "twice", config).status_code == 200
    packed = gzip.compress(json.dumps(body(x=x)).encode())

    def through_asgi():
        answer = server.http.post(
            f"/v2/models/{name}/infer", content=packed, headers={"content-encoding": "gzip"}
        )
        return answer.json()["outputs"][0]["data"][0]

    with grpc_calls.stub_for(server.grpc_address) as stub:
        request = grpc_calls.raw_request(name, x)
        streamed = stub.ModelStreamInfer(iter([request] * 40))
        assert Counter(grpc_calls.floats(each.infer_response)[0] for each in streamed) == {2: 30, 3: 10}
        assert Counter(grpc_calls.floats(stub.ModelInfer(request))[0] for _ in range(40)) == {2: 30, 3: 10}
    assert Counter(factor(server, name) for _ in range(40)) == {2: 30, 3: 10}
    assert Counter(through_asgi() for _ in range(40)) == {2: 30, 3: 10}
    assert Counter(in_pieces(server, name, x)["model_version"] for _ in range(40)) == {"1": 30, "2": 10}
    for caller in ("twice", "caller"):  # Both of a request's calls go to one version, so none gives 6.
        assert Counter(factor(server, caller) for _ in range(40)) == {4: 30, 9: 10}
    for _ in range(8):
        assert factor(server, f"{name}/versions/1") == 2
        assert server.http.get(f"/v2/models/{name}/config").json()["max_batch_size"] == 256
    assert put(server, name, 1).json()["canary"] is None
    assert {factor(server, name) for _ in range(8)} == {2}


def test_a_canary_and_an_ensemble_must_fit_whichever_comes_second(server, tmp_path):
    name = copy(server, "member")
    other = models.save(tmp_path / "z.onnx", "(float[N,3] x) => (float[N,3] z) { z = Relu(x) }")
    assert "Output 'y' is gone." in server.deploy(name, other, serve=False)["warnings"]
    step = {"model_name": name, "model_version": -1, "input_map": {"x": "x"}, "output_map": {"y": "y"}}
    config = {"platform": "ensemble", "max_batch_size": 4, "ensemble_scheduling": {"step": [step]}, **TENSORS}
    assert put(server, name, 1, canary=3).status_code == 200
    assert "does not fit the canary of 'member'" in load(server, "once", config).text
    assert put(server, name, 1).status_code == 200
    assert load(server, "once", config).status_code == 200
    assert "would break the ensemble 'once'" in put(server, name, 1, canary=3).text

    step["model_name"] = "m"  # Only the ensemble's canary now calls the member.
    assert load(server, "once", config).status_code == 200
    assert put(server, "once", 2, canary=1).status_code == 200
    assert "would break the ensemble 'once'" in put(server, name, 3).text


def in_pieces(server, name, x):
    """Sends a request whose body arrives after its head has been read."""
    text, (host, port) = json.dumps(body(x=x)).encode(), server.address.split(":")
    with socket.create_connection((host, int(port)), 60) as connection, connection.makefile("rb") as file:
        connection.sendall(
            b"POST /v2/models/%b/infer HTTP/1.1\r\nhost: h\r\n" % name.encode()
            + b"content-length: %d\r\n\r\n" % len(text)
        )
        server.http.get("/v2/health/live")
        connection.sendall(text)
        headers = dict(line.lower().split(b": ", 1) for line in iter(file.readline, b"\r\n") if b": " in line)
        return json.loads(file.read(int(headers[b"content-length"])))


def test_a_failure_counts_against_the_version_that_refused(server):
    name, x = copy(server, "counted"), ones(8, 3)
    assert put(server, name, 1, canary=2).json()["versions"][1]["warnings"] == [
        "The batch size drops from 256 to 4."
    ]
    packed = gzip.compress(json.dumps(body(x=x)).encode())
    asgi = {"content": packed, "headers": {"content-encoding": "gzip"}}
    for how in ({"json": body(x=x)}, asgi):
        found = Counter(server.http.post(f"/v2/models/{name}/infer", **how).status_code for _ in range(20))
        assert found == {200: 15, 400: 5}
    with grpc_calls.stub_for(server.grpc_address) as stub:
        found = Counter(
            grpc_calls.status(stub.ModelInfer, grpc_calls.raw_request(name, x))[0] for _ in range(20)
        )
    assert found == {"OK": 15, "INVALID_ARGUMENT": 5}
    assert failures(server, name) == {1: 0, 2: 15}


@pytest.mark.parametrize(
    ("canary", "status", "cause"),
    [
        ({"version": 2, "percent": 101}, 400, "from 0 to 100"),
        ({"version": 2, "percent": -0.5}, 400, "from 0 to 100"),
        ({"version": 2, "percent": "nan"}, 400, "from 0 to 100"),
        ({"version": 2}, 400, "percent"),
        ({"version": 2, "percent": 1, "beside": 1}, 400, "beside"),
        ({"version": 1, "percent": 10}, 409, "both the default and the canary"),
        ({"version": 9, "percent": 10}, 404, "version 9"),
    ],
)
def test_a_bad_canary_changes_nothing(server, canary, status, cause):
    refusal = server.admin.put("/models/m/serving", json={"version": 1, "canary": canary})
    assert (refusal.status_code, cause in refusal.text) == (status, True), refusal.text
    model = server.admin.get("/models/m").json()
    assert (model["pinned"], model["canary"]) == (None, None)


def test_a_canary_that_cannot_load_leaves_its_share_to_the_default(server):
    name = copy(server, "unloadable")
    (home := server.data_dir / "models" / name).joinpath("2/labels.json").write_text("torn")
    assert "did not load" in put(server, name, 1, canary=2).text
    (home / "canary.json").write_text(
        '{"version": 2, "percent": 100, "beside": 1}'
    )  # As another replica would.
    until(lambda: "did not load" in (server.admin.get(f"/models/{name}").json()["canary_error"] or ""))
    assert factor(server, name) == 2
    (home / "2/labels.json").unlink()
    until(lambda: factor(server, name) == 3)

    (home / "canary.json").write_text("torn")
    assert "canary.json is damaged" in server.admin.get(f"/models/{name}").json()["canary_error"]
    assert factor(server, name) == 2
    assert put(server, name, 1).json()["canary_error"] is None


def test_warnings_outlast_the_swap_and_a_breaking_canary_is_refused(server, tmp_path):
    name = copy(server, "warned")
    status = server.deploy(name, models.save(tmp_path / "renamed.onnx", RENAMED))
    assert (status["serving"], status["compared_with"]) == (3, 1)
    assert status["warnings"] == [
        "Input 'x' is gone.",
        "Input 'pixels' is new, and required.",
        "The batch size drops from 256 to 64.",
    ]
    assert "WARNING warned version 3 against version 1: Input 'x' is gone." in server.log
    refusal = put(server, name, 1, canary=3)
    assert (refusal.status_code, "'pixels'" in refusal.text) == (409, True)
    back = put(server, name, 1).json()["versions"][0]
    assert (back["compared_with"], back["warnings"][0]) == (3, "Input 'pixels' is gone.")


def test_like_serving_takes_the_stored_options_and_says_so_when_they_do_not_fit(server, tmp_path, times):
    np.savez(samples := tmp_path / "samples.npz", x=ones(4, 3))
    files = [("model", ("m.onnx", times(2).read_bytes())), ("samples", ("s.npz", samples.read_bytes()))]
    options = {"shape": "x=1x3:2x3:9x3", "grow": False, "max_request_rows": 30, "like_serving": True}
    first = server.admin.post("/models/like?wait=true", files=files, data=options).json()
    second = server.deploy("like", times(2), like_serving=True, queue_delay_ms=1)
    assert second["options"] == first["options"] | {"queue_delay_ms": 1}
    assert (second["engine"]["key"], second["warnings"]) == (first["engine"]["key"], [])
    assert (first["inherited"], second["verification"]["samples"]) == (None, "real")

    refusal = server.upload("like", models.save(tmp_path / "renamed.onnx", RENAMED), like_serving=True)
    assert refusal.status_code == 422
    assert (
        "like_serving took shape, queue_delay_ms, grow, max_request_rows, samples from version 2"
        in refusal.text
    )


def test_the_commands_say_why_a_model_does_not_serve_as_asked(server):
    def said(*arguments):
        return server.command(*arguments).stdout

    home = server.data_dir / "models" / (name := copy(server, "told"))
    assert "a canary, with 0.1% of" in said("promote", f" {name} ", " V2", "--percent", "0.1 %")
    assert server.admin.post(f"{server.url}/v2/repository/models/{name}/unload").status_code == 200
    assert ("it is unloaded" in (text := said("models", name)), "is a canary" in text) == (True, False)
    assert "Version 2 is staged: it takes no requests" in said("rollback", name, 1)
    assert load(server, name).status_code == 200

    pinned = (home / "model.json").read_bytes()
    (home / "model.json").write_text("torn")
    assert ("model.json is damaged" in (text := said("models", name)), "not pinned" in text) == (True, False)
    (home / "model.json").write_bytes(pinned)
    (home / "1/version.json").write_text("torn")
    assert "it is pinned to version 1, which is not ready" in said("models", name)
    assert f"Version 2 of {name} serves. It is not pinned" in said("promote", name, 2)
