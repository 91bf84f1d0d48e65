"""Kernels for a range of sizes, on the emulation and on a card."""

import companion_harness as companions
import companion_reference
import gpu_harness
import graphs
import numpy as np
import pytest
from geometries import descriptors
from harness import assert_exact, pass_planner, small_integers
from hypothesis import given, settings
from hypothesis import strategies as st
from ranges import at_many_sizes, over_range, with_shape

import convplan
from convplan import ConvDescriptor, Size
from convplan.codegen.cuda.emit import emit_program
from convplan.codegen.cuda.nvrtc import compile_source
from convplan.codegen.targets.gpu import typical_gpu

SEEDS = st.integers(0, 999)


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@settings(max_examples=gpu_harness.EXAMPLES // 3)
@given(descriptors(typed=True), SEEDS)
def test_cuda_convolutions_over_ranges(cupy, pass_name, desc, seed):
    rng = np.random.default_rng(seed)
    desc = over_range(desc, rng)
    plan = gpu_harness.some_plan(desc, pass_name, rng) if seed % 2 else None
    with convplan.create_layer(desc, passes=pass_name, device="cuda", plan=plan) as layer:
        for fixed in at_many_sizes(layer, rng, count=1):
            data = small_integers(fixed, pass_name, seed)
            assert_exact(fixed, pass_name, data, gpu_harness.run(layer, pass_name, data), layer.plan)


@pytest.mark.parametrize("kind", ["pool", "resize", "softmax", "elementwise", "group", "layer"])
@settings(max_examples=gpu_harness.EXAMPLES // 10)
@given(data=st.data(), seed=SEEDS)
def test_cuda_companions_over_ranges(cupy, kind, data, seed):
    rng = np.random.default_rng(seed)
    with convplan.create_layer(over_range(data.draw(companions.descriptors(kind)), rng), device="cuda") as layer:
        for fixed in at_many_sizes(layer, rng, count=1):
            given = companions.operands(fixed, seed)
            got = companions.results(layer, given, run=gpu_harness.run)
            companions.assert_close(fixed, got, companion_reference.expected(fixed, given), str(fixed))


def test_cuda_network_over_a_range(cupy):
    network = convplan.create_network(graphs.residual_block((2, 16, Size("n", 1, 50)))[0], device="cuda")
    for length in (1, 50, 13):
        network.resize(n=length)
        data = graphs.arrays_for(x=(2, 16, length))
        wanted = graphs.residual_block((2, 16, length))[1](data["x"])
        np.testing.assert_array_equal(graphs.run(network, data)["y"], wanted)


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@pytest.mark.parametrize("groups", [1, 64])
def test_nvrtc_takes_sizes_whatever_their_names(pass_name, groups):
    shape = Size("int", 1, 64), 64, Size("höhe", 7, 448), Size("images", 7, 448)
    desc, target = ConvDescriptor(shape, (64, 64 // groups, 3, 3), padding=1, groups=groups), typical_gpu("sm_90")
    planner = pass_planner(desc, pass_name, target, 1, "auto", False)
    source = emit_program(planner.lower(planner.best()), target, 64, aligned=True)
    assert "höhe" not in source.text and ".entry" in compile_source(source.text, source.isa).ptx


@pytest.mark.parametrize(("channels", "pass_name"), [(2, "upd"), (16, "fwd")])
def test_cuda_circular_padding_wraps_around_a_size_that_changes(cupy, channels, pass_name):
    """The position before the first is negative, and its remainder by the length is taken at run time."""
    shape = 2, channels, Size("length", 3, 40)
    desc = ConvDescriptor(shape, (channels, channels, 3), padding=1, padding_mode="circular")
    with convplan.create_layer(desc, passes=pass_name, device="cuda") as layer:
        layer.resize(length=7)
        fixed = with_shape(desc, (2, channels, 7))
        data = small_integers(fixed, pass_name)
        assert_exact(fixed, pass_name, data, gpu_harness.run(layer, pass_name, data), layer.plan)
