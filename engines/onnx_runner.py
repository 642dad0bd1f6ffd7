"""Runs an ONNX graph on the CPU with ONNX Runtime."""

import ctypes
import json
import os
import re
import tempfile
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from engines.cpu_threads import reserve_threads, usable_cores
from engines.datatypes import BY_DTYPE, BY_ONNX_CODE, Array, Tensors
from engines.errors import BackendError, DeviceError, HostError, InputError, RunStoppedError
from engines.host_memory import run_memory_error
from engines.onnx_arena import LOG_FATAL_ONLY, refused_bytes, shared_arena
from engines.runner import BlockingRunner, Interrupt, Wanted

_NOT_IN_NUMPY = re.compile(r"tensor\((?!(bool|string|double|float|float16|u?int(8|16|32|64))\))")
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ (?:[^()]*\([^()]*\)(?: const)? )?"
)
_OS_ERROR = re.compile(r"(?:system error number|SystemError :|errcode =|failed, error code:) (\d{1,3})\b")
_MISSING_FILE = re.compile(r"NO_SUCHFILE|External data path does not exist")


class OnnxRunner(BlockingRunner):
    """Runs one graph. Unlike other runners, its `run` may be called from several threads at once."""

    def __init__(
        self,
        graph: Path,
        *,
        optimize: bool = True,
        time_layers: bool = False,
        shapes_first: bool = False,
        weight_bytes: int | None = None,
    ) -> None:
        """Without `optimize`, every node runs as written and memory is returned after each run.

        With `shapes_first`, each Shape node runs as soon as it can, and so keeps no tensor in memory.
        Given `weight_bytes`, a small model gets fewer threads in a process that has many.
        """
        self._arena = shared_arena()
        with ExitStack() as owned:
            threads = usable_cores()
            if weight_bytes is not None:
                threads = owned.enter_context(reserve_threads(weight_bytes))
            options = _session_options(threads, optimize=optimize)
            if shapes_first:
                options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
            if time_layers:
                profile_home = owned.enter_context(tempfile.TemporaryDirectory())
                options.enable_profiling, options.profile_file_prefix = True, f"{profile_home}/profile"
            owned.callback(setattr, self, "_session", None)
            owned.callback(setattr, self, "_run_arrays", None)
            with self._arena.opening(options) if self._arena else nullcontext():
                self._session = _open_session(graph, options)
            # The public method repeats checks in Python that cost a third of a small model's run.
            self._run_arrays = getattr(self._session, "_sess", self._session).run
            self._owned = owned.pop_all()
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self.output_types: dict[str, str] = {output.name: output.type for output in outputs}
        self._output_names = list(self.output_types)
        self._plain_options = _run_options()
        """Shared by the runs that nobody interrupts. ONNX Runtime would make new ones for each."""
        self._native = not any(_NOT_IN_NUMPY.match(tensor.type) for tensor in (*inputs, *outputs))

    def run(self, inputs: Tensors, interrupt: Interrupt | None = None, wanted: Wanted = None) -> Tensors:
        names = self._output_names if wanted is None else [n for n in self._output_names if n in wanted]
        options = self._plain_options
        if interrupt is not None:
            options = _run_options()
            interrupt.when_set(partial(setattr, options, "terminate", True))
        held_before_bytes = None
        while True:
            try:
                if self._native:
                    arrays = self._run_arrays(names, inputs, options)
                else:
                    arrays = self._run_packed(names, inputs, options)
                return dict(zip(names, arrays))  # noqa: B905  (A keyword doubles zip's cost.)
            except Exception as error:  # ONNX Runtime's exceptions share no base class.
                if interrupt is not None and interrupt.is_set:
                    raise RunStoppedError("the run was stopped") from None
                if self._arena is None or (wanted_bytes := refused_bytes(error)) is None:
                    raise _run_error(error) from None
            held_bytes = self._arena.held_bytes()
            if wanted_bytes > self._arena.limit_bytes:
                raise run_memory_error(0)
            if held_before_bytes is not None:
                raise run_memory_error(max(held_before_bytes, held_bytes))
            # Blocks left by earlier runs may have been in the way. They are freed now, so run once more.
            held_before_bytes = held_bytes

    def layer_times_ms(self) -> dict[str, float]:
        totals = defaultdict[str, float](float)
        for event in json.loads(Path(self._session.end_profiling()).read_bytes()):
            if event["name"].endswith("_kernel_time"):
                totals[event["name"].removesuffix("_kernel_time")] += event["dur"] / 1000
        return dict(totals)

    def close(self) -> None:
        self._owned.close()

    def _run_packed(self, names: list[str], inputs: Tensors, options: Any) -> list[Array]:
        values = {name: _to_value(array) for name, array in inputs.items()}
        outputs = self._session.run_with_ort_values(names, values, options)
        return [_from_value(value) for value in outputs]


def _session_options(threads: int, *, optimize: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_FATAL_ONLY
    # The default is a thread for each core of the machine, whatever this process may use.
    options.intra_op_num_threads = threads
    # A spinning pool would take the cores from the event loop between batches.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The integer kernels round, and on some CPUs saturate, otherwise than a quantized graph says.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        # Buffers are reused by the names of their dimensions, which exporters give to sizes that differ.
        options.enable_mem_reuse = False
    return options


def _run_options() -> Any:
    options = onnxruntime.RunOptions()
    options.log_severity_level = LOG_FATAL_ONLY
    return options


def _open_session(graph: Path, options: Any) -> Any:
    try:
        return onnxruntime.InferenceSession(
            str(graph), options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:
        reason = _reason(error).replace(f"Load model from {graph} failed:", "")
        if code := _OS_ERROR.search(str(error)):
            raise HostError(f"ONNX Runtime cannot open {graph}: {os.strerror(int(code[1]))}") from None
        if _MISSING_FILE.search(str(error)):
            raise HostError(f"a file of the model was deleted while it loaded: {reason}") from None
        raise BackendError(f"ONNX Runtime cannot load the model: {reason}") from None


def _run_error(error: Exception) -> DeviceError | InputError:
    reason = _reason(error)
    if isinstance(error, MemoryError) or "Failed to allocate" in reason or "bad_alloc" in reason:
        return DeviceError(f"out of memory; send a smaller request ({reason})")
    return InputError(f"the model rejected these inputs: {reason}")


def _reason(error: Exception) -> str:
    """Returns ONNX Runtime's message without its status codes and C++ locations."""
    return " ".join(_NOISE.sub("", str(error)).split())[:600]


def _to_value(array: Array) -> Any:
    """Copies an array into ONNX Runtime as raw bytes, which works for types that NumPy lacks."""
    datatype = BY_DTYPE[array.dtype]
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), datatype.onnx_code)
    packed = datatype.pack(array)
    ctypes.memmove(value.data_ptr(), packed.ctypes.data, packed.size)
    return value


def _from_value(value: Any) -> Array:
    datatype = BY_ONNX_CODE[value.element_type()]
    if datatype.is_native:
        return np.array(value.numpy())
    raw = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
    return datatype.unpack(raw, tuple(value.shape()))
