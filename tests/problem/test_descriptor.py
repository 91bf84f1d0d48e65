import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import convplan
from convplan import ConvDescriptor, DescriptorError, Layout

X, W = (2, 8, 10, 12), (6, 8, 3, 3)


def test_equal_layers_are_equal_however_they_are_spelt():
    plain = ConvDescriptor(X, W, stride=2, padding=1, dtype="bfloat16", input_layout="NHWC", post_ops=["relu"])
    spelt = {
        "stride": [np.int64(2), 2],
        "padding": [(1, 1), 1],
        "input_layout": "channels_last",
        "post_ops": [("relu",)],
    }
    for dtype in (ml_dtypes.bfloat16, np.dtype("bfloat16"), torch.bfloat16):
        other = ConvDescriptor(torch.Size(X), np.array(W), dtype=dtype, **spelt)
        assert other == plain and hash(other) == hash(plain)
    assert (
        pickle.loads(pickle.dumps(plain))
        == plain
        == eval(repr(plain), {name: getattr(convplan, name) for name in convplan.__all__})
    )
    with pytest.raises(AttributeError):
        plain.groups = 2


@pytest.mark.parametrize(
    "keywords, padding, output",
    [
        ({"padding": "valid"}, (0, 0), 7),
        ({"padding": "same"}, (1, 2), 10),
        ({"padding": "same", "stride": 3}, (1, 2), 4),
        ({"padding": "same", "stride": 5}, (0, 0), 2),
        ({"padding": "causal", "dilation": 2}, (6, 0), 10),
        ({"padding": [(-1, -2)]}, (-1, -2), 4),
        ({"padding": "same", "stride": 3, "transposed": True}, (0, 1), 30),
        ({"padding": "same", "stride": 6, "transposed": True}, (0, -2), 60),
        ({"padding": "causal", "stride": 2, "transposed": True, "output_padding": 1}, (0, 3), 20),
    ],
)
def test_padding_and_output_shape(keywords, padding, output):
    desc = ConvDescriptor((1, 2, 10), (2, 2, 4), **keywords)
    assert (desc.padding, desc.output_shape) == ((padding,), (1, 2, output))


def test_flops():
    assert ConvDescriptor(X, (6, 4, 3, 3), groups=2).flops == 2 * 2 * 6 * 4 * 9 * 8 * 10


@pytest.mark.parametrize(
    "keywords, types",
    [
        ({"dtype": "float64"}, ("float64", "float64", "float64")),
        ({"dtype": "float16"}, ("float16", "float16", "float32")),
        ({"dtype": "uint8"}, ("int8", "int32", "int32")),
        ({"dtype": "int8", "scaled": True}, ("int8", "int32", "float32")),
    ],
)
def test_default_types(keywords, types):
    desc = ConvDescriptor(X, W, **keywords)
    assert (desc.filter_dtype, desc.output_dtype, desc.bias_dtype) == types


@pytest.mark.parametrize(
    "text, transposed, arguments",
    [
        ("mb16ic64ih56oc32kh3ph1", False, ((16, 64, 56, 56), (32, 64, 3, 3), {"padding": 1})),
        ('g2_ic4oc6_iw9kw3dw1sw2_n"name"', False, ((2, 4, 9), (6, 2, 3), {"groups": 2, "dilation": 2, "stride": 2})),
        ("ic3ih224oc64oh112kh7sh2ph3", False, ((2, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3})),
        ("ic1oc1id5od5kd2", False, ((2, 1, 5, 5, 5), (1, 1, 2, 2, 2), {"padding": [(0, 1)] * 3})),
        ("ic8ih4oc2oh8kh4sh2ph1", True, ((2, 8, 4, 4), (8, 2, 4, 4), {"stride": 2, "padding": 1})),
    ],
)
def test_parse(text, transposed, arguments):
    want = ConvDescriptor(*arguments[:2], **arguments[2], transposed=transposed, bias=True)
    assert ConvDescriptor.parse(text, transposed=transposed, bias=True) == want


@pytest.mark.parametrize(
    "text", ["", "conv", "ic3oc3", "ic3ic3oc3iw3kw1", "ic3oc3iw3kw1zz2", "g2ic3oc3iw3kw1", "ic1oc1iw3kw1sw0ow3", 5]
)
def test_parse_refuses(text):
    with pytest.raises(DescriptorError):
        ConvDescriptor.parse(text)


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"input_shape": (2,)}, "input_shape.*0 to 5 spatial"),
        ({"input_shape": (2, 8, 0, 3)}, "input_shape.*from 1"),
        ({"input_shape": (2, 8.0, 5, 5)}, "input_shape.*8.0"),
        ({"input_shape": (2**30, 8, 2**20, 5)}, "too large"),
        ({"filter_shape": (6, 8, 3)}, "filter_shape.*4 axes"),
        ({"filter_shape": (6, 4, 3, 3)}, r"filter_shape.*such as \(6, 8, 3, 3\)"),
        ({"filter_shape": (6, 8, 11, 3)}, "no output; use more padding"),
        ({"groups": 4}, "groups=4 must divide"),
        ({"stride": 0}, "stride has 0"),
        ({"stride": 10**5000}, "stride has <a huge"),
        ({"post_ops": [("elu", 10**400)]}, "numbers"),
        ({"stride": True}, "stride has True"),
        ({"dilation": (1, 1, 1)}, "dilation.*3 entries"),
        ({"padding": (1, 1, 2, 2)}, r"padding.*\(low, high\)"),
        ({"padding": "full"}, "valid, same, causal"),
        ({"padding": 10, "padding_mode": "reflect"}, "at most 9"),
        ({"padding_mode": "wrap"}, "circular"),
        ({"padding_mode": "reflect", "transposed": True, "filter_shape": (8, 6, 3, 3)}, "transposed"),
        ({"output_padding": 1}, "needs transposed"),
        ({"dtype": "complex64"}, "dtype.*bfloat16"),
        ({"dtype": np.number}, "dtype.*not an element type"),
        ({"dtype": "int32"}, "dtype.*uint8"),
        ({"filter_dtype": "int8"}, "filter_dtype.*float32, bfloat16"),
        ({"dtype": "int16", "output_dtype": "int8"}, "output_dtype.*int32, float32"),
        ({"zero_points": ["input"]}, "integer dtype"),
        ({"dtype": "int8", "output_dtype": "float32", "zero_points": ["output"]}, "integer output_dtype"),
        ({"input_layout": "NCDHW"}, "input_layout.*5 axes"),
        ({"input_layout": "KCRS"}, "input_layout.*NCHW"),
        ({"filter_layout": "NHWC"}, "filter_layout.*KCRS"),
        ({"output_layout": Layout("NCHW", 1), "output_halo": 2}, "contradicts"),
        ({"input_halo": -1}, "input_halo"),
        ({"bias": np.zeros(6)}, "bias must be True or False"),
        ({"post_ops": ["swish"]}, "post_ops.*silu"),
        ({"post_ops": ["leaky_relu"]}, "slope"),
        ({"post_ops": [("clamp", 2, 1)]}, "lower bound first"),
        ({"post_ops": [("clamp", 0, float("nan"))]}, "numbers"),
        ({"accumulate": ["all"]}, "accumulate.*fwd, bwd, upd"),
        ({"stats": "mean"}, "batch, max"),
    ],
)
def test_an_error_names_the_argument_and_the_fix(keywords, message):
    with pytest.raises(DescriptorError, match=message):
        ConvDescriptor(**{"input_shape": X, "filter_shape": W} | keywords)
