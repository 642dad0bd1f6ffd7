"""Everything that one batch needs on its way through the GPU: an execution context and its buffers."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import numpy as np

from engines.cuda.buffer import Buffer
from engines.cuda.device import Device, Stream
from engines.datatypes import Shape, Tensors
from engines.errors import DeviceError, InputError
from engines.flavours import complaints
from engines.signature import Signature
from engines.tensorrt_engine import Engine, dims, reasons


@cache
def _allocator_type(base: Any) -> Any:
    class OutputAllocator(base):  # type: ignore[misc]
        """Gives room to an output whose size only the run can tell. TensorRT calls it during enqueue."""

        def __init__(self, buffer: Buffer) -> None:
            base.__init__(self)
            self.buffer = buffer
            self.shape: Shape | None = None
            self.failure: str | None = None

        def reallocate_output_async(self, name: str, old: int, size: int, alignment: int, stream: int) -> int:
            try:
                self.buffer.reserve(size)
            except DeviceError as error:  # TensorRT would swallow it.
                self.failure = str(error)
            return self.buffer.address

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return OutputAllocator


class Slot:
    """Made, used and closed with the device current."""

    def __init__(self, engine: Engine, device: Device, signature: Signature) -> None:
        self._engine = engine
        self._device = device
        self._signature = signature
        self._owned = ExitStack()
        self._context: Any = None
        self._allocators: dict[str, Any] = {}
        self._bound: object = None
        self._shape_inputs = [spec.name for spec in signature.inputs if spec.values is not None]
        try:
            self._allocate()
        except BaseException:
            self.close()
            raise

    def start(self, parts: Sequence[Tensors]) -> None:
        for name, buffer in self._inputs.items():
            buffer.fill([part[name] for part in parts])
        self._bind()
        try:
            for buffer in self._inputs.values():
                buffer.upload(self._stream)
            self._enqueue()
            for buffer in self._outputs.values():
                buffer.download(self._stream)
        except BaseException:
            self._settle()
            raise

    def finish(self) -> Tensors:
        self._device.synchronize(self._stream)
        return {name: buffer.read() for name, buffer in self._outputs.items()}

    def close(self) -> None:
        if self._context is not None:
            self._settle()
        self._context = None
        self._allocators.clear()
        self._owned.close()

    def _allocate(self) -> None:
        self._stream: Stream = self._device.create_stream()
        self._owned.callback(self._device.destroy_stream, self._stream)
        self._context = self._engine.create_context()
        self._inputs = {spec.name: self._buffer(spec.name, spec.type) for spec in self._signature.inputs}
        self._outputs = {spec.name: self._buffer(spec.name, spec.type) for spec in self._signature.outputs}
        for spec in self._signature.inputs:
            shape = spec.shape_at("max")
            self._inputs[spec.name].resize(shape)
            if spec.values is not None:
                largest = np.array([value.max for value in spec.values], spec.type.dtype)
                self._inputs[spec.name].fill([largest.reshape(shape)])
        # Sizes the outputs. Where the largest inputs do not go together, outputs grow on first use.
        with suppress(InputError):
            self._bind()

    def _buffer(self, name: str, datatype: Any) -> Buffer:
        buffer = Buffer(self._device, datatype, on_host=self._engine.is_on_host(name))
        self._owned.callback(buffer.free)
        return buffer

    def _bind(self) -> None:
        """Tells the context the inputs' shapes and addresses, and makes room for the outputs."""
        wanted = (
            [(buffer.shape, buffer.address) for buffer in self._inputs.values()],
            [self._inputs[name].read().tobytes() for name in self._shape_inputs],
        )
        if wanted == self._bound:
            return
        self._bound = None
        with complaints() as messages:
            for name, buffer in self._inputs.items():
                if not self._context.set_input_shape(name, buffer.shape):
                    raise InputError(f"TensorRT refused the shape of input {name!r}: {reasons(messages)}")
                self._set_address(name, buffer)
            try:
                unspecified = self._context.infer_shapes()
            except RuntimeError:
                raise InputError(f"the model rejected these input shapes: {reasons(messages)}") from None
        if unspecified:
            raise DeviceError(f"TensorRT still lacks the shapes of {unspecified}")
        for name, buffer in self._outputs.items():
            if name in self._allocators:
                continue
            shape = dims(self._context.get_tensor_shape(name))
            if -1 in shape:
                self._allocators[name] = _allocator_type(self._engine.trt.IOutputAllocator)(buffer)
                if not self._context.set_output_allocator(name, self._allocators[name]):
                    raise DeviceError(f"TensorRT refused an allocator for output {name!r}")
            else:
                buffer.resize(shape)
                self._set_address(name, buffer)
        self._bound = wanted

    def _set_address(self, name: str, buffer: Buffer) -> None:
        if not self._context.set_tensor_address(name, buffer.address):
            raise DeviceError(f"TensorRT refused the address of tensor {name!r}")

    def _enqueue(self) -> None:
        for allocator in self._allocators.values():
            allocator.shape = allocator.failure = None
        with complaints() as messages:
            queued = self._context.execute_async_v3(self._stream)
        for name, allocator in self._allocators.items():
            if allocator.failure:
                raise DeviceError(f"no room for output {name!r}: {allocator.failure}")
        if not queued:
            raise DeviceError(f"TensorRT could not run the batch: {reasons(messages)}")
        for name, allocator in self._allocators.items():
            if allocator.shape is None:
                raise DeviceError(f"TensorRT did not report the shape of output {name!r}")
            self._outputs[name].resize(allocator.shape)

    def _settle(self) -> None:
        """Lets queued work end before its buffers are reused or freed. A dead context has none."""
        with suppress(DeviceError):
            self._device.synchronize(self._stream)
