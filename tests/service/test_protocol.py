"""The wire format, against a real server."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engines.datatypes import BY_DTYPE
from tests import models
from tests.server import Server, body, ones

triton = pytest.importorskip("tritonclient.http")

TYPES = {"b": "bool", "u": "uint8", "i": "int32", "l": "int64", "h": "float16", "f": "float", "s": "string"}
ECHO = "({}) => ({}) {{ {} }}".format(
    ", ".join(f"{kind}[N,2] {name}" for name, kind in TYPES.items()),
    ", ".join(f"{kind}[N,2] {name}_out" for name, kind in TYPES.items()),
    " ".join(f"{name}_out = Identity({name})" for name in TYPES),
)
VALUES = {
    "b": np.array([[True, False]]),
    "u": np.array([[0, 255]], np.uint8),
    "i": np.array([[-(2**31), 7]], np.int32),
    "l": np.array([[2**63 - 1, -1]]),
    "h": np.array([[0.5, -2]], np.float16),
    "f": np.array([[np.nan, -np.inf]], np.float32),
    "s": np.array([['"data": [1]', "\u00e9"]], object),
}
X = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
SHARED = {"shared_memory_region": "r", "shared_memory_byte_size": 12}
BINARY_X = {"name": "x", "datatype": "FP32", "shape": [1, 3], "parameters": {"binary_data_size": 12}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("protocol")
    picky = """(float[N,3] x, int64[N,1] i) => (float[N,1] y) <int64 k = {1}> {
        j = Mul(i, k)
        y = GatherElements<axis = 1>(x, j)
    }"""
    texts = {
        "echo": ECHO,
        "double": models.scale(2),
        "wide": "(float[N,20000] x) => (float[N,20000] y) { y = Neg(x) }",
    }
    paths = [models.save(home / f"{name}.onnx", text) for name, text in (texts | {"picky": picky}).items()]
    flags = ("--backend", "onnxruntime", "--max-batch-size", 4, "--max-body-size", "4MiB")
    with Server(home / "data", *paths, *flags) as running:
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def post(server, request, binary=None, model="double", **headers):
    text = request if isinstance(request, bytes) else json.dumps(request).encode()
    if binary is not None:
        headers.setdefault("Inference-Header-Content-Length", str(len(text)))
    return server.http.post(f"/v2/models/{model}/infer", content=text + (binary or b""), headers=headers)


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.is_model_ready("double") and client.is_model_ready("double", "1")
    assert not client.is_model_ready("double", "2") and not client.is_model_ready("nothing")
    assert client.get_model_metadata("double") == {
        "name": "double",
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 3]}],
    }


@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("health/live", {"live": True}),
        ("health/ready", {"ready": True}),
        ("models/double/ready", {"name": "double", "ready": True}),
        ("models/double/versions/1/ready", {"name": "double", "ready": True}),
    ],
)
def test_a_health_check_has_the_body_that_kserves_client_reads(server, path, document):
    head, get = server.http.head(f"/v2/{path}"), server.http.get(f"/v2/{path}")
    assert (head.status_code, head.content) == (200, b"")
    assert (get.headers["content-type"], get.json()) == ("application/json", document)


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_every_type_comes_back_exactly(client, binary_in, binary_out):
    inputs = [
        triton.InferInput(name, a.shape, BY_DTYPE[a.dtype].name).set_data_from_numpy(
            a, binary_in or name == "h"
        )
        for name, a in reversed(VALUES.items())
    ]
    outputs = [triton.InferRequestedOutput(f"{name}_out", binary_out) for name in VALUES]
    result = client.infer("echo", inputs, outputs=outputs, request_id='a"b')
    assert result.get_response()["id"] == 'a"b'
    for name, array in VALUES.items():
        got = result.as_numpy(f"{name}_out")
        if name == "s" and binary_out:
            got = np.vectorize(bytes.decode, otypes=[object])(got)
        np.testing.assert_array_equal(got, array, strict=True)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"inputs": [X]}),
        json.dumps({"inputs": [X | {"data": [[1.0, 2e0, 3]]}], "id": "", "outputs": []}, indent=2).replace(
            "\n", "\r\n"
        ),
        "\ufeff" + json.dumps({"inputs": [X | {"datatype": "fp32"}]}),
        json.dumps({"data": [9], "parameters": {"priority": 1}, "inputs": [dict(reversed(X.items()))]}),
    ],
)
def test_json_as_people_write_it(server, text):
    assert post(server, text.encode()).json() == {
        "model_name": "double",
        "model_version": "1",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [1, 3], "data": [2, 4, 6]}],
    }


def test_an_offer_of_http2_is_declined_and_the_body_is_read(server):
    response = post(server, {"inputs": [X]}, Connection="Upgrade, HTTP2-Settings", Upgrade="h2c")
    assert response.json()["outputs"][0]["data"] == [2, 4, 6]


def test_floats_are_written_exactly(server):
    response = post(server, {"inputs": [X | {"data": [0.55, 1e39, float("nan")]}]})
    assert '"data":[1.100000023841858,Infinity,NaN]' in response.text


def test_large_json_is_read_and_written_in_pieces(server):
    x = np.random.default_rng(0).standard_normal((3, 20000), np.float32)
    x[2, 7] = np.nan
    request = body(x=x)
    request["inputs"][0]["data"] = x.tolist()
    np.testing.assert_array_equal(
        post(server, request, model="wide").json()["outputs"][0]["data"], -x.ravel()
    )


def test_the_request_wide_binary_flag_yields_to_a_list_of_outputs(server):
    request = {"inputs": [X], "parameters": {"binary_data_output": True}}
    response = post(server, request)
    assert (
        response.content[int(response.headers["inference-header-content-length"]) :]
        == np.float32([2, 4, 6]).tobytes()
    )
    assert post(server, request | {"outputs": [{"name": "y"}] * 2}).json()["outputs"][0]["data"] == [2, 4, 6]


@pytest.mark.parametrize(
    ("request_", "binary", "message"),
    [
        (b"", None, "not valid UTF-8 JSON"),
        *(
            (json.dumps({"inputs": [X]}).replace("[1, 2, 3]", data).encode(), None, "JSON")
            for data in ("[[1, 2, 3][]]", "[[1, 2]], [[3]]", "[1, 2[, 3]]", "[[1, 2,] 3]", "[[,]1, 2, 3]")
        ),
        (b'{"inputs": [', None, "not valid UTF-8 JSON"),
        (b'{"x":' + b"[" * 100_000, None, "not valid UTF-8 JSON"),
        ({}, None, "missing required field `inputs`"),
        ({"inputs": [X], "id": 3}, None, "$.id"),
        ({"inputs": []}, None, "missing input 'x'"),
        ({"inputs": [X, X]}, None, "'x' is given twice"),
        ({"inputs": [X | {"name": "z"}]}, None, "unexpected input 'z'"),
        ({"inputs": [X], "outputs": [{"name": "z"}]}, None, "unknown output 'z'"),
        ({"inputs": [X | {"datatype": "INT32"}]}, None, "data-type is 'INT32', but the model expects 'FP32'"),
        ({"inputs": [X | {"shape": [3]}]}, None, "needs 2 dimensions"),
        ({"inputs": [X | {"shape": [1, 2]}]}, None, "dimension 1 must be 3"),
        ({"inputs": [X | {"shape": [-1, 3]}]}, None, ">= 0"),
        ({"inputs": [X | {"shape": [0, 3], "data": []}]}, None, "from 1 to 4"),
        ({"inputs": [X | {"shape": [2**60, 3]}]}, None, "batch size must be from 1 to 4"),
        ({"inputs": [X | {"data": [1, 2]}]}, None, "has 2 values, but its shape needs 3"),
        ({"inputs": [X | {"data": []}]}, None, "has 0 values"),
        ({"inputs": [X | {"data": [1, 2, 3, 4]}]}, None, "has 4 values"),
        *(({"inputs": [X | {"data": [1, 2, v]}]}, None, "array of numbers") for v in (None, True, "3", {})),
        ({"inputs": [X | {"data": 0}]}, None, "array of numbers"),
        ({"inputs": [X | BINARY_X]}, bytes(12), "exactly one of"),
        ({"inputs": [BINARY_X | {"parameters": {}}]}, None, "exactly one of"),
        ({"inputs": [BINARY_X]}, bytes(8), "expecting 4 additional bytes"),
        ({"inputs": [BINARY_X]}, bytes(13), "unexpected additional input data"),
        ({"inputs": [BINARY_X | {"parameters": {"binary_data_size": 8}}]}, bytes(8), "byte size mismatch"),
        ({"inputs": [X], "outputs": [{"name": "y", "parameters": {"classification": -1}}]}, None, ">= 0"),
        ({"inputs": [X], "parameters": {"timeout": -1}}, None, "$.parameters.timeout"),
        ({"inputs": [X | {"parameters": SHARED}]}, None, "shared_memory_region"),
        ({"inputs": [X], "outputs": [{"name": "y", "parameters": SHARED}]}, None, "shared_memory_region"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_and_the_reason(server, request_, binary, message):
    response = post(server, request_, binary)
    assert (response.status_code, message in response.json()["error"]) == (400, True), response.text


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("u", [1, 300], "holds 300, but UINT8 runs from 0 to 255"),
        ("u", [1, -1], "holds -1"),
        ("i", [1, 2**31], "holds 2147483648"),
        ("l", [1, 2**63], "holds 9223372036854775808"),
        ("i", [1, 1.5], "whole numbers"),
        ("b", [0, 1], "true or false"),
        ("s", [1, 2], "strings"),
    ],
)
def test_a_value_is_never_wrapped_or_coerced(server, name, data, message):
    request = body(**VALUES)
    next(entry for entry in request["inputs"] if entry["name"] == name)["data"] = data
    response = post(server, request, model="echo")
    assert (response.status_code, message in response.json()["error"]) == (400, True), response.text


@pytest.mark.parametrize("length", ["abc", "-1", "99999"])
def test_a_bad_header_length_is_named(server, length):
    response = post(server, {"inputs": [BINARY_X]}, bytes(12), **{"Inference-Header-Content-Length": length})
    assert (response.status_code, "Inference-Header-Content-Length" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v2/", 404),
        ("GET", "/v2/models/nothing", 404),
        ("GET", "/v2/models/double/versions/9", 404),
        ("GET", "/v2/models/double/versions/x", 404),
        ("GET", "/v2/models/nothing/ready", 400),
        ("GET", "/v2/models/double/infer", 405),
        ("POST", "/v2/health/live", 405),
        ("POST", "/v2/models/nothing/infer", 404),
        ("POST", "/v2/models/%2E%2E/infer", 404),
        ("POST", "/v2/models/a%00b/infer", 404),
        ("POST", "/v2/models/double/versions/9/infer", 404),
    ],
)
def test_every_error_has_the_same_form(server, method, path, status):
    response = server.http.request(method, path)
    assert (response.status_code, list(response.json())) == (status, ["error"])


def test_a_body_past_the_limit_gets_413_with_or_without_a_length(server):
    for content in (bytes(5 << 20), iter([bytes(1 << 20)] * 5)):
        response = server.http.post("/v2/models/double/infer", content=content)
        assert (response.status_code, "--max-body-size" in response.text) == (413, True)


def test_one_callers_failure_or_disconnect_touches_no_other(server):
    assert server.status("picky", 1)["engine"]["batching"]

    def call(number):
        x, index = number * ones(1, 3), 99 if number % 5 == 0 else 1
        if number % 7 == 0:
            text = json.dumps(body(x=x, i=np.array([[1]]))).encode()
            head = f"POST /v2/models/picky/infer HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n\r\n"
            with socket.create_connection(("127.0.0.1", int(server.address.split(":")[1]))) as leaver:
                leaver.sendall(head.encode() + text[: len(text) - number % 2])
        response = server.infer("picky", x=x, i=np.array([[index]]))
        return response.status_code if index == 99 else response.json()["outputs"][0]["data"][0]

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(call, range(300))) == [400 if n % 5 == 0 else n for n in range(300)]


def test_the_openapi_document_covers_inference_and_uploads(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert "post" in paths["/v2/models/{name}/infer"]
    assert "max_batch_size" in json.dumps(paths["/admin/models/{name}"]["post"])
    assert server.http.get("/docs").status_code == 200
