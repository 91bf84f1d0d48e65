"""Conversions with a scale and a zero point."""

import numpy as np
import pytest
from harness import logical
from reference import stored

from convplan import DescriptorError, Layout, convert

VALUES = np.random.default_rng(0).normal(0, 8, (2, 21, 5, 19)).astype("f")
VALUES.flat[:5] = np.inf, -np.inf, 1e30, 0.25, 0.75


@pytest.mark.parametrize("source", ["NCHW", "NHWC", "NCHW8c"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC", Layout("NCHW16c", 1), "KCRS4c16k4c"], ids=str)
def test_there_and_back(source, layout):
    for dtype, scale, zero_point in (("uint8", 0.1, 131), ("int8", 0.5, -3)):
        quantised = convert(convert(VALUES, source), layout, dtype, scale=scale, zero_point=zero_point)
        want = stored(VALUES / np.float32(scale), dtype, zero_point)
        np.testing.assert_array_equal(logical({"it": quantised}, dtype)["it"], want)
        real = convert(convert(want, source), layout, "float32", scale=scale, zero_point=zero_point)
        np.testing.assert_array_equal(logical({"it": real}, dtype)["it"], (want.astype("f") - zero_point) * scale)


def test_one_tensor_takes_one_scale_after_another():
    tensor = convert(VALUES, "NCHWc", "int8")
    for keywords in ({"scale": np.float32(2)}, {"scale": 4}, {"zero_point": 5}, {}):
        tensor.copy_from(VALUES, **keywords)
        want = stored(VALUES / keywords.get("scale", 1), "int8", keywords.get("zero_point", 0))
        np.testing.assert_array_equal(tensor.numpy(), want)


@pytest.mark.parametrize(
    "dtype, keywords, message",
    [
        ("float16", {"scale": 2}, "not from float32 to float16"),
        ("int32", {"zero_point": 0}, "not from float32 to int32"),
        ("int8", {"scale": 0}, "positive"),
        ("int8", {"scale": np.nan}, "positive"),
        ("int8", {"scale": 1e39}, "finite"),
        ("int8", {"scale": [1, 2]}, "one positive"),
        ("int8", {"zero_point": 128}, "from -128 to 127"),
        ("uint8", {"zero_point": 1.5}, "integer"),
    ],
)
def test_refusals_change_nothing(dtype, keywords, message):
    tensor = convert(np.ones(VALUES.shape), "NCHW", dtype)
    with pytest.raises(DescriptorError, match=message):
        tensor.copy_from(VALUES, **keywords)
    assert (tensor.data == 1).all()
