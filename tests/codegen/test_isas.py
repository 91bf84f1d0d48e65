"""Whole layers on every instruction set, emulated where the host lacks it."""

import dataclasses

import companion_harness as companions
import numpy as np
import pytest
import qemu
import x86_model
from effort import examples
from geometries import cases, geometries
from harness import assert_exact, check_exact, logical, offers, pass_planner, run, small_integers, some_knobs, some_plan
from hypothesis import assume, given
from hypothesis import strategies as st
from ranges import at_many_sizes, over_range, some_sizes
from reference import WRITES, contract, expected

import convplan
from convplan import ConvDescriptor
from convplan.codegen.cpu import jit, known_answers
from convplan.codegen.ir.sizes import Sizes, ranges_in
from convplan.codegen.targets import system
from convplan.codegen.targets.cpu import ISAS, described_cpu, host_target, host_targets, typical_cpu
from convplan.problem.kinds import operation_of

PASSES = ("fwd", "bwd", "upd")
X86, ARM = typical_cpu("avx2").triple, typical_cpu("neon").triple
# qemu's name for a CPU, and its optional features. An instruction that it lacks is illegal there.
ARM_CPUS = {"cortex-a53": (), "neoverse-n1": ("dotprod",), "max": ("dotprod", "i8mm", "bf16")}
DOT_TYPES = ("bfloat16", "bfloat16", "uint8", "int8")
HOST, object_code = host_target(), jit.object_code


@pytest.fixture(scope="module", autouse=True)
def x86_models():
    """Code for another x86 CPU is compiled through the model, unless the host can run it as it is."""

    def runnable(ir, target):
        foreign = target.is_x86 and not target.features <= HOST.features
        return object_code(x86_model.modelled(ir), HOST) if foreign else object_code(ir, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "object_code", runnable)
        yield


def as_host(patch, target):
    """Let `create_layer` offer this target too."""
    patch.setattr("convplan.codegen.targets.cpu.host_targets", lambda: host_targets() | {target.isa: target})


def check_on_x86(target, desc, pass_name, seed, solver=""):
    with pytest.MonkeyPatch.context() as patch:
        as_host(patch, target)
        plan = some_plan(desc, pass_name, np.random.default_rng(seed), isa=target.isa, solver=solver)
        x86_model.FAULTS.value = 0
        check_exact(desc, pass_name, seed, isa=target.isa, plan=plan, threads=2, constant_filter=seed % 3 == 0)
    assert x86_model.FAULTS.value == 0
    return plan.knobs(pass_name)["solver"]


def on_arm(cpu, desc, pass_name, data, seed=0, algorithm="direct", isa="neon"):
    """The results and the knobs, which are the heuristics' for an even seed."""
    planner = pass_planner(desc, pass_name, described_cpu(isa, ARM, ARM_CPUS[cpu]), 2, algorithm, seed % 3 == 0)
    knobs = some_knobs(planner, np.random.default_rng(seed)) if seed % 2 else planner.best()
    return logical(qemu.run(planner, knobs, data, cpu, at_end=seed % 4 < 2), f"{desc}, {knobs}"), knobs


def check_on_arm(cpu, desc, pass_name, seed, **options):
    data = small_integers(desc, pass_name, seed)
    assert_exact(desc, pass_name, data, *on_arm(cpu, desc, pass_name, data, seed, **options))


@pytest.mark.parametrize("isa", list(host_targets())[1:])
@examples(11, times=8)
@given(cases())
def test_the_hosts_lesser_instruction_sets(isa, case):
    check_on_x86(host_target(isa), *case)


@pytest.mark.parametrize(
    "target",
    [typical_cpu("avx512"), described_cpu("avx512", X86), described_cpu("avx2", X86, ["avxvnni"])],
    ids=["avx512 with dot products", "avx512", "avx2 with dot products"],
)
@examples(9, times=8)
@given(cases(dtypes=(*DOT_TYPES, "uint8", "int16", "float32")))
def test_x86_vectors(target, case):
    check_on_x86(target, *case)


@examples(19, times=11)
@given(cases(dtypes=DOT_TYPES, shapes=geometries(channels=(3, 9, 16, 17, 33, 48, 70), groups=(1, 1, 1, 2, 3))))
def test_amx(case):
    desc, pass_name, seed = case
    if desc.dtype == "bfloat16":
        desc = dataclasses.replace(desc, filter_dtype="bfloat16")
    takes_it = offers(pass_planner(desc, pass_name, typical_cpu("amx"), 2, "direct"), "amx")
    assume(takes_it)
    check_on_x86(typical_cpu("amx"), desc, pass_name, seed, "amx")


@pytest.mark.parametrize("isa, solver", [("avx512", "bfloat16"), ("amx", "amx"), ("neon", "bfloat16")])
@examples(7, times=18)
@given(cases(dtypes=("float32",), shapes=geometries(channels=(16, 17, 33, 48, 70), groups=(1, 1, 1, 2))), st.booleans())
def test_medium_precision_is_exact_on_what_bfloat16_holds(isa, solver, case, has_ranges):
    desc, pass_name, seed = case
    rng, target = np.random.default_rng(seed), typical_cpu(isa)
    planned = over_range(desc, rng) if has_ranges and isa != "neon" else desc
    planner = pass_planner(planned, pass_name, target, 2, "direct", seed % 3 == 0, None, "medium")
    assume(offers(planner, solver))
    knobs = some_knobs(planner, rng, solver)
    if isa == "neon":
        data = small_integers(desc, pass_name, seed)
        assert_exact(desc, pass_name, data, logical(qemu.run(planner, knobs, data, "max"), knobs), knobs)
        return
    options = {"isa": isa, "threads": 2, "constant_filter": seed % 3 == 0, "precision": "medium"}
    with pytest.MonkeyPatch.context() as patch:
        as_host(patch, target)
        layer = convplan.create_layer(planned, passes=pass_name, plan=convplan.Plan({pass_name: knobs}), **options)
    for fixed in at_many_sizes(layer, rng, count=2) if has_ranges else [desc]:
        data = small_integers(fixed, pass_name, seed)
        assert_exact(fixed, pass_name, data, run(layer, pass_name, data), knobs)


@pytest.mark.parametrize(
    "isa, solver, pass_name, keywords",
    [
        *(("amx", "amx", name, {"dtype": dtype}) for name in PASSES for dtype in ("bfloat16", "uint8")),
        ("avx512", "byte", "fwd", {"dtype": "uint8", "filter_dtype": "uint8", "zero_points": ["filter"]}),
        *(("avx512", "", name, {"dtype": dtype}) for name in PASSES for dtype in ("bfloat16", "float32")),
    ],
)
def test_sizes_given_at_run_time(isa, solver, pass_name, keywords, monkeypatch):
    as_host(monkeypatch, typical_cpu(isa))
    rng = np.random.default_rng(len(str(keywords)))
    desc = over_range(ConvDescriptor((2, 48, 7, 9), (32, 48, 3, 3), stride=(2, 1), padding=1, **keywords), rng)
    plan = some_plan(desc, pass_name, rng, isa=isa, solver=solver)
    x86_model.FAULTS.value = 0
    with convplan.create_layer(desc, passes=pass_name, isa=isa, plan=plan, threads=2) as layer:
        for fixed in at_many_sizes(layer, rng, count=2):
            data = small_integers(fixed, pass_name)
            assert_exact(fixed, pass_name, data, run(layer, pass_name, data), plan)
    assert x86_model.FAULTS.value == 0


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(
    "dtype, filter_dtype",
    [("bfloat16", "bfloat16"), ("uint8", "int8"), ("int8", "int8"), ("int8", "uint8"), ("uint8", "uint8")],
)
def test_every_dot_product_in_every_pass(pass_name, dtype, filter_dtype):
    desc = ConvDescriptor.parse("mb2ic80ih7oc48kh3ph1", dtype=dtype, filter_dtype=filter_dtype)
    assert check_on_x86(typical_cpu("amx"), desc, pass_name, 1, "amx").startswith("amx")
    check_on_arm("max", desc, pass_name, 2)


@pytest.mark.parametrize("isa, dtype", [("avx2", "float32"), ("avx512", "bfloat16"), ("amx", "bfloat16")])
@pytest.mark.parametrize(
    "input_shape, filter_shape, keywords",
    [
        ((1, 16, 5, 7), (16, 20, 4, 4), {"stride": 2, "padding": 1}),
        ((3, 20, 6, 5), (20, 3, 3, 3), {"padding": (0, 2), "input_layout": "NCHW", "output_layout": "NCHW"}),
        ((2, 2, 40), (2, 1, 5), {"padding": 2, "groups": 2, "input_layout": "NCW", "output_layout": "NCW"}),
    ],
)
def test_a_nan_does_not_meet_what_a_transposed_layer_crops(
    monkeypatch, isa, dtype, input_shape, filter_shape, keywords
):
    desc = ConvDescriptor(input_shape, filter_shape, transposed=True, dtype=dtype, output_dtype="float32", **keywords)
    as_host(monkeypatch, typical_cpu(isa))
    data = small_integers(desc, "upd")
    marked = np.zeros(input_shape)
    marked[0, 0].flat[0] = marked[-1, -1].flat[-1] = 1
    spoilt = contract(desc, "upd", marked, None, np.ones(desc.output_shape)) > 0
    want = np.where(spoilt, np.nan, expected(desc, "upd", data)["value"])
    data["input"][marked > 0] = np.nan
    plans = convplan.candidates(desc, "upd", passes="upd", algorithm="direct", isa=isa)
    kinds = {tuple(map(plan.knobs("upd").get, ("solver", "lanes", "pack_wide", "by_piece"))): plan for plan in plans}
    for plan in kinds.values():
        layer = convplan.create_layer(desc, passes="upd", plan=plan, isa=isa)
        np.testing.assert_array_equal(run(layer, "upd", data)["grad_filter"], want, err_msg=str(plan))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("geometry", ["kh1", "kh3ph1", "kh3ph1sh2"])
def test_byte_dot_products_take_an_input_zero_point(dtype, geometry):
    desc = ConvDescriptor.parse(f"mb2ic22ih9oc32{geometry}", dtype=dtype, zero_points=["input"])
    assert check_on_x86(typical_cpu("amx"), desc, "fwd", 5, "amx") == "amx_gather"
    check_on_x86(typical_cpu("avx512"), desc, "fwd", 4)
    check_on_arm("neoverse-n1", desc, "fwd", 6)


@pytest.mark.parametrize("geometry", ["kh1", "kh3ph1", "kh3ph1sh2"])
@pytest.mark.parametrize(
    "dtype, filter_dtype, zero_points",
    [
        ("int8", "uint8", []),
        ("uint8", "uint8", ["input"]),
        ("uint8", "int8", ["filter"]),
        ("int8", "int8", ["input", "filter"]),
        ("uint8", "uint8", ["input", "filter"]),
    ],
)
def test_byte_dot_products_take_any_filter(dtype, filter_dtype, zero_points, geometry):
    types = {"dtype": dtype, "filter_dtype": filter_dtype, "zero_points": zero_points}
    desc = ConvDescriptor.parse(f"mb2ic24ih9oc37{geometry}", **types)
    check_on_x86(typical_cpu("avx512"), desc, "fwd", 4, "byte")
    check_on_x86(described_cpu("avx2", X86, ["avxvnni"]), desc, "fwd", 3, "byte")
    if "filter" in zero_points:
        planner = pass_planner(desc, "fwd", typical_cpu("neon"), 2, "direct")
        knobs, data = some_knobs(planner, np.random.default_rng(0), "byte"), small_integers(desc, "fwd")
        assert_exact(desc, "fwd", data, logical(qemu.run(planner, knobs, data, "max"), str(knobs)), knobs)


@pytest.mark.parametrize("pass_name, role", [("fwd", "input"), ("bwd", "grad_output"), ("upd", "input")])
def test_what_amx_multiplies_in_vain_spreads_no_nan(pass_name, role, monkeypatch):
    as_host(monkeypatch, typical_cpu("amx"))
    desc = ConvDescriptor.parse("mb2ic40ih7oc40kh3", dtype="bfloat16", output_dtype="float32")
    data = small_integers(desc, pass_name)
    marks = {name: np.full_like(values, name != role) for name, values in data.items()}
    data[role][0, 3, -1, -1], marks[role][0, 3, -1, -1] = np.nan, 1
    plan = some_plan(desc, pass_name, np.random.default_rng(0), isa="amx", solver="amx")
    got = run(convplan.create_layer(desc, passes=pass_name, isa="amx", plan=plan), pass_name, data)[WRITES[pass_name]]
    np.testing.assert_array_equal(np.isnan(got), expected(desc, pass_name, marks)["value"] > 0)


@pytest.mark.parametrize("cpu", ARM_CPUS)
@examples(7, times=13)
@given(cases())
def test_neon(cpu, case):
    check_on_arm(cpu, *case)


@examples(4, times=6)
@given(cases())
def test_neon_at_sizes_given_at_run_time(case):
    desc, pass_name, seed = case
    rng = np.random.default_rng(seed)
    desc = over_range(desc, rng)
    planner = pass_planner(desc, pass_name, described_cpu("neon", ARM, ARM_CPUS["max"]), 2, "direct", False)
    knobs = some_knobs(planner, rng)
    for sizes in some_sizes(ranges_in(desc), rng, count=0):
        fixed = Sizes(sizes).fixed(desc)
        data = small_integers(fixed, pass_name, seed)
        got = logical(qemu.run(planner, knobs, data, "max", sizes=sizes), f"{fixed}, {knobs}")
        assert_exact(fixed, pass_name, data, got, knobs)


@pytest.mark.parametrize("kind", companions.KINDS)
@examples(2, times=4)
@given(data=st.data())
def test_companions_on_arm(kind, data):
    desc = data.draw(companions.descriptors(kind))
    given = companions.operands(desc)
    found = dict(given)
    for name in operation_of(desc).passes:
        planner = pass_planner(desc, name, described_cpu("neon", ARM, ()), 2, "auto", False)
        used = {role: spec for role, spec in planner.roles.items() if spec.is_used_by(name)}
        before = {role: found.get(role, np.ones(spec.shape, spec.element.dtype)) for role, spec in used.items()}
        found |= logical(qemu.run(planner, planner.best(), before, "cortex-a53"), str(desc))
    companions.assert_close(desc, found, companions.expected(desc, given), str(desc))


@pytest.mark.parametrize("kind", companions.KINDS)
@examples(2, times=4)
@given(data=st.data())
def test_companions_on_avx512(kind, data):
    with pytest.MonkeyPatch.context() as patch:
        as_host(patch, typical_cpu("avx512"))
        companions.check(data.draw(companions.descriptors(kind)), isa="avx512")


@pytest.mark.parametrize("pass_name, dtype", [*((name, "float32") for name in PASSES), ("fwd", "uint8")])
@pytest.mark.parametrize("isa", ["neon", "generic"])
def test_winograd_on_arm(isa, pass_name, dtype):
    desc = ConvDescriptor.parse("mb2ic24ih11oc40kh3ph1", dtype=dtype)
    data = small_integers(desc, pass_name)
    got = on_arm("cortex-a53", desc, pass_name, data, algorithm="winograd", isa=isa)[0][WRITES[pass_name]]
    want = expected(desc, pass_name, data)["value"]
    assert np.linalg.norm(got - want) <= 1e-5 * (dtype == "float32") * np.linalg.norm(want)


@pytest.mark.parametrize("pass_name", PASSES)
def test_winograds_screens_on_arm(pass_name):
    desc, target = ConvDescriptor.parse("mb2ic24ih13oc40kh3ph1"), described_cpu("neon", ARM, ARM_CPUS["cortex-a53"])
    rng, data = np.random.default_rng(0), small_integers(desc, pass_name)
    data = {role: rng.uniform(-1, 1, each.shape).astype("f") for role, each in data.items()}
    source = data["grad_output" if pass_name == "bwd" else "input"]
    source[0, :, 3:9, 3:9] = 0
    want = expected(desc, pass_name, data)["value"]
    source[1, 5, 6, 0] = 1e6
    want[abs(expected(desc, pass_name, data)["value"] - want) > 1e-3] = np.nan
    source[1, 5, 6, 0] = np.nan
    knobs = pass_planner(desc, pass_name, target, 2, "winograd", False).best()
    screened = pass_planner(desc, pass_name, target, 2, "auto", False)
    got = logical(qemu.run(screened, knobs, data, "cortex-a53"), str(knobs))[WRITES[pass_name]]
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)
    np.testing.assert_array_equal(got == 0, want == 0)


def detected(patch, triple, flags, permitted=True):
    patch.setattr(system, "triple", lambda: triple)
    patch.setattr(system, "feature_flags", lambda arm: set(flags))
    if not HOST.features >= set(ISAS["amx"].needs) or not permitted:
        patch.setattr(system, "permit_tiles", lambda: permitted)
    return host_targets.__wrapped__()


@pytest.mark.parametrize(
    "triple, flags, isas",
    [
        (X86, ISAS["amx"].needs, ["amx", "avx512", "avx2", "generic"]),
        (X86, {*ISAS["amx"].needs} - {"amx-int8"}, ["avx512", "avx2", "generic"]),
        (X86, {*ISAS["amx"].needs} - {"avx512bw"}, ["avx2", "generic"]),
        (X86, {*ISAS["avx2"].needs} - {"fma"}, ["generic"]),
        ("arm64-apple-darwin", [], ["neon", "generic"]),
        ("riscv64-unknown-linux-gnu", [], ["generic"]),
    ],
)
def test_detection_follows_the_flags(triple, flags, isas, monkeypatch):
    targets = detected(monkeypatch, triple, flags)
    assert list(targets) == isas
    monkeypatch.setattr("convplan.codegen.targets.cpu.host_targets", lambda: targets)
    for isa in ISAS.keys() - isas:
        with pytest.raises(convplan.UnsupportedError, match=f"{isa}.*use one of {', '.join(isas)}"):
            convplan.create_layer(ConvDescriptor((1, 1, 1), (1, 1, 1)), isa=isa)


def test_amx_needs_permission(monkeypatch):
    assert list(detected(monkeypatch, X86, ISAS["amx"].needs, permitted=False)) == ["avx512", "avx2", "generic"]


def test_amx_needs_known_answers(monkeypatch):
    monkeypatch.setitem(x86_model._DOTS, "dpbsud", ("i8", True, True))
    monkeypatch.setattr(jit, "object_code", lambda ir, _: object_code(x86_model.modelled(ir), HOST))
    with pytest.warns(UserWarning, match="known-answer"):
        assert "amx" not in detected(monkeypatch, X86, ISAS["amx"].needs)


def test_the_real_known_answer_test_links_and_notices_if_nothing_is_computed(monkeypatch):
    monkeypatch.setattr(known_answers, "_STAGE", lambda address: lambda *arguments: None)
    if HOST.is_x86:
        monkeypatch.setattr(jit, "object_code", object_code)
    assert not known_answers.gives_known_answers(typical_cpu("amx"))


@pytest.mark.parametrize(
    "caches, sizes",
    [
        ([(1, "Data", "48K", "3"), (1, "Instruction", "32K", "3"), (2, "Unified", "2048K", "3")], (48, 2048, 8192)),
        ([(2, "Unified", "4096K", "0,000000ff"), (3, "Unified", "30720K", "ffff")], (None, 1024, 30720)),
        ([(2, "Unified", "1024K", "ffffffff,ffffffff")], (None, 256, 1024)),
        ([(1, "Data", "0K", "3"), (2, "Unified", "lots", "3"), (4, "Unified", "1024K", "3")], (None, None, None)),
    ],
)
def test_cache_sizes(tmp_path, monkeypatch, caches, sizes):
    monkeypatch.setattr(system, "_sysctl", lambda name: 0)
    files = {"topology/thread_siblings": "3"}
    for i, cache in enumerate(caches):
        files |= {
            f"cache/index{i}/{n}": t for n, t in zip(("level", "type", "size", "shared_cpu_map"), cache, strict=True)
        }
    for name, text in files.items():
        (path := tmp_path / "sys/devices/system/cpu/cpu0" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert system.cache_sizes(tmp_path, [0]) == {f"l{i}": kib << 10 for i, kib in enumerate(sizes, 1) if kib}
