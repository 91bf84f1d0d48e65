"""The warp-group instructions, on the emulation and on a Hopper card."""

import dataclasses

import pytest
from geometries import descriptors
from gpu_harness import EXAMPLES, check_exact, tiled
from hypothesis import given, settings
from hypothesis import strategies as st

import convplan
from convplan import ConvDescriptor, DescriptorError
from convplan.codegen.cuda.gpu import open_gpu

LAYER = "mb2ic72ih9oc136kh3ph1"


@pytest.fixture
def hopper(cupy):
    if open_gpu().target.isa != "sm_90":
        pytest.skip("needs a Hopper card")


@pytest.mark.parametrize(
    ("pass_name", "dtype", "tile", "knobs"),
    [
        ("fwd", "bfloat16", (128, 128, 64), {"warp_rows": 2, "stages": 3}),
        ("fwd", "float8_e5m2", (128, 64, 64), {"split": 2}),
        ("bwd", "float16", (64, 256, 64), {}),
        ("bwd", "bfloat16", (64, 64, 64), {"stages": 5}),
        ("upd", "bfloat16", (128, 128, 64), {"warp_columns": 2}),
        ("upd", "float16", (128, 64, 64), {"stages": 4}),
    ],
)
def test_cuda_warp_groups(hopper, pass_name, dtype, tile, knobs):
    """The passes read operands that lie along the sum and across it. Some sums take several laps of the stages."""
    atom = "wgmma bfloat16" if dtype == "bfloat16" else "wgmma float16"
    check_exact(ConvDescriptor.parse(LAYER, dtype=dtype), pass_name, plan=tiled(pass_name, atom, tile, **knobs))


def test_cuda_warp_groups_with_an_epilogue(hopper):
    fused = {"bias": True, "scaled": True, "post_ops": ["add", "relu"], "stats": ("batch", "max")}
    desc = ConvDescriptor.parse(LAYER, dtype="bfloat16", **fused)
    check_exact(desc, "fwd", plan=tiled("fwd", "wgmma bfloat16", (64, 128, 64)))


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@settings(max_examples=EXAMPLES // 3)
@given(desc=descriptors(), seed=st.integers(0, 999))
def test_cuda_any_geometry_in_warp_groups(hopper, pass_name, desc, seed):
    desc = dataclasses.replace(desc, dtype="float16", filter_dtype="float16", output_dtype="float16")
    plan = tiled(pass_name, "wgmma float16", (64, 64, 64), stages=2 + seed % 3)
    check_exact(desc, pass_name, seed, aligned=seed % 5 != 1, plan=plan)


def test_cuda_warp_groups_are_asked_for_by_isa(hopper):
    desc = ConvDescriptor.parse("mb64ic256ih28oc256kh3ph1", dtype="bfloat16")
    atoms = [convplan.make_plan(desc, device="cuda", isa=isa).knobs("fwd")["atom"] for isa in (None, "sm_90a")]
    assert atoms == ["mma bfloat16", "wgmma bfloat16"]


def test_cuda_warp_groups_are_refused_where_they_cannot_run(machine):
    desc = ConvDescriptor.parse(LAYER, dtype="bfloat16")
    with pytest.raises(DescriptorError, match="needs a tile_depth of 64"):
        convplan.create_layer(desc, device="cuda", passes="fwd", plan=tiled("fwd", "wgmma bfloat16", (64, 64, 32)))
    machine.card["major"] = 10
    with pytest.raises(DescriptorError, match="atom is 'wgmma bfloat16'"):
        convplan.create_layer(desc, device="cuda:1", passes="fwd", plan=tiled("fwd", "wgmma bfloat16", (64, 64, 64)))
    with pytest.raises(DescriptorError, match="cuda:1 is sm_100; leave isa out"):
        convplan.create_layer(desc, device="cuda:1", isa="sm_90a")
