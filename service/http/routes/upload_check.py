"""The route that says what an upload would be refused for, before its files are sent."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from converters.errors import OptionError
from engines.sizes import format_size
from service.errors import ConflictError, RequestError
from service.handlers.releases import Releases
from service.http.body import read_body
from service.http.routes.documents import Document
from service.version_options import UploadFields

_JSON_LIMIT_BYTES = 1 << 16


class PlannedUpload(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    options: dict[str, str] = {}
    """The form's fields, as they would be sent."""
    size_bytes: int = 0


def upload_check_routes(releases: Releases, max_upload_bytes: int) -> APIRouter:
    router = APIRouter(prefix="/admin", tags=["admin"])

    @router.post("/upload-check")
    async def check_upload(request: Request) -> Response:
        """Gives `faults`: why an upload would be refused, for each field that is wrong. Changes nothing."""
        body = await read_body(request.receive, request.headers.get("content-length"), _JSON_LIMIT_BYTES)
        try:
            planned = msgspec.json.decode(str(body, "utf-8-sig"), type=PlannedUpload)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RequestError(f'{error}; send {{"name": "m", "options": {{"precision": "fp16"}}}}') from None
        faults = _option_faults(planned.options)
        try:
            await releases.check_may_add(planned.name)
        except (RequestError, ConflictError) as error:
            faults["name"] = str(error)
        if planned.size_bytes > max_upload_bytes:
            faults["model"] = (
                f"the files hold {format_size(planned.size_bytes)}, and this server takes at most "
                f"{format_size(max_upload_bytes)}; send less, or raise --max-upload-size"
            )
        return Document({"faults": faults})

    return router


def _option_faults(options: dict[str, str]) -> dict[str, str]:
    """Reads each option alone, since reading them together reports only the first fault."""
    faults = {}
    for name, text in options.items():
        value: Any = text.strip()
        if UploadFields.is_repeatable(name):
            value = list(filter(str.strip, text.splitlines()))
        try:
            UploadFields.parse({name: value})
        except OptionError as error:
            faults[name] = str(error)
    return faults
