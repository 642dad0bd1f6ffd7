"""The TensorRT runner when CUDA or TensorRT fails, on the simulated GPU."""

import numpy as np
import pytest

import trtserve
from engines.cuda.adapters import release_devices
from engines.errors import DeviceError
from engines.loading import open_runner
from tests import models
from tests.gpu_sim import control

pytestmark = pytest.mark.simulated

X = np.ones((2, 3), np.float32)


@pytest.fixture(params=["tensorrt", "tensorrt-rtx"])
def plan(request, convert, adapter):
    control.reset()
    yield convert(models.scale(2), backend=request.param)
    assert control.violations() == []
    release_devices()
    assert not any(control.live().values()), control.live()
    control.reset()


@pytest.mark.parametrize(
    "step",
    ["deserialize_cuda_engine", "create_execution_context", "cuStreamCreate", "cuMemHostAlloc", "cuMemAlloc"],
)
def test_a_load_that_fails_at_any_call_leaves_nothing(plan, step):
    open_runner(plan).close()
    calls, kept = control.calls(step), []
    assert calls
    for nth in range(1, calls + 1):
        control.reset()
        control.fail(step, nth, code=2, times=2)
        with pytest.raises(trtserve.TrtserveError) as failure:
            open_runner(plan)
        kept.append(failure)  # A stored traceback must not keep an engine alive.
        release_devices()
        assert not any(control.live().values()), (nth, control.live())


@pytest.mark.parametrize(
    "step",
    ["set_input_shape", "set_tensor_address", "cuMemcpyHtoDAsync", "execute_async_v3", "cuMemcpyDtoHAsync"],
)
def test_a_failed_run_raises_and_the_next_is_right(plan, step):
    with open_runner(plan) as runner:
        runner.run({"x": 5 * np.ones((4, 3), np.float32)})
        control.fail(step)
        with pytest.raises(trtserve.TrtserveError):
            runner.run({"x": X})
        for factor in (3, 4, 5):
            assert (runner.run({"x": factor * X})["y"] == 2 * factor).all()


def test_teardown_survives_a_dead_context(plan):
    with open_runner(plan) as runner:
        control.fail("cuStreamSynchronize", code=700)
        with pytest.raises(DeviceError, match=r"(?i)illegal"):
            runner.run({"x": X})


def test_buffers_are_allocated_at_load_and_never_while_serving(plan):
    with open_runner(plan) as runner:
        control.reset()
        for rows in (1, 64, 7):
            runner.run({"x": np.ones((rows, 3), np.float32)})
        assert control.calls("cuMemAlloc") == control.calls("cuMemHostAlloc") == 0


def test_a_cached_engine_that_does_not_load_is_rebuilt_once(plan):
    before = plan.engine_path.stat().st_mtime_ns
    control.fail("deserialize_cuda_engine")
    with trtserve.load(plan) as model:
        assert (model.run({"x": X})["y"] == 2).all()
    assert plan.engine_path.stat().st_mtime_ns > before
    control.fail("deserialize_cuda_engine", times=2)
    with pytest.raises(trtserve.TrtserveError, match="cannot load the engine"), trtserve.load(plan):
        pass
