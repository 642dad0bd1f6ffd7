"""Routes for health, metadata and a model's config."""

from typing import Any

from fastapi import APIRouter

from service.auth import API_KEY, OPEN
from service.errors import RequestError
from service.handlers.health import Health
from service.handlers.metadata import Metadata
from service.store.layout import parse_version


def metadata_routes(metadata: Metadata, health: Health) -> APIRouter:
    """Triton's clients read a health check's status alone, and KServe's client reads its JSON body."""
    router = APIRouter(prefix="/v2", tags=["inference"])

    async def readiness(name: str, version: int | None) -> dict[str, Any]:
        if not await metadata.is_ready(name, version):
            raise RequestError(
                "Model version not ready: it is unknown, unloaded, still building or failed; see /admin/models"
            )
        return {"name": name, "ready": True}

    @router.get("", openapi_extra=API_KEY)
    async def server_metadata() -> dict[str, Any]:
        return metadata.server()

    @router.head("/health/live", openapi_extra=OPEN, include_in_schema=False)
    @router.get("/health/live", openapi_extra=OPEN)
    async def live() -> dict[str, bool]:
        health.check_live()
        return {"live": True}

    @router.head("/health/ready", openapi_extra=OPEN, include_in_schema=False)
    @router.get("/health/ready", openapi_extra=OPEN)
    async def ready() -> dict[str, bool]:
        """Succeeds once the stored models, and those that the command line names, have loaded or failed."""
        health.check_ready()
        return {"ready": True}

    @router.get("/models/{name}", openapi_extra=API_KEY)
    async def model_metadata(name: str) -> dict[str, Any]:
        return await metadata.model(name, None)

    @router.get("/models/{name}/versions/{version}", openapi_extra=API_KEY)
    async def version_metadata(name: str, version: str) -> dict[str, Any]:
        return await metadata.model(name, parse_version(name, version))

    @router.head("/models/{name}/ready", openapi_extra=API_KEY, include_in_schema=False)
    @router.get("/models/{name}/ready", openapi_extra=API_KEY)
    async def model_ready(name: str) -> dict[str, Any]:
        return await readiness(name, None)

    @router.head("/models/{name}/versions/{version}/ready", openapi_extra=API_KEY, include_in_schema=False)
    @router.get("/models/{name}/versions/{version}/ready", openapi_extra=API_KEY)
    async def version_ready(name: str, version: str) -> dict[str, Any]:
        return await readiness(name, parse_version(name, version))

    @router.get("/models/{name}/config", openapi_extra=API_KEY)
    async def model_config(name: str) -> dict[str, Any]:
        return await metadata.config(name, None)

    @router.get("/models/{name}/versions/{version}/config", openapi_extra=API_KEY)
    async def version_config(name: str, version: str) -> dict[str, Any]:
        return await metadata.config(name, parse_version(name, version))

    return router
