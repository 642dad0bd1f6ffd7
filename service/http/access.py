"""Finds the route that a request is for, so that its access can be checked before the route runs."""

from fastapi import FastAPI
from fastapi.routing import RouteContext, iter_route_contexts
from starlette.routing import Match
from starlette.types import Scope

from service.auth import Access, declared_access
from service.http.infer_head import INFERENCE_PATTERN
from service.http.prefix import scope_for, without_prefix
from service.http.routes.tasks import TASK_PATHS


def route_path_under_prefix(api: FastAPI, scope: Scope) -> str:
    """Returns the path to route by, for a request with a `root_path`. "" is the bare prefix.

    Most hosts include the prefix in `path`, and some leave it out. So under the prefix `/v2`, the path
    `/v2/health/live` could be either kind. It is taken whole only if that finds a route and the rest does not.
    """
    path: str = scope["path"]
    rest = without_prefix(scope)
    if rest != path and not _has_route(api, scope, rest) and _has_route(api, scope, path):
        return path
    return rest


def required_access(api: FastAPI, scope: Scope) -> Access | None:
    """Returns the access that the request's route declares, or None if no route has its path."""
    route = _find_route(api, scope)
    if route is None:
        return None
    return declared_access(getattr(route, "openapi_extra", None))  # A mount or a Starlette route has none.


def _has_route(api: FastAPI, scope: Scope, path: str) -> bool:
    return bool(
        path in TASK_PATHS or INFERENCE_PATTERN.fullmatch(path) or _find_route(api, scope_for(scope, path))
    )


def _find_route(api: FastAPI, scope: Scope) -> RouteContext | None:
    """Chooses as FastAPI does: the first route with this path and method, or else the first with this path."""
    with_other_method = None
    for route in iter_route_contexts(api.routes):
        match, _ = route.matches(scope)
        if match is Match.FULL:
            return route
        if match is Match.PARTIAL and with_other_method is None:
            with_other_method = route
    return with_other_method
