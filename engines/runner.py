"""The interface to anything that executes a model."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from engines.cuda.budget import Account
from engines.datatypes import Tensors
from engines.padding import BatchShapes, join_padded, join_rows

DEFAULT_CUDA_GRAPHS = 64
GPU_SLOTS = 2
"""Two, so that one batch uploads while another computes."""

Wanted: TypeAlias = Collection[str] | None
"""The names of the outputs that a run returns, at least one. None stands for all of them."""


@dataclass(frozen=True)
class RunnerOptions:
    device_index: int = 0
    slots: int = 1
    cuda_graphs: int = DEFAULT_CUDA_GRAPHS
    """The maximum number of shapes for which each slot keeps a CUDA graph."""
    time_layers: bool = False
    account: Account | None = None
    """Charged for the device memory of every segment."""


class Interrupt:
    """Lets another thread end one run. ONNX Runtime stops before its next node; a GPU cannot be stopped."""

    __slots__ = ("_callbacks", "_lock", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], None]] = []

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            for callback in self._callbacks:
                callback()

    def when_set(self, callback: Callable[[], None]) -> None:
        """Calls back when the interrupt is set, or at once if it already is."""
        with self._lock:
            self._callbacks.append(callback)
            if self.is_set:
                callback()


class Runner(ABC):
    """Executes a model, for one thread at a time. Inputs must have passed the signature's check."""

    slots = 1
    """How many batches may be submitted before the first is collected."""
    warm_up_runs = 1
    """How many runs of a shape, in each slot, reach full speed. On a GPU the last replays a CUDA graph."""

    @abstractmethod
    def submit(
        self,
        parts: Sequence[Tensors],
        interrupt: Interrupt | None = None,
        shapes: BatchShapes | None = None,
        wanted: Wanted = None,
    ) -> None:
        """Starts one batch: the parts, joined on axis 0. If this raises, there is nothing to collect.

        With `shapes`, the batch is padded to those, and its outputs have the added rows and positions too.
        An output that is not `wanted` is neither copied to the host nor returned.
        Work on the CPU raises RunStoppedError once `interrupt` is set.
        """

    @abstractmethod
    def collect(self) -> Tensors:
        """Waits for the oldest batch. The arrays belong to the caller."""

    @abstractmethod
    def close(self) -> None:
        """Releases everything. May be called twice."""

    @abstractmethod
    def layer_times_ms(self) -> dict[str, float]:
        """Returns each layer's time over all runs, if opened with `time_layers`. Call this once, last."""

    def capture_graphs(self) -> None:  # noqa: B027
        """Captures the CUDA graphs that are due, which the next `submit` would otherwise wait for.

        A server calls this once it has answered the callers of the batch that it collected.
        """

    def run(self, inputs: Tensors, interrupt: Interrupt | None = None, wanted: Wanted = None) -> Tensors:
        self.submit([inputs], interrupt, wanted=wanted)
        return self.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BlockingRunner(Runner):
    """A runner that does its work on the caller's thread."""

    _outputs: Tensors

    @abstractmethod
    def run(self, inputs: Tensors, interrupt: Interrupt | None = None, wanted: Wanted = None) -> Tensors: ...

    def submit(
        self,
        parts: Sequence[Tensors],
        interrupt: Interrupt | None = None,
        shapes: BatchShapes | None = None,
        wanted: Wanted = None,
    ) -> None:
        if shapes is not None:
            inputs = {
                name: join_padded([part[name] for part in parts], np.empty(shapes[name], array.dtype))
                for name, array in parts[0].items()
            }
        elif len(parts) == 1:
            inputs = parts[0]
        else:
            inputs = join_rows(parts)
        self._outputs = self.run(inputs, interrupt, wanted)

    def collect(self) -> Tensors:
        outputs, self._outputs = self._outputs, {}
        return outputs
