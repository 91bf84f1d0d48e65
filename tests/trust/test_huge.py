"""Offsets across 2^31 and 2^32, on mappings of which only a few pages are ever touched."""

import itertools
import math
import mmap

import numpy as np
import pytest
from effort import PASSES, batches
from harness import small_integers
from reference import WRITES, expected

import convplan
from convplan import ConvDescriptor
from convplan.solvers.common.walks import Walk

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def sparse(shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE))


def logical_view(memory, layout, shape):
    """(N, C, *spatial) of a plain layout with its halo, without a copy."""
    memory = memory if layout.tag.startswith("NC") else np.moveaxis(memory, -1, 1)
    return memory[(..., *(slice(halo, halo + size) for halo, size in zip(layout.halo, shape[2:], strict=True)))]


KINDS = [
    ("float32", "direct", 1),
    ("float32", "winograd", 1),
    ("bfloat16", "direct", 1),
    ("uint8", "direct", 1),
    ("float32", "direct", 8),
]


@batches(itertools.product(PASSES, ("channels_first", "channels_last"), KINDS, (1, 2), (0, 1)), quick=9, size=20)
def test_images_and_rows_that_lie_far_apart(cases):
    """A wide halo puts real elements past 2^32 in both activations, which are read and written."""
    for pass_name, layout, (dtype, algorithm, groups), stride, axis in cases:
        halo = [(12_500_000, 0), (0, 12_500_000)][axis]
        keywords = {"padding": 1, "stride": stride, "groups": groups, "dtype": dtype, "bias": True}
        keywords |= {"input_layout": layout, "output_layout": layout, "input_halo": halo, "output_halo": halo}
        desc = ConvDescriptor((3, 8, 15, 16), (8, 8 // groups, 3, 3), **keywords)
        layer, data = (
            convplan.create_layer(desc, passes=pass_name, algorithm=algorithm),
            small_integers(desc, pass_name),
        )
        tensors = {}
        for role, values in data.items():
            memory = sparse(layer.layout(role).physical_shape(values.shape), values.dtype)
            tensors[role] = layer.wrap(role, memory)
            tensors[role].copy_from(values)
            if role.endswith("put"):
                assert memory.size > 2**32
                np.testing.assert_array_equal(
                    *(a.astype("d") for a in (logical_view(memory, layer.layout(role), values.shape), values))
                )
        layer.bind(**tensors)
        layer.execute(pass_name)
        for role in {WRITES[pass_name], "grad_bias"} & set(data):
            want = expected(desc, pass_name, data)[role].astype("d")
            np.testing.assert_allclose(
                tensors[role].numpy().astype("d"), want, atol=0.01 * (algorithm != "direct"), err_msg=str(desc)
            )


@pytest.mark.parametrize("pass_name", ["fwd", "upd"])
def test_one_axis_longer_than_32_bits(pass_name):
    step, small = 2**30 + 7, ConvDescriptor((1, 2, 6), (3, 2, 6), dtype="int8")
    desc = ConvDescriptor((1, 2, 5 * step + 1), small.filter_shape, dtype="int8", input_layout="NCW", dilation=step)
    layer, data = convplan.create_layer(desc, passes=pass_name), small_integers(small, pass_name)
    image = sparse(desc.input_shape, "int8")
    image[..., ::step] = data["input"]
    layer.bind(input=image, **{role: layer.tensor(role, values) for role, values in data.items() if role != "input"})
    layer.execute(pass_name)
    role = WRITES[pass_name]
    np.testing.assert_array_equal(layer.bound(role).numpy(), expected(small, pass_name, data)[role])


@pytest.mark.parametrize("pass_name", PASSES)
def test_a_million_taps_are_not_planned_one_by_one(pass_name, monkeypatch):
    monkeypatch.delattr(Walk, "_without_padding")
    desc = ConvDescriptor((1, 3, 2**21), (2, 3, 2**20), padding="same")
    assert convplan.create_layer(desc, passes=pass_name).passes == (pass_name,)
