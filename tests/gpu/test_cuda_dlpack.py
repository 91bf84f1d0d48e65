"""GPU arrays that offer nothing but DLPack, and conversions of tensors there."""

import gc
import types
import weakref

import numpy as np
import pytest
import torch

import convplan
from convplan import BindError, ConvDescriptor


class Exported:
    """A host array, posing as one on the emulated card."""

    def __init__(self, array, versioned=True):
        self.array, self.versioned, self.streams = array, versioned, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, **keywords):
        if keywords and not self.versioned:
            raise TypeError("an unexpected keyword")
        self.streams.append(stream)
        return self.array.__dlpack__(**keywords)


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "uint8", "int32"])
def test_cuda_dlpack_keeps_types_and_strides(machine, dtype, versioned):
    tensor = (torch.arange(60.0) % 7).reshape(2, 6, 5).to(getattr(torch, dtype))[:, 1::2].transpose(1, 2)
    found = convplan.convert(Exported(tensor, versioned), "channels_first")
    assert (found.device, found.dtype.name) == ("cuda:0", dtype)
    np.testing.assert_array_equal(found.numpy().astype("f"), tensor.float().numpy())


def test_cuda_dlpack_read_only_memory_is_read_and_never_written(machine):
    layer = convplan.create_layer(ConvDescriptor((1, 1, 8), (1, 1, 1)), passes="fwd", device="cuda")
    frozen = np.arange(8, dtype="f").reshape(1, 1, 8)
    frozen.flags.writeable = False
    with pytest.raises(BindError, match="output is read-only"):
        layer.bind(output=Exported(frozen))
    exported, alive = Exported(frozen), weakref.ref(frozen)
    layer.bind(input=exported, filter=layer.tensor("filter", np.full((1, 1, 1), 2)), output=layer.tensor("output"))
    assert exported.streams == [1]
    exported.array = frozen = None
    layer.execute("fwd")
    np.testing.assert_array_equal(layer.bound("output").numpy().ravel(), 2 * np.arange(8))
    assert alive() is not None
    layer.close()
    gc.collect()
    assert alive() is None


def test_cuda_dlpack_refuses_what_it_cannot_read(machine):
    with pytest.raises(BindError, match="DLPack's type 5"):
        convplan.convert(Exported(np.zeros((1, 2, 3), "complex64")), "channels_first")
    no_capsule = Exported(None)
    no_capsule.__dlpack__ = lambda **keywords: 12345
    with pytest.raises(BindError, match="cannot be seen as an array"):
        convplan.convert(no_capsule, "channels_first")


def test_cuda_dlpack_exports_a_tensor(machine):
    x = np.arange(60, dtype="f").reshape(2, 6, 5)
    tensor = convplan.convert(Exported(x), "NWC", "bfloat16")
    assert tensor.__dlpack_device__() == (2, 0)
    foreign = types.SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)
    np.testing.assert_array_equal(convplan.convert(foreign, "NCW", "float32").numpy(), x)
    np.testing.assert_array_equal(
        np.from_dlpack(convplan.convert(foreign, "NCW", "float32"), device="cpu", copy=True), x
    )


def test_cuda_normalises_a_photograph_into_out(cupy):
    photo = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)
    scale, offset = np.float32([0.5, 0.25, 2]), np.float32([-3, 1, 8])
    out = convplan.convert(cupy.asarray(np.ones((2, 3, 5, 7), "f")), "NCHW4c")
    keywords = {"out": out, "source_layout": "NHWC", "channel_scale": scale, "channel_offset": offset}
    with pytest.raises(BindError, match="out is on cuda:0 and source on the host"):
        convplan.convert(photo, **keywords)
    convplan.convert(cupy.asarray(photo), **keywords)
    np.testing.assert_array_equal(out.data.get()[:, 0], np.pad(photo * scale + offset, [(0, 0)] * 3 + [(0, 1)]))
