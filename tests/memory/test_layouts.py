import pickle

import numpy as np
import pytest
import torch
from effort import examples
from geometries import cases
from harness import small_integers
from hypothesis import given
from hypothesis import strategies as st
from laying_out import laid_out
from reference import stored

import convplan
from convplan import BindError, ConvDescriptor, DescriptorError, Layout, convert
from convplan.codegen.targets.cpu import host_target
from convplan.problem.conv_roles import roles

TAGS = ["NCHW", "NHWC", "NCHW16c", "NCHW8c", "NCHW5c", "NCHWc", "CHWN4c", "KCRSck", "RSCK", "KCRS8c16k2c", "KCRS16k16c"]


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype="f").reshape(shape)


def test_blocked_activations():
    x = numbered(2, 19, 3, 5)
    want = np.pad(x, [(0, 0), (0, 13), (1, 1), (2, 2)]).reshape(2, 2, 16, 5, 9).transpose(0, 1, 3, 4, 2)
    layout = Layout("NCHW16c", halo=(1, 2))
    np.testing.assert_array_equal(convert(x, layout).data, want)
    assert layout.physical_shape(x.shape) == want.shape


def test_paired_filters():
    w = numbered(20, 7, 2, 3)
    want = np.pad(w, [(0, 12), (0, 9), (0, 0), (0, 0)]).reshape(2, 16, 1, 8, 2, 2, 3).transpose(0, 2, 5, 6, 3, 1, 4)
    np.testing.assert_array_equal(convert(w, "KCRS8c16k2c").data, want)


@pytest.mark.parametrize(
    "tag, order", [("NHWC", (0, 2, 3, 1)), ("channels_last", (0, 2, 3, 1)), ("RSCK", (2, 3, 1, 0))]
)
def test_permutations(tag, order):
    x = numbered(9, 21, 3, 10)
    np.testing.assert_array_equal(convert(x, tag).data, x.transpose(order))


@examples(33, times=28)
@given(
    st.tuples(*[st.sampled_from([1, 2, 3, 17, 40])] * 4),
    st.sampled_from(TAGS),
    st.sampled_from(TAGS),
    st.integers(0, 2),
)
def test_between_any_two(shape, first, second, halo):
    x, layouts = numbered(*shape), [Layout(tag, halo * ("N" in tag)) for tag in (first, second)]
    result = convert(convert(x, layouts[0]), layouts[1])
    np.testing.assert_array_equal(result.numpy(), x)
    assert np.count_nonzero(result.data) == x.size


@examples(12)
@given(cases())
def test_any_role_of_any_layer_lies_where_its_layout_says(case):
    layouts = {name: role.layout for name, role in roles(case[0], host_target()).items()}
    for role, values in small_integers(*case).items():
        tensor = convert(values, layouts[role])
        assert tensor.data.tobytes() == laid_out(values, layouts[role]).data.tobytes()
        assert tensor.numpy().tobytes() == values.tobytes()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1::2, :, 2:],
        lambda x: x.transpose(3, 2, 0, 1),
        lambda x: x[::-1, ::-1, :, ::-2],
        lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), "f", offset=1).reshape(x.shape),
        lambda x: torch.from_numpy(x).permute(0, 3, 1, 2).requires_grad_(),
        lambda x: x[:0],
    ],
)
def test_any_strides(view):
    source = view(numbered(3, 20, 9, 18))
    np.testing.assert_array_equal(
        convert(source, "NCHW16c").numpy(), source.detach() if torch.is_tensor(source) else source
    )


def test_large_tensors_are_cut_between_threads():
    x = numbered(3, 40, 130, 70)
    np.testing.assert_array_equal(convert(convert(x, "NCHWc"), "NHWC").data, x.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    "dtype", ["float64", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "int16", "int32"]
)
def test_type_and_layout_at_once(dtype):
    x = np.random.default_rng(0).standard_normal((2, 19, 5, 9), "f") * 200
    result = convert(x, "NCHW16c", dtype)
    assert result.dtype.name == dtype and result.numpy().tobytes() == stored(x, dtype).tobytes()
    np.testing.assert_array_equal(convert(result, "NHWC", "float32").numpy(), stored(x, dtype).astype("f"))


def test_copy_from_a_view_of_itself():
    tensor = convert(numbered(2, 2, 40, 40), "NCHW")
    tensor.copy_from(tensor.data.transpose(0, 1, 3, 2))
    np.testing.assert_array_equal(tensor.data, numbered(2, 2, 40, 40).transpose(0, 1, 3, 2))


def test_tensors_pickle_and_cannot_be_reshaped_from_outside():
    tensor = convert(numbered(1, 3, 2, 2), "NCHWc")
    tensor.data.shape = (-1,)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tensor)).numpy(), np.asarray(tensor))
    assert tensor.data.shape == (1, 1, 2, 2, 4) and tensor.data.ctypes.data % 64 == 0


@pytest.mark.parametrize("layout", [Layout("NCHW"), Layout("NCHW4c"), Layout("NHWC", 1), Layout("NCHW8c", (1, 2))])
def test_arithmetic_on_data_changes_the_values_and_keeps_the_padding_zero(layout):
    x = np.arange(120, dtype="float32").reshape(2, 5, 3, 4)
    tensor = convert(x, layout)
    memory = tensor.data
    tensor.data -= 1
    np.testing.assert_array_equal(memory, convert(x - 1, layout).data)
    tensor.data = 2.0 * tensor.data.astype("float64") + 1
    np.testing.assert_array_equal(memory, convert(2 * x - 1, layout).data)
    with pytest.raises(BindError, match="copy_from"):
        tensor.data = np.zeros(3)
    np.testing.assert_array_equal(tensor.numpy(), 2 * x - 1)


def test_layouts_are_values():
    assert Layout("NCHW16c", 1) == Layout("NCHW16c", (1, 1)) != Layout("NCHW16c")
    assert (str(Layout("NHWC", 2)), Layout("NHWC", 2).halo) == ("NHWC", (2, 2))


def test_auto_depends_only_on_the_channels():
    first = convplan.create_layer(ConvDescriptor((1, 3, 9, 9), (40, 3, 3, 3)), passes="fwd")
    second = convplan.create_layer(ConvDescriptor((1, 40, 7, 7), (40, 1, 3, 3), groups=40), passes="fwd", threads=1)
    assert first.layout("output") == second.layout("input") == second.layout("grad_input") == Layout("NCHW16c")
    second.bind(input=first.tensor("output"))


@pytest.mark.parametrize(
    "tag", ["", "nchx", "NCHH", "NCHW16", "NCHW0c", "NCHW16k", "NCHW4h", "NCHW8cc", "NCHW9999c", "KCHW", 3]
)
def test_bad_tags(tag):
    with pytest.raises(DescriptorError, match="layout"):
        Layout(tag)


def test_bad_conversions():
    with pytest.raises(DescriptorError, match="4 axes but the shape"):
        convert(np.zeros((2, 3, 4), "f"), "NCHW")
    with pytest.raises(DescriptorError, match="dtype"):
        convert(np.zeros((2, 3, 4), "int64"), "NCW")
    with pytest.raises(BindError, match="real numbers"):
        convert(np.zeros((2, 3, 4), "complex64"), "NCW", "float32")
    with pytest.raises(BindError, match="real numbers"):
        convert([[[None, 10**400]]], "NCW")
    with pytest.raises(BindError, match="logical shape"):
        convert(numbered(1, 2, 3), "NCW").copy_from(numbered(1, 3, 2))


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ("nchw", "NCHW"),
        ("nhwc", "NHWC"),
        ("acdb", "NHWC"),
        ("chwn", "CHWN"),
        ("nChw16c", "NCHW16c"),
        ("aBcd8b", "NCHW8c"),
        ("oihw", "KCRS"),
        ("hwio", "RSCK"),
        ("OIhw16i16o", "KCRS16c16k"),
        ("OIhw8i16o2i", "KCRS8c16k2c"),
        ("Ohwi16o", "KRSC16k"),
        ("ABcd16b16a", "KCRS16c16k"),
        ("nCdhw16c", "NCDHW16c"),
        ("nwc", "NWC"),
        ("nc", "NC"),
    ],
)
def test_onednn_names_are_spellings_of_ours(theirs, ours):
    assert Layout(theirs) == Layout(ours) and str(Layout(theirs)) == ours


def test_onednn_names_follow_the_role():
    shapes = (2, 4, 9, 9), (4, 4, 3, 3)
    plain = ConvDescriptor(*shapes, input_layout="acdb", filter_layout="acdb")
    assert (plain.input_layout.tag, plain.filter_layout.tag) == ("NHWC", "KRSC")
    # A transposed layer's filter has its input channels first.
    assert ConvDescriptor(*shapes, transposed=True, filter_layout="OIhw16i16o").filter_layout.tag == "CKRS16k16c"
    with pytest.raises(DescriptorError, match="leave the g out"):
        Layout("gOIhw16i16o")
    with pytest.raises(DescriptorError, match="another kind of tensor"):
        ConvDescriptor(*shapes, input_layout="oihw")
