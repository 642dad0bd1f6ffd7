"""Lets callers send a model of images the tensor that its original takes."""

from dataclasses import replace

from engines.task_spec import IS_UNSCALED
from engines.tasks.task import as_scaled
from service.inference.model import Done, Handle, ModelWrapper
from service.inference.request import InferRequest


class ScaledPixelsModel(ModelWrapper):
    """A Model without the input IS_UNSCALED. Only the image routes, which prepare pixels themselves, send that."""

    def submit(self, request: InferRequest, done: Done) -> Handle | None:
        if IS_UNSCALED not in request.inputs:
            request = replace(request, inputs=as_scaled(request.inputs))
        return self._inner.submit(request, done)
