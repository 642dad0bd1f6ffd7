"""The inference route. It is plain ASGI, since a framework's routing costs more than a small model's run."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from service.asgi import read_chunks, respond
from service.catalog import Catalog
from service.errors import EncodingError, RequestError
from service.protocol.codec import HEADER_LENGTH, Response, decode_request, encode_response
from service.serving.served_model import ServedModel
from service.settings import Settings

# Past these, JSON is read and written on another thread, so that the event loop keeps answering.
_LARGE_JSON_BYTES = 256 << 10
_LARGE_JSON_VALUES = 16 << 10
_ALIGNMENT = 16
_WATCH_AFTER_S = 0.02
_TIMING = b"queue;dur=%.3f, compute;dur=%.3f, batch;desc=%d"


class InferenceRoute:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog, self._settings = catalog, settings
        self._codec_threads = ThreadPoolExecutor(4, thread_name_prefix="codec")

    async def __call__(
        self, name: str, version: int | None, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> None:
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise EncodingError("compressed requests are not supported; send the body as it is")
        await self._catalog.find(name, version)  # Refuses before the body is read.
        limit = self._settings.max_body_size
        chunks = await read_chunks(receive, headers.get(b"content-length"), limit, "--max-body-size")
        body, json_length = _join(chunks, headers.get(HEADER_LENGTH))
        del chunks
        model = await self._catalog.find(name, version)
        model.users += 1
        try:
            response = await self._infer(model, body, json_length, receive)
        finally:
            model.users -= 1
        await respond(send, 200, *response)

    async def _infer(self, model: ServedModel, body: bytes, json_length: int, receive: Receive) -> Response:
        loop, signature = asyncio.get_running_loop(), model.signature
        if (len(body) if signature.takes_strings else json_length) < _LARGE_JSON_BYTES:
            decoded = decode_request(body, json_length, signature)
        else:
            decoded = await loop.run_in_executor(
                self._codec_threads, decode_request, body, json_length, signature
            )
        request = model.submit(decoded.inputs)
        if request.answered is not None:
            await _wait(request.answered, receive)
        outputs = request.take_outputs()
        arguments = (model.name, model.version, signature, decoded, outputs)
        if (
            sum([outputs[name].size for name, binary in decoded.outputs.items() if not binary])
            < _LARGE_JSON_VALUES
        ):
            headers, parts = encode_response(*arguments)
        else:
            headers, parts = await loop.run_in_executor(self._codec_threads, encode_response, *arguments)
        queue_s, compute_s = request.started_at - request.arrived_at, request.finished_at - request.started_at
        headers.append((b"server-timing", _TIMING % (queue_s * 1000, compute_s * 1000, request.batch_rows)))
        return headers, parts


async def _wait(answered: asyncio.Future[None], receive: Receive) -> None:
    """Gives up the request's place if its caller leaves. Watching takes a task, so only slow ones are."""
    watchers: list[asyncio.Future[object]] = []

    def watch() -> None:
        watchers.append(asyncio.ensure_future(receive()))
        watchers[0].add_done_callback(lambda _: answered.cancel())

    timer = answered.get_loop().call_later(_WATCH_AFTER_S, watch)
    try:
        await answered
    except asyncio.CancelledError:
        if watchers and watchers[0].done():
            raise ClientDisconnect from None
        raise
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()


def _join(chunks: list[bytes], header: bytes | None) -> tuple[bytes, int]:
    """The body, and where its JSON ends."""
    if header is None:
        body = b"".join(chunks)
        return body, len(body)
    size = sum(map(len, chunks))
    if not header.isdigit() or len(header) > 18 or not 0 < int(header) <= size:
        raise RequestError(
            f"Inference-Header-Content-Length must be the length of the JSON, from 1 to the body's {size} bytes"
        )
    # Spaces before the JSON put the tensors after it on a boundary, where they can be used in place.
    padding = b" " * (-int(header) % _ALIGNMENT)
    return b"".join([padding, *chunks]), len(padding) + int(header)
