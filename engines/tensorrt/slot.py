"""Everything that one batch needs on its way through the GPU: a stream, buffers, contexts and graphs."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack, suppress

import numpy as np

from engines.cuda.buffer import Buffer
from engines.cuda.device import Device, Event, Stream
from engines.datatypes import DataType, Tensors
from engines.errors import DeviceError, InputError
from engines.padding import BatchShapes
from engines.profiles import choose_profile, smallest_first
from engines.runner import Wanted
from engines.signature import Signature
from engines.tensorrt.context import BoundContext
from engines.tensorrt.engine import Engine
from engines.tensorrt.graph_cache import GraphCache, Launcher

logger = logging.getLogger("trtserve")

_SLOW_CONTEXT_S = 0.25
_PAUSE_FACTOR = 20
"""TensorRT-RTX may compile kernels for a new context. After a slow one, captures pause this many times as long."""


class Slot:
    """Made, used and closed with the device current."""

    def __init__(
        self, engine: Engine, device: Device, signature: Signature, turn: Event, graphs: GraphCache
    ) -> None:
        """All contexts share the engine's activation memory, so slots compute in turn, by the event `turn`."""
        self._engine, self._device, self._turn, self._graphs = engine, device, turn, graphs
        self._shape_inputs = [spec.name for spec in signature.inputs if spec.values is not None]
        self._profiles = smallest_first(engine.profiles())
        self._plain: dict[int, BoundContext] = {}
        """Each profile's context for launches without a CUDA graph, since switching a context's profile is slow."""
        self._key: Hashable = None
        self._downloads: dict[str, Buffer] = {}
        """The outputs that the last batch brought to the host. The others' pinned bytes are an earlier batch's."""
        self._moves = 0
        self._no_capture_until = 0.0
        self.capture_is_due = False
        """Set by `finish`. The owner may call `capture` when idle; otherwise the next `start` does."""
        self._owned = ExitStack()
        with self._owned:
            self._allocate(signature)
            self._owned = self._owned.pop_all()

    def start(self, parts: Sequence[Tensors], shapes: BatchShapes | None, wanted: Wanted) -> None:
        """Queues one batch. No CUDA graph holds a copy, so a shape's graph serves any `wanted` outputs."""
        if self.capture_is_due:
            self.capture()
        for name, buffer in self._inputs.items():
            buffer.fill([part[name] for part in parts], shapes[name] if shapes else None)
        self._update_key()
        if (launcher := self._graphs.get(self._key)) is None:
            plain = self._plain[self._profile_index()]
            launcher = Launcher(plain, plain.enqueue)
        launcher.bound.bind(self._key)
        self._downloads = self._outputs
        if wanted is not None:
            self._downloads = {name: buffer for name, buffer in self._outputs.items() if name in wanted}
        self._queue(self._inputs.values(), launcher.launch, self._downloads.values())

    def finish(self) -> Tensors:
        self._device.sleep_until(self._finished)
        if self._graphs.count(self._key) and not self._plain[self._profile_index()].has_sizes_from_data:
            self.capture_is_due = time.monotonic() >= self._no_capture_until
        return {name: buffer.read() for name, buffer in self._downloads.items()}

    def capture(self) -> None:
        """Keeps a CUDA graph for the shapes of the batch that has just finished."""
        self.capture_is_due = False
        try:
            self._graphs.add(self._key, self._capture)
        except (DeviceError, ImportError) as error:
            self._device.check()
            logger.warning("no CUDA graph could be captured, so this model launches plainly: %s", error)
            self._graphs.stop_adding()

    def time_layers(self, totals_ms: Counter[str]) -> None:
        for plain in self._plain.values():
            plain.time_layers(totals_ms)

    def close(self) -> None:
        self._owned.close()

    def _allocate(self, signature: Signature) -> None:
        self._stream: Stream = self._device.create_stream()
        self._owned.callback(self._device.destroy_stream, self._stream)
        self._finished: Event = self._device.create_event()
        self._owned.callback(self._device.destroy_event, self._finished)
        self._inputs = {spec.name: self._buffer(spec.name, spec.type) for spec in signature.inputs}
        self._outputs = {spec.name: self._buffer(spec.name, spec.type) for spec in signature.outputs}
        self._buffers = [*self._inputs.values(), *self._outputs.values()]
        self._owned.callback(self._close_contexts)
        self._owned.callback(self._graphs.clear)
        self._owned.callback(self._drain)
        for index in self._profiles:
            self._plain[index] = self._new_context(index)
        for spec in signature.inputs:
            shape = spec.shape_at("max")
            self._inputs[spec.name].resize(shape)
            if spec.values is not None:
                largest = np.array([value.max for value in spec.values], spec.type.dtype)
                self._inputs[spec.name].fill([largest.reshape(shape)])
        # Sizes the outputs. Where the largest inputs do not go together, outputs grow on first use.
        self._update_key()
        with suppress(InputError):
            self._plain[self._profile_index()].bind(self._key)

    def _buffer(self, name: str, datatype: DataType) -> Buffer:
        buffer = Buffer(self._device, datatype, self._engine.account, on_host=self._engine.is_on_host(name))
        self._owned.callback(buffer.free)
        return buffer

    def _new_context(self, profile_index: int) -> BoundContext:
        return BoundContext(self._engine, self._inputs, self._outputs, profile_index, self._stream)

    def _close_contexts(self) -> None:
        for plain in self._plain.values():
            plain.close()

    def _profile_index(self) -> int:
        """Returns the smallest profile that holds what is in the input buffers."""
        if len(self._profiles) == 1:
            return 0
        shapes = {name: buffer.shape for name, buffer in self._inputs.items()}
        values = {name: self._inputs[name].read().ravel().tolist() for name in self._shape_inputs}
        return choose_profile(self._profiles, shapes, values)

    def _update_key(self) -> None:
        """Identifies the buffers' shapes and addresses. Once a buffer grows, no earlier context or graph matches."""
        if (moves := sum(buffer.moves for buffer in self._buffers)) != self._moves:
            self._graphs.clear()
            self._moves = moves
        self._key = (
            moves,
            *[buffer.shape for buffer in self._inputs.values()],
            *[self._inputs[name].read().tobytes() for name in self._shape_inputs],
        )

    def _capture(self, owned: ExitStack) -> Launcher:
        """Sets the last batch's context aside, since a graph is valid only while its context stays as it is.

        TensorRT-RTX then captures and replays by itself. Any other graph is captured here, and checked by a replay.
        """
        started, index = time.monotonic(), self._profile_index()
        captured, self._plain[index] = self._plain[index], self._new_context(index)
        owned.callback(captured.close)
        if (elapsed_s := time.monotonic() - started) > _SLOW_CONTEXT_S:
            self._no_capture_until = started + _PAUSE_FACTOR * elapsed_s
        if self._engine.flavour.captures_graphs:
            return Launcher(captured, captured.enqueue)
        from engines.cuda.graphs import Graph

        graph = Graph(self._stream, lambda: captured.enqueue(self._stream))
        owned.callback(graph.destroy)
        try:
            self._check_replay(graph.launch)
        except BaseException:
            self._drain()
            raise
        return Launcher(captured, graph.launch)

    def _queue(
        self, uploads: Iterable[Buffer], launch: Callable[[Stream], None], downloads: Iterable[Buffer]
    ) -> None:
        try:
            for buffer in uploads:
                buffer.upload(self._stream)
            self._device.wait_for(self._turn, self._stream)
            launch(self._stream)
            self._device.record(self._turn, self._stream)
            for buffer in downloads:
                buffer.download(self._stream)
            self._device.record(self._finished, self._stream)
        except BaseException:
            self._drain()
            raise

    def _check_replay(self, launch: Callable[[Stream], None]) -> None:
        """Replays the last batch, whose inputs are still on the device, and expects the same outputs.

        Every output is compared, since a later batch may want any of them. The outputs are overwritten first,
        or a graph that wrote nothing would pass.
        """
        if left_on_device := [
            buffer for name, buffer in self._outputs.items() if name not in self._downloads
        ]:
            for buffer in left_on_device:
                buffer.download(self._stream)
            self._device.record(self._finished, self._stream)
            self._device.sleep_until(self._finished)
        expected = {name: buffer.read().tobytes() for name, buffer in self._outputs.items()}
        for buffer in self._outputs.values():
            buffer.invert()
        self._queue(self._outputs.values(), launch, self._outputs.values())
        self._device.sleep_until(self._finished)
        for name, buffer in self._outputs.items():
            if buffer.read().tobytes() != expected[name]:
                raise DeviceError(f"its replay and a plain launch gave different values for output {name!r}")

    def _drain(self) -> None:
        """Waits for queued work, so that its buffers can be reused or freed. A dead context has no work."""
        with suppress(DeviceError):
            self._device.record(self._finished, self._stream)
            self._device.sleep_until(self._finished)
        with suppress(DeviceError):  # Returns at once, unless one of those calls failed.
            self._device.synchronize(self._stream)
