"""The warp-group instructions, on the emulation and on a Hopper card."""

import pytest
from gpu_harness import check_exact, tiled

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
    """The passes read operands that lie along the sum and across it. With four stages, two steps run at once."""
    atom = "wgmma bfloat16" if dtype == "bfloat16" else "wgmma float16"
    check_exact(ConvDescriptor.parse(LAYER, dtype=dtype), pass_name, plan=tiled(pass_name, atom, tile, **knobs))


def test_cuda_warp_groups_with_an_epilogue(hopper):
    fused = {"bias": True, "scaled": True, "post_ops": ["add", "relu"], "stats": ("batch", "max")}
    desc = ConvDescriptor.parse(LAYER, dtype="bfloat16", **fused)
    check_exact(desc, "fwd", plan=tiled("fwd", "wgmma bfloat16", (64, 128, 64)))


def test_cuda_warp_groups_are_refused_where_they_cannot_run(machine):
    desc = ConvDescriptor.parse(LAYER, dtype="bfloat16")
    with pytest.raises(DescriptorError, match="needs a tile_depth of 64"):
        convplan.create_layer(desc, device="cuda", passes="fwd", plan=tiled("fwd", "wgmma bfloat16", (64, 64, 32)))
    machine.card["major"] = 10
    with pytest.raises(DescriptorError, match="atom is 'wgmma bfloat16'"):
        convplan.create_layer(desc, device="cuda:1", passes="fwd", plan=tiled("fwd", "wgmma bfloat16", (64, 64, 64)))
