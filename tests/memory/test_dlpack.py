"""Tensors that leave through DLPack, and narrow floats that arrive through it."""

import types
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from convplan import ConvDescriptor, Layout, Tensor, convert, create_layer

X = np.arange(120, dtype="float32").reshape(2, 5, 3, 4) % 16


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCHW8c", Layout("NHWC", (1, 2))], ids=str)
def test_an_export_has_the_logical_shape_and_shares_the_memory(layout):
    tensor = convert(X, layout)
    ours, theirs = np.from_dlpack(tensor), torch.from_dlpack(tensor)
    theirs += 1
    assert_array_equal(ours, X + 1)
    assert_array_equal(tensor.data, convert(X + 1, layout).data)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "int8"])
def test_types_cross_in_both_directions(dtype):
    theirs = torch.from_dlpack(convert(X % 8, "NHWC", dtype).channels(1, 4))
    assert theirs.dtype == getattr(torch, dtype)
    assert_array_equal(theirs.float(), X[:, 1:4] % 8)
    back = convert(types.SimpleNamespace(__dlpack__=theirs.__dlpack__), "NHWC")
    assert back.dtype.name == dtype
    assert_array_equal(back.numpy().astype("f"), X[:, 1:4] % 8)


def test_a_layer_reads_and_writes_foreign_bfloat16():
    layouts = {"input_layout": "NCHW", "output_layout": "NCHW"}
    layer = create_layer(ConvDescriptor(X.shape, (1, 5, 1, 1), dtype="bfloat16", **layouts), passes="fwd")
    x, y = torch.from_numpy(X).bfloat16(), torch.zeros(2, 1, 3, 4, dtype=torch.bfloat16)
    given, result = (types.SimpleNamespace(__dlpack__=each.__dlpack__) for each in (x, y))
    layer.bind(input=given, output=result, filter=layer.tensor("filter", np.ones((1, 5, 1, 1))))
    layer.execute("fwd")
    assert_array_equal(y.float(), X.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("export", [torch.from_dlpack, np.from_dlpack, Tensor.__dlpack__])
def test_the_memory_lives_as_long_as_the_export(export):
    memory = X.copy()
    exported, alive = export(Tensor(memory, Layout("NCHW"), X.shape)), weakref.ref(memory)
    del memory
    assert alive() is not None
    del exported
    assert alive() is None


@pytest.mark.parametrize("shape", [(0, 5, 3, 4), (1, 1, 1, 1)])
def test_the_smallest_tensors(shape):
    assert_array_equal(torch.from_dlpack(convert(np.ones(shape), "NCHWc")), np.ones(shape), strict=True)


def test_what_cannot_be_shared_is_copied_only_on_request():
    frozen = Tensor(np.broadcast_to(X, X.shape), Layout("NCHW"), X.shape)
    for tensor, cause in ((convert(X, "NCHW4c"), "several blocks"), (frozen, "read-only")):
        with pytest.raises(BufferError, match=f"{cause}.*copy=True"):
            torch.from_dlpack(tensor)
        copied = torch.from_dlpack(tensor, copy=True).numpy()
        assert_array_equal(copied, X)
        assert not np.shares_memory(copied, tensor.data)
    with pytest.raises(BufferError, match="device"):
        convert(X, "NCHW").__dlpack__(dl_device=(2, 0))
