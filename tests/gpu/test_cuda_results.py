"""GPU layers give the reference's results, on the emulation and on a card if there is one."""

import numpy as np
import pytest
from geometries import descriptors
from gpu_harness import EXAMPLES, check_exact, run, some_plan, tiled
from harness import small_integers
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import WRITES, expected

import convplan
from convplan import ConvDescriptor
from convplan.codegen.maths.postops import POST_OPS

PASSES = ("fwd", "bwd", "upd")
SEEDS = st.integers(0, 999)
pytestmark = pytest.mark.usefixtures("cupy")

WIDE = {"input_shape": (2, 48, 9, 7), "filter_shape": (40, 48, 3, 3), "padding": 1, "stride": (1, 2)}
DEPTHWISE = {"input_shape": (2, 24, 9, 11), "filter_shape": (24, 1, 3, 3), "padding": 1, "groups": 24}
ATOMS = {
    "bfloat16": ({"dtype": "bfloat16"}, "mma bfloat16"),
    "float16": ({"dtype": "float16"}, "mma float16"),
    "float8": ({"dtype": "float8_e4m3fn", "filter_dtype": "float8_e5m2", "output_dtype": "float32"}, "mma float16"),
    "tf32": ({"tf32": True}, "mma tf32"),
    "int8": ({"dtype": "int8"}, "mma 8-bit"),
    "uint8": ({"dtype": "uint8"}, "mma 8-bit"),
    "float32": ({}, "fma"),
    "float64": ({"dtype": "float64"}, "fma"),
    "int16": ({"dtype": "int16"}, "fma"),
}


@pytest.mark.parametrize("pass_name", PASSES)
@settings(max_examples=EXAMPLES)
@given(descriptors(typed=True), SEEDS)
def test_cuda_geometries_types_and_plans(pass_name, desc, seed):
    plan = some_plan(desc, pass_name, np.random.default_rng(seed)) if seed % 2 else None
    check_exact(desc, pass_name, seed, aligned=seed % 5 != 1, plan=plan)


@settings(max_examples=EXAMPLES)
@given(descriptors(typed=True, fused=True), SEEDS)
def test_cuda_epilogues(desc, seed):
    check_exact(desc, "fwd", seed, plan=some_plan(desc, "fwd", np.random.default_rng(seed)))


@pytest.mark.parametrize("name", ATOMS)
def test_cuda_atoms(name):
    """The three passes read operands that lie along the sum and across it."""
    desc, atom = ConvDescriptor(**WIDE, **ATOMS[name][0]), ATOMS[name][1]
    plan = convplan.create_layer(desc, device="cuda", passes="fwd").plan
    assert plan.knobs("fwd")["atom"] == atom
    for pass_name in PASSES if name in ("bfloat16", "tf32", "uint8", "float32") else ("fwd", "upd"):
        check_exact(desc, pass_name)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("stride", [1, 2])
def test_cuda_depthwise(pass_name, stride):
    desc = ConvDescriptor(**DEPTHWISE, stride=stride, dtype="bfloat16", bias=True, stats=("batch", "max"))
    assert convplan.create_layer(desc, device="cuda", passes=pass_name).plan.knobs(pass_name)["solver"] == "depthwise"
    check_exact(desc, pass_name)


@pytest.mark.parametrize("shape", [WIDE, DEPTHWISE], ids=["wide", "depthwise"])
@pytest.mark.parametrize("points", [("input",), ("filter",), ("input", "filter", "output")], ids="+".join)
def test_cuda_zero_points(shape, points):
    check_exact(ConvDescriptor(**shape, dtype="uint8", zero_points=points, bias=True), "fwd")


@pytest.mark.parametrize("pass_name", PASSES)
def test_cuda_empty_batch(pass_name):
    check_exact(ConvDescriptor((0, 8, 5), (8, 8, 3), bias=True, stats=("batch", "max")), pass_name)


def _on_random_data(desc, pass_name):
    rng = np.random.default_rng(0)
    data = {role: rng.standard_normal(v.shape).astype(v.dtype) for role, v in small_integers(desc, pass_name).items()}
    got = run(convplan.create_layer(desc, device="cuda", passes=pass_name), pass_name, data)[WRITES[pass_name]]
    return got.astype("d"), expected(desc, pass_name, data)["value"]


@pytest.mark.parametrize(
    ("options", "least", "most"), [({}, 0, 1e-6), ({"tf32": True}, 1e-5, 1e-3), ({"dtype": "float64"}, 0, 1e-14)]
)
def test_cuda_keeps_its_precision_unless_tf32_is_asked_for(options, least, most):
    got, want = _on_random_data(ConvDescriptor(**WIDE, **options), "fwd")
    assert least <= np.linalg.norm(got - want) / np.linalg.norm(want) <= most


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cuda_post_ops_are_accurate(dtype):
    """Each chain keeps its values where the next step is well conditioned."""
    chains = [
        [("elu", 0.5), "gelu", "gelu_tanh", "silu", "hardswish", ("leaky_relu", 0.1), "tanh", "exp", "sqrt", "log"],
        ["neg", "sigmoid", "rsqrt", ("clamp", 0, 2), "sin", "cos", "square", "relu", "abs"],
        ["add", "max", "mul", "min", "div", "sub"],
        ["prelu", "gelu_coarse", "erf", "softplus", ("hardtanh", 0.5, 1), "hardsigmoid"],
        [("clamp", 0.6, 1.4), "round"],
        ["abs", "keep", ("plus", 3), "times_kept", ("divided_by", 6), "plus_kept", ("times", 0.3)],
        ["less_than", "selects", "equal_to"],
        ["greater_than", "selects"],
    ]
    assert {op if isinstance(op, str) else op[0] for chain in chains for op in chain} == set(POST_OPS)
    for chain in chains:
        got, want = _on_random_data(ConvDescriptor((1, 1, 300), (2, 1, 1), dtype=dtype, post_ops=chain), "fwd")
        np.testing.assert_allclose(got, want, rtol=100 * np.finfo(dtype).eps, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [WIDE, DEPTHWISE], ids=["wide", "depthwise"])
def test_cuda_nan_reaches_only_what_it_feeds(shape):
    desc = ConvDescriptor(**shape, dtype="float16")
    for pass_name in ("fwd", "upd"):
        data = small_integers(desc, pass_name)
        data["input"][1, 5, -1, -1] = np.nan
        got = run(convplan.create_layer(desc, device="cuda", passes=pass_name), pass_name, data)[WRITES[pass_name]]
        marks = {role: np.ones_like(values) for role, values in data.items()} | {"input": np.isnan(data["input"]) * 1.0}
        np.testing.assert_array_equal(np.isnan(got), expected(desc, pass_name, marks)["value"] > 0)


@pytest.mark.parametrize(
    ("shape", "plan"),
    [(WIDE, None), (WIDE, tiled("upd", "mma float16", (16, 64, 16), split=2)), (DEPTHWISE, None)],
    ids=["wide", "part of a tile for each tap", "depthwise"],
)
def test_cuda_nan_in_a_transposed_input_misses_the_taps_that_are_cropped(shape, plan):
    channels = shape["filter_shape"][0]
    desc = ConvDescriptor(**shape | {"input_shape": (2, channels, 5, 6)}, transposed=True, dtype="float16")
    data = small_integers(desc, "upd")
    want = expected(desc, "upd", data)["grad_filter"]
    data["input"][0, 2, 0, 0] = data["input"][1, 5, -1, 3] = np.nan
    want[2, :, 1:, 1:] = want[5, :, :2] = np.nan
    got = run(convplan.create_layer(desc, device="cuda", passes="upd", plan=plan), "upd", data)["grad_filter"]
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("NHWC", "bfloat16"), ("NCHW16c", "float32"), ("CHWN3c", "int8"), (convplan.Layout("NCHW", 1), "float8_e4m3fn")],
    ids=str,
)
def test_cuda_convert_agrees_with_the_host(cupy, layout, dtype):
    values = np.random.default_rng(0).standard_normal((3, 21, 10, 7), "f") * 50
    view = np.s_[::-1, :, 1::2]
    tensor, want = (
        convplan.convert(cupy.asarray(values)[view], layout, dtype),
        convplan.convert(values[view], layout, dtype),
    )
    assert tensor.device == "cuda:0" and tensor.data.get().tobytes() == want.data.tobytes()
    assert tensor.numpy().tobytes() == want.numpy().tobytes()


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(
    ("layer", "layout", "copied"),
    [
        ("mb2ic24ih7oc16kh3ph1", "channels_first", True),
        ("mb2ic3ih9oc8kh3sh2", "channels_last", True),
        ("mb2ic24ih6oc16kh1", "channels_first", False),
    ],
)
def test_cuda_copies_operands_that_it_could_not_read_in_vectors(pass_name, layer, layout, copied):
    layouts = dict.fromkeys(("input_layout", "filter_layout", "output_layout"), layout)
    desc = ConvDescriptor.parse(layer, dtype="float16", **layouts)
    plan = tiled(pass_name, "mma float16", (32, 32, 32))
    explained = convplan.create_layer(desc, device="cuda", passes=pass_name, plan=plan).explain()
    assert ("copied to channels-last" in explained) == copied
    check_exact(desc, pass_name, plan=plan)
