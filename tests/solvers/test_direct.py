"""The direct solvers are exact on small integers, for every geometry, layout and plan."""

import numpy as np
import pytest
from effort import examples
from geometries import descriptors, geometries
from harness import check_exact, relative_error, run, small_integers, some_plan
from hypothesis import given
from hypothesis import strategies as st

import convplan
from convplan import ConvDescriptor
from convplan.codegen.targets.cpu import host_targets

PASSES = ("fwd", "bwd", "upd")
SEEDS = st.integers(0, 999)


@pytest.mark.parametrize("pass_name", PASSES)
@examples(22, times=42)
@given(descriptors(), SEEDS, st.sampled_from(list(host_targets())))
def test_heuristic_plans(pass_name, desc, seed, isa):
    check_exact(desc, pass_name, seed, algorithm="direct", isa=isa, threads=1 + seed % 3, constant_filter=seed % 4 == 0)


@pytest.mark.parametrize("pass_name", PASSES)
@examples(22, times=42)
@given(descriptors(), SEEDS)
def test_any_valid_plan(pass_name, desc, seed):
    check_exact(desc, pass_name, seed, threads=3, plan=some_plan(desc, pass_name, np.random.default_rng(seed), 3))


@examples(9, times=25)
@given(geometries())
def test_passes_are_adjoint(keywords):
    desc, rng = ConvDescriptor(**keywords), np.random.default_rng(0)
    x, w, dy = (rng.standard_normal(s, "f") for s in (desc.input_shape, desc.filter_shape, desc.output_shape))
    layer = convplan.create_layer(desc)
    results = {role: layer.tensor(role) for role in ("output", "grad_input", "grad_filter")}
    given_ = {"input": x, "filter": w, "grad_output": dy}
    layer.bind(**results, **{role: layer.tensor(role, values) for role, values in given_.items()})
    layer.execute("fwd")
    layer.execute("bwdupd")
    dots = [
        np.vdot(result.numpy().astype("d"), other) for result, other in zip(results.values(), (dy, x, w), strict=True)
    ]
    assert np.ptp(dots) <= 2e-5 * np.sqrt(desc.flops)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(
    "text, keywords",
    [
        ("mb2ic3ih40oc64kh7sh2ph3", {}),  # a stem
        ("mb2ic48ih20oc3kh3ph1", {}),  # a head
        ("mb2ic32ih9oc1kh4sh2ph1", {"transposed": True}),
        ("mb2ic3ih32oc48kh16sh16", {}),  # patches
        ("g48mb2ic48ih23oc48kh3ph1", {}),
        ("g48mb2ic48ih23oc48kh3sh2ph1", {}),
        ("g24mb1ic24ih20oc24kh13ph6", {}),
        ("g20mb2ic20iw300oc20kw31pw15", {}),
        ("g8mb2ic32ih12oc32kh3ph1", {}),
        ("mb2ic600ih7oc40kh3ph1", {}),  # more channels than stay in cache
        ("mb3ic20iw5000oc20kw2dw511", {"padding": "causal"}),
        ("mb1ic4iw3oc4kw2sw9pw20", {}),  # padding wider than everything else
        (
            "mb2ic8id3oc8kd1ih2kh1sh3ph1iw2kw2",
            {"padding_mode": "reflect", "input_layout": "NCDHW", "input_halo": (1, 0, 0)},
        ),
        ("mb40ic16ih48oc4kh3ph1", {"padding_mode": "reflect"}),  # several rounds of padded gradients
    ],
)
def test_shapes_with_schedules_of_their_own(pass_name, text, keywords):
    check_exact(ConvDescriptor.parse(text, bias=True, **keywords), pass_name, algorithm="direct")


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("accumulate", [False, True])
def test_empty_batch(pass_name, accumulate):
    desc = ConvDescriptor((0, 5, 6, 7), (19, 5, 3, 2), bias=True, accumulate=accumulate, stats=("batch", "max"))
    check_exact(desc, pass_name)


def test_long_sums_keep_their_accuracy():
    desc = ConvDescriptor((64, 2, 4000), (2, 2, 1))
    positive = {role: np.random.default_rng(0).random((64, 2, 4000), "f") for role in ("input", "grad_output")}
    assert relative_error(desc, "upd", positive, threads=1) < 1e-6


@pytest.mark.parametrize("groups", [1, 4, 20])
def test_a_nan_reaches_only_the_outputs_it_feeds(groups):
    desc = ConvDescriptor((2, 20, 9, 9), (20, 20 // groups, 3, 3), padding=1, groups=groups)
    data = small_integers(desc, "fwd")
    data["input"][1, 0, 4, 8] = np.nan
    fed = np.zeros(desc.output_shape, bool)
    fed[1, : 20 // groups, 3:6, 7:] = True
    output = run(convplan.create_layer(desc, passes="fwd", algorithm="direct"), "fwd", data)["output"]
    np.testing.assert_array_equal(np.isnan(output), fed)
