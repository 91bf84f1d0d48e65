"""A convolution with no spatial axes."""

import numpy as np
import pytest
from effort import examples
from harness import check_exact, some_plan
from hypothesis import given
from hypothesis import strategies as st

import convplan
from convplan import ConvDescriptor

FUSED = {"bias": True, "scaled": True, "post_ops": ["add", "relu"]}


@examples(22, times=28)
@given(
    st.tuples(st.sampled_from([5, 1, 0, 37]), st.sampled_from([24, 2, 130]), st.sampled_from([10, 2, 70])),
    st.sampled_from([{}, {"bias": True}, {"groups": 2}, {"stats": ("batch", "max")}, {"relu_mask": True}, FUSED]),
    st.sampled_from(["float32", "float32", "float64", "bfloat16", "uint8"]),
    st.tuples(*[st.sampled_from(["auto", "NC", "CN", "NC8c"])] * 2, st.sampled_from(["auto", "KC", "CK"])),
    st.sampled_from(["fwd", "bwd", "upd"]),
    st.integers(0, 2**16),
)
def test_any_layout_type_and_plan(sizes, keywords, dtype, layouts, pass_name, seed):
    batch, inputs, outputs = sizes
    layouts = dict(zip(("input_layout", "output_layout", "filter_layout"), layouts, strict=True))
    shapes = (batch, inputs), (outputs, inputs // keywords.get("groups", 1))
    desc = ConvDescriptor(*shapes, dtype=dtype, **layouts, **keywords)
    pass_name = "fwd" if desc.post_ops else pass_name
    check_exact(desc, pass_name, seed, plan=some_plan(desc, pass_name, np.random.default_rng(seed)), threads=2)


@pytest.mark.parametrize("transposed", [False, True])
def test_plain_arrays_bind(transposed):
    x, w = np.arange(12, dtype="f").reshape(3, 4), np.arange(16, dtype="f").reshape(4, 4)
    plain = dict.fromkeys(("input_layout", "output_layout", "filter_layout"), "channels_first")
    layer = convplan.create_layer(ConvDescriptor(x.shape, w.shape, transposed=transposed, **plain))
    layer.bind(input=x, filter=w, output=(y := np.empty((3, 4), "f")))
    layer.execute("fwd")
    np.testing.assert_array_equal(y, x @ (w if transposed else w.T))
    np.testing.assert_array_equal(y, (convplan.conv_transpose if transposed else convplan.conv)(x, w))


def test_one_row_sums_along_a_plain_filter():
    desc = ConvDescriptor((1, 300), (70, 300), filter_layout="channels_first")
    for target in ("avx2", "avx512", "neon"):
        assert convplan.make_plan(desc, passes="fwd", target=target, threads=2).knobs("fwd")["lanes"] == "sum", target
    check_exact(desc, "fwd")
