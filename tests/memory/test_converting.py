"""Conversions of few channels, `source_layout`, `out`, and each channel's scale and offset."""

import numpy as np
import pytest
from harness import fenced
from numpy.testing import assert_array_equal
from reference import stored

from convplan import BindError, DescriptorError, Layout, Tensor, convert
from convplan.codegen.cpu import emit, jit
from convplan.codegen.targets.cpu import host_targets, typical_cpu
from convplan.layouts.elements import UINT8
from convplan.memory import cpu_copy
from convplan.memory.forms import form_of

PHOTO = np.random.default_rng(0).integers(0, 256, (2, 21, 37, 3), np.uint8)
PLANES = PHOTO.transpose(0, 3, 1, 2)
SCALE, OFFSET = np.float32([0.0171, 0.0175, 0.0174]), np.float32([-2.12, -2.04, -1.8])


@pytest.fixture(params=host_targets())
def isa(request, monkeypatch):
    monkeypatch.setattr(cpu_copy, "host_target", lambda: host_targets()[request.param])
    cpu_copy._copier.cache_clear()
    yield
    cpu_copy._copier.cache_clear()


def at_the_fence(array):
    memory = fenced(array.nbytes, at_end=True).view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


def physical(x, tag):
    if not tag.endswith("c"):
        return x.transpose(["NCHW".index(letter) for letter in tag])
    block = int(tag[4:-1])
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % block), (0, 0), (0, 0)])
    return np.moveaxis(padded.reshape(len(x), -1, block, *x.shape[2:]), 2, -1)


@pytest.mark.parametrize(
    "channels, first, second, dtype, new_dtype",
    [
        (3, "NHWC", "NCHW", "uint8", "uint8"),
        (3, "NCHW", "NHWC", "float32", "int8"),
        (3, "NHWC", "NCHW4c", "uint8", "float32"),
        (3, "NCHW4c", "NHWC", "float16", "float16"),
        (2, "NCHW", "NCHW4c", "float64", "float64"),
        (4, "NHWC", "NCHW4c", "int8", "bfloat16"),
        (6, "NCHW4c", "NCHW", "float32", "float32"),
        (9, "NCHW", "NCHW8c", "float64", "float64"),
    ],
)
def test_few_channels_at_every_length_of_vector(isa, channels, first, second, dtype, new_dtype):
    for width in (4, 5, 17, 67):
        x = np.random.default_rng(width).integers(1, 100, (1100 // width, channels, 1, width)).astype(dtype)
        want = physical(x.astype(new_dtype), second)
        out = at_the_fence(np.ones(want.shape, new_dtype))
        convert(Tensor(at_the_fence(physical(x, first)), Layout(first), x.shape), second, out=out)
        assert_array_equal(out, want)


@pytest.mark.parametrize(
    "view", [np.s_[..., ::-1], np.s_[..., 1:], np.s_[..., 2:], np.s_[:, :, ::-1], np.s_[:, 1:, 4:]]
)
def test_views_of_a_photograph_are_not_read_past_their_end(view):
    image = at_the_fence(np.tile(PHOTO, (2, 1, 1, 1)))[view]
    assert_array_equal(convert(image, "NCHW", source_layout="NHWC").data, image.transpose(0, 3, 1, 2))
    assert_array_equal(convert(image, "NHWC", source_layout="NHWC").data, image)


@pytest.mark.parametrize("first, second, instruction", [("NHWC", "NCHW", "ld3"), ("NCHW", "NCHW4c", "st4")])
def test_arm_has_instructions_for_colours(first, second, instruction, monkeypatch):
    texts = []
    monkeypatch.setattr(cpu_copy, "_image", cpu_copy._image.__wrapped__)
    monkeypatch.setattr(cpu_copy, "kernel_image", lambda *both: texts.append(emit.emit_program(*both)))
    cpu_copy.copy_kernel(*(form_of(PLANES.shape, UINT8, tag).side for tag in (first, second)), typical_cpu("neon"))
    assert instruction in jit.assembly(texts[0], typical_cpu("neon"))


def test_source_layout_names_the_axes():
    tensor = convert(PHOTO, "NCHW", source_layout="channels_last")
    assert_array_equal(tensor.data, PLANES)
    tensor.copy_from(255 - PHOTO.transpose(1, 2, 3, 0), source_layout=Layout("HWCN"))
    assert_array_equal(tensor.data, 255 - PLANES)


@pytest.mark.parametrize(
    "layout, dtype, keywords",
    [
        ("NCHW", "float32", {}),
        ("NHWC", "float16", {}),
        ("NCHW4c", "bfloat16", {}),
        ("NCHW2c", "float32", {}),
        ("NCHW16c", "int8", {"scale": 0.02, "zero_point": -5}),
    ],
)
def test_a_photograph_is_normalised_and_other_factors_compile_nothing(layout, dtype, keywords):
    kernels = []
    for scale, offset in ((SCALE, OFFSET), (-SCALE, 2 * OFFSET)):
        got = convert(
            PHOTO, layout, dtype, source_layout="NHWC", channel_scale=scale, channel_offset=offset, **keywords
        )
        real = (PHOTO * scale + offset).transpose(0, 3, 1, 2) / np.float32(keywords.get("scale", 1))
        assert_array_equal(got.data, physical(stored(real, dtype, keywords.get("zero_point", 0)), layout))
        kernels.append(cpu_copy._image.cache_info().misses)
    assert kernels[0] == kernels[1]


@pytest.mark.parametrize("channels", [1, 21])
def test_factors_follow_dequantising_and_may_be_single_numbers(channels):
    x = np.random.default_rng(0).integers(0, 256, (2, channels, 3, 5), np.uint8)
    offsets, tensor = np.arange(1, channels + 1), convert(x, "NCHW8c", "float32")
    tensor.copy_from(x, scale=0.5, zero_point=3, channel_scale=4, channel_offset=offsets.tolist())
    assert_array_equal(tensor.data, physical((x - 3.0) * 2 + offsets[:, None, None], "NCHW8c"))


def test_out_is_filled_and_returned():
    tensor = convert(np.zeros((2, 6, 21, 37), "float32"), "NHWC")
    low, high = tensor.channels(0, 3), tensor.channels(3, 6)
    assert convert(PLANES, out=low) is low
    assert convert(low, high.layout, "float32", out=high, channel_scale=2) is high
    assert_array_equal(tensor.data, np.concatenate([PHOTO, 2.0 * PHOTO], axis=3))


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        (lambda out: {"source": out.data[::-1]}, BindError, "out overlaps source"),
        (lambda out: {"out": read_only(out.data)}, BindError, "out is read-only"),
        (lambda out: {"out": out.data[:1]}, BindError, r"array of shape \(2, 3, 21, 37\)"),
        (lambda out: {"out": out.data[::-1]}, BindError, "C-contiguous"),
        (lambda out: {"out": out.data, "layout": Layout("NCHW", 1)}, BindError, "pass a Tensor"),
        (lambda out: {"out": out.data, "layout": None}, DescriptorError, "not a layout"),
        (lambda out: {"out": [1]}, BindError, "out is a list"),
        (lambda out: {"source": PHOTO}, BindError, "same logical shape"),
        (lambda out: {"layout": "NHWC"}, BindError, "leave layout out"),
        (lambda out: {"layout": ["NCHW"]}, DescriptorError, "not a layout"),
        (lambda out: {"dtype": "float16"}, BindError, "out has type float32"),
        (lambda out: {"source_layout": "NWC"}, DescriptorError, "one capital for each"),
        (lambda out: {"source_layout": "NCHW4c"}, DescriptorError, "For blocks or a halo"),
        (lambda out: {"source_layout": Layout("NHWC", 1)}, DescriptorError, "For blocks or a halo"),
        (lambda out: {"source": convert(PLANES, "NCHW"), "source_layout": "NHWC"}, BindError, "is for arrays"),
        (lambda out: {"channel_scale": [1, 2]}, DescriptorError, "of 3: one for each channel"),
        (lambda out: {"channel_scale": "1"}, DescriptorError, "channel_scale"),
        (lambda out: {"channel_offset": [0, np.nan, 0]}, DescriptorError, "finite"),
        (lambda out: {"channel_offset": 1e39}, DescriptorError, "finite float32"),
    ],
)
def test_refusals_change_nothing(changes, error, message):
    out = convert(PLANES, "NCHW", "float32")
    with pytest.raises(error, match=message):
        convert(**{"source": 255 - PLANES, "layout": "NCHW", "out": out} | changes(out))
    assert_array_equal(out.data, PLANES)
