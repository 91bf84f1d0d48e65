"""Any NumPy view gives the right result, or a clear error."""

import itertools

import numpy as np
import pytest
from harness import small_integers
from reference import expected

import convplan

PLAIN = dict.fromkeys(("input_layout", "output_layout", "filter_layout"), "channels_first")
DESC = convplan.ConvDescriptor((2, 5, 6, 7), (4, 5, 3, 2), **PLAIN)


def inside(base_shape, cut):
    def view(values):
        array = cut(np.full(base_shape(values.shape), np.nan, values.dtype))
        array[...] = values
        return array

    return view


def misaligned(values):
    return inside(lambda shape: shape, lambda a: np.zeros(a.nbytes + 1, "B")[1:].view(a.dtype).reshape(a.shape))(values)


def field(values):
    records = np.zeros(values.shape, [("tag", "B"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


# name: (a view with the values, or with some of them repeated; whether it can be bound for reading)
VIEWS = {
    "plain": (np.copy, True),
    "part of a batch": (inside(lambda s: (s[0] + 2, *s[1:]), lambda a: a[1:-1]), True),
    "read-only": (lambda values: np.broadcast_to(values, values.shape), True),
    "subclass": (np.ma.array, True),
    "sliced channels": (inside(lambda s: (s[0], s[1] + 1, *s[2:]), lambda a: a[:, 1:]), False),
    "every other column": (inside(lambda s: (*s[:-1], 2 * s[-1]), lambda a: a[..., ::2]), False),
    "reversed": (inside(lambda s: s, lambda a: a[::-1, :, ::-1]), False),
    "permuted": (inside(lambda s: (s[2], s[0], s[3], s[1]), lambda a: a.transpose(1, 3, 0, 2)), False),
    "fortran": (np.asfortranarray, False),
    "broadcast": (lambda values: np.broadcast_to(values[:1, :, :1], values.shape), False),
    "byte-swapped": (lambda values: values.astype(values.dtype.newbyteorder()), False),
    "misaligned": (misaligned, False),
    "field of a record": (field, False),
}


@pytest.fixture(scope="module")
def layer():
    return convplan.create_layer(DESC, passes="fwd", algorithm="direct")


@pytest.mark.parametrize(("name", "role"), list(itertools.product(VIEWS, ("input", "filter", "output"))))
def test_bind_takes_a_view_as_it_is_or_says_what_to_do(layer, name, role):
    data, (view, binds) = small_integers(DESC, "fwd"), VIEWS[name]
    layer.bind(**data)
    given = view(data[role])
    if binds and not (name == "read-only" and role == "output"):
        data[role] = given
        layer.bind(**data)
    else:
        with pytest.raises(convplan.BindError, match=rf"^{role} .*(layer\.tensor|writable)"):
            layer.bind(**{role: given})
    layer.execute("fwd")
    np.testing.assert_array_equal(data["output"], expected(DESC, "fwd", data)["output"])


@pytest.mark.parametrize("name", VIEWS)
def test_conversions_and_one_shot_calls_read_any_view(name):
    data = {role: VIEWS[name][0](values) for role, values in small_integers(DESC, "fwd").items()}
    for layout in ("NCHWc", "NHWC"):
        np.testing.assert_array_equal(convplan.convert(data["input"], layout).numpy(), data["input"])
    want = expected(DESC, "fwd", {role: np.array(values, "f") for role, values in data.items()})["output"]
    np.testing.assert_allclose(convplan.conv(data["input"], data["filter"]), want, atol=1e-3)
