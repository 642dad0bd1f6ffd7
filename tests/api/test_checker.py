"""The check finds the mistakes that it is there for."""

import ast

import pytest

from tests.api.checker import Checker


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("trt.BuilderFlag.TF64", "does not exist"),
        ("self._context.execute_async_v2([], 0)", "does not exist"),
        ("config.get_timing_cache().serialise()", "does not exist"),
        ("kept = config.get_timing_cache()\nkept.serialise()", "does not exist"),
        ("context.execute_async_v3()", "takes"),
        ("context.execute_async_v3(1, 2)", "takes"),
        ("context.execute_async_v3(stream=1)", "takes"),
        ("name = engine.get_tensor_name(0)\nengine.get_tensor_profile_values(name, 0)", "takes"),
        ("config.set_flag(trt.MemoryPoolType.WORKSPACE)", "takes"),
        ("trt.Runtime()", "takes"),
        ("engine.num_io_tensors = 1", "cannot be set"),
        ("config.builder_optimization_level = 'high'", "is set with"),
        ("class Log(trt.ILogger):\n def log(self, message): ...", "2 arguments"),
        ("class Timer(trt.IProfiler):\n def report_time(self, name, ms): ...", "no callback"),
        ("def f(base: Any):\n class OutputAllocator(base):\n  def notify_shape(self): ...", "2 arguments"),
        ("def f(thing: Any): thing.run()", "RECEIVERS"),
    ],
)
def test_a_mistake_is_found(trt, flavour, source, fault):
    (found,) = Checker(trt, ast.parse(source), is_rtx=flavour.is_rtx).faults
    assert fault in found


@pytest.mark.parametrize(
    "source",
    [
        "def f(engine: Engine): engine.close()",
        "if hasattr(engine, 'novelty'): engine.novelty().more",
        "profile.set_shape('x', *corners)",
        "config.num_compute_capabilities = 1",
    ],
)
def test_sound_code_passes(trt, flavour, source):
    assert not Checker(trt, ast.parse(source), is_rtx=flavour.is_rtx).faults
