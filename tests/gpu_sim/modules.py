"""Assembles the `tensorrt_rtx` and `tensorrt` modules from the real bindings and the stand-ins."""

import tensorrt_rtx_bindings as trt

from . import building, context, engine

CLASSIC_VERSION = "11.1.0.0"
RTX_ONLY = {
    "ComputeCapability",
    "CudaGraphStrategy",
    "DynamicShapesKernelSpecializationStrategy",
    "EngineInvalidityDiagnostics",
    "EngineValidity",
    "IRuntimeCache",
    "tensorrt_rtx",
    "tensorrt_rtx_libs",
}


def fill(module):
    names = {name: value for name, value in vars(trt).items() if not name.startswith("_")}
    names.update(ICudaEngine=engine.Engine, INetworkDefinition=building.Network)
    if module.__name__ == "tensorrt_rtx":
        names.update(
            __version__=trt.__version__,
            Builder=building.RtxBuilder,
            IBuilderConfig=building.RtxConfig,
            OnnxParser=building.Parser,
            Runtime=engine.RtxRuntime,
            IRuntimeConfig=engine.RtxRuntimeConfig,
            IRuntimeCache=engine.RuntimeCache,
            IExecutionContext=context.RtxContext,
        )
    else:
        names = {name: value for name, value in names.items() if name not in RTX_ONLY}
        names.update(
            __version__=CLASSIC_VERSION,
            Builder=building.ClassicBuilder,
            IBuilderConfig=building.ClassicConfig,
            OnnxParser=building.ClassicParser,
            Runtime=engine.Runtime,
            IRuntimeConfig=engine.RuntimeConfig,
            IExecutionContext=context.Context,
        )
    vars(module).update(names)
