"""Out-of-bounds accesses and geometry corners. Every check is exact, with all memory against an unreadable page."""

import dataclasses
import itertools

import numpy as np
import pytest
from effort import PASSES, batches, either
from geometries import descriptors, geometries
from harness import assert_exact, check_exact, offers, pass_planner, run, small_integers, some_knobs, some_plan
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st
from reference import WRITES, expected

import convplan
from convplan import ConvDescriptor
from convplan.codegen.targets.cpu import host_target, host_targets
from convplan.problem.conv_roles import allowed_passes

PLAIN = {"input_layout": "channels_first", "output_layout": "channels_first"}
LAYOUTS = ("auto", "channels_first", "channels_last")
MASKED = ConvDescriptor((2, 70, 9), (130, 70, 1), relu_mask=True)
UNSIGNED_FILTER = ConvDescriptor((2, 20, 9), (19, 20, 3), dtype="uint8", zero_points=["filter"], filter_dtype="uint8")


def small_1d_geometries():
    forms = [{"padding_mode": mode} for mode in ("zeros", "reflect", "replicate", "circular")]
    forms += [{"transposed": True, "output_padding": extra} for extra in (0, 2)]
    kernels = [(1, 1), (2, 1), (3, 1), (2, 2), (3, 2)]
    pads = list(itertools.product((-1, 0, 1, 4), (-1, 0, 1, 2, 4)))
    for size, (taps, dilation), stride, padding, form in itertools.product(
        range(1, 5), kernels, range(1, 5), pads, forms
    ):
        keywords = {"stride": stride, "dilation": dilation, "padding": [padding], **form}
        try:
            ConvDescriptor((2, 2, size), (2, 2, taps), **keywords)
        except convplan.DescriptorError:
            continue
        yield from ((size, taps, keywords, pass_name) for pass_name in PASSES)


@batches(small_1d_geometries(), quick=50)
def test_every_small_1d_geometry(cases):
    """Among them are padding wider than the kernel, cropping, and strides above the kernel."""
    for number, (size, taps, keywords, pass_name) in enumerate(cases):
        layouts = dict.fromkeys(("input_layout", "output_layout"), LAYOUTS[number % 3])
        desc = ConvDescriptor((2, 2, size), (2, 2, taps), **keywords, **layouts)
        check_exact(desc, pass_name, number, algorithm="direct", threads=1)


@batches(itertools.product(range(1, 34), range(1, 34)), quick=20, size=100)
def test_channels_per_group_up_to_two_blocks_and_one(cases):
    for number, (inputs, outputs) in enumerate(cases):
        groups, layout = 1 + number % 2 * 2, LAYOUTS[number % 5 % 3]
        keywords = {"groups": groups, "input_layout": layout, "output_layout": layout, "bias": True}
        desc = ConvDescriptor((1, groups * inputs, 5), (groups * outputs, inputs, 2), **keywords)
        for pass_name in either([PASSES[number % 3]], PASSES):
            check_exact(desc, pass_name, number // 2, algorithm="direct", threads=2)


@pytest.mark.parametrize("isa", host_targets())
@pytest.mark.parametrize("round_number", range(either(1, 12)))
def test_every_solver_stays_inside_its_memory(isa, round_number):
    """On any type, layout and knobs, with the fence at one end and then the other, and scratch of the declared size."""
    target = host_target(isa)
    solvers = pass_planner(UNSIGNED_FILTER, "fwd", target, 1, "auto", False).solvers
    # Those that need a lower precision run between fences in test_words.py and test_isas.py.
    seen = {name: 0 for name in solvers if not name.startswith(("word_", "bfloat16_"))}
    takes_bytes = offers(pass_planner(UNSIGNED_FILTER, "fwd", target, 1, "auto", False), "byte_gather")
    general = st.one_of(geometries(), geometries(taps=(3, 3, 2, 5), strides=(1, 1, 1, 2), ranks=(1, 2, 2, 3)))
    thin = geometries(strides=(1, 1, 2), ranks=(1, 2), channels=(1, 1, 2), groups=(1, 3), sizes=(16, 29, 70))
    plain = descriptors(typed=True, shapes=thin).map(lambda desc: dataclasses.replace(desc, **PLAIN))

    @seed(round_number)
    @settings(max_examples=either(25, 80), derandomize=False)
    @given(
        st.one_of(plain, descriptors(shapes=general), descriptors(typed=True, shapes=general)),
        st.integers(0, 10**6),
        st.just(""),
    )
    @example(ConvDescriptor((2, 1, 5, 37), (1, 1, 3, 3), padding=1, **PLAIN), 1, "pixel_gather")
    @example(ConvDescriptor((2, 3, 70), (3, 1, 5), groups=3, **PLAIN), 2, "pixel_correlate")
    @example(ConvDescriptor((2, 3, 35), (9, 3, 7), stride=7), 3, "patch_gather")
    @example(ConvDescriptor((2, 3, 35), (9, 3, 7), stride=7), 4, "patch_correlate")
    @example(ConvDescriptor((2, 1, 90), (9, 1, 21), stride=4, padding=3), 5, "overlap_gather")
    @example(ConvDescriptor((2, 5, 171), (9, 5, 3), stride=2, padding=1, filter_layout="KCS", **PLAIN), 10, "plane")
    @example(ConvDescriptor((2, 20, 19, 9), (36, 20, 3, 3), padding=1), 11, "winograd_stages")
    @example(ConvDescriptor((1, 384, 5, 7), (40, 384, 1, 1)), 12, "split_gather")
    @example(ConvDescriptor((1, 384, 5, 7), (40, 384, 1, 1)), 13, "split_sparse")
    @example(MASKED, 6, "sparse_gather")
    @example(MASKED, 7, "sparse_correlate")
    @example(MASKED, 8, "sparse_survivors")
    @example(UNSIGNED_FILTER, 9, "byte_gather" if takes_bytes else "")
    def check(desc, number, wanted):
        options = {"threads": 1 + number % 3, "algorithm": "auto", "constant_filter": number % 4 == 0}
        options |= {"input_density": 0.05, "threads": 8 if wanted.startswith("split") else options["threads"]}
        planners = [pass_planner(desc, name, target, *options.values()) for name in allowed_passes(desc)]
        willing = [(name, each) for each in planners for name in each.solvers if offers(each, name)]
        willing = [(name, each) for name, each in willing if name.startswith(wanted)]
        name, planner = min(
            willing[number % len(willing) :] + willing, key=lambda pair: (seen[pair[0]], "pixel" not in pair[0])
        )
        seen[name] += 1
        pass_name, plan = (
            planner.pass_name,
            convplan.Plan({planner.pass_name: some_knobs(planner, np.random.default_rng(number), name)}),
        )
        layer = convplan.create_layer(desc, passes=pass_name, isa=isa, plan=plan, **options)
        data = small_integers(desc, pass_name, number)
        if name.startswith("sparse"):
            data["input"][np.random.default_rng(number).random(desc.input_shape) > 0.2] = 0
        got, again = (run(layer, pass_name, data, at_end) for at_end in (True, False))
        assert all(got[role].tobytes() == again[role].tobytes() for role in got), "two runs differ"
        if planner.solvers[name].algorithm != "winograd" or "int" in desc.dtype:
            assert_exact(desc, pass_name, data, got, plan)
        else:
            want, written = expected(desc, pass_name, data)[WRITES[pass_name]].astype("d"), got[WRITES[pass_name]]
            step = {1: 0.25, 2: 2**-7}.get(written.itemsize, 0)  # a sum may round to the neighbour
            np.testing.assert_allclose(
                written.astype("d"), want, rtol=step, atol=1e-4 * np.abs(want).max() + 1e-2, err_msg=f"{desc} {plan}"
            )

    check()
    assert {name for name, count in seen.items() if not count} == (set() if takes_bytes else {"byte_gather"})


@pytest.mark.parametrize("pass_name", ["fwd", "bwd"])
@pytest.mark.parametrize("keywords", [{"bias": True, "stats": ["max"]}, {"accumulate": True}, {"stats": ["batch"]}])
def test_depthwise_channels_that_do_not_fill_the_last_vector(pass_name, keywords):
    """The last column of tiles overlaps the one before, unless that would count something twice."""
    layouts = dict.fromkeys(PLAIN, "channels_last")
    desc = ConvDescriptor((2, 37, 6, 9), (37, 1, 3, 3), padding=1, groups=37, **layouts, **keywords)
    for number in range(either(2, 20)):
        check_exact(desc, pass_name, number, plan=some_plan(desc, pass_name, np.random.default_rng(number)))
