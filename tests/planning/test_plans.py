"""Plans as values, and what can be seen from them without running anything."""

import ctypes
import dataclasses
import pickle

import pytest
from harness import pass_planner
from hypothesis import given
from hypothesis import strategies as st

import convplan
from convplan import ConvDescriptor, DescriptorError, Plan
from convplan.codegen.cpu.addresses import Addresses
from convplan.codegen.cpu.builder import LlvmModule
from convplan.codegen.cpu.jit import Library
from convplan.codegen.ir.index import assign, maximum, minimum, variable
from convplan.codegen.targets.cpu import CpuTarget, host_target
from convplan.solvers.common.blocking import count_bands
from convplan.workbench.suites import SUITES

DESC = ConvDescriptor.parse("mb4ic32ih14oc32kh3ph1")
SERVER = CpuTarget("avx512", "x86_64-unknown-linux-gnu", frozenset(), 64, 32, 48 << 10, 1 << 20, 64 << 20)


def test_a_plan_is_a_value():
    plan = convplan.create_layer(DESC).plan
    assert Plan.from_json(plan.to_json()) == pickle.loads(pickle.dumps(plan)) == convplan.create_layer(DESC).plan
    changed = plan.replace("fwd", tile_height=3)
    assert changed != plan and changed.knobs("upd") == plan.knobs("upd") and len({plan, changed}) == 2
    assert convplan.create_layer(DESC, plan=changed).plan == changed


@pytest.mark.parametrize(
    "knobs, message",
    [
        ({"tile_height": 0}, "tile_height is 0; use 1 to"),
        ({"tile_width": "2"}, "tile_width"),
        ({"block": (1, 2)}, "give 3 sizes"),
        ({"pack_filter": "cached"}, "pack_filter is 'cached'"),
        ({"solver": "correlate"}, "declines fwd"),
        ({"solver": "fft"}, "solver is 'fft'"),
    ],
)
def test_an_invalid_plan_is_refused(knobs, message):
    plan = convplan.create_layer(DESC, passes="fwd", algorithm="direct").plan
    with pytest.raises(DescriptorError, match=message):
        convplan.create_layer(DESC, passes="fwd", plan=plan.replace("fwd", **knobs))


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"version": 2, "passes": {}}', '{"version": 1, "passes": {"fwd": 1}}', None]
)
def test_bad_json(text):
    with pytest.raises(DescriptorError):
        Plan.from_json(text)


def layers(suite, batch):
    return [
        ConvDescriptor.parse(f"mb{batch}{entry.geometry}", transposed=entry.transposed)
        for entry in SUITES[suite].entries()
    ]


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize("batch, pass_name", [(1, "fwd"), (16, "fwd"), (16, "bwd"), (16, "upd")])
def test_work_divides_evenly_over_many_threads(threads, batch, pass_name):
    for desc in layers("resnet50", batch):
        solver, knobs = pass_planner(desc, pass_name, SERVER, threads, "auto", batch == 1).choices()[0]
        items = solver.estimate(knobs).items
        assert knobs.threads == threads
        assert items / (-(-items // threads) * threads) >= 0.75, (desc, knobs)


@pytest.mark.parametrize("threads", [4, 16])
@pytest.mark.parametrize("text", ["ic3ih224oc32kh3sh2ph1", "ic3ih224oc64kh7sh2ph3", "ic64ih56oc64kh3ph1"])
def test_many_threads_get_rows_of_their_own(text, threads):
    desc = ConvDescriptor.parse(f"mb1{text}")
    knobs = pass_planner(desc, "fwd", SERVER, threads, "direct", True).best()
    assert 2 * count_bands((1, *desc.output_shape[2:]), knobs["block"]) > threads


def test_a_layer_with_fewer_rows_than_threads_has_a_plan():
    desc = ConvDescriptor((4, 32, 5, 30), (32, 32, 1, 1))
    assert pass_planner(desc, "fwd", SERVER, 64, "direct", False).best()["solver"] == "gather"


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@pytest.mark.parametrize("text", ["ic64oc64kh3ph1", "ic3oc64kh7sh2ph3", "ic512oc512kh3ph1", "g64ic64oc64kh3ph1"])
def test_scratch_does_not_grow_with_the_batch_or_the_image(pass_name, text):
    for batch, size in ((16, 56), (1600, 56), (16, 560)):
        desc = ConvDescriptor.parse(f"mb{batch}ih{size}{text}")
        planner = pass_planner(desc, pass_name, host_target(), 2, "auto", False)
        scratch = sum(b.bytes * (1 + (b.home == "private")) for b in planner.lower(planner.best()).buffers)
        assert scratch <= (32 << 20) + 8 * planner.operation.problem(pass_name, planner.options).filter.bytes


def test_the_tile_follows_the_registers():
    def accumulators(registers):
        target = dataclasses.replace(SERVER, registers=registers)
        knobs = pass_planner(ConvDescriptor.parse("mb8ic256ih28oc256kh1"), "fwd", target, 1, "direct", False).best()
        return knobs["tile_height"] * knobs["tile_width"]

    assert 10 <= accumulators(16) <= 14 < accumulators(32) <= 30


def test_another_batch_reuses_the_code():
    first = convplan.create_layer(DESC, algorithm="direct")
    second = convplan.create_layer(ConvDescriptor.parse("mb9ic32ih14oc32kh3ph1"), plan=first.plan)
    assert all(first.source(name) == second.source(name) for name in first.passes)


@given(st.tuples(*[st.integers(-20, 20)] * 3), st.integers(1, 17), st.integers(0, 8), st.integers(0, 3))
def test_index_arithmetic_is_integer_arithmetic(weights, divisor, i, j):
    def formula(x, y, least, most):
        quotient, remainder = divmod(x * weights[0] + y * weights[1] + weights[2], divisor)
        return least(quotient, y * 2) * (x - 3) + most(remainder, x) + quotient % 3

    x, y = variable("x", 9), variable("y", 4)
    symbolic, want = formula(x, y, minimum, maximum), formula(i, j, min, max)
    assert symbolic.substitute(assign([(x, i), (y, j)])) == want
    assert symbolic.low <= want <= symbolic.high


@pytest.mark.parametrize("divisor", [1, 3, 8])
def test_emitted_division_rounds_down_whatever_the_bounds(divisor):
    x, module = variable("x", 2**90, -(2**89)), LlvmModule()
    fn = module.function("divide", "ptr", "i64")
    addresses = Addresses(fn, host_target(), None)
    addresses.bind(x, fn.arguments[1])
    for i, expression in enumerate(divmod(x, divisor)):
        fn.arguments[0].at(i, "i64").store(addresses.value(expression))
    library, result = Library(str(module), host_target(), ["divide"]), (ctypes.c_int64 * 2)()
    for number in (-(2**62), -9, -8, -1, 0, 7, 2**62):
        ctypes.CFUNCTYPE(None)(library.addresses["divide"])(result, ctypes.c_int64(number))
        assert tuple(result) == divmod(number, divisor)
