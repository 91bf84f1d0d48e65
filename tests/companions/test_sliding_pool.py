"""Pooling by running totals, which the planner chooses only for wide windows."""

import pytest
from companion_harness import check
from effort import examples
from hypothesis import given
from hypothesis import strategies as st

import convplan
from convplan import PoolDescriptor


@examples(33, times=28)
@given(st.data())
def test_any_geometry(data):
    def numbers(least, most):
        return [data.draw(st.integers(least, most)) for _ in range(rank)]

    rank, kind = data.draw(st.integers(1, 3)), data.draw(st.sampled_from(["max", "average", "sum"]))
    kernel, dilation = numbers(1, 6), numbers(1, 3)
    reaches = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    desc = PoolDescriptor(
        (2, 19, *(reach + more for reach, more in zip(reaches, numbers(0, 9), strict=True))),
        kernel,
        kind=kind,
        stride=numbers(1, 4),
        dilation=dilation,
        padding=[[data.draw(st.integers(0, reach // 2)) for _ in "ab"] for reach in reaches],
        ceil_mode=data.draw(st.booleans()),
        count_padding=kind != "average" or data.draw(st.booleans()),
        backward=kind != "max",
    )
    passes = ["fwd"] if kind == "max" else ["fwd", "bwd"]
    check(desc, plan=convplan.Plan({name: {"solver": "sliding_pool"} for name in passes}))


@pytest.mark.parametrize("pass_name", ["fwd", "bwd"])
@pytest.mark.parametrize("taps, solver", [(2, "pool"), (15, "sliding_pool")])
def test_the_planner_takes_it_for_wide_windows(pass_name, taps, solver):
    desc = PoolDescriptor((1, 64, 80, 80), taps, kind="average", stride=1, dilation=2)
    assert convplan.make_plan(desc, passes=pass_name, target="avx2").knobs(pass_name)["solver"] == solver
