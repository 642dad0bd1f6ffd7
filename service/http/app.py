"""The ASGI application. Checks each request's token, routes it, and counts and logs the outcome."""

import re
from functools import partial
from time import perf_counter

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engines.errors import TrtserveError
from service import __version__
from service.auth import Gate
from service.errors import CallerLeftError, MethodError, NotFoundError, RequestError
from service.handlers.all import Handlers
from service.http.access import required_access, route_path_under_prefix
from service.http.body import header_pairs, respond
from service.http.console.routes import console_routes
from service.http.errors import Headers, error_response
from service.http.infer_head import INFERENCE_PATTERN, read_inference_head
from service.http.openapi import openapi_routes
from service.http.outcomes import CALLER_LEFT, Outcomes
from service.http.prefix import prefix_of, public_path, scope_for, without_prefix
from service.http.routes.admin import artifact_routes, release_routes
from service.http.routes.engines import engine_routes
from service.http.routes.infer import INFERENCE_ACCESS, InferenceRoute
from service.http.routes.metadata import metadata_routes
from service.http.routes.repository import repository_routes
from service.http.routes.statistics import statistics_routes
from service.http.routes.tasks import TASK_PATHS, TaskRoute, is_openai_path, task_routes
from service.http.routes.upload_check import upload_check_routes
from service.lifecycle.watcher import wait_for_siblings
from service.settings import Settings
from service.store.layout import is_version
from service.telemetry.logs import RequestIds, request_id

_ID = b"x-request-id"


class App:
    """Serves every route. `api` holds all of them but those that run a model. A connection also calls the parts
    of inference itself."""

    def __init__(self, handlers: Handlers, settings: Settings) -> None:
        self.gate, self.ids = Gate(settings), RequestIds()
        self.inference, self._statistics = handlers.inference, handlers.statistics
        self.outcomes = Outcomes(handlers.statistics.ledger, logs_all=settings.access_log)
        self.infer = InferenceRoute(handlers.inference, settings)
        self._tasks = TaskRoute(handlers.tasks, handlers.inference.inflight, settings)
        self.api = api = FastAPI(
            title="trtserve", version=__version__, openapi_url=None, redirect_slashes=False
        )
        # The statistics come first, or /v2/models/stats would be taken for a model's metadata.
        api.include_router(statistics_routes(handlers.statistics))
        api.include_router(metadata_routes(handlers.metadata, handlers.health))
        api.include_router(task_routes(handlers.tasks.models, handlers.health))
        api.include_router(repository_routes(handlers.control, settings))
        api.include_router(release_routes(handlers.releases, settings.max_upload_size))
        api.include_router(artifact_routes(handlers.artifacts))
        api.include_router(engine_routes(handlers.engines))
        api.include_router(upload_check_routes(handlers.releases, settings.max_upload_size))
        api.include_router(console_routes())
        api.include_router(openapi_routes(api, settings))
        for kind in (
            TrtserveError,
            OSError,
            RequestValidationError,
            HTTPException,
            ClientDisconnect,
            Exception,
        ):
            api.add_exception_handler(kind, _handle)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "websocket":  # No route takes one, and none may be reached unchecked.
                return await send({"type": "websocket.close"})
            return await self.api(scope, receive, send)
        # The connection gives the time if it had read a part of the request before it turned to ASGI.
        began_at, headers = scope.get("began_at") or perf_counter(), dict(scope["headers"])
        path = route_path_under_prefix(self.api, scope) if scope.get("root_path") else scope["path"]
        id_header = (_ID, self.ids.choose(headers.get(_ID)))
        request_id.set(id_header[1])
        match, task_path, handler = INFERENCE_PATTERN.fullmatch(path), TASK_PATHS.get(path), None
        try:
            if match is not None:
                out, parts = await self._infer(match, scope, headers, receive, began_at)
            elif task_path is not None:
                self._admit_inference(scope, headers)
                out, parts = await self._tasks(task_path, headers, receive, began_at)
            else:
                routed_scope = scope_for(scope, path)
                handler = self._admit(routed_scope, path, headers.get(b"authorization"))
            status = 200
        except CallerLeftError:
            return self._record(scope, path, CALLER_LEFT, began_at)
        except Exception as error:
            status, out, body = error_response(error, as_openai=is_openai_path(path))
            parts = [body]
        if handler is not None:
            relay = partial(self._relay, scope, path, send, id_header, began_at)
            return await handler(routed_scope, receive, relay)
        if status != 200 or self.outcomes.logs_all:
            self._record(scope, path, status, began_at)
        out.append(id_header)
        await respond(send, status, out, parts)

    async def _infer(
        self,
        match: re.Match[str],
        scope: Scope,
        headers: dict[bytes, bytes],
        receive: Receive,
        began_at: float,
    ) -> tuple[Headers, list[bytes | memoryview]]:
        try:
            self._admit_inference(scope, headers)
            head = read_inference_head(match[1], match[2], headers)
        except Exception as error:  # The route counts any later failure.
            if match[2] is None or is_version(match[2]):
                meant = self.inference.leases.find(match[1], int(match[2]) if match[2] else None)
                self.inference.count_failure(meant, error, began_at)
            raise
        lines, parts = await self.infer(head, receive, began_at)
        return header_pairs(lines), parts

    def _admit_inference(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        self.gate.check(INFERENCE_ACCESS, headers.get(b"authorization"))
        if scope["method"] != "POST":
            raise MethodError("Method Not Allowed; inference takes POST")

    def _admit(self, scope: Scope, path: str, authorization: bytes | None) -> ASGIApp:
        """Checks the token of any request but inference, and returns what answers the request."""
        if not path:  # The bare prefix. The console's relative links need the slash after it.
            return RedirectResponse(public_path(scope, "/"))
        access = required_access(self.api, scope)
        if access is None:
            self.gate.check("api-key", authorization)
            raise NotFoundError(_with_docs_hint(scope, "Not Found"))
        self.gate.check(access, authorization)
        return self.api

    async def _relay(
        self,
        scope: Scope,
        path: str,
        send: Send,
        id_header: tuple[bytes, bytes],
        began_at: float,
        message: Message,
    ) -> None:
        if message["type"] == "http.response.start":
            may_change = scope["method"] in ("POST", "PUT", "DELETE") and path != "/v2/repository/index"
            if may_change and message["status"] in (200, 201, 204):
                await wait_for_siblings(self._statistics.siblings)
            message["headers"] = [*message["headers"], id_header]
            self._record(scope, path, message["status"], began_at)
        await send(message)

    def _record(self, scope: Scope, path: str, status: int, began_at: float) -> None:
        status = scope.get("refused_with", status)  # The connection has answered in the route's place.
        self.outcomes.record(scope["method"], path, status, began_at, prefix_of(scope))


def _with_docs_hint(scope: Scope, fault: str) -> str:
    return f"{fault}; {public_path(scope, '/docs')} lists the routes"


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = _with_docs_hint(request.scope, error.detail)
        return JSONResponse({"error": message}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = RequestError(f"{fault['loc'][-1]}: {fault['msg']}")
    elif isinstance(error, ClientDisconnect):
        error = RequestError("the body was cut short; send it again")
    status, headers, body = error_response(error, as_openai=is_openai_path(without_prefix(request.scope)))
    return Response(body, status, {name.decode(): value.decode() for name, value in headers})
