"""Serves the OpenAPI document, with what FastAPI cannot see: tokens, streamed bodies and inference."""

from functools import cache
from typing import Any, Literal, get_args, get_origin

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse

from service.auth import OPEN, Access, declared_access
from service.http.codec.envelope import InferenceRequest
from service.http.infer_head import INFERENCE_PATHS
from service.http.prefix import public_path
from service.http.routes.admin import Serving
from service.http.routes.infer import INFERENCE_ACCESS
from service.http.routes.repository import IndexBody
from service.http.routes.tasks import TASK_PATHS, TaskPath, is_openai_path
from service.http.routes.upload_check import PlannedUpload
from service.settings import Settings
from service.version_options import UploadFields

_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_OPENAI_ERROR = _ERROR | {
    "properties": {"error": {"type": "object", "properties": {"message": {"type": "string"}}}}
}
_FILE = {"type": "string", "format": "binary"}
_TOKENS = {
    "adminToken": {"type": "http", "scheme": "bearer", "description": "The admin token"},
    "apiKey": {"type": "http", "scheme": "bearer", "description": "The key given as `--api-key`"},
}
_LOAD = {
    "type": "object",
    "properties": {
        "parameters": {
            "description": "`config`, a model config as JSON, and files in base64, as in `file:1/model.onnx`",
            "type": "object",
            "properties": {"config": {"type": "string"}},
            "additionalProperties": {"type": "string", "format": "byte"},
        }
    },
}


def openapi_routes(api: FastAPI, settings: Settings) -> APIRouter:
    """Stands in for FastAPI's own `/openapi.json` and `/docs`, which cannot declare their access."""
    router = APIRouter(include_in_schema=False)

    @cache
    def described() -> dict[str, Any]:
        return _describe(api, has_api_key=settings.api_key is not None)

    @router.api_route("/openapi.json", methods=["GET", "HEAD"], openapi_extra=OPEN)
    async def document(request: Request) -> Response:
        base = public_path(request.scope, "")
        servers = {"servers": [{"url": base}]} if base else {}
        return JSONResponse(described() | servers)

    @router.api_route("/docs", methods=["GET", "HEAD"], openapi_extra=OPEN)
    async def page(request: Request) -> Response:
        url = public_path(request.scope, "/openapi.json")
        return get_swagger_ui_html(openapi_url=url, title=f"{api.title} - Swagger UI")

    return router


def _describe(api: FastAPI, *, has_api_key: bool) -> dict[str, Any]:
    document = get_openapi(title=api.title, version=api.version, routes=api.routes)
    (inference, serving, index, planned), schemas = msgspec.json.schema_components(
        [InferenceRequest, Serving, IndexBody, PlannedUpload], ref_template="#/components/schemas/{name}"
    )
    document["components"] = {"schemas": schemas, "securitySchemes": _TOKENS}
    paths = document["paths"]
    for operations in paths.values():
        for operation in operations.values():
            operation["security"] = _security(declared_access(operation), has_api_key)
    for path in INFERENCE_PATHS:
        operation = {
            "tags": ["inference"],
            "summary": "Infer",
            "parameters": paths[path.removesuffix("/infer")]["get"]["parameters"],
            "requestBody": _body("application/json", inference),
            "responses": {"200": {"description": "The outputs"}},
            "security": _security(INFERENCE_ACCESS, has_api_key),
        }
        paths[path] = {"post": operation}
    paths |= {path: {"post": _task_operation(each, has_api_key)} for path, each in TASK_PATHS.items()}
    paths["/admin/models/{name}"]["post"]["requestBody"] = _body("multipart/form-data", _upload_schema())
    paths["/admin/models/{name}/serving"]["put"]["requestBody"] = _body("application/json", serving)
    paths["/admin/upload-check"]["post"]["requestBody"] = _body("application/json", planned)
    for path, schema in (("index", index), ("models/{name}/load", _LOAD)):
        paths[f"/v2/repository/{path}"]["post"]["requestBody"] = _content("application/json", schema)
    for path, operations in paths.items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {
                "description": "An error",
                **_content("application/json", _OPENAI_ERROR if is_openai_path(path) else _ERROR),
            }
    return document


def _task_operation(path: TaskPath, has_api_key: bool) -> dict[str, Any]:
    schema = msgspec.json.schema(path.body)["$defs"][path.body.__name__]
    body = _body("application/json", schema)
    if path.takes_files:
        fields = {"model": {"type": "string"}, "image": {"type": "array", "items": _FILE}}
        form = {"type": "object", "required": ["image"], "properties": fields}
        body["content"]["multipart/form-data"] = {"schema": form}
    return {
        "tags": ["text and images"],
        "summary": path.summary,
        "requestBody": body,
        "responses": {"200": {"description": "The answer"}},
        "security": _security(INFERENCE_ACCESS, has_api_key),
    }


def _security(access: Access, has_api_key: bool) -> list[dict[str, list[str]]]:
    """Lists the tokens that an operation accepts. An empty list means that it needs none."""
    if access == "admin":
        return [{"adminToken": []}]
    if access == "api-key" and has_api_key:
        return [{"apiKey": []}, {"adminToken": []}]
    return []


def _upload_schema() -> dict[str, Any]:
    options = {name: _option_schema(name) for name in UploadFields.model_fields}
    files = {"model": {"type": "array", "items": _FILE}, "samples": _FILE}
    return {"type": "object", "required": ["model"], "properties": options | files}


def _option_schema(name: str) -> dict[str, Any]:
    """Choices are examples, not an enum, since other spellings are read too."""
    field = UploadFields.model_fields[name]
    schema: dict[str, Any] = {"description": field.description, "type": "string"}
    if UploadFields.is_repeatable(name):
        return schema | {"type": "array", "items": {"type": "string"}}
    default = {} if field.default is None else {"default": str(field.default).lower()}
    if UploadFields.is_flag(name):
        return schema | {"examples": ["true", "false"]} | default
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal:
            return schema | {"examples": list(get_args(annotation))} | default
    return schema | default


def _content(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {media_type: {"schema": schema}}}


def _body(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"required": True, **_content(media_type, schema)}
