"""Embeds, reranks and classifies text and images, whichever route asked."""

import asyncio
import base64
import re
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import unquote_to_bytes
from weakref import WeakKeyDictionary

from engines.datatypes import Array
from engines.task_spec import TaskKind, TaskSpec
from engines.tasks.answers import check_dimensions, check_finite
from engines.tasks.task import Task
from engines.tasks.text import TextOptions, Texts
from service.errors import RequestError
from service.handlers.infer import Inference
from service.handlers.task_models import TaskModels
from service.inference.calls import failure_reason
from service.inference.leases import ServedVersion, VersionId
from service.inference.request import InferResult
from service.tasks.preparing import Preparer, Rows
from service.tasks.running import Pace, run_rows

T = TypeVar("T")

ROUTE_BY_KIND = {"embed": "/v1/embeddings", "rerank": "/v1/rerank", "classify": "/v1/classify"}
_MAY_BE_PICTURES = ("image", "application", "binary", "")
_DATA_URL = re.compile(r"\s{0,64}data:(?P<type>[^,;\s]{0,100})[^,]{0,200};base64,", re.IGNORECASE)


class TaskRequest(NamedTuple):
    kind: TaskKind
    model: str | None
    field: str
    """What the route calls the entries, for errors."""
    texts: Sequence[str] = ()
    """Sentences, documents, or the `data:` URLs of pictures."""
    files: Sequence[bytes] = ()
    query: str | None = None
    options: TextOptions = TextOptions()
    dimensions: int | None = None
    modality: Literal["text", "image"] | None = None
    """What the caller says that the entries are."""

    def first_picture(self) -> int | None:
        """Returns the index of the first entry that is a picture, or may be one."""
        if self.files or self.modality == "image":
            return 0
        for index, text in enumerate(self.texts):
            if (url := _DATA_URL.match(text)) and url["type"].lower().partition("/")[0] in _MAY_BE_PICTURES:
                return index
        return None


class TaskAnswer(NamedTuple):
    version: VersionId
    task: TaskSpec
    rows: Array
    """An embedding or the logits for each entry."""
    labels: Sequence[str]
    tokens: int
    """0 for images."""
    result: InferResult


class Tasks:
    def __init__(self, inference: Inference, models: TaskModels) -> None:
        self._inference, self.models = inference, models
        self._preparer = Preparer()
        self._paces = WeakKeyDictionary[ServedVersion, Pace]()

    async def answer(
        self, request: TaskRequest, began_at: float, encode: Callable[[TaskAnswer], Awaitable[T]]
    ) -> T:
        """Runs a request on one version, and counts it there once `encode` has written its answer."""
        takes = "text" if request.first_picture() is None else "image"
        name, number = await self.models.resolve(request.model, request.kind, takes)
        chosen = self._inference.leases.choose(name, number)
        with chosen.lease() if chosen else await self._inference.leases.lease(name, number) as lease:
            served = lease.version
            try:
                answer = await self._run(served, request)
                encoded = await encode(answer)
            except Exception as error:
                served.counts.failed(failure_reason(error), perf_counter() - began_at)
                raise
            except asyncio.CancelledError:
                served.counts.failed("CANCELED", perf_counter() - began_at)
                raise
            self._inference.count_success(served, answer.result, began_at)
        return encoded

    async def _run(self, served: ServedVersion, request: TaskRequest) -> TaskAnswer:
        task, model = _task_for(served, request.kind), served.model
        output = task.spec.output
        if (width := model.signature.output_by_name[output].shape[-1]) > 0:
            check_dimensions(request.dimensions, width)
        model.check_room(0)
        rows = await self._prepare(served, task, request)
        if (pace := self._paces.get(served)) is None:
            pace = self._paces[served] = Pace()
        empty = self._inference.request({}, (output,), None, perf_counter(), self._inference.max_timeout_s)
        result = await run_rows(model, pace, rows, empty)
        check_finite(result.outputs[output], request.field)
        tokens = sum(rows.lengths) if task.encoder else 0
        return TaskAnswer(
            served.id, task.spec, result.outputs[output], served.labels.get(output, ()), tokens, result
        )

    async def _prepare(self, served: ServedVersion, task: Task, request: TaskRequest) -> Rows:
        name = served.id.name
        if task.encoder is not None:
            if (index := request.first_picture()) is not None:
                raise RequestError(
                    f"model {name!r} takes text, and {request.field}[{index}] is a picture; send text"
                )
            texts = Texts(task.encoder, request.texts, request.field, request.options, request.query)
            return await self._preparer.texts(texts, served.model.signature)
        assert task.spec.image is not None
        if request.modality == "text":
            raise RequestError(
                f"model {name!r} takes pictures, and `modality` says text; name a model of text"
            )
        if request.options.prompt or request.options.prompt_name:
            raise RequestError(f"model {name!r} takes pictures, which have no prompt; leave it out")
        files = request.files or await asyncio.to_thread(_files_of, request.texts, request.field)
        return await self._preparer.images(task.spec.image, files, request.field)


def _task_for(served: ServedVersion, kind: TaskKind) -> Task:
    name = served.id.name
    if (task := served.task) is None:
        raise RequestError(
            f"model {name!r} takes only tensors, at /v2/models/{name}/infer; to send it text or images, serve it "
            "from its folder or repository, which has its config.json and its tokenizer or image processor"
        )
    if task.spec.kind != kind:
        raise RequestError(
            f"model {name!r} is served to {task.spec.kind}, at {ROUTE_BY_KIND[task.spec.kind]}; call that route, or "
            f"serve the model with task={kind}"
        )
    return task


def _files_of(urls: Sequence[str], field: str) -> list[bytes]:
    from engines.tasks.images import check_count

    check_count(len(urls), field)
    files = []
    for index, url in enumerate(urls):
        if (head := _DATA_URL.match(url)) is None:
            raise RequestError(
                f"{field}[{index}] is not a picture as a `data:` URL, like data:image/jpeg;base64,/9j/4AAQ. The "
                "server fetches no URL and reads no path; send the picture so, or as a multipart `image` file"
            )
        try:
            encoded = b"".join(unquote_to_bytes(url[head.end() :]).split()).rstrip(b"=")
            files.append(base64.b64decode(encoded + b"=" * (-len(encoded) % 4), b"-_", validate=True))
        except ValueError as error:
            raise RequestError(f"{field}[{index}] is not base64 ({error}); encode the file again") from None
    return files
