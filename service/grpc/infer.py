"""Takes an inference request from its message to its encoded answer, for a single call or for a stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import TypeVar
from weakref import WeakKeyDictionary

from engines.datatypes import Tensors
from service.errors import CallerLeftError, TooLargeError
from service.grpc.calls import Call
from service.grpc.codec import Codec, Parts
from service.grpc.request import ParsedRequest, SplitRequest, Splitter
from service.grpc.wire import MAX_MESSAGE_BYTES
from service.handlers.infer import Inference
from service.inference.inflight import Share
from service.inference.leases import ServedVersion
from service.inference.model import infer

T = TypeVar("T")

FALLBACK = {"trtserve-fallback": "out-of-range"}

# Past these, values that are handled one by one go to another thread, so that the event loop keeps answering.
_LARGE_REQUEST_BYTES = 256 << 10
_LARGE_ANSWER_VALUES = 2048
_LARGE_ANSWER_BYTES = 64 << 10
_MAX_ANSWER_BYTES = MAX_MESSAGE_BYTES - 1024
"""Leaves room for what a stream puts around an answer."""
_THREADS = 4


@dataclass(slots=True)
class Answer:
    parts: Parts
    """Those of a large answer count against --max-inflight-size for as long as they are kept."""
    size_bytes: int
    is_out_of_range: bool

    @property
    def is_large(self) -> bool:
        return self.size_bytes > _LARGE_ANSWER_BYTES


class InferenceMethod:
    def __init__(self, inference: Inference) -> None:
        self._inference, self.split = inference, Splitter().split
        self._codecs = WeakKeyDictionary[ServedVersion, Codec]()
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grpc-codec")

    async def __call__(self, call: Call) -> bytes:
        """ModelInfer."""
        request = self.split(await call.only_message())
        call.model = request.name
        answer = await self.answer(request, call.began_at)
        if answer.is_out_of_range:
            call.trailers |= FALLBACK
        if answer.is_large:
            call.context.add_done_callback(lambda _: answer.parts.clear())
        return b"".join(answer.parts)

    async def answer(self, request: SplitRequest, began_at: float) -> Answer:
        """Loads the request's version if need be, and counts the outcome against it."""
        leases, name, number = self._inference.leases, request.name, request.number()
        share, served = Share(self._inference.inflight, 0), leases.choose(name, number)
        try:
            share.count(request.size_bytes)
            with served.lease() if served else await leases.lease(name, number) as lease:
                served = lease.version
                return await self._run(served, request, began_at)
        except asyncio.CancelledError:
            self._inference.count_failure(served, CallerLeftError("the call was cancelled"), began_at)
            raise
        except Exception as error:
            self._inference.count_failure(served, error, began_at)
            raise
        finally:
            share.release()

    async def _run(self, served: ServedVersion, request: SplitRequest, began_at: float) -> Answer:
        read_at, model = perf_counter(), served.model
        if (codec := self._codecs.get(served)) is None:
            codec = self._codecs[served] = Codec(*served.id, model.signature, served.labels)
        if request.size_bytes < _LARGE_REQUEST_BYTES or (
            request.is_raw and not model.signature.takes_strings
        ):
            parsed, inputs = codec.decode(request)
        else:
            model.check_room(0)
            parsed, inputs = await self._on_thread(codec.decode, request)
        result = await infer(
            model,
            self._inference.request(
                inputs, parsed.outputs, request.id or None, read_at, parsed.timeout_s, parsed.parameters
            ),
        )
        if _is_quick_to_encode(parsed, result.outputs):
            parts = codec.encode(parsed, request.id, result)
        else:
            parts = await self._on_thread(codec.encode, parsed, request.id, result)
        if (size_bytes := sum(map(len, parts))) > _LARGE_ANSWER_BYTES:
            if size_bytes > _MAX_ANSWER_BYTES:
                raise TooLargeError(
                    "the answer is past gRPC's 2 GiB; ask for fewer rows or outputs, or use HTTP"
                )
            parts = self._inference.inflight.hold_answer(parts)
        self._inference.count_success(served, result, began_at)
        return Answer(parts, size_bytes, result.is_out_of_range)

    async def _on_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


def _is_quick_to_encode(parsed: ParsedRequest, outputs: Tensors) -> bool:
    values = 0
    for name, classes in parsed.outputs.items():
        if (array := outputs.get(name)) is not None and (classes or array.dtype.hasobject):
            values += array.size
    return values < _LARGE_ANSWER_VALUES
