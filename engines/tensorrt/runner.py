"""Runs a TensorRT engine on a GPU."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from engines.cuda.adapters import shared_device
from engines.datatypes import Tensors
from engines.errors import DeviceError, PlanError
from engines.padding import BatchShapes
from engines.runner import Interrupt, Runner, RunnerOptions, Wanted
from engines.signature import Signature
from engines.tensorrt.engine import Engine
from engines.tensorrt.graph_cache import GraphCache
from engines.tensorrt.graph_policy import RUNS_BEFORE_CAPTURE
from engines.tensorrt.library import Flavour
from engines.tensorrt.slot import Slot

logger = logging.getLogger("trtserve")

_GRAPH_BYTES_PER_NODE = 8 << 10
"""Neither CUDA nor TensorRT says what a graph holds. Older drivers take 64 KiB for each kernel, which fuses nodes."""


class TensorRTRunner(Runner):
    warm_up_runs = RUNS_BEFORE_CAPTURE + 1

    def __init__(
        self, flavour: Flavour, path: Path, signature: Signature, options: RunnerOptions, nodes: int = 0
    ) -> None:
        """`nodes` is the size of the ONNX graph that the engine was built from, where that is known."""
        self.slots, self._nodes = options.slots, nodes
        self._idle, self._busy = deque[Slot](), deque[Slot]()
        self._layer_ms = Counter[str]()
        self._device = shared_device(options.device_index)
        with self._device, ExitStack() as owned:
            self._load(flavour, path, signature, options, owned)
            self._owned = owned.pop_all()

    def submit(
        self,
        parts: Sequence[Tensors],
        interrupt: Interrupt | None = None,
        shapes: BatchShapes | None = None,
        wanted: Wanted = None,
    ) -> None:
        with self._device:
            self._idle[0].start(parts, shapes, wanted)
        self._busy.append(self._idle.popleft())

    def collect(self) -> Tensors:
        # The slot used last is used next, so that a lone caller keeps to warm memory.
        self._idle.appendleft(slot := self._busy.popleft())
        with self._device:
            return slot.finish()

    def capture_graphs(self) -> None:
        for slot in self._idle:
            if slot.capture_is_due:
                with self._device:
                    slot.capture()

    def layer_times_ms(self) -> dict[str, float]:
        return dict(self._layer_ms)

    def close(self) -> None:
        try:
            with self._device:
                self._owned.close()
        except DeviceError as error:  # Every step was still tried. A dead context fails them all.
            logger.error("the GPU failed while a model was unloaded: %s", error)

    def _load(
        self, flavour: Flavour, path: Path, signature: Signature, options: RunnerOptions, owned: ExitStack
    ) -> None:
        max_graphs = 0 if options.time_layers else options.cuda_graphs
        engine = Engine(flavour, path, options.account)
        owned.callback(engine.close)
        _check_tensors(engine.signature(), signature)
        engine.prepare(self._device, options.device_index, cuda_graphs=max_graphs > 0)
        turn = self._device.create_event()
        owned.callback(self._device.destroy_event, turn)
        graph_bytes = _GRAPH_BYTES_PER_NODE * max(self._nodes, engine.layers)
        for _ in range(self.slots):
            graphs = GraphCache(
                max_graphs if _keeps_graphs(engine, signature) else 0, options.account, graph_bytes
            )
            slot = Slot(engine, self._device, signature, turn, graphs)
            owned.callback(slot.close)
            self._idle.append(slot)
            if options.time_layers:
                slot.time_layers(self._layer_ms)
        # Save now in case the process is killed, and at the end for the kernels that real shapes needed.
        engine.save_kernels()
        owned.callback(engine.save_kernels)


def _keeps_graphs(engine: Engine, signature: Signature) -> bool:
    if engine.flavour.captures_graphs:  # With one shape, a slot's one context already replays.
        return any(-1 in spec.shape or spec.values for spec in signature.inputs)
    # The host reads and writes its own tensors at enqueue, which a replay would skip.
    return not any(engine.is_on_host(spec.name) for spec in signature.tensors)


def _check_tensors(actual: Signature, expected: Signature) -> None:
    """Refuses an engine that disagrees with the signature, since it would read or write past the buffers."""

    def tensors(signature: Signature) -> set[str]:
        return {f"input {spec.name} {spec.datatype}" for spec in signature.inputs} | {
            f"output {spec.name} {spec.datatype}" for spec in signature.outputs
        }

    if difference := tensors(actual) ^ tensors(expected):
        raise PlanError(f"the engine and its manifest disagree on {', '.join(sorted(difference))}")
