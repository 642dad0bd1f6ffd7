"""What to build for, and what runs it, given the back end that was asked for and the host's GPUs."""

import hashlib
import importlib.util
import logging
import platform
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

from converters.errors import ConversionError
from converters.process import Monitor, run_isolated
from engines.cache import EngineCache
from engines.cuda.adapters import adapter_name
from engines.cuda.discovery import Gpu, find_gpus
from engines.errors import BackendError, HostError, TrtserveError
from engines.plan import RunsOn
from engines.tensorrt.library import FLAVOURS, PORTABLE_CAPABILITIES, TENSORRT_RTX, Flavour
from engines.tensorrt.plugins import PluginLibrary, load_plugins, parser_environment

logger = logging.getLogger("trtserve")

Backend: TypeAlias = Literal["auto", "tensorrt", "tensorrt-rtx", "onnxruntime"]

_SELF_TEST_TIMEOUT_S = 300
_FIRST_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class Target:
    flavour: Flavour | None
    """None builds no TensorRT engine."""
    runs_on: RunsOn
    gpu: Gpu | None = None
    architecture: str = "portable"
    plugins: tuple[PluginLibrary, ...] = ()

    @property
    def builder(self) -> str:
        if self.flavour is None:
            import onnxruntime  # Asked itself, since onnxruntime-gpu and other distributions provide it too.

            return f"onnxruntime {onnxruntime.__version__}"
        return f"{self.flavour.name} {self.flavour.version()}"

    @property
    def is_portable(self) -> bool:
        return self.flavour == TENSORRT_RTX and self.architecture == "portable"

    @property
    def hardware(self) -> str:
        """The hardware that the plan is tied to."""
        if self.flavour is None:
            return "cpu"
        return self.gpu.kind if self.gpu and self.architecture == "current" else self.architecture

    def key_parts(self) -> dict[str, str]:
        system = f"{platform.system()} {platform.machine()}"
        parts = {"builder": self.builder, "target": self.hardware, "platform": system}
        if self.plugins:
            parts["plugins"] = " ".join(library.digest for library in self.plugins)
        return parts

    def require_fp8(self) -> None:
        """Raises ConversionError if the engine would be for a GPU that has no FP8."""
        if self.gpu is None or (self.gpu.capability >= _FIRST_WITH_FP8 and self.architecture != "sm80"):
            return
        lacking = f"the {self.gpu.kind}"
        if self.gpu.capability >= _FIRST_WITH_FP8:
            lacking = f"the target sm80, which {self.builder} needs on {lacking},"
        raise ConversionError(
            f"{lacking} has no FP8. It needs compute capability 8.9 or later: Ada (SM89: L4, L40S, RTX 40), "
            "Hopper (SM90: H100, H200, with the back end tensorrt) or Blackwell (SM100 and later: B200, RTX 50). "
            "Use precision=int8 or fp16 here. To build for one of those, convert on it, or build a portable engine "
            "for Ada and RTX 50 with no GPU: `CUDA_VISIBLE_DEVICES= trtserve convert MODEL --precision fp8`"
        )

    def load_plugins(self) -> list[list[str]]:
        """Loads the plugin libraries into this process. Returns the names of the plugins that each added."""
        return [load_plugins(self.flavour, library) for library in self.plugins] if self.flavour else []

    def build_environment(self) -> AbstractContextManager[dict[str, str]]:
        """Gives the environment variables that a build process needs, for the length of a `with` block."""
        return parser_environment(self.flavour) if self.flavour and self.plugins else nullcontext({})

    def describe(self) -> str:
        if self.gpu:
            return f"{self.builder} on GPU {self.gpu.index}, {self.gpu.kind}, through {adapter_name()}"
        if self.flavour is None:
            return f"no GPU is in use: {self.builder} runs models on the CPU, and no TensorRT engine is built"
        return (
            f"no GPU is in use: {self.builder} builds and caches each engine, and ONNX Runtime runs the "
            "model on the CPU in its place"
        )


def is_installed(flavour: Flavour) -> bool:
    return importlib.util.find_spec(flavour.module_name) is not None


def choose_target(backend: Backend, cache: EngineCache, device_index: int = 0, *, serving: bool) -> Target:
    if backend == "onnxruntime":
        return Target(None, "onnxruntime")
    gpus = find_gpus()
    if not gpus:
        return _without_gpu(backend, serving=serving)
    if device_index >= len(gpus):
        raise BackendError(f"there is no GPU {device_index}; choose from 0 to {len(gpus) - 1} with --devices")
    faults = []
    for flavour in FLAVOURS.values() if backend == "auto" else [FLAVOURS[backend]]:
        if not is_installed(flavour):
            faults.append(f"{flavour.name} is not installed (`{flavour.install}`)")
            continue
        for target in candidates(flavour, gpus[device_index]):
            try:
                _self_test_once(target, cache)
            except HostError:  # Says nothing about this back end, so it is no reason to take the next.
                raise
            except TrtserveError as error:
                faults.append(f"{flavour.name}, for the target {target.architecture}, failed: {error}")
            else:
                return target
    raise BackendError(
        f"nothing installed can use the {gpus[device_index].kind}: {'; '.join(faults)}. "
        "To run on the CPU, pass --backend onnxruntime"
    )


def with_plugins(target: Target, paths: Sequence[Path]) -> Target:
    """Adds plugin libraries to a target, and loads them here if this process will run engines.

    They are first loaded in a process that is free to crash.
    """
    libraries = {library.digest: library for library in map(PluginLibrary.read, paths)}
    if not libraries:
        return target
    target = replace(target, plugins=tuple(libraries.values()))
    if target.flavour is None:
        logger.warning("--plugin has no effect, since no TensorRT engine is built")
        return target
    try:
        added = run_isolated(Target.load_plugins, (target,), Monitor(), _SELF_TEST_TIMEOUT_S)
    except ConversionError as error:
        raise BackendError(
            f"loading the plugin libraries {list(map(str, paths))} failed; build them for {target.builder}. "
            f"The cause: {error}"
        ) from None
    for library, names in zip(target.plugins, added, strict=True):
        if names:
            logger.info("%s adds the plugins %s", library.path, ", ".join(names))
        else:
            logger.warning(
                "%s adds no plugin to %s; check what it is linked to", library.path, target.builder
            )
    if target.gpu and target.load_plugins() != added:
        raise BackendError(
            "this process already has plugins of the same names from another library, and TensorRT cannot "
            "replace them; use a new process"
        )
    return target


def candidates(flavour: Flavour, gpu: Gpu) -> Iterator[Target]:
    """Yields the targets to try on a GPU: portable where possible, so that hosts with and without a GPU share plans."""
    architectures = ["current"]
    if flavour.is_rtx:
        architectures = (
            ["portable"] if gpu.capability in PORTABLE_CAPABILITIES else ["current", "portable", "sm80"]
        )
    return (Target(flavour, flavour.name, gpu, architecture) for architecture in architectures)


def self_test(target: Target) -> None:
    """Builds and runs a tiny engine and checks the answer, in a process that is free to crash."""
    run_isolated("self_test", (target,), Monitor(), _SELF_TEST_TIMEOUT_S)


def _self_test_once(target: Target, cache: EngineCache) -> None:
    """Runs the self-test, unless that has passed before with this library, driver and kind of GPU.

    A `works-*` file is not believed: the release that wrote it let the self-test pass on the CPU.
    """
    identity = repr((target.builder, target.gpu, target.architecture, adapter_name()))
    proof = cache.tuning_file(f"ran-{hashlib.sha256(identity.encode()).hexdigest()[:32]}")
    if not proof.exists():
        self_test(target)
        with suppress(OSError):  # With a read-only or full cache, the next start tests again.
            proof.parent.mkdir(parents=True, exist_ok=True)
            proof.touch()


def _without_gpu(backend: Backend, *, serving: bool) -> Target:
    if backend == "auto":
        return Target(TENSORRT_RTX if is_installed(TENSORRT_RTX) else None, "onnxruntime")
    if backend == "tensorrt-rtx" and not serving:
        TENSORRT_RTX.version()
        return Target(TENSORRT_RTX, "tensorrt-rtx")
    raise BackendError(
        f"the back end {backend} needs an NVIDIA GPU, and none was found. In Docker, pass `--gpus all`. "
        "To run on the CPU, pass --backend auto or --backend onnxruntime"
    )
