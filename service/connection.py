"""uvicorn's HTTP connection, with fewer sends. One send costs more than a small model's run."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HELD_BYTES = 32 << 10


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        self._corked = _Corked(transport)
        super().connection_made(self._corked)  # type: ignore[arg-type]

    def on_response_complete(self) -> None:
        # With other requests in hand, all their responses go out together, and wake a proxy or client once.
        if len(self.tasks) > 1:
            self.loop.call_soon(self._corked.flush)
        else:
            self._corked.flush()
        super().on_response_complete()


class _Corked:
    """Holds a small successful response, from its head until it is complete."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if (self._held or data[:13] == b"HTTP/1.1 200 ") and len(self._held) + len(data) < _HELD_BYTES:
            self._held += data
        else:
            self.flush()
            self._transport.write(data)

    def flush(self) -> None:
        if self._held and not self.is_closing():
            self._transport.write(self._held)
        self._held = b""

    def close(self) -> None:
        self.flush()
        self._transport.close()
