"""Runs a TensorRT engine on a GPU."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from engines.cuda.adapters import shared_device
from engines.datatypes import Tensors
from engines.errors import DeviceError, PlanError
from engines.flavours import Flavour
from engines.runner import Runner
from engines.signature import Signature
from engines.tensorrt_engine import Engine
from engines.tensorrt_slot import Slot

logger = logging.getLogger("trtserve")


class TensorRTRunner(Runner):
    def __init__(self, flavour: Flavour, path: Path, signature: Signature, device_index: int) -> None:
        with ExitStack() as outer:
            self._device = outer.enter_context(shared_device(device_index))
            with self._device, ExitStack() as on_device:
                engine = Engine(flavour, path)
                on_device.callback(engine.close)
                _check_tensors(engine.signature(), signature)
                self._slot = Slot(engine, self._device, signature)
                on_device.callback(self._slot.close)
                self._on_device = on_device.pop_all()
            outer.callback(self._close_on_device)
            self._owned = outer.pop_all()

    def submit(self, parts: Sequence[Tensors]) -> None:
        with self._device:
            self._slot.start(parts)

    def collect(self) -> Tensors:
        with self._device:
            return self._slot.finish()

    def close(self) -> None:
        try:
            self._owned.close()
        except DeviceError as error:  # Every step was still tried. A dead context fails them all.
            logger.error("the GPU failed while a model was unloaded: %s", error)

    def _close_on_device(self) -> None:
        with self._device:
            self._on_device.close()


def _check_tensors(actual: Signature, expected: Signature) -> None:
    """Buffers are sized from the signature, so an engine that disagrees would read or write past them."""

    def tensors(signature: Signature) -> set[str]:
        return {f"input {spec.name} {spec.datatype}" for spec in signature.inputs} | {
            f"output {spec.name} {spec.datatype}" for spec in signature.outputs
        }

    if difference := tensors(actual) ^ tensors(expected):
        raise PlanError(f"the engine and its manifest disagree on {', '.join(sorted(difference))}")
