"""The text and image routes. Like inference, those that run a model use no framework."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
import orjson
from fastapi import APIRouter, Response
from starlette.types import Receive

from service.auth import API_KEY, OPEN
from service.errors import NotFoundError, RequestError
from service.handlers.health import Health
from service.handlers.task_models import TaskModel, TaskModels
from service.handlers.tasks import TaskAnswer, Tasks
from service.http.body import Body, read_body, too_large
from service.http.codec import task_forms, task_requests
from service.http.codec.task_forms import Call, Form
from service.http.codec.task_requests import TextBody, read_form, read_json
from service.http.errors import Headers
from service.inference.inflight import Inflight, Share
from service.inference.model import until_caller_leaves
from service.settings import Settings

MAX_BODY_BYTES = 128 << 20

_LARGE_BODY_BYTES = 64 << 10
_LARGE_ANSWER_VALUES = 20_000
_TIMING = b"queue;dur=%.3f, compute;dur=%.3f, batch;desc=%d"


@dataclass(frozen=True)
class TaskPath:
    form: Form
    body: type[TextBody]
    summary: str
    takes_files: bool = False


_EMBEDDINGS = TaskPath(
    task_forms.openai_embeddings, task_requests.EmbeddingsBody, "Embed, as OpenAI does", takes_files=True
)
_RERANK = TaskPath(task_forms.cohere_rerank, task_requests.RerankBody, "Rerank, as Cohere does")
TASK_PATHS = {
    "/v1/embeddings": _EMBEDDINGS,
    "/embeddings": _EMBEDDINGS,
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/v1/classify": TaskPath(task_forms.classify, task_requests.ClassifyBody, "Classify", takes_files=True),
    "/embed": TaskPath(
        task_forms.tei_embed, task_requests.EmbedBody, "Embed, as text-embeddings-inference does"
    ),
    "/rerank": TaskPath(
        task_forms.tei_rerank, task_requests.RerankTextsBody, "Rerank, as text-embeddings-inference does"
    ),
}


def is_openai_path(path: str) -> bool:
    """Whether errors take OpenAI's form, since its client hides the text of any other."""
    return path in ("/v1/embeddings", "/embeddings", "/v1/models") or path.startswith("/v1/models/")


class TaskRoute:
    def __init__(self, tasks: Tasks, inflight: Inflight, settings: Settings) -> None:
        self._tasks, self._inflight = tasks, inflight
        self._limit_bytes, self._limit_flag = min(
            (MAX_BODY_BYTES, ""),
            (settings.max_body_size, "--max-body-size"),
            (settings.max_inflight_size, "--max-inflight-size"),
        )

    async def __call__(
        self, path: TaskPath, headers: Mapping[bytes, bytes], receive: Receive, began_at: float
    ) -> tuple[Headers, list[bytes | memoryview]]:
        length, content_type = int(headers.get(b"content-length", 0)), headers.get(b"content-type", b"")
        if length > self._limit_bytes:
            raise too_large(self._limit_bytes, self._limit_flag)
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise RequestError("this route takes no Content-Encoding; send the body uncompressed")
        share = Share(self._inflight, length)
        try:
            body = await read_body(receive, length, self._limit_bytes, self._limit_flag, count=share.count)
            if len(body) < _LARGE_BODY_BYTES:
                call = _read(path, body, content_type)
            else:
                call = await asyncio.to_thread(_read, path, body, content_type)
            del body

            async def encode(answer: TaskAnswer) -> tuple[Headers, list[bytes | memoryview]]:
                if answer.rows.size < _LARGE_ANSWER_VALUES:
                    return _headers(answer), [_write(call, answer)]
                written = await asyncio.to_thread(_write, call, answer)
                return _headers(answer), self._inflight.hold_answer([written])

            return await until_caller_leaves(self._tasks.answer(call.request, began_at, encode), receive)
        finally:
            share.release()


def task_routes(models: TaskModels, health: Health) -> APIRouter:
    router = APIRouter(tags=["text and images"])

    @router.get("/v1/models", openapi_extra=API_KEY)
    async def list_models() -> dict[str, Any]:
        """The models that take text or images, as OpenAI lists its own."""
        return {"object": "list", "data": list(map(_describe, models.all()))}

    @router.get("/v1/models/{name:path}", openapi_extra=API_KEY)
    async def get_model(name: str) -> dict[str, Any]:
        if (model := models.by_other_name(name)) is None:
            raise NotFoundError(
                f"no model of text or images is called {name[:140]!r}; GET /v1/models lists them"
            )
        return _describe(model)

    @router.head("/health", openapi_extra=OPEN, include_in_schema=False)
    @router.get("/health", openapi_extra=OPEN)
    async def ready() -> Response:
        """The same as /v2/health/ready, for the clients of text-embeddings-inference."""
        health.check_ready()
        return Response()

    return router


def _read(path: TaskPath, body: Body, content_type: bytes) -> Call:
    if not content_type.lower().startswith(b"multipart/form-data"):
        return path.form(read_json(bytes(body)), ())
    if not path.takes_files:
        raise RequestError("this route takes JSON; send pictures to /v1/embeddings or /v1/classify")
    return path.form(*read_form(bytes(body), content_type))


def _write(call: Call, answer: TaskAnswer) -> bytes:
    return orjson.dumps(call.document(answer), option=orjson.OPT_SERIALIZE_NUMPY)


def _headers(answer: TaskAnswer) -> Headers:
    result = answer.result
    queue_s, compute_s = result.started_at - result.arrived_at, result.finished_at - result.started_at
    return [
        (b"content-type", b"application/json"),
        (b"trtserve-model-version", b"%d" % answer.version.version),
        (b"server-timing", _TIMING % (queue_s * 1000, compute_s * 1000, result.batch_rows)),
        *([(b"trtserve-fallback", b"out-of-range")] if result.is_out_of_range else []),
    ]


def _describe(model: TaskModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": int(datetime.fromisoformat(model.created).timestamp()),
        "owned_by": (model.hub_id or "trtserve").partition("/")[0],
        "hub_id": model.hub_id,
        "task": msgspec.to_builtins(model.task),
    }
