"""Element types, atoms and epilogues in whole layers."""

import ctypes

import numpy as np
import pytest
from effort import examples
from geometries import descriptors
from harness import check_exact, relative_error, run, small_integers, some_plan
from hypothesis import given
from hypothesis import strategies as st
from reference import BINARY_OPS, POST_OPS

import convplan
from convplan import ConvDescriptor

PASSES = ("fwd", "bwd", "upd")
SEEDS = st.integers(0, 999)


def check_some_plan(desc, pass_name, seed):
    plan = some_plan(desc, pass_name, np.random.default_rng(seed)) if seed % 2 else None
    check_exact(desc, pass_name, seed // 2, algorithm="direct", plan=plan, constant_filter=seed % 3 == 0)


@pytest.mark.parametrize("pass_name", PASSES)
@examples(19, times=40)
@given(descriptors(typed=True), SEEDS)
def test_every_type(pass_name, desc, seed):
    check_some_plan(desc, pass_name, seed)


@examples(28, times=43)
@given(descriptors(typed=True, fused=True), SEEDS)
def test_fused_epilogues(desc, seed):
    check_some_plan(desc, "fwd", seed)


def everywhere(desc, pass_name, role, **values):
    data = small_integers(desc, pass_name)
    data |= {name: np.full_like(data[name], value) for name, value in values.items()}
    return set(run(convplan.create_layer(desc, passes=pass_name), pass_name, data)[role].ravel().tolist())


def test_byte_products_never_saturate():
    desc = ConvDescriptor((1, 4, 3, 3), (16, 4, 1, 1), dtype="uint8")
    assert everywhere(desc, "fwd", "output", input=255, filter=127) == {129540}


def test_integer_sums_wrap():
    desc = ConvDescriptor((1, 2, 3), (16, 2, 1), dtype="int16")
    assert everywhere(desc, "fwd", "output", input=-32768, filter=-32768) == {-(2**31)}


@pytest.mark.parametrize("post_ops, want", [([], -(2**31)), (["relu"], 0)])
def test_an_accumulated_integer_sum_wraps_too(post_ops, want):
    desc = ConvDescriptor((1, 1, 1), (1, 1, 1), dtype="int8", accumulate=True, post_ops=post_ops)
    assert everywhere(desc, "fwd", "output", input=1, filter=1, output=2**31 - 1) == {want}


@pytest.mark.parametrize("bias_dtype", ["float32", "bfloat16"])
def test_sums_are_never_kept_in_a_narrow_type(bias_dtype):
    desc = ConvDescriptor((1, 1, 80, 80), (2, 1, 1, 1), stride=2, dtype="bfloat16", bias=True, bias_dtype=bias_dtype)
    assert everywhere(desc, "upd", "grad_bias", input=1, grad_output=1) == {1600}
    assert everywhere(desc, "upd", "grad_filter", input=1, grad_output=1) == {1600}


def test_bfloat16_training_writes_float32_gradients():
    desc = ConvDescriptor((3, 20, 9, 9), (24, 20, 3, 3), dtype="bfloat16", grad_filter_dtype="float32")
    assert relative_error(desc, "upd", algorithm="direct") < 1e-6


def test_an_int32_bias_is_added_before_the_scale():
    desc = ConvDescriptor(
        (1, 1, 4), (3, 1, 1), dtype="int8", output_dtype="int8", bias=True, bias_dtype="int32", scaled=True
    )
    assert everywhere(desc, "fwd", "output", input=3, filter=5, bias=10, scale=0.5) == {12}  # 12.5 goes to even


@pytest.mark.parametrize("name", [*POST_OPS, *BINARY_OPS])
def test_every_post_op_leaves_unused_lanes_and_halos_zero(name):
    numbers = {"clamp": (0.5, 2), "hardtanh": (0.5, 2), "leaky_relu": (0.1,), "elu": (1.5,)}
    numbers |= dict.fromkeys(("plus", "times", "divided_by"), (3,))
    op = name, *numbers.get(name, ())
    desc = ConvDescriptor((2, 3, 6), (19, 3, 2), post_ops=[op], output_halo=1)
    rng = np.random.default_rng(0)
    positive = {"input": rng.random(desc.input_shape, "f"), "filter": rng.random(desc.filter_shape, "f")}
    assert relative_error(desc, "fwd", positive if name in ("sqrt", "rsqrt", "log") else {}, algorithm="direct") < 1e-6


@pytest.mark.parametrize("channels", [16, 700])
@pytest.mark.parametrize("layout", ["auto", "channels_first"])
def test_the_residual_may_be_the_output(channels, layout):
    desc = ConvDescriptor((1, channels, 20, 20), (24, channels, 3, 3), post_ops=["add", "relu"], output_layout=layout)
    layer, data = convplan.create_layer(desc, algorithm="direct"), small_integers(desc, "fwd")
    apart = run(layer, "fwd", data)["output"]
    both = layer.tensor("output", data["residual"])
    layer.bind(output=both, residual=both)
    layer.execute("fwd")
    np.testing.assert_array_equal(both.numpy(), apart)


@pytest.mark.parametrize("flush", [False, True])
def test_subnormals_and_the_callers_flags(flush):
    desc = ConvDescriptor((4, 32, 32, 32), (32, 32, 1, 1))
    data = small_integers(desc, "fwd")
    data["input"][:], data["filter"][:] = 1, 2.0**-140
    layer, libm = convplan.create_layer(desc, passes="fwd", flush_subnormals=flush), ctypes.CDLL(None)
    assert set(run(layer, "fwd", data)["output"].ravel().tolist()) == {0 if flush else 2.0**-135}
    libm.feclearexcept(-1)
    layer.execute("fwd")
    assert libm.fetestexcept(-1) == 0
    assert np.float32(2.0**-140) * np.float32(2) == 2.0**-139


RESCALED = [
    {"tensor_scales": ("residual", "output"), "zero_points": ("input", "residual", "output")},
    {"tensor_scales": "output", "zero_points": "output"},  # which the residual shares
    {"tensor_scales": "residual", "zero_points": "output"},
    {"tensor_scales": ("residual", "output"), "zero_points": "residual", "residual_dtype": "int8"},
    {"tensor_scales": "output", "zero_points": "output", "residual_dtype": "float32", "accumulate": True},
]


@pytest.mark.parametrize("keywords", RESCALED, ids=str)
@pytest.mark.parametrize("geometry", ["ic24oc37kh3ph1", "g20ic20oc20kh3sh2", "ic24oc3kh1"])
def test_a_residual_and_a_result_with_scales_of_their_own(geometry, keywords):
    fused = {"scaled": True, "bias": True, "post_ops": ["add", ("clamp", -20, 90)]}
    desc = ConvDescriptor.parse(f"mb2ih7{geometry}", dtype="uint8", output_dtype="uint8", **fused, **keywords)
    check_exact(desc, "fwd", seed=len(geometry))


@pytest.mark.parametrize(
    "keywords",
    [
        {"output_dtype": "int32"},
        {"output_dtype": "uint8", "stats": "batch"},
        {"output_dtype": "int32", "scaled": True, "bias": True, "post_ops": ["add", "add"]},
    ],
    ids=["exact", "statistics", "scaled"],
)
def test_integer_sums_too_large_for_float32(keywords):
    check_exact(ConvDescriptor((2, 4096, 3), (9, 4096, 1), dtype="uint8", filter_dtype="uint8", **keywords), "fwd")
