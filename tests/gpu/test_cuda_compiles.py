"""Real NVRTC compiles every kind of kernel, and what it makes of them is sound."""

import re

import pytest
from disassembly import innermost_with
from effort import either
from harness import pass_planner

from convplan import ConvDescriptor
from convplan.codegen.cuda.emit import emit_program
from convplan.codegen.cuda.nvrtc import compile_source, cubin
from convplan.codegen.targets.gpu import typical_gpu
from convplan.layouts.elements import BFLOAT16, FLOAT32
from convplan.layouts.layout import Layout, arrange
from convplan.memory.cpu_copy import Side
from convplan.memory.gpu_copy import copy_program
from convplan.workbench.suites import SUITES

ISAS = ("sm_80", "sm_90")
WIDE, DEPTHWISE = "mb4ic64ih14oc64kh3ph1", "g64mb4ic64ih14oc64kh3ph1"
FUSED = {"scaled": True, "bias": True, "post_ops": ["add", "gelu", "sin"], "stats": ("batch", "max")}
QUANTISED = {"dtype": "uint8", "output_dtype": "uint8", "scaled": True, "zero_points": ("input", "filter", "output")}
# name: (layer, options, pass, what the PTX must have)
FAMILIES = {
    "bfloat16": (WIDE, {"dtype": "bfloat16"}, "fwd", ["m16n8k16.row.col.f32.bf16", "ldmatrix", "cp.async.cg"]),
    "float16": (WIDE, {"dtype": "float16", "bias": True}, "upd", ["m16n8k16.row.col.f32.f16", "x4.trans"]),
    "float8": (WIDE, {"dtype": "float8_e4m3fn"}, "bwd", ["m16n8k16.row.col.f32.f16"]),
    "tf32": (WIDE, {"tf32": True}, "bwd", ["m16n8k8.row.col.f32.tf32", "cvt.rna"]),
    "int8": (WIDE, {"dtype": "int8"}, "upd", ["m16n8k32.row.col.s32.s8.s8"]),
    "quantised": (WIDE, QUANTISED, "fwd", ["m16n8k32.row.col.s32.u8.s8"]),
    "int16": (WIDE, {"dtype": "int16"}, "fwd", ["mad.lo"]),
    "float32": (WIDE, {"input_layout": "NCHW", "padding_mode": "reflect"}, "bwd", ["fma.rn.f32", "cp.async"]),
    "float64": (WIDE, {"dtype": "float64", **FUSED}, "fwd", ["fma.rn.f64"]),
    "fused": (WIDE, {"dtype": "bfloat16", **FUSED}, "fwd", ["mma.sync", "atom.global.max"]),
    "depthwise": (DEPTHWISE, {"dtype": "bfloat16", **FUSED}, "fwd", ["ld.global.v"]),
    "depthwise upd": (DEPTHWISE, {}, "upd", ["ld.global.v"]),
}


def source_of(desc, pass_name, isa, aligned=True, **knobs):
    planner = pass_planner(desc, pass_name, typical_gpu(isa), 1, "auto", False)
    return emit_program(planner.lower(planner.best() | knobs), planner.target, desc.input_shape[0], aligned).text


def compiled_soundly(source, isa, name):
    compiled = compile_source(source, isa)
    log = compiled.log
    # CUDA's sine keeps a few words on the stack, for huge arguments.
    unwanted = "spill" if re.search(r"\bsinf?\(", source) else "spill|stack frame"
    assert set(re.findall(rf"(\d+) bytes (?:{unwanted})", log)) == {"0"}, f"{name}: {log}"
    assert "Performance Loss" not in log, f"{name}: {log}"  # such as wgmma instructions that wait for each other
    if "raise_registers" in source:  # with fewer at the start, the trade would wait for ever
        assert "Used 128 registers" in log, f"{name}: {log}"
    return compiled


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_family_compiles(family, isa):
    layer, options, pass_name, instructions = FAMILIES[family]
    compiled = compiled_soundly(source_of(ConvDescriptor.parse(layer, **options), pass_name, isa), isa, family)
    assert compiled.cubin.startswith(b"\x7fELF") and f".target {isa}" in compiled.ptx
    assert [each for each in instructions if each not in compiled.ptx] == []
    assert ("mma.sync" in compiled.ptx) == any("m16n8" in each or "mma" in each for each in instructions)


@pytest.mark.parametrize("family", ["bfloat16", "float16", "float8", "fused"])
def test_cuda_family_compiles_for_warp_groups(family):
    _, options, pass_name, _ = FAMILIES[family]
    desc = ConvDescriptor.parse("mb64ic256ih28oc256kh3ph1", **options)
    assert "wgmma" not in source_of(desc, pass_name, "sm_90")
    assert "wgmma.mma_async" in compiled_soundly(source_of(desc, pass_name, "sm_90a"), "sm_90a", family).ptx


@pytest.mark.parametrize("groups", [(1, 1), (1, 2), (2, 1)], ids=str)
@pytest.mark.parametrize("own", [(64, 64), (64, 128), (128, 64), (64, 256), (128, 128), (256, 64)], ids=str)
def test_cuda_every_tile_of_warp_groups_compiles(groups, own):
    """`own` is one group's part of the tile. Each shape has its own budget of registers."""
    desc = ConvDescriptor.parse("mb64ic256ih14oc256kh3ph1", dtype="bfloat16")
    rows, columns = (min(count * side, 256) for count, side in zip(groups, own, strict=True))
    knobs = {"tile_rows": rows, "tile_columns": columns, "warp_rows": groups[0], "warp_columns": groups[1], "stages": 3}
    for pass_name in either(["upd"], ["fwd", "bwd", "upd"]):
        compiled_soundly(source_of(desc, pass_name, "sm_90a", **knobs), "sm_90a", pass_name)


@pytest.mark.parametrize("isa", ISAS)
def test_cuda_conversion_and_unaligned_code_compile(isa, cache_folder):
    sides = (
        Side(kind, arrange(Layout(tag), (4, 40, 9, 9)).axes) for kind, tag in ((FLOAT32, "NCHW"), (BFLOAT16, "NHWC"))
    )
    conversion = emit_program(copy_program(*sides), typical_gpu(isa), 1, True).text
    for source in (conversion, source_of(ConvDescriptor.parse(WIDE, dtype="float16"), "fwd", isa, aligned=False)):
        assert cubin(source, isa, flush_subnormals=True).startswith(b"\x7fELF")
    assert sum(path.is_file() for path in cache_folder.rglob("*")) == 2


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@pytest.mark.parametrize(
    ("isa", "options"),
    [
        ("sm_80", {}),
        ("sm_80", {"dtype": "float16", "input_layout": "NCHW", "output_layout": "NCHW", "filter_layout": "KCRS"}),
        ("sm_90", {"tf32": True}),
        ("sm_90a", {"dtype": "bfloat16"}),
    ],
    ids=["float32", "float16-nchw", "tf32", "wgmma"],
)
def test_cuda_resnet50_spills_nothing(isa, options, pass_name):
    layers = sorted({entry.geometry for entry in SUITES["resnet50"].entries()})
    for layer in either(layers[::8], layers):
        desc = ConvDescriptor.parse(f"mb64{layer}", **options)
        compiled_soundly(source_of(desc, pass_name, isa), isa, layer)


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
def test_cuda_3x3_loops_have_few_instructions_beside_wgmma(pass_name, tmp_path):
    layers = sorted({entry.geometry for entry in SUITES["resnet50"].entries() if "kh3" in entry.geometry})
    wide = [layer for layer in layers if "ic64" not in layer]  # for 64 channels the plan may be `mma`
    for layer in either(wide[::3], wide):
        source = source_of(ConvDescriptor.parse(f"mb64{layer}", dtype="bfloat16"), pass_name, "sm_90a")
        cubin = compiled_soundly(source, "sm_90a", layer).cubin
        multiplying, copying = (innermost_with(opcode, cubin, tmp_path) for opcode in ("HGMMA", "LDGSTS"))
        products = multiplying.count("HGMMA")
        assert len(multiplying) - products <= 8 * products, (layer, multiplying)
        assert len(copying) <= 10 * copying.count("LDGSTS"), (layer, copying)


def test_cuda_code_serves_neighbouring_batch_sizes():
    descs = (ConvDescriptor.parse(f"mb{batch}ic256ih56oc256kh3ph1", dtype="bfloat16") for batch in (120, 128))
    assert len({source_of(desc, "fwd", "sm_90") for desc in descs}) == 1
