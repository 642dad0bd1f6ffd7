"""The inference route. It uses no framework, since a framework's routing costs more than a small model's run."""

from collections.abc import Awaitable
from functools import partial
from weakref import WeakKeyDictionary

from starlette.types import Receive

from service.auth import Access
from service.handlers.infer import Inference
from service.http.body import Body, read_body, too_large
from service.http.codec.compression import Inflating
from service.http.codec.messages import Codec, Response
from service.http.cohorts import Schedule, run_alone
from service.http.exchange import Answered, CodecThreads, Exchange
from service.http.infer_head import InferenceHead
from service.inference.inflight import Share
from service.inference.leases import ServedVersion
from service.inference.model import Handle, outcome_of
from service.settings import Settings
from service.telemetry.logs import request_id

INFERENCE_ACCESS: Access = "api-key"


class InferenceRoute:
    """Every request goes through `admit` and then `submit`: from ASGI by `__call__`, or from its connection."""

    def __init__(self, inference: Inference, settings: Settings) -> None:
        self._inference = inference
        self._codecs = WeakKeyDictionary[ServedVersion, Codec]()
        self._threads = CodecThreads(settings.max_queue, inference.max_timeout_s)
        self._limit_bytes, self._limit_flag = min(
            (settings.max_body_size, "--max-body-size"), (settings.max_inflight_size, "--max-inflight-size")
        )

    def admit(self, head: InferenceHead, served: ServedVersion) -> Share:
        """Refuses what the head is enough to refuse, or returns the share that will count the body's bytes."""
        if head.body_bytes > self._limit_bytes:
            raise too_large(self._limit_bytes, self._limit_flag)
        model, tensor_bytes = served.model, 0
        if head.json_bytes is not None and not (head.is_compressed or model.signature.takes_strings):
            tensor_bytes = head.body_bytes - head.json_bytes
        model.check_room(tensor_bytes)
        return Share(self._inference.inflight, head.body_bytes)

    def submit(
        self,
        head: InferenceHead,
        served: ServedVersion,
        body: Body,
        began_at: float,
        log_id: bytes,
        schedule: Schedule,
        done: Answered,
    ) -> Handle | None:
        """Starts a request whose body has been read and whose version is leased. Its errors go to `done`.

        If `done` was called before this returned, there is no handle.
        """
        if (codec := self._codecs.get(served)) is None:
            codec = self._codecs[served] = Codec(*served.id, served.model.signature, served.labels)
        exchange = Exchange(
            self._inference, self._threads, codec, served, head, body, began_at, log_id, done, schedule
        )
        return None if exchange.is_over else exchange

    async def __call__(self, head: InferenceHead, receive: Receive, began_at: float) -> Response:
        """Answers one request from ASGI, loads its version if need be, and counts a failure against that."""
        leases = self._inference.leases
        served, share = leases.choose(head.name, head.version), None
        try:
            if served is None:
                with await leases.lease(head.name, head.version) as lease:
                    served = lease.version
            share = self.admit(head, served)
            body = await self._read(head, receive, share)
            # The lease begins only now, so that a slow sender does not hold up an unload.
            served = leases.confirm(served, head.version)
            with served.lease() if served else await leases.lease(head.name, head.version) as lease:
                served = lease.version
                submit = partial(self.submit, head, served, body, began_at, request_id.get(), run_alone)
                return await outcome_of(submit, receive)
        except Exception as error:
            self._inference.count_failure(served, error, began_at)
            raise
        finally:
            if share is not None:
                share.release()

    def _read(self, head: InferenceHead, receive: Receive, share: Share) -> Awaitable[Body]:
        limit, flag, length = self._limit_bytes, self._limit_flag, head.body_bytes
        if head.is_compressed:
            receive, length = Inflating(receive, self._threads.pool, limit, flag), 0
        return read_body(receive, length, limit, flag, head.padding, share.count)
