"""The simulated driver catches the mistakes it is there to catch, through both CUDA bindings."""

import ctypes
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from . import control, environment

pytestmark = [
    pytest.mark.simulated,
    pytest.mark.skipif(not os.environ.get("GPU_SIM"), reason="needs `python -m tests.gpu_sim`"),
]


class CudaBindings:
    error = RuntimeError

    def __init__(self):
        self.cuda = pytest.importorskip("cuda.bindings.driver")
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent", self.call("cuDevicePrimaryCtxRetain", 0))
        self.stream = self.call("cuStreamCreate", 1)
        self._pinned = []

    def call(self, name, *arguments):
        code, *results = getattr(self.cuda, name)(*arguments)
        if code:
            raise RuntimeError(code.name)
        return results[0] if results else None

    def allocate(self, size):
        return self.call("cuMemAlloc", size)

    def free(self, memory):
        self.call("cuMemFree", memory)

    def pinned(self, size):
        self._pinned.append(self.call("cuMemHostAlloc", size, 0))
        return np.frombuffer((ctypes.c_uint8 * size).from_address(self._pinned[-1]), np.uint8)

    def upload(self, memory, array, stream=None):
        self.call("cuMemcpyHtoDAsync", memory, array.ctypes.data, array.nbytes, stream or self.stream)

    def download(self, array, memory):
        self.call("cuMemcpyDtoHAsync", array.ctypes.data, memory, array.nbytes, self.stream)

    def wait(self):
        self.call("cuStreamSynchronize", self.stream)

    def close(self):
        for address in self._pinned:
            self.call("cuMemFreeHost", address)
        self.call("cuStreamDestroy", self.stream)
        self.call("cuCtxPopCurrent")
        self.call("cuDevicePrimaryCtxRelease", 0)


class PyCuda:
    def __init__(self):
        self.cuda = pytest.importorskip("pycuda.driver")
        self.error = self.cuda.Error
        self.cuda.init()
        self.context = self.cuda.Device(0).retain_primary_context()
        self.context.push()
        self.stream = self.cuda.Stream(1)
        self._pinned = []

    def allocate(self, size):
        return self.cuda.mem_alloc(size)

    def free(self, memory):
        memory.free()

    def pinned(self, size):
        self._pinned.append(self.cuda.pagelocked_empty(size, np.uint8))
        return self._pinned[-1]

    def upload(self, memory, array):
        self.cuda.memcpy_htod_async(memory, array, self.stream)

    def download(self, array, memory):
        self.cuda.memcpy_dtoh_async(array, memory, self.stream)

    def wait(self):
        self.stream.synchronize()

    def close(self):
        for array in self._pinned:
            array.base.free()
        del self.stream
        self.context.pop()
        self.context.detach()


def open_gpu(binding):
    control.reset()
    before = control.live()
    gpu = binding()
    yield gpu
    control.reset()
    gpu.close()
    assert (control.live(), control.violations()) == (before, [])


@pytest.fixture(params=[CudaBindings, PyCuda])
def gpu(request):
    yield from open_gpu(request.param)


@pytest.fixture
def cuda():
    yield from open_gpu(CudaBindings)


def violated(text):
    return any(text in violation for violation in control.violations())


def test_a_missing_wait_reads_poison(gpu):
    source, result, memory = gpu.pinned(8), gpu.pinned(8), gpu.allocate(8)
    source[:] = 7
    gpu.upload(memory, source)
    gpu.download(result, memory)
    assert (result == 0xFF).all()
    gpu.wait()
    assert (result == 7).all()
    gpu.free(memory)
    assert control.violations() == []


def test_a_leak_is_counted(gpu):
    before = control.live()
    memory = gpu.allocate(100)
    assert control.live()["device_allocations"] == before["device_allocations"] + 1
    assert control.live()["device_bytes"] == before["device_bytes"] + 100
    gpu.free(memory)
    assert control.live() == before


def test_a_thread_without_the_context_is_refused(gpu):
    def allocate():
        with pytest.raises(gpu.error):
            gpu.allocate(8)

    thread = threading.Thread(target=allocate)
    thread.start()
    thread.join()
    assert violated("no context is current")


def test_copies_are_checked(gpu):
    memory = gpu.allocate(8)
    with pytest.raises(gpu.error):
        gpu.upload(memory, gpu.pinned(9))
    assert violated("out of bounds")
    with pytest.raises(gpu.error):
        gpu.upload(memory, np.zeros(8, np.uint8))
    assert violated("pinned")
    gpu.free(memory)


def test_freeing_memory_in_use_is_a_violation(gpu):
    memory = gpu.allocate(8)
    gpu.upload(memory, gpu.pinned(8))
    gpu.free(memory)
    gpu.wait()
    assert violated("work pending")


@pytest.mark.parametrize(("code", "sticky"), [(2, False), (700, True)])
def test_only_some_faults_are_sticky(gpu, code, sticky):
    control.fail("cuMemAlloc", 1, code, times=2)
    with pytest.raises(gpu.error):
        gpu.allocate(8)
    if sticky:
        with pytest.raises(gpu.error):
            gpu.wait()
    else:
        gpu.wait()


@pytest.mark.parametrize("ordered", [True, False])
def test_streams_are_ordered_only_by_events(cuda, ordered):
    source, result, memory = cuda.pinned(8), cuda.pinned(8), cuda.allocate(8)
    other, event = cuda.call("cuStreamCreate", 1), cuda.call("cuEventCreate", 0)
    source[:] = 7
    cuda.upload(memory, source, other)
    if ordered:
        cuda.call("cuEventRecord", event, other)
        cuda.call("cuStreamWaitEvent", cuda.stream, event, 0)
    cuda.download(result, memory)
    cuda.wait()
    assert (result == (7 if ordered else 0xFF)).all()
    assert violated("no event between them") != ordered
    cuda.call("cuCtxSynchronize")
    cuda.call("cuEventDestroy", event)
    cuda.call("cuStreamDestroy", other)
    cuda.free(memory)


def test_a_process_reports_what_it_left_behind(tmp_path):
    script = """if True:
        import ctypes, os, threading, time
        cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        cuda.cuInit(0)
        if not os.fork():
            os._exit(cuda.cuInit(0))
        os.wait()
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)

        def leak():
            cuda.cuCtxPushCurrent(context)
            assert [cuda.cuMemAlloc(ctypes.byref(memory), ctypes.c_size_t(64)) for _ in "ab"] == [0, 2]

        threading.Thread(target=leak).start()
        while len(os.listdir("/proc/self/task")) > 1:
            time.sleep(0.001)
    """
    variables = environment(tmp_path, fail="cuMemAlloc:2:2")
    subprocess.run([sys.executable, "-c", script], env=variables, check=True, timeout=60)
    (report,) = (json.loads(path.read_text()) for path in tmp_path.glob("report-*.json"))
    assert report["live"]["device_bytes"] == 64
    assert report["violations"] == [
        "cuInit: CUDA was used after a fork",
        "thread exit: a thread ended with a context still pushed",
    ]
    assert [process.report() for process in control.processes(tmp_path)] == [report]
