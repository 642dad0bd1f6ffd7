"""Serves the console's page at `/`, and its files under `/console/`."""

from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from service.auth import OPEN
from service.errors import NotFoundError

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def console_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}

    @router.api_route("/", methods=["GET", "HEAD"], openapi_extra=OPEN)
    async def page() -> Response:
        return await file("index.html")

    @router.get("/console/{name}", openapi_extra=OPEN)
    async def file(name: str) -> Response:
        if name not in files:
            raise NotFoundError(f"the console has no file {name[:64]!r}; its page is at /")
        return FileResponse(files[name], headers=_HEADERS, media_type=_TYPES[files[name].suffix])

    return router
