"""The reductions for awkward layers: taps as channels, segments of taps, blocked copies, bytes, and a ReLU's mask."""

import dataclasses

import numpy as np
import pytest
import torch
from effort import examples
from geometries import descriptors, geometries, layouts
from harness import check_exact, offers, pass_planner, relative_error, run, small_integers, some_plan
from hypothesis import assume, given
from hypothesis import strategies as st

import convplan
from convplan import ConvDescriptor
from convplan.codegen.targets.cpu import host_target

PASSES = ("fwd", "bwd", "upd")
PLAIN = dict.fromkeys(("input_layout", "filter_layout", "output_layout"), "channels_first")


@st.composite
def tiled_layers(draw):
    """Along the last axis each point of the wide tensor lies in exactly one window."""
    channels, taps, windows = draw(st.integers(1, 8)), draw(st.sampled_from([2, 5, 16, 37])), draw(st.integers(1, 4))
    stride = (draw(st.integers(1, 2)), taps if windows > 1 else draw(st.integers(1, 50)))
    keywords = {"stride": stride, "padding": (draw(st.integers(0, 1)), 0), "accumulate": draw(st.booleans())}
    keywords |= draw(layouts(2)) | {"dtype": draw(st.sampled_from(["float32", "bfloat16", "uint8"]))}
    if draw(st.booleans()):
        return ConvDescriptor((2, 11, 5, windows), (11, channels, 3, taps), transposed=True, **keywords)
    fused = {"bias": draw(st.booleans()), "relu_mask": draw(st.booleans())}
    return ConvDescriptor((2, channels, 7, taps * windows), (11, channels, 3, taps), **keywords, **fused)


@examples(14, times=27)
@given(tiled_layers(), st.sampled_from(PASSES), st.integers(0, 999))
def test_taps_as_channels(desc, pass_name, seed):
    assume(offers(pass_planner(desc, pass_name, host_target(), 2, "direct"), "patch"))
    check_exact(desc, pass_name, seed, plan=some_plan(desc, pass_name, np.random.default_rng(seed), solver="patch"))


def test_taps_as_channels_under_a_padding_mode():
    desc = ConvDescriptor((2, 1, 6, 28), (11, 1, 3, 16), stride=(1, 16), padding=(1, 2), padding_mode="reflect")
    check_exact(desc, "bwd", plan=some_plan(desc, "bwd", np.random.default_rng(0), solver="patch"))


@st.composite
def overlapping_layers(draw):
    """The descriptor, and its pass that writes the wide tensor."""
    channels, taps = draw(st.sampled_from([1, 1, 2, 5])), draw(st.sampled_from([16, 37, 100]))
    stride, windows = draw(st.sampled_from([1, 3, 16, 40])), draw(st.sampled_from([1, 2, 9, 30]))
    low, high = draw(st.integers(-3, 7)), draw(st.integers(-3, 7))
    keywords = {"stride": (draw(st.integers(1, 2)), stride), "padding": (draw(st.integers(0, 1)), (low, high))}
    keywords |= draw(layouts(2)) | {"dtype": draw(st.sampled_from(["float32", "bfloat16", "uint8"]))}
    keywords |= {"accumulate": draw(st.booleans()), "stats": draw(st.sampled_from([(), "max"]))}
    filter_shape = (11, channels, 3, taps)
    if draw(st.booleans()):
        fused = {"bias": draw(st.booleans()), "post_ops": draw(st.sampled_from([(), ["add", "relu"]]))}
        return ConvDescriptor((3, 11, 2, windows), filter_shape, transposed=True, **keywords, **fused), "fwd"
    width = (windows - 1) * stride + taps - low - high
    return ConvDescriptor((3, channels, 4, width), filter_shape, relu_mask=draw(st.booleans()), **keywords), "bwd"


@examples(14, times=27)
@given(overlapping_layers(), st.integers(0, 999))
def test_windows_computed_apart_and_added(case, seed):
    desc, pass_name = case
    assume(offers(pass_planner(desc, pass_name, host_target(), 2, "direct"), "overlap"))
    check_exact(desc, pass_name, seed, plan=some_plan(desc, pass_name, np.random.default_rng(seed), solver="overlap"))


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_windows_in_several_rounds(padding_mode):
    desc = ConvDescriptor((5, 1, 16, 300), (4, 1, 2, 100), padding=(1, 9), padding_mode=padding_mode)
    check_exact(desc, "bwd", plan=some_plan(desc, "bwd", np.random.default_rng(0), solver="overlap"))


@pytest.mark.parametrize("width", [300, 301, 304])
def test_a_kernel_about_as_wide_as_its_image_multiplies_no_padding(width):
    desc = ConvDescriptor((8, 1, 60, width), (100, 1, 4, 300))

    def cycles(pass_name):
        return pass_planner(desc, pass_name, convplan.describe_target("avx512"), 1, "auto").choices()[0].cycles

    assert cycles("bwd") < 8 * cycles("fwd")


def test_the_input_gradient_of_a_few_pixels_reads_the_filter_in_place():
    desc = ConvDescriptor.parse("mb1ic520ih1oc1000kh1")
    assert convplan.make_plan(desc, passes="bwd", target="avx512").knobs("bwd")["pack_filter"] == "in place"
    check_exact(desc, "bwd")


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(
    "layer, keywords",
    [
        ("mb2ic20iw70oc24kw8pw3", {}),
        ("mb2ic20iw70oc24kw11dw2pw15", {"padding_mode": "reflect"}),
        ("mb1ic16iw90oc16kw31pw15", {}),
        ("mb2ic8iw80oc16kw41sw4pw20", {}),
        ("mb2ic8iw30oc16kw20sw2pw3", {"transposed": True}),
        ("mb1ic16ih20oc16kh9ph4", {}),
        ("mb1ic16ih20iw12oc16kh13kw3ph6pw1", {}),
    ],
)
def test_long_filters_in_segments(layer, keywords, pass_name):
    assert relative_error(ConvDescriptor.parse(layer, **keywords), pass_name, algorithm="winograd") < 1e-5


def test_long_filters_of_bytes_stay_exact():
    for pass_name in ("fwd", "bwd"):
        check_exact(ConvDescriptor.parse("mb2ic20iw70oc24kw11pw5", dtype="uint8"), pass_name, algorithm="winograd")


@pytest.mark.parametrize("taps", [8, 9, 11, 12])
def test_no_segment_lets_a_later_sample_into_a_causal_layer(taps):
    desc = ConvDescriptor((1, 64, 200), (64, 64, taps), padding="causal")
    planner = pass_planner(desc, "fwd", host_target(), 1, "auto")
    assert bool(offers(planner, "winograd")) == (taps != 11)  # whose last segment would reach too far
    data = small_integers(desc, "fwd")
    data["input"][..., 101:] = np.nan
    knobs = (offers(planner, "winograd") or planner.choices())[0].as_mapping()
    y = run(convplan.create_layer(desc, passes="fwd", plan=convplan.Plan({"fwd": knobs})), "fwd", data)["output"]
    assert np.isfinite(y[..., :101]).all()


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(
    "layer, keywords",
    [
        ("mb3ic20id6ih7iw18oc24kd3kh3kw3pd1ph1pw1", {"bias": True, "relu_mask": True}),
        ("g2mb2ic32ih19oc64kh3ph1", {"accumulate": True, "stats": "max", "padding_mode": "circular"}),
        ("mb5ic3ih300oc18kh3", {"input_halo": 1, "input_layout": "channels_first"}),  # in several rounds
    ],
)
def test_plain_layouts_pass_through_blocked_copies(layer, keywords, pass_name):
    desc = ConvDescriptor.parse(layer, **PLAIN | keywords)
    assert "blocked copy" in convplan.explain(desc, passes=pass_name, algorithm="winograd")
    assert relative_error(desc, pass_name, algorithm="winograd") < 1e-5


def test_blocked_copies_of_bytes_keep_zero_points_and_the_epilogue():
    fused = {"zero_points": ("input", "output"), "scaled": True, "bias": True, "post_ops": ["add", "relu"]}
    desc = ConvDescriptor.parse("mb2ic20ih18oc24kh3ph1", dtype="uint8", output_dtype="uint8", **PLAIN, **fused)
    check_exact(desc, "fwd", algorithm="winograd")


@examples(11, times=28)
@given(descriptors(typed=True, shapes=geometries()), st.integers(0, 999))
def test_a_relu_mask_under_any_plan(desc, seed):
    desc = dataclasses.replace(desc, relu_mask=True)
    check_exact(desc, "bwd", seed, plan=some_plan(desc, "bwd", np.random.default_rng(seed)))


def test_a_relu_mask_is_pytorchs_way_back_through_a_relu():
    before = torch.randn(2, 5, 6, 6, dtype=torch.float64)
    before[0, 0, 0, :3] = torch.tensor([0.0, -0.0, torch.nan])
    w, dy = torch.randn(4, 5, 3, 3, dtype=torch.float64), torch.randn(2, 4, 4, 4, dtype=torch.float64)
    x = before.requires_grad_().relu()
    torch.conv2d(x, w).backward(dy)
    desc = ConvDescriptor(x.shape, w.shape, dtype="float64", relu_mask=True)
    data = {"input": x.detach().numpy(), "filter": w.numpy(), "grad_output": dy.numpy(), "grad_input": np.ones(x.shape)}
    got = run(convplan.create_layer(desc, passes="bwd"), "bwd", data)["grad_input"]
    np.testing.assert_allclose(got, before.grad.numpy(), atol=1e-12)
