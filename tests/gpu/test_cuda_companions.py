"""The layers beside a convolution, slices and scaled conversions, on the emulation and on a card."""

import companion_harness as companions
import gpu_harness
import numpy as np
import pytest
import slices
from harness import assert_exact, pass_planner, small_integers
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import stored

import convplan
from convplan import ConvDescriptor, ElementwiseDescriptor, NormDescriptor, PoolDescriptor
from convplan.codegen.cuda.emit import emit_program
from convplan.codegen.cuda.gpu import open_gpu
from convplan.codegen.cuda.nvrtc import compile_source
from convplan.codegen.targets.gpu import typical_gpu
from convplan.problem.kinds import operation_of

BYTES = {"dtype": "uint8", "tensor_scales": ("input", "output"), "zero_points": ("input", "output")}
SHAPE = (32, 64, 28, 28)


@pytest.mark.parametrize("kind", companions.KINDS)
@settings(max_examples=2)
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_cuda_any_companion(cupy, kind, data, seed):
    desc = data.draw(companions.descriptors(kind))
    plan = companions.some_plan(desc, np.random.default_rng(seed), open_gpu().target, 1) if seed % 2 else None
    companions.check(desc, seed, run=gpu_harness.run, device="cuda", plan=plan)


@pytest.mark.parametrize(
    "desc",
    [
        NormDescriptor((2, 6, 40, 40)),
        NormDescriptor((2, 6, 40, 40), kind="group", groups=2),
        NormDescriptor((2, 6, 40, 40), kind="layer"),
        ElementwiseDescriptor((2, 6, 40, 40), ["mul"], residual_shape=(2, 6, 1, 1)),
    ],
    ids=["batch", "group", "layer", "gate"],
)
def test_cuda_folds_many_parts_of_a_sum_in_a_tree(cupy, desc):
    with convplan.create_layer(desc, device="cuda") as layer:
        assert "fold_parts" in layer.source(layer.passes[-1])
    companions.check(desc, run=gpu_harness.run, device="cuda")


@pytest.mark.parametrize(
    "desc",
    [
        PoolDescriptor((2, 20, 7, 9), 3, padding=1, dtype="int8"),
        PoolDescriptor((2, 20, 7, 9), 3, padding=1, kind="average", **BYTES),
        ElementwiseDescriptor((2, 20, 7, 9), ["add"], **BYTES),
    ],
    ids=["max", "average", "add"],
)
def test_cuda_8_bit_companions(cupy, desc):
    companions.check(desc, run=gpu_harness.run, device="cuda")


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
def test_cuda_fully_connected(cupy, pass_name):
    gpu_harness.check_exact(ConvDescriptor((37, 24), (10, 24), bias=True), pass_name)


def test_cuda_scales_of_the_residual_and_the_result(cupy):
    both = ("residual", "output")
    keywords = {"scaled": True, "post_ops": ["add"], "tensor_scales": both, "zero_points": both}
    desc = ConvDescriptor.parse("ic16ih5oc20kh3", dtype="uint8", output_dtype="uint8", **keywords)
    gpu_harness.check_exact(desc, "fwd")


def test_cuda_slices(cupy):
    desc = slices.sliced(ConvDescriptor.parse("ic16ih5oc20kh3"), "NHWC")
    data, layer = small_integers(desc, "fwd"), convplan.create_layer(desc, passes="fwd", device="cuda")
    assert_exact(desc, "fwd", data, slices.run(layer, "fwd", data), layer.plan)
    with pytest.raises(convplan.UnsupportedError, match="on the CPU"):
        layer.entry_point("fwd")
    companions.check(slices.sliced(PoolDescriptor((2, 7, 6), 2), "NWC"), run=slices.run, device="cuda")


def test_cuda_quantising(cupy):
    x = np.random.default_rng(0).normal(0, 8, (2, 21, 9)).astype("f")
    want = stored(x / np.float32(0.1), "uint8", 131)
    tensor = convplan.convert(cupy.asarray(x), "NWC16c", "uint8", scale=0.1, zero_point=131)
    np.testing.assert_array_equal(tensor.data.get(), convplan.convert(want, "NWC16c").data)
    real = convplan.convert(tensor, "NCW", "float32", scale=2, zero_point=3)
    np.testing.assert_array_equal(real.numpy(), (want.astype("f") - 3) * 2)


@pytest.mark.parametrize(
    "desc",
    [
        PoolDescriptor(SHAPE, 3, stride=2, padding=1, dtype="bfloat16"),
        PoolDescriptor(SHAPE, 2, kind="average", **BYTES),
        NormDescriptor(SHAPE, post_ops=["add", "relu"], momentum=0.1),
        NormDescriptor(SHAPE, kind="layer", post_ops=["gelu"], dtype="float16"),
        convplan.ResizeDescriptor(SHAPE, 45, kind="linear"),
        ElementwiseDescriptor(SHAPE, ["mul"], residual_shape=(32, 64, 1, 1)),
        convplan.SoftmaxDescriptor(SHAPE, dtype="float64"),
    ],
    ids=repr,
)
def test_cuda_companions_compile(desc):
    target = typical_gpu("sm_90")
    for name in operation_of(desc).passes:
        planner = pass_planner(desc, name, target, 1, "auto", False)
        compiled = compile_source(emit_program(planner.lower(planner.best()), target, 32, True).text, target.isa)
        assert compiled.cubin.startswith(b"\x7fELF") and "ld.global" in compiled.ptx
