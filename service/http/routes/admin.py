"""Routes that upload, inspect, pin and delete versions, and give what their builds left behind."""

import asyncio
from collections.abc import Iterator
from typing import Annotated, Any, BinaryIO

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from service.errors import RequestError
from service.handlers.artifacts import Artifacts
from service.handlers.releases import Releases
from service.http.body import read_body
from service.http.codec.example import describe_signature
from service.http.codec.multipart import receive_upload
from service.http.prefix import public_path
from service.http.routes.documents import Document
from service.store.layout import parse_version
from service.store.records import Canary

_JSON_LIMIT_BYTES = 4096
_DOWNLOAD_BYTES = 1 << 20


class Serving(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[int, msgspec.Meta(ge=1, le=10**18 - 1)] | None
    canary: Canary | None = None
    pin: bool = True


def release_routes(releases: Releases, max_upload_bytes: int) -> APIRouter:
    router = APIRouter(prefix="/admin", tags=["admin"])

    @router.post("/models/{name}", status_code=202)
    async def upload(name: str, request: Request, wait: bool = False) -> Response:
        """Makes the model's next version. With `wait`, answers 201 once it is ready, or 422."""
        await releases.check_may_add(name)
        if stray := set(request.query_params) - {"wait"}:
            raise RequestError(
                f"{min(stray)[:64]!r} is not a query parameter; send build options as form fields"
            )
        async with releases.staging() as staged:
            received = await receive_upload(request, staged, max_upload_bytes)
            record = await releases.add(name, staged, received.files, received.options)
        if wait:
            await releases.wait_for_build(record)
        location = public_path(request.scope, f"/admin/models/{name}/versions/{record.version}")
        return Document(
            await releases.version(name, record.version), 201 if wait else 202, {"location": location}
        )

    @router.get("/models")
    async def list_models() -> Response:
        return Document(await releases.list_models())

    @router.get("/models/{name}")
    async def get_model(name: str) -> Response:
        return Document(await releases.model(name))

    @router.delete("/models/{name}", status_code=204)
    async def delete_model(name: str) -> None:
        await releases.delete(name, None)

    @router.put("/models/{name}/serving")
    async def choose_version(name: str, request: Request) -> Response:
        """`{"version": 3}` promotes, pins or rolls back. `{"version": null}` follows the newest ready version.

        `"canary": {"version": 4, "percent": 10}` gives that version a share of the requests, until a PUT
        without it. With `"pin": false`, the version is pinned only if a newer one would otherwise serve.
        """
        body = await read_body(request.receive, request.headers.get("content-length"), _JSON_LIMIT_BYTES)
        try:
            choice = msgspec.json.decode(str(body, "utf-8-sig"), type=Serving, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RequestError(
                f'{error}; send {{"version": 3}}, or {{"version": null}} for the newest. A canary is added as '
                '"canary": {"version": 4, "percent": 10}, with a percent from 0 to 100'
            ) from None
        await releases.choose(name, choice.version, choice.canary, pin=choice.pin)
        return Document(await releases.model(name))

    @router.get("/models/{name}/versions/{version}")
    async def get_version(name: str, version: str, wait: bool = False) -> Response:
        """With `wait`, answers once every worker has ended a swap of the model that is under way."""
        number = parse_version(name, version)
        if wait:
            await releases.wait_for_swap(name)
        return Document(await releases.version(name, number))

    @router.delete("/models/{name}/versions/{version}", status_code=204)
    async def delete_version(name: str, version: str) -> None:
        await releases.delete(name, parse_version(name, version))

    return router


def artifact_routes(artifacts: Artifacts) -> APIRouter:
    router = APIRouter(prefix="/admin", tags=["admin"])

    @router.get("/models/{name}/versions/{version}/signature")
    async def get_signature(name: str, version: str) -> dict[str, Any]:
        """The version's inputs, each with its ranges and an example, and its outputs. Loads and builds nothing."""
        signature = await artifacts.signature(name, parse_version(name, version))
        return await asyncio.to_thread(describe_signature, signature)

    @router.get("/models/{name}/versions/{version}/log", response_class=PlainTextResponse)
    async def get_log(name: str, version: str, tail: Annotated[int | None, Query(ge=0)] = None) -> Response:
        """The build log. With `tail`, only that many bytes from its end."""
        text = await artifacts.log(name, parse_version(name, version), tail)
        return PlainTextResponse(text, headers={"x-content-type-options": "nosniff"})

    @router.get("/models/{name}/versions/{version}/engine", response_class=StreamingResponse)
    async def get_engine(name: str, version: str) -> Response:
        """The bare serialized engine, which any TensorRT program of the same release can load."""
        number = parse_version(name, version)
        file = await artifacts.open_engine(name, number)
        headers = {
            "content-disposition": f'attachment; filename="{name}-{number}.engine"',
            "content-length": str(file.seek(0, 2)),
        }
        return StreamingResponse(_stream(file), headers=headers, media_type="application/octet-stream")

    return router


def _stream(file: BinaryIO) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_DOWNLOAD_BYTES):
            yield chunk
