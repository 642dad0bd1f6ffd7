"""Lets callers send a model of images the tensor that its original takes."""

from dataclasses import replace

from engines.signature import Signature
from engines.task_spec import IS_UNSCALED
from engines.tasks.task import as_scaled
from service.inference.model import Done, Handle, Model
from service.inference.request import InferRequest


class ScaledPixelsModel:
    """A Model without the input IS_UNSCALED. Only the image routes, which prepare pixels themselves, send that."""

    def __init__(self, inner: Model, signature: Signature) -> None:
        self._inner, self.signature = inner, signature

    @property
    def waiting(self) -> int:
        return self._inner.waiting

    def check_room(self, size_bytes: int) -> None:
        self._inner.check_room(size_bytes)

    def submit(self, request: InferRequest, done: Done) -> Handle | None:
        if IS_UNSCALED not in request.inputs:
            request = replace(request, inputs=as_scaled(request.inputs))
        return self._inner.submit(request, done)

    def abandon(self, reason: str) -> None:
        self._inner.abandon(reason)
