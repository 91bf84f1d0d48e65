"""Under "auto", Winograd's algorithm is safe for any data: what it cannot take goes to a direct kernel."""

import dataclasses

import numpy as np
import pytest
from effort import either, examples
from geometries import descriptors, geometries
from harness import check_exact, pass_planner, run, small_integers, some_knobs
from hypothesis import assume, given
from hypothesis import strategies as st
from ranges import at_many_sizes, over_range
from reference import WRITES, contract, expected

import convplan
from convplan import ConvDescriptor
from convplan.codegen.targets.cpu import host_target
from convplan.problem.prologue import ConvWithPrologue, Prologue

SHAPES = geometries(taps=(3, 3, 3, 2, 1, 4, 5, 7, 11), strides=(1, 1, 1, 2, 3), ranks=(1, 2, 2, 2, 3), groups=(1, 1, 2))
OPERANDS = {"fwd": ("input", "filter"), "bwd": ("grad_output", "filter"), "upd": ("input", "grad_output")}
SCALES = (1e-30, 1e-5, 1.0, 300.0, 1e7, 1e20, 3e38)


def screened_plan(desc, pass_name, rng):
    """Any Winograd plan, for a layer that is made with the default algorithm."""
    try:
        planner = pass_planner(desc, pass_name, host_target(), 2, "winograd", False)
        plan = convplan.Plan({pass_name: some_knobs(planner, rng)})
        return convplan.make_plan(desc, passes=pass_name, plan=plan, threads=2)
    except convplan.UnsupportedError:
        assume(False)


def sums(desc, pass_name, source, other):
    given = dict(zip(OPERANDS[pass_name], (source.astype("d"), other.astype("d")), strict=True))
    return contract(desc, pass_name, *(given.get(role) for role in ("input", "filter", "grad_output")))


def result_of(layer, desc, pass_name, source, other):
    data = small_integers(desc, pass_name)
    for role, values in zip(OPERANDS[pass_name], (source, other), strict=True):
        data[role] = values.astype(data[role].dtype)
    return run(layer, pass_name, data)[WRITES[pass_name]].astype("d")


def noise(desc, pass_name, rng):
    data = small_integers(desc, pass_name)
    return [rng.uniform(-1, 1, data[role].shape).astype("f") for role in OPERANDS[pass_name]]


def patches(shape, rng):
    """A few boxes of pixels: single ones, corners, edges and large regions."""
    marked = np.zeros(shape, bool)
    for _ in range(rng.integers(1, 4)):
        starts = [rng.choice([0, size - 1, rng.integers(size)]) for size in shape[2:]]
        lengths = [rng.choice([1, 1, 2, size]) for size in shape[2:]]
        box = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        marked[(rng.integers(shape[0]), slice(None), *box)] = True
    return marked


def norms(desc, pass_name, other):
    """The Euclidean norm of what each result multiplies the source by: a filter, or in upd a channel's gradient."""
    channels = other.shape[1]
    squares = np.square(other, dtype="d")
    if pass_name == "upd":
        of_channel = squares.sum((0, *range(2, other.ndim))).reshape(desc.groups, 1, channels // desc.groups)
        by_row = of_channel.repeat(desc.filter_shape[0] // desc.groups, 1) if desc.transposed else of_channel
        return np.sqrt(by_row).reshape(desc.filter_shape[0], -1, *[1] * (other.ndim - 2))
    by_group = squares.reshape(desc.groups, len(other) // desc.groups, channels, -1).sum(3)
    results_are_rows = (pass_name == "fwd") != desc.transposed
    return np.sqrt(by_group.sum(2 if results_are_rows else 1)).reshape(-1, *[1] * (other.ndim - 2))


def assert_within_bound(layer, desc, pass_name, scales, source, other):
    """`source` is at most `scales` in magnitude, which takes few values."""
    largest = 0.0
    for scale in np.unique(scales):
        largest = np.where(sums(desc, pass_name, scales == scale, np.ones(other.shape)) > 0, scale, largest)
    error = abs(result_of(layer, desc, pass_name, source, other) - sums(desc, pass_name, source, other))
    assert (error <= 1e-3 * largest * norms(desc, pass_name, other)).all(), f"{desc} with {layer.plan}"


def assert_same_reach(layer, desc, pass_name, source, other):
    """NaN and infinity reach just the results that multiply one, and leave the others accurate."""
    bad = ~np.isfinite(source), ~np.isfinite(other)
    reached = sums(desc, pass_name, bad[0], np.ones(other.shape)) + sums(desc, pass_name, np.ones(source.shape), bad[1])
    want = sums(desc, pass_name, np.where(bad[0], 0, source), np.where(bad[1], 0, other))
    got = result_of(layer, desc, pass_name, source, other)
    np.testing.assert_array_equal(np.isfinite(got), reached == 0, f"{desc} with {layer.plan}")
    np.testing.assert_allclose(got[reached == 0], want[reached == 0], rtol=0, atol=1e-4 * max(abs(want).max(), 1))


def assert_safe(layer, desc, pass_name, rng, draws=4):
    source, other = noise(desc, pass_name, rng)
    other *= 2**-12  # so that the largest true sums are finite
    for ground, patch in [(0.0, 1.0), (1.0, 0.0), *rng.choice(SCALES, (draws, 2))]:
        scales = np.where(patches(source.shape, rng), patch, ground)
        assert_within_bound(layer, desc, pass_name, scales, (source * scales).astype("f"), other)
        if pass_name == "upd":  # where a window lies in one channel, so the others must not vouch for it
            scales[:, rng.random(source.shape[1]) < 0.7] = max(ground, patch)
            assert_within_bound(layer, desc, pass_name, scales, (source * scales).astype("f"), other)
    for which in (0, 1):
        operands = noise(desc, pass_name, rng)
        spoilt = operands[which].reshape(-1)
        spoilt[rng.choice([0, spoilt.size - 1, *rng.integers(spoilt.size, size=2)], 2)] = np.nan, -np.inf
        assert_same_reach(layer, desc, pass_name, *operands)


def bare(desc):
    return dataclasses.replace(desc, bias=False, accumulate=False, relu_mask=False)


def winograd_layer(desc, pass_name, algorithm="auto", **knobs):
    plan = convplan.make_plan(desc, passes=pass_name, algorithm="winograd", threads=2)
    plan = plan.with_pass(pass_name, {**plan.knobs(pass_name), **knobs})
    return convplan.create_layer(desc, passes=pass_name, plan=plan, algorithm=algorithm, threads=2)


@pytest.mark.parametrize("pass_name", OPERANDS)
@examples(9, times=45)
@given(descriptors(shapes=SHAPES), st.integers(0, 999))
def test_any_plan_on_any_data(pass_name, desc, seed):
    desc, rng = bare(desc), np.random.default_rng(seed)
    plan = screened_plan(desc, pass_name, rng)
    with convplan.create_layer(desc, passes=pass_name, plan=plan, constant_filter=seed % 3 == 0) as layer:
        assert_safe(layer, desc, pass_name, rng)


@pytest.mark.parametrize("pass_name", OPERANDS)
@examples(3, times=40)
@given(geometries(taps=(3, 3, 2, 5), ranks=(1, 2, 2), channels=(16, 17, 48), groups=(1,)), st.integers(0, 999))
def test_any_plan_at_any_size(pass_name, shapes, seed):
    rng = np.random.default_rng(seed)
    desc = over_range(ConvDescriptor(**shapes), rng)
    with convplan.create_layer(desc, passes=pass_name, plan=screened_plan(desc, pass_name, rng)) as layer:
        for fixed in at_many_sizes(layer, rng, count=2):
            assert_safe(layer, fixed, pass_name, rng, draws=1)


@pytest.mark.parametrize("pass_name", OPERANDS)
@pytest.mark.parametrize("isa", ["generic", "avx2"] if "avx2" in host_target().features else ["generic"])
def test_narrower_vectors(isa, pass_name):
    desc = ConvDescriptor.parse("mb2ic24ih13oc40kh3ph1")
    plan = convplan.make_plan(desc, passes=pass_name, algorithm="winograd", target=isa)
    with convplan.create_layer(desc, passes=pass_name, plan=plan, isa=isa) as layer:
        assert_safe(layer, desc, pass_name, np.random.default_rng(0))


@pytest.mark.parametrize("pass_name", OPERANDS)
@pytest.mark.parametrize("channels", either([16, 32], [16, 32, 128]))
def test_the_bound_holds_on_both_sides_of_the_threshold(channels, pass_name):
    """The hardest case: the largest tiles, and a filter that lies almost wholly in the channel that has the peaks."""
    desc, rng = ConvDescriptor((2, channels, 24, 24), (channels, channels, 3, 3), padding=1), np.random.default_rng(0)
    source, other = noise(desc, pass_name, rng)
    source = np.sign(source)
    if pass_name != "upd":
        np.moveaxis(other, 1 if pass_name == "fwd" else 0, 0)[0] *= 1000
    with winograd_layer(desc, pass_name, tile_outputs=(6, 6), **{"parts": 1} if pass_name == "upd" else {}) as layer:
        for peak in (*np.geomspace(15, 120, 20), 1000.0):
            scales = np.ones(source.shape)
            scales[:, 0, 3::7, 2::9] = peak
            assert_within_bound(layer, desc, pass_name, scales, source * scales, other)


@pytest.mark.parametrize("pass_name", OPERANDS)
@pytest.mark.parametrize(
    "text", ["mb2ic64ih25oc32kh3ph1", "ic32ih19oc32kh3sh2ph1", "ic32iw301oc32kw11dw2pw15", "ic32id9oc16kd3pd1"]
)
def test_ordinary_data_stays_with_winograd(pass_name, text):
    """It then has the same bits as without a screen."""
    desc, rng = ConvDescriptor.parse(text), np.random.default_rng(0)
    source, other = noise(desc, pass_name, rng)
    with winograd_layer(desc, pass_name) as screened, winograd_layer(desc, pass_name, "winograd") as plain:
        second_image_black = source * (np.arange(len(source)) == 0).reshape(-1, *[1] * (source.ndim - 1))
        for each in (source, np.maximum(source - 0.3, 0), np.ones_like(source), source * 1e-25, second_image_black):
            got, want = (result_of(layer, desc, pass_name, each, other) for layer in (screened, plain))
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tile_outputs", [(2, 2), (3, 3), (6, 6)])
def test_a_wild_input_under_a_zero_gradient_changes_nothing(tile_outputs, transposed):
    desc, rng = (
        ConvDescriptor((2, 32, 19, 20), (32, 32, 3, 3), padding=1, transposed=transposed),
        np.random.default_rng(0),
    )
    x, dy = noise(desc, "upd", rng)
    with winograd_layer(desc, "upd", tile_outputs=tile_outputs, parts=1) as layer:
        for wild in (1e7, 1e12, -3.4e38):
            missing = patches(x.shape, rng) & (rng.random((32, 1, 1)) < 0.1)
            masked = np.where(sums(desc, "fwd", missing, np.ones(desc.filter_shape)) > 0, 0, dy)
            got = result_of(layer, desc, "upd", np.where(missing, wild, x), masked)
            np.testing.assert_allclose(got, sums(desc, "upd", x, masked), rtol=0, atol=1e-3)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tile_outputs", [(2, 2), (4, 4)])
def test_a_tap_that_reads_only_the_zeros_of_one_channel_has_no_gradient(tile_outputs, transposed):
    desc = ConvDescriptor((2, 32, 14, 14), (32, 32, 3, 3), padding=1, transposed=transposed)
    x, dy = noise(desc, "upd", np.random.default_rng(0))
    x[:, 3, 1:], x[:, 20, :, :-1] = 0, 0  # only an edge is left, which a third of the taps never read
    x[:, 20] *= 1e-28
    with winograd_layer(desc, "upd", tile_outputs=tile_outputs, parts=1) as layer:
        got, want = result_of(layer, desc, "upd", x, dy), sums(desc, "upd", x, dy)
    assert (want == 0).sum() == 2 * 3 * 32
    np.testing.assert_array_equal(got == 0, want == 0)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)


@pytest.mark.parametrize("knobs", [{"chunk": 1, "shared_images": 0}, {"chunk": 2, "shared_images": 2}], ids=str)
def test_the_epilogue_runs_once_whichever_kernel_takes_a_chunk(knobs):
    fused = {"bias": True, "accumulate": True, "post_ops": ["add", "relu"], "stats": "max"}
    desc, rng = ConvDescriptor.parse("mb2ic64ih20oc21kh3ph1", **fused), np.random.default_rng(0)
    data = {role: rng.uniform(-1, 1, each.shape).astype("f") for role, each in small_integers(desc, "fwd").items()}
    data["input"][0, :32, ::5] = data["input"][0, :32, 1::5] = data["input"][0, :32, 2::5] = 0
    data["input"][1, 32:, :4, :4] = 0
    with winograd_layer(desc, "fwd", tile_outputs=(4, 4), tiles=25, **knobs) as layer:
        got = run(layer, "fwd", data)
    for role, want in expected(desc, "fwd", data).items():
        np.testing.assert_allclose(got.get(role, want), want, rtol=0, atol=1e-4)


def test_a_screen_sees_what_the_prologue_makes():
    shapes, rng = {"input_shape": (1, 32, 20, 20), "filter_shape": (32, 32, 3, 3)}, np.random.default_rng(0)
    desc = ConvWithPrologue(prologue=Prologue(("input_bias",), (1, 32), (("relu",),)), **shapes)
    x, w = noise(desc, "fwd", rng)
    x[:, :, 5:12, 5:12] = -7
    with winograd_layer(desc, "fwd", tile_outputs=(6, 6)) as layer:
        data = small_integers(desc, "fwd") | {"input": x, "filter": w, "input_bias": np.full((1, 32), 2, "f")}
        got = run(layer, "fwd", data)["output"]
    assert not got[:, :, 5:10, 5:10].any()
    np.testing.assert_allclose(got, sums(ConvDescriptor(**shapes), "fwd", np.maximum(x + 2, 0), w), atol=1e-3)


@pytest.mark.parametrize("pass_name", ["fwd", "bwd"])
@pytest.mark.parametrize("pack_filter", ["shared", "per item"])
def test_a_masked_tap_lets_nothing_through(pass_name, pack_filter):
    desc, rng = ConvDescriptor.parse("mb1ic32ih20oc32kh3ph1"), np.random.default_rng(0)
    source, w = noise(desc, pass_name, rng)
    w[:, :, 2 if pass_name == "fwd" else 0] = 0  # the row below
    changed = source.copy()
    changed[:, :, 9:] *= 2
    with winograd_layer(desc, pass_name, tile_outputs=(4, 4), pack_filter=pack_filter) as layer:
        before, after = (result_of(layer, desc, pass_name, each, w) for each in (source, changed))
    np.testing.assert_array_equal(before[:, :, :9], after[:, :, :9])


@pytest.mark.parametrize("pass_name", ["fwd", "bwd"])
@examples(6, times=50)
@given(descriptors(typed=True, shapes=SHAPES, dtypes=["float32", "float64", "bfloat16"]), st.integers(0, 999))
def test_a_filter_of_whole_numbers_is_exact(pass_name, desc, seed):
    plan = screened_plan(desc, pass_name, np.random.default_rng(seed))
    check_exact(desc, pass_name, seed, plan=plan, constant_filter=seed % 3 == 0)
