"""The CUDA adapters with no TensorRT, so that they can be tried on a GPU that TensorRT refuses."""

from contextlib import ExitStack

import numpy as np
import pytest

from engines.cuda.adapters import shared_device
from engines.cuda.buffer import Buffer
from engines.cuda.discovery import find_gpus
from engines.datatypes import BY_NAME
from engines.errors import DeviceError

pytestmark = pytest.mark.gpu

PARTS = [np.arange(6, dtype=np.int32).reshape(2, 3), np.full((1, 3), 9, np.int32)]


@pytest.fixture
def parts(adapter):
    """A device, two streams, a buffer, and pinned memory to read the buffer's device side into."""
    with shared_device(0) as device, ExitStack() as owned:
        streams = [device.create_stream() for _ in range(2)]
        for stream in streams:
            owned.callback(device.destroy_stream, stream)
        buffer, pinned = Buffer(device, BY_NAME["INT32"], on_host=False), device.allocate_pinned(36)
        owned.callback(buffer.free)
        owned.callback(device.free_pinned, pinned)
        buffer.fill(PARTS)
        yield device, streams, buffer, pinned


def test_an_event_orders_two_streams(parts):
    device, (first, second), buffer, pinned = parts
    event = device.create_event()
    buffer.upload(first)
    device.record(event, first)
    device.wait_for(event, second)
    device.download(pinned, buffer.address, second)
    device.synchronize(second)
    device.destroy_event(event)
    assert (pinned.view(np.int32).tolist(), buffer.address % 256) == ([0, 1, 2, 3, 4, 5, 9, 9, 9], 0)


def test_a_graph_replays_on_new_data(parts):
    from engines.cuda.graphs import Graph

    device, (stream, _), buffer, pinned = parts
    graph = Graph(stream, lambda: (buffer.upload(stream), device.download(pinned, buffer.address, stream)))
    for value in (4, 5):
        buffer.fill([np.full((3, 3), value, np.int32)])
        graph.launch(stream)
        device.synchronize(stream)
        assert pinned.view(np.int32).tolist() == [value] * 9
    graph.destroy()


def test_running_out_of_memory_is_an_error_that_the_context_survives(parts):
    device = parts[0]
    with pytest.raises(DeviceError, match="out of memory"):
        device.allocate(2 * find_gpus()[0].memory_bytes)
    device.free(device.allocate(1024))
