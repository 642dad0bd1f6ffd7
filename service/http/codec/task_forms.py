"""Each form of a text or image route: the request that a body makes, and the document that answers it."""

import base64
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from engines.datatypes import Array
from engines.tasks.answers import best_first, normalized, scores_of, shortened, top_labels
from service.errors import RequestError
from service.handlers.tasks import TaskAnswer, TaskRequest
from service.http.codec.task_requests import (
    ClassifyBody,
    EmbedBody,
    EmbeddingsBody,
    RerankBody,
    RerankTextsBody,
    as_body,
    texts_of,
)


class Call(NamedTuple):
    request: TaskRequest
    document: Callable[[TaskAnswer], Any]
    """Returns what is sent as JSON. It may hold NumPy arrays."""


Form: TypeAlias = Callable[[dict[str, Any], Sequence[bytes]], Call]
"""Takes a body's fields and its `image` files."""


def openai_embeddings(fields: dict[str, Any], files: Sequence[bytes]) -> Call:
    body = as_body(fields, EmbeddingsBody)

    def document(answer: TaskAnswer) -> Any:
        rows = _embeddings(answer, body.dimensions)
        as_base64 = body.encoding_format == "base64"
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(row.data).decode() if as_base64 else row,
            }
            for index, row in enumerate(rows)
        ]
        return {"object": "list", "data": data, "model": answer.version.name, "usage": _usage(answer)}

    texts, field = texts_of(body.input, "input"), "image" if files else "input"
    request = TaskRequest(
        "embed", body.model, field, texts, files, None, body.text_options(), body.dimensions
    )
    return Call(request._replace(modality=body.modality), document)


def tei_embed(fields: dict[str, Any], files: Sequence[bytes]) -> Call:
    body = as_body(fields, EmbedBody)

    def document(answer: TaskAnswer) -> Any:
        if body.normalize is False and answer.task.is_normalized:
            raise RequestError(
                "the model's engine normalizes its embeddings; leave `normalize` out, or serve the model with "
                "normalize=false"
            )
        rows = _embeddings(answer, body.dimensions)
        return normalized(rows) if body.normalize and not answer.task.is_normalized else rows

    texts = texts_of(body.inputs, "inputs")
    return Call(
        TaskRequest("embed", body.model, "inputs", texts, (), None, body.text_options(), body.dimensions),
        document,
    )


def cohere_rerank(fields: dict[str, Any], files: Sequence[bytes]) -> Call:
    body = as_body(fields, RerankBody)
    texts = texts_of(body.documents, "documents", takes_objects=True)

    def document(answer: TaskAnswer) -> Any:
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index, score in _ranked(answer, body.top_n, is_raw=body.raw_scores)
        ]
        meta = {"tokens": {"input_tokens": answer.tokens}}
        return {"id": str(uuid.uuid4()), "model": answer.version.name, "results": results, "meta": meta}

    options = body.text_options(body.max_tokens_per_doc)
    return Call(TaskRequest("rerank", body.model, "documents", texts, (), body.query, options), document)


def tei_rerank(fields: dict[str, Any], files: Sequence[bytes]) -> Call:
    """Infinity's clients send Cohere's form to the same path."""
    if "documents" in fields:
        return cohere_rerank(fields, files)
    body = as_body(fields, RerankTextsBody)
    texts = texts_of(body.texts, "texts")

    def document(answer: TaskAnswer) -> Any:
        return [
            {"index": index, "score": score} | ({"text": texts[index]} if body.return_text else {})
            for index, score in _ranked(answer, body.top_n, is_raw=body.raw_scores)
        ]

    return Call(
        TaskRequest("rerank", body.model, "texts", texts, (), body.query, body.text_options()), document
    )


def classify(fields: dict[str, Any], files: Sequence[bytes]) -> Call:
    body = as_body(fields, ClassifyBody)

    def document(answer: TaskAnswer) -> Any:
        best = top_labels(
            answer.rows, "none" if body.raw_scores else answer.task.scoring, answer.labels, body.top_n
        )
        data = [{"index": index, "labels": labels} for index, labels in enumerate(best)]
        return {"data": data, "model": answer.version.name, "usage": _usage(answer)}

    texts, field = texts_of(body.input, "input"), "image" if files else "input"
    return Call(TaskRequest("classify", body.model, field, texts, files, None, body.text_options()), document)


def _embeddings(answer: TaskAnswer, dimensions: int | None) -> Array:
    rows = shortened(answer.rows, dimensions, is_normalized=answer.task.is_normalized)
    return np.ascontiguousarray(rows, "<f4")


def _ranked(answer: TaskAnswer, top_n: int | None, *, is_raw: bool) -> list[tuple[int, float]]:
    logits = answer.rows[:, 0]
    scores = scores_of(logits, "none" if is_raw else answer.task.scoring)
    return [(index, float(scores[index])) for index in best_first(logits, top_n)]


def _usage(answer: TaskAnswer) -> dict[str, int]:
    return {"prompt_tokens": answer.tokens, "total_tokens": answer.tokens}
