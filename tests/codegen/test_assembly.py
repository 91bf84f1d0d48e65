"""The machine code for every kind of CPU, read without being run."""

import re
import subprocess
import tempfile

import pytest
import system_packages
from effort import examples
from geometries import cases
from harness import pass_planner
from hypothesis import given

from convplan import ConvDescriptor
from convplan.codegen.cpu import jit
from convplan.codegen.cpu.emit import emit_program
from convplan.codegen.runtime.workers import runtime_module
from convplan.codegen.targets.cpu import described_cpu, typical_cpu

PASSES = ("fwd", "bwd", "upd")
LAYERS = ("mb4ic128ih28oc128kh3ph1", "mb1ic64iw9000oc64kw3")


def cpu(isa, *optional):
    return described_cpu(isa, typical_cpu(isa).triple, optional)


def best_ir(desc, pass_name, target, algorithm="direct"):
    planner = pass_planner(desc, pass_name, target, 2, algorithm, False)
    return emit_program(planner.lower(planner.best()), target)


def hottest_block(ir, target, instruction):
    blocks = re.split(r"\n\.LBB|\n\t(?:j[a-z]+|b\.[a-z]+)\t", jit.assembly(ir, target))
    return max(blocks, key=lambda block: len(re.findall(instruction, block)))


@pytest.mark.parametrize("pass_name, text", [("fwd", LAYERS[0]), ("bwd", LAYERS[1]), ("upd", LAYERS[0])])
@pytest.mark.parametrize(
    "target, dtype, instruction",
    [
        (cpu("avx512"), "float32", r"vfmadd\d+ps.*zmm"),
        (cpu("avx512"), "float64", r"vfmadd\d+pd.*zmm"),
        (cpu("avx512"), "bfloat16", r"vfmadd\d+ps.*zmm"),
        (cpu("avx512", "avx512bf16"), "bfloat16", r"vdpbf16ps.*zmm"),
        (cpu("avx512"), "uint8", r"vpmaddwd.*zmm"),
        (cpu("avx512", "avx512vnni"), "uint8", r"vpdp(busd|wssd).*zmm"),
        (cpu("avx512", "avx512vnni"), "int8", r"vpdpbusd.*zmm"),
        (cpu("avx512", "avx512vnni"), "int16", r"vpdpwssd.*zmm"),
        (cpu("avx2"), "float32", r"vfmadd\d+ps.*ymm"),
        (cpu("avx2"), "int8", r"vpmaddwd.*ymm"),
        (cpu("avx2", "avxvnni"), "uint8", r"vpdp(busd|wssd).*ymm"),
        (cpu("avx2", "avxvnni"), "int8", r"vpdpbusd.*ymm"),
        (cpu("neon"), "float32", r"fmla.*\.s\[\d\]"),
        (cpu("neon"), "float64", r"fmla.*\.d\[\d\]"),
        (cpu("neon"), "int8", r"smlal.*\.h\[\d\]"),
        (cpu("neon", "dotprod"), "int8", r"sdot.*\.4b\[\d\]"),
        (cpu("neon", "dotprod"), "uint8", r"[su]dot.*\.4b\[\d\]"),
        (cpu("neon", "dotprod", "i8mm"), "uint8", r"(su|u)dot.*\.4b\[\d\]"),
        (cpu("neon", "bf16"), "bfloat16", "bfdot"),
    ],
    ids=lambda value: getattr(value, "isa", value),
)
def test_each_target_gets_its_instruction_and_spills_nothing(pass_name, target, dtype, instruction, text):
    hottest = hottest_block(best_ir(ConvDescriptor.parse(text, dtype=dtype), pass_name, target), target, instruction)
    assert len(re.findall(instruction, hottest)) >= 40
    assert not re.search(r"[yz]mm\d+, -?\d*\(%r[sb]p\)|st[rp]\t[qd].*\[(sp|x29)", hottest)


@pytest.mark.parametrize("target", [cpu("avx512", "avx512vnni"), cpu("neon", "dotprod")], ids=["vnni", "dotprod"])
def test_an_input_zero_point_keeps_the_byte_dot_product(target):
    ir = best_ir(ConvDescriptor.parse(LAYERS[0], dtype="uint8", zero_points=["input"]), "fwd", target)
    assert len(re.findall("vpdpbusd|sdot", hottest_block(ir, target, "vpdpbusd|sdot"))) >= 40


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(
    "dtype, instruction", [("bfloat16", "tdpbf16ps"), ("uint8", "tdpbu[su]d"), ("int8", "tdpbssd")]
)
def test_amx_assembles(pass_name, dtype, instruction):
    target = typical_cpu("amx")
    ir = best_ir(ConvDescriptor.parse(LAYERS[0], dtype=dtype), pass_name, target, "auto")
    assert b"\xc4\xe2\x78\x49\xc0" in jit.object_code(ir, target)  # tilerelease
    hottest = hottest_block(ir, target, instruction)
    assert len(re.findall(instruction, hottest)) == hottest.count("tileloadd") == 4
    assert "tilestored" not in hottest and "ldtilecfg" not in hottest


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("text, dtype", [("g128mb4ic128ih28oc128kh3ph1", "bfloat16"), (LAYERS[0], "float32")])
def test_layers_that_do_not_suit_tiles_use_avx512(pass_name, text, dtype):
    ir = best_ir(ConvDescriptor.parse(text, dtype=dtype), pass_name, typical_cpu("amx"))
    assert "tile" not in ir and "<16 x float>" in ir


@pytest.mark.parametrize(
    "target",
    [
        *map(typical_cpu, ("amx", "neon", "generic")),
        *(described_cpu("generic", f"{name}-unknown-linux-gnu") for name in ("riscv64", "powerpc64le", "s390x")),
    ],
    ids=lambda target: f"{target.isa} {target.triple.partition('-')[0]}",
)
@examples(4, times=38)
@given(cases())
def test_no_target_needs_run_time_helpers(target, case):
    desc, pass_name, _ = case
    code = jit.object_code(best_ir(desc, pass_name, target, "auto"), target)
    assert undefined_symbols(code) <= {"memset", "memcpy", ".TOC.", "_GLOBAL_OFFSET_TABLE_"}


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64", "riscv64"])
def test_no_generic_post_op_needs_more_than_the_maths_library(architecture):
    target = described_cpu("generic", f"{architecture}-unknown-linux-gnu")
    ops = ["sqrt", "rsqrt", "exp", "log", "tanh", "gelu", "sin", "cos", "div"]
    desc = ConvDescriptor((1, 4, 5), (4, 4, 1), dtype="float16", output_dtype="bfloat16", post_ops=ops)
    assert undefined_symbols(jit.object_code(best_ir(desc, "fwd", target), target)) == {"sinf", "cosf"}


def undefined_symbols(code):
    system_packages.require("aarch64-linux-gnu-readelf")
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        listing = subprocess.run(["aarch64-linux-gnu-readelf", "-sW", file.name], capture_output=True, check=True)
    assert b" FUNC " in listing.stdout
    return set(re.findall(r" UND (\S+)", listing.stdout.decode()))


def test_the_thread_runtime_compiles_for_arm():
    assembly = jit.assembly(str(runtime_module(cpu("neon"))), cpu("neon")).lower()
    assert "msr\tfpcr" in assembly and "msr\tfpsr" in assembly


def test_a_ragged_tile_reads_the_filter_in_place_without_masks():
    planner = pass_planner(ConvDescriptor.parse("mb1ic512iw3oc512kw3"), "fwd", cpu("avx2"), 2, "direct", False)
    ragged = planner.best() | {"tile_width": 7, "columns": 1, "pack_filter": "in place"}
    assembly = jit.assembly(emit_program(planner.lower(ragged), planner.target), planner.target)
    assert assembly.count("vmaskmov") < assembly.count("vfmadd") / 3
