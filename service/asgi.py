"""Reading a body and sending a response, for routes that speak ASGI directly."""

from collections.abc import Sequence

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from engines.sizes import format_size
from service.errors import Headers, TooLargeError

_JOIN_BELOW_BYTES = 64 << 10


def too_large(limit_bytes: int, flag: str | None) -> TooLargeError:
    fix = f"send less, or raise {flag}" if flag else "send less"
    return TooLargeError(f"the body is over the limit of {format_size(limit_bytes)}; {fix}")


async def read_chunks(
    receive: Receive, content_length: bytes | str | None, limit_bytes: int, flag: str | None = None
) -> list[bytes]:
    if content_length is not None and int(content_length) > limit_bytes:
        raise too_large(limit_bytes, flag)
    chunks, size = [], 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        if (size := size + len(chunks[-1])) > limit_bytes:
            raise too_large(limit_bytes, flag)
        if not message.get("more_body"):
            return chunks


async def respond(send: Send, status: int, headers: Headers, parts: Sequence[bytes | memoryview]) -> None:
    """Large parts go out as they are, with no copy to join them."""
    size = sum(map(len, parts))
    headers.append((b"content-length", b"%d" % size))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if size < _JOIN_BELOW_BYTES:
        parts = [b"".join(parts)]
    for part in parts[:-1]:
        await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body", "body": parts[-1]})
