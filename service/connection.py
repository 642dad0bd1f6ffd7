"""uvicorn's HTTP connection, with a response's head and body sent in one packet instead of two."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_JOINED_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        self._corked = _Corked(transport)
        super().connection_made(self._corked)  # type: ignore[arg-type]

    def on_response_complete(self) -> None:
        self._corked.flush()
        super().on_response_complete()


class _Corked:
    """Holds a successful response's head until its body comes. A send costs more than a small model's run."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head and len(data) < _JOINED_BYTES:
            data, self._head = self._head + data, b""
        elif self._head:
            self.flush()
        elif data[:13] == b"HTTP/1.1 200 ":
            self._head = bytes(data)
            return
        self._transport.write(data)

    def flush(self) -> None:
        if self._head:
            self._transport.write(self._head)
            self._head = b""

    def close(self) -> None:
        self.flush()
        self._transport.close()
