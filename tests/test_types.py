"""Element types, atoms and epilogues in whole layers."""

import ctypes
import dataclasses
import re

import numpy as np
import pytest
from geometries import descriptors
from harness import check_exact, relative_error, run, small_integers, some_plan
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import BINARY_OPS, POST_OPS

import convplan
from convplan import ConvDescriptor
from convplan.codegen import atoms
from convplan.codegen.cpu import jit
from convplan.codegen.cpu.emit import emit_program
from convplan.codegen.cpu.runtime import runtime_ir
from convplan.codegen.target import ISAS, Target, host_target
from convplan.planner import PassPlanner

PASSES = ("fwd", "bwd", "upd")
SEEDS = st.integers(0, 999)


def check_some_plan(desc, pass_name, seed):
    plan = some_plan(desc, pass_name, np.random.default_rng(seed)) if seed % 2 else None
    check_exact(desc, pass_name, seed // 2, algorithm="direct", plan=plan, constant_filter=seed % 3 == 0)


@pytest.mark.parametrize("pass_name", PASSES)
@settings(max_examples=50)
@given(descriptors(typed=True), SEEDS)
def test_every_type(pass_name, desc, seed):
    check_some_plan(desc, pass_name, seed)


@settings(max_examples=80)
@given(descriptors(typed=True, fused=True), SEEDS)
def test_fused_epilogues(desc, seed):
    check_some_plan(desc, "fwd", seed)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8", "int8"])
@settings(max_examples=12)
@given(descriptors(), SEEDS)
def test_code_for_avx512_with_its_atoms_spelt_out(pass_name, dtype, desc, seed):
    """Any host can run 512-bit code and dot products in pieces, which checks all but the instructions themselves."""
    wide = dataclasses.replace(host_target(), vector_bytes=64, registers=32)
    plain = tuple(dataclasses.replace(atom, intrinsic="") for atom in atoms.ATOMS)
    fields = {name: value for name, value in vars(desc).items() if "dtype" not in name}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atoms, "ATOMS", plain)
        patch.setattr("convplan.codegen.target.host_targets", lambda: {"wide": wide, "generic": host_target_generic})
        check_some_plan(ConvDescriptor(**fields, dtype=dtype), pass_name, seed)


host_target_generic = host_target("generic")


def target_for(isa, *extras):
    triple = "aarch64-unknown-linux-gnu" if isa == "neon" else "x86_64-unknown-linux-gnu"
    return Target(isa, triple, frozenset([*ISAS[isa].needs, *extras]), ISAS[isa].vector_bytes, ISAS[isa].registers)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(
    "target, dtype, instruction",
    [
        (target_for("avx512"), "float32", r"vfmadd\d+ps.*zmm"),
        (target_for("avx512"), "float64", r"vfmadd\d+pd.*zmm"),
        (target_for("avx512"), "bfloat16", r"vfmadd\d+ps.*zmm"),
        (target_for("avx512", "avx512bf16"), "bfloat16", r"vdpbf16ps.*zmm"),
        (target_for("avx512"), "uint8", r"vpmaddwd.*zmm"),
        (target_for("avx512", "avx512vnni"), "uint8", r"vpdp(busd|wssd).*zmm"),
        (target_for("avx512", "avx512vnni"), "int16", r"vpdpwssd.*zmm"),
        (target_for("avx2"), "float32", r"vfmadd\d+ps.*ymm"),
        (target_for("avx2"), "int8", r"vpmaddwd.*ymm"),
        (target_for("avx2", "avxvnni"), "uint8", r"vpdp(busd|wssd).*ymm"),
        (target_for("neon"), "float32", r"fmla"),
    ],
    ids=lambda value: value.isa if isinstance(value, Target) else value,
)
@pytest.mark.parametrize("text", ["mb4ic128ih28oc128kh3ph1", "mb1ic64iw9000oc64kw3"])
def test_each_target_gets_its_instruction_and_spills_nothing(pass_name, target, dtype, instruction, text):
    desc = ConvDescriptor.parse(text, dtype=dtype)
    planner = PassPlanner(desc, pass_name, target, 2, "direct", False)
    assembly = jit.assembly(emit_program(planner.lower(planner.best()), target), target)
    hottest = max(
        re.split(r"\n\.LBB|\n\t(?:j[a-z]+|b\.[a-z]+)\t", assembly),
        key=lambda block: len(re.findall(instruction, block)),
    )
    assert len(re.findall(instruction, hottest)) >= 40
    assert not re.search(r"[yz]mm\d+, -?\d*\(%r[sb]p\)|st[rp]\tq.*\[sp", hottest)


@pytest.mark.parametrize(
    "target", [target_for("avx512", "avx512vnni", "avx512bf16"), target_for("neon")], ids=["avx512", "neon"]
)
@settings(max_examples=40)
@given(descriptors(typed=True), st.sampled_from(PASSES))
def test_other_targets_compile_without_run_time_helpers(target, desc, pass_name):
    planner = PassPlanner(desc, pass_name, target, 2, "auto", False)
    assembly = jit.assembly(emit_program(planner.lower(planner.best()), target), target)
    assert set(re.findall(r"\t(?:callq|bl)\t(\w+)", assembly)) <= {"memset", "memcpy"}


def test_the_thread_runtime_compiles_for_arm():
    assembly = jit.assembly(runtime_ir(target_for("neon")), target_for("neon")).lower()
    assert "msr\tfpcr" in assembly and "msr\tfpsr" in assembly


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
    op = {"clamp": ("clamp", 0.5, 2), "leaky_relu": ("leaky_relu", 0.1), "elu": ("elu", 1.5)}.get(name, name)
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
