"""Who may call each route, with and without a URL prefix."""

import socket
from collections import defaultdict
from itertools import product

import pytest
from fastapi.responses import PlainTextResponse
from fastapi.routing import iter_route_contexts

from service.http.infer_head import INFERENCE_PATHS
from service.http.routes.tasks import TASK_PATHS
from tests.server import TOKEN
from tests.service import wire
from tests.service.hosting import HOSTINGS, KEY, PLAIN, HostedApp, Hosting

OPEN = {
    "/",
    "/console/{name}",
    "/docs",
    "/health",
    "/openapi.json",
    "/v2/health/live",
    "/v2/health/ready",
}
TAKE_THE_API_KEY = {
    "/embed",
    "/embeddings",
    "/metrics",
    "/rerank",
    "/v1/classify",
    "/v1/embeddings",
    "/v1/models",
    "/v1/models/{name}",
    "/v1/rerank",
    "/v2",
    "/v2/models/stats",
    "/v2/models/{name}",
    "/v2/models/{name}/config",
    "/v2/models/{name}/infer",
    "/v2/models/{name}/ready",
    "/v2/models/{name}/stats",
    "/v2/models/{name}/versions/{version}",
    "/v2/models/{name}/versions/{version}/config",
    "/v2/models/{name}/versions/{version}/infer",
    "/v2/models/{name}/versions/{version}/ready",
    "/v2/models/{name}/versions/{version}/stats",
    "/v2/repository/index",
    "/v2/rerank",
}
"""Every route in neither set needs the admin token."""

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
TOKENS = (None, KEY, TOKEN)
RAY = Hosting("included", "/ml")


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    """An app with the API key, and one with none."""
    root = tmp_path_factory.mktemp("access")
    with HostedApp(root / "keyed", api_key=KEY) as keyed, HostedApp(root / "keyless") as keyless:
        yield {KEY: keyed, None: keyless}


def methods_by_path(app):
    found = defaultdict(set, {path: {"POST"} for path in (*INFERENCE_PATHS, *TASK_PATHS)})
    for route in iter_route_contexts(app.api.routes):
        found[route.path_format] |= route.methods
    return found


def admitted_tokens(path, api_key):
    if path in OPEN or (path in TAKE_THE_API_KEY and api_key is None):
        return set(TOKENS)
    return {KEY, TOKEN} if path in TAKE_THE_API_KEY else {TOKEN}


def bearer(token):
    return {"authorization": f"Bearer {token}"} if token else {}


@pytest.mark.parametrize(
    ("hosting", "api_key"), [*product(HOSTINGS, [KEY]), (PLAIN, None), (RAY, None)], ids=str
)
def test_every_route_admits_only_the_callers_in_the_table(apps, hosting, api_key):
    routes = methods_by_path(apps[api_key].app)
    assert routes.keys() > OPEN | TAKE_THE_API_KEY
    with apps[api_key].serve(hosting) as http:
        for path, method, token in product(routes, METHODS, TOKENS):
            url = path.format_map(defaultdict(lambda: "absent", version="1"))
            reply = http.request(method, url, headers=bearer(token))
            case = f"{method} {path} with {token}: {reply.status_code} {reply.text[:200]}"
            assert "x-request-id" in reply.headers, case
            if token not in admitted_tokens(path, api_key):
                assert reply.status_code == 401 and reply.headers["www-authenticate"] == "Bearer", case
                needed = "API key" if path in TAKE_THE_API_KEY else "admin token"
                assert method == "HEAD" or needed in str(reply.json()["error"]), case
            elif method == "HEAD" and "GET" in routes[path] and reply.status_code != 405:
                assert reply.status_code in (200, 400, 404), (
                    case
                )  # FastAPI 0.170 answers HEAD as it does GET.
            elif method not in routes[path]:
                assert reply.status_code == 405 and "allow" in reply.headers, case
            else:  # The route itself answers, if only to say that there is no such model.
                assert reply.status_code in (200, 400, 404) and "lists the routes" not in reply.text, case


@pytest.mark.parametrize("api_key", [KEY, None])
def test_the_openapi_document_names_the_tokens_of_each_route(apps, api_key):
    with apps[api_key].serve(PLAIN) as http:
        document = http.get("/openapi.json").json()
    tokens = {"apiKey": KEY, "adminToken": TOKEN}
    assert document["components"]["securitySchemes"].keys() == tokens.keys()
    assert document["paths"].keys() > TAKE_THE_API_KEY
    for path, operations in document["paths"].items():
        for operation in operations.values():
            named = {tokens[scheme] for choice in operation["security"] for scheme in choice}
            assert (named or set(TOKENS)) == admitted_tokens(path, api_key), path


def test_a_new_route_that_declares_nothing_needs_the_admin_token(data_dir):
    with HostedApp(data_dir, api_key=KEY) as hosted:
        api, answer = hosted.app.api, PlainTextResponse("new")
        api.add_api_route("/v2/health/new", lambda: "new")
        api.add_api_route("/docs", lambda: "new", methods=["POST"])
        api.add_route("/starlette", lambda request: answer)
        api.mount("/mounted", answer)
        calls = [("GET", "/v2/health/new"), ("POST", "/docs"), ("GET", "/starlette"), ("GET", "/mounted/a")]
        with hosted.serve(RAY) as http:
            for method, path in calls:
                statuses = [http.request(method, path, headers=bearer(t)).status_code for t in TOKENS]
                assert statuses == [401, 401, 200], path


@pytest.mark.parametrize(("api_key", "statuses"), [(KEY, [401, 404, 404]), (None, [404, 404, 404])])
def test_an_unknown_path_needs_the_api_key(apps, api_key, statuses):
    with apps[api_key].serve(RAY) as http:
        for path in ("/nothing", "/admin/nothing", "/admin/models/", "/v2/health/nothing"):
            assert [http.get(path, headers=bearer(token)).status_code for token in TOKENS] == statuses


@pytest.mark.parametrize("hosting", [PLAIN, RAY], ids=str)
@pytest.mark.parametrize("path", ["/admin/models/m", "/v2/repository/models/m/load", "/v2/models/m/infer"])
def test_a_caller_with_no_token_is_refused_before_its_body_is_read(apps, hosting, path):
    with (
        apps[KEY].serve(hosting) as http,
        socket.create_connection(("127.0.0.1", http.base_url.port), timeout=30) as connection,
    ):
        connection.sendall(wire.head(hosting.sent_prefix + path, 1 << 20, "Expect: 100-continue"))
        assert connection.recv(4096).startswith(b"HTTP/1.1 401 ")
