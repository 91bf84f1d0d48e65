"""A bad descriptor or binding is named, with its fix, before any kernel runs."""

import numpy as np
import pytest

import convplan
from convplan import BindError, DescriptorError
from convplan import ElementwiseDescriptor as Elementwise
from convplan import NormDescriptor as Norm
from convplan import PoolDescriptor as Pool
from convplan import ResizeDescriptor as Resize
from convplan import SoftmaxDescriptor as Softmax

SHAPE = (2, 6, 8, 8)
BAD = {
    "followed by 1 to 5 spatial": lambda: Pool((2, 6), 2),
    "leave no output": lambda: Pool(SHAPE, 9),
    "at most 1 on each side": lambda: Pool(SHAPE, 3, padding=2),
    "max, average": lambda: Pool(SHAPE, 2, kind="mean"),
    "one per axis": lambda: Pool(SHAPE, (2, 2, 2)),
    "stride has 0": lambda: Pool(SHAPE, 2, stride=0),
    "needs int8 or uint8": lambda: Pool(SHAPE, 2, zero_points="input"),
    "must divide the input's 6": lambda: Norm(SHAPE, kind="group", groups=4),
    "use kind='group'": lambda: Norm(SHAPE, groups=2),
    "epsilon=-1": lambda: Norm(SHAPE, epsilon=-1),
    "from 0 to 1": lambda: Norm(SHAPE, momentum=2),
    "no running statistics": lambda: Norm(SHAPE, kind="layer", momentum=0.1),
    "leave momentum out": lambda: Norm(SHAPE, statistics="running", momentum=0.1),
    "sums over pixels": lambda: Norm(SHAPE, kind="rms", statistics="batch_stats"),
    "dtype='int8' is not known": lambda: Norm(SHAPE, dtype="int8"),
    "use kind='linear'": lambda: Resize(SHAPE, 4, align_corners=True),
    "output_size has 0": lambda: Resize(SHAPE, (4, 0)),
    "too large": lambda: Resize(SHAPE, 2**30),
    "the input's or 1": lambda: Elementwise(SHAPE, ["add"], residual_shape=(2, 3, 8, 8)),
    "no post-op reads a residual": lambda: Elementwise(SHAPE, ["relu"], residual_shape=SHAPE),
    "True or False": lambda: Softmax(SHAPE, log="yes"),
    "another kind of tensor": lambda: Softmax(SHAPE, input_layout="KCRS"),
    "forward pass only": lambda: convplan.create_layer(Pool(SHAPE, 2, dtype="int8"), passes="bwd"),
    "only a norm has upd": lambda: convplan.create_layer(Softmax(SHAPE), passes="upd"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_descriptors(message):
    with pytest.raises(DescriptorError, match=message):
        BAD[message]()


def test_bad_bindings():
    layer = convplan.create_layer(Pool(SHAPE, 2, input_layout="NCHW", output_layout="NCHW"))
    assert layer.roles == ("input", "output", "grad_output", "grad_input", "winners")
    x, y = np.ones(SHAPE, "f"), np.zeros((2, 6, 4, 4), "f")
    for message, memory in {"shape": {"output": x}, "type": {"input": x.astype("d")}, "filter": {"filter": x}}.items():
        with pytest.raises(BindError, match=message):
            layer.bind(**memory)
    layer.bind(input=x, output=y)
    with pytest.raises(BindError, match="winners"):
        layer.execute("fwd")
    layer.bind(winners=layer.tensor("winners"), output=x.ravel()[: y.size].reshape(y.shape))
    with pytest.raises(BindError, match="overlaps input"):
        layer.execute("fwd")
    assert x.all() and not y.any()


def test_only_the_very_same_elements_may_be_replaced():
    layer = convplan.create_layer(Elementwise(SHAPE, ["relu"], input_layout="NCHW", output_layout="NHWC"))
    x = layer.tensor("input")
    layer.bind(input=x, output=layer.wrap("output", x.data.reshape(2, 8, 8, 6)))
    with pytest.raises(BindError, match="overlaps input; to work in place"):
        layer.execute("fwd")


def test_any_winners_keep_bwd_in_bounds():
    layer = convplan.create_layer(Pool(SHAPE, 2))
    tensors = {role: layer.tensor(role) for role in layer.roles}
    tensors["winners"].data[...] = 255
    tensors["grad_output"].copy_from(np.ones((2, 6, 4, 4)))
    layer.bind(**tensors)
    layer.execute("bwd")
    assert not tensors["grad_input"].data.any()
