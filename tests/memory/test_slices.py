"""Some channels of a tensor, as a tensor of their own."""

import copy
import pickle

import companion_harness as companions
import numpy as np
import pytest
import slices
from effort import examples
from geometries import cases
from harness import assert_exact, small_integers, some_plan
from hypothesis import given
from hypothesis import strategies as st

import convplan
from convplan import BindError, ConvDescriptor, Layout, convert
from convplan.layouts.layout import ACTIVATION, axis_letters

VALUES = np.arange(2 * 40 * 3 * 4, dtype="f").reshape(2, 40, 3, 4)


def tags(desc):
    letters = axis_letters(ACTIVATION, len(desc.input_shape) - 2)
    return st.sampled_from([letters + "16c", "channels_last", letters, letters + "8c"])


@examples(14, times=27)
@given(cases(), st.data())
def test_any_convolution_takes_slices(case, drawn):
    desc, pass_name, seed = case
    desc = slices.sliced(desc, drawn.draw(tags(desc)))
    data, plan = small_integers(desc, pass_name, seed), some_plan(desc, pass_name, np.random.default_rng(seed))
    layer = convplan.create_layer(desc, passes=pass_name, plan=plan, threads=2)
    assert_exact(desc, pass_name, data, slices.run(layer, pass_name, data), plan)


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@pytest.mark.parametrize("tag", ["NCHW16c", "NHWC", "NCHW"])
@pytest.mark.parametrize("options", [{"algorithm": "winograd"}, {"input_density": 0.1}], ids=str)
def test_the_other_algorithms_take_slices(options, tag, pass_name):
    desc = slices.sliced(ConvDescriptor.parse("mb2ic70ih9oc64kh3ph1", relu_mask=True), tag)
    data, layer = small_integers(desc, pass_name), convplan.create_layer(desc, passes=pass_name, **options)
    assert_exact(desc, pass_name, data, {k: np.rint(v) for k, v in slices.run(layer, pass_name, data).items()}, "")


@pytest.mark.parametrize("kind", companions.KINDS)
@examples(3)
@given(drawn=st.data())
def test_any_companion_takes_slices(kind, drawn):
    desc = drawn.draw(companions.descriptors(kind))
    companions.check(slices.sliced(desc, drawn.draw(tags(desc))), run=slices.run)


@pytest.mark.parametrize("tag", ["NCHW16c", "NHWC"])
def test_a_layer_reads_one_slice_and_writes_the_next(tag):
    whole = convert(VALUES, tag)
    first, second = whole.channels(0, 16), whole.channels(16, 32)
    desc = convplan.ElementwiseDescriptor(first.shape, ["neg"], input_layout=first.layout, output_layout=second.layout)
    layer = convplan.create_layer(desc, passes="fwd")
    layer.bind(input=first, output=second)
    layer.execute("fwd")
    np.testing.assert_array_equal(whole.numpy(), np.concatenate([VALUES[:, :16], -VALUES[:, :16], VALUES[:, 32:]], 1))
    if tag == "NHWC":
        layer.bind(output=whole.channels(15, 31))
        with pytest.raises(BindError, match="overlaps input"):
            layer.execute("fwd")


def test_a_slice_is_a_tensor():
    whole = convert(VALUES, Layout("NCHW8c", 1))
    part = whole.channels(8, 40).channels(8, 24)
    assert (part.shape, part.layout) == ((2, 16, 3, 4), Layout("NCHW8c", (1, 1), within=40))
    for same in (part, copy.copy(part), copy.deepcopy(part), pickle.loads(pickle.dumps(part)), convert(part, "NHWC")):
        np.testing.assert_array_equal(same.numpy(), VALUES[:, 16:32])
    part.data += 1
    whole.channels(0, 16).copy_from(whole.channels(8, 24))
    want = VALUES + (np.arange(40) // 16 == 1)[:, None, None]
    want[:, :16] = want[:, 8:24]
    np.testing.assert_array_equal(whole.data, convert(want, whole.layout).data)


def test_bad_slices():
    whole = convert(VALUES, "NCHW16c")
    for start, stop, message in ((8, 16, "multiples of 16"), (0, 20, "multiples of 16"), (16, 48, "from 17 to 40")):
        with pytest.raises(convplan.ConvPlanError, match=message):
            whole.channels(start, stop)
    with pytest.raises(BindError, match="no activation"):
        convert(VALUES, "KCRS").channels(0, 1)
    layer = convplan.create_layer(convplan.SoftmaxDescriptor((2, 16, 3, 4)), passes="fwd")
    with pytest.raises(BindError, match="give the descriptor the slice's layout"):
        layer.bind(input=whole.channels(16, 32))
    with pytest.raises(convplan.DescriptorError, match="within"):
        convplan.SoftmaxDescriptor((2, 16, 3, 4), input_layout=Layout("NHWC", within=8))


def test_a_pooled_tensor_feeds_a_fully_connected_layer():
    pooled = convert(VALUES[:, :, :1, :1], "NCHWc")
    layer = convplan.create_layer(ConvDescriptor((2, 40), (10, 40)), passes="fwd")
    layer.bind(input=pooled.reshape((2, 40)))
    pooled.data += 1
    np.testing.assert_array_equal(layer.bound("input").numpy(), VALUES[:, :, 0, 0] + 1)
    with pytest.raises(BindError, match="spatial axes of size 1"):
        convert(VALUES, "NCHWc").reshape((2, 480))
