"""Routes that list and delete the engine cache's entries."""

from fastapi import APIRouter, Response

from service.handlers.engines import Engines
from service.http.routes.documents import Document


def engine_routes(engines: Engines) -> APIRouter:
    router = APIRouter(prefix="/admin", tags=["admin"])

    @router.get("/engines")
    async def list_engines() -> Response:
        return Document(await engines.status())

    @router.delete("/engines/{key}", status_code=204)
    async def delete_engine(key: str) -> None:
        await engines.delete(key)

    return router
