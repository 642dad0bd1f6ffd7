"""Sizes and data types."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.datatypes import BY_NAME
from engines.sizes import format_size, parse_size


@pytest.mark.parametrize(
    "text", ["512MiB", "512 mb", " 512M\r\n", "512mi", "0.5G", "536870912", "512\u00a0MB"]
)
def test_every_unit_is_a_power_of_1024(text):
    assert parse_size(text) == 512 * 1024 * 1024


@pytest.mark.parametrize("text", ["", "-1", "1,5G", "1.5", "G", "1 parsec", "1e9", "9" * 5000])
def test_an_ambiguous_size_is_refused(text):
    with pytest.raises(ValueError, match="like 512MiB"):
        parse_size(text)


def test_sizes_are_written_as_they_are_read():
    assert [format_size(n) for n in (1023, 2 << 20, 1536 << 20)] == ["1023 bytes", "2 MiB", "1.5 GiB"]


@given(
    st.sampled_from([t for t in BY_NAME.values() if t.kind != "bytes"]),
    st.lists(st.integers(0, 1), max_size=9),
)
def test_packing_is_onnxs_own(datatype, values):
    array = (np.array(values) + (datatype.name == "E8M0")).astype(datatype.dtype)
    tensor = onnx.numpy_helper.from_array(array)
    assert (tensor.data_type, tensor.raw_data) == (datatype.onnx_code, datatype.pack(array).tobytes())
    assert datatype.unpack(tensor.raw_data, array.shape).tolist() == array.tolist()
