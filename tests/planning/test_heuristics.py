"""Planning without compiling: candidates, the user's own rules, and described machines."""

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from harness import pass_planner, relative_error, solvers_on

import convplan
from convplan import ConvDescriptor, DescriptorError
from convplan.codegen.targets.cpu import host_target
from convplan.planning.explore import TARGET_NAMES
from convplan.tuning.search import Search

DOCS = Path(__file__).parents[2] / "docs"
DESC = ConvDescriptor.parse("mb4ic32ih14oc32kh3ph1")


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@pytest.mark.parametrize(
    "text, keywords",
    [
        ("mb3ic35ih13oc41kh3ph1", {"bias": True}),
        ("g2mb2ic12oc40ih17kh5sh2ph2iw11kw3pw0", {"input_layout": "NHWC", "output_layout": "NCHW"}),
        ("mb5ic20oc9iw37kw4sw2pw1", {"transposed": True, "accumulate": True}),
        ("g19mb2ic19oc19id5kd2ih7kh3dh1ph2", {}),
    ],
)
def test_sampled_candidates_of_every_solver_are_right(text, keywords, pass_name):
    desc, rng = ConvDescriptor.parse(text, **keywords), np.random.default_rng(list((text + pass_name).encode()))
    options, planner = {"threads": 3}, pass_planner(desc, pass_name, host_target(), 3, "auto", False)
    plans = list(convplan.candidates(desc, pass_name, passes=pass_name, **options))
    willing = [name for name, solver in planner.solvers.items() if not solver.declines()]
    # The others propose nothing for dense data, for few threads, or for many tiles.
    willing = [name for name in willing if not name.startswith(("sparse", "split", "winograd_stages"))]
    assert len(willing) >= 2
    for solver in willing:
        own = [plan for plan in plans if plan.knobs(pass_name)["solver"] == solver]
        sample = [own[i] for i in rng.choice(len(own), 2)]
        # The tuner also steps away from what the solvers propose.
        search = Search(planner)
        for _ in range(rng.integers(1, 9)):
            search.exclude(near := search.neighbour(sample[0].knobs(pass_name)) or sample[0].knobs(pass_name))
        for plan in {*sample, sample[0].with_pass(pass_name, near)}:
            assert relative_error(desc, pass_name, plan=plan, **options) < 1e-5, plan


def test_candidates_are_whole_distinct_plans_with_the_heuristics_first():
    first, *others = convplan.candidates(DESC, "bwd")
    assert first == convplan.create_layer(DESC).plan == convplan.make_plan(DESC)
    assert len({first, *others}) == 1 + len(others) > 20
    assert all(plan.with_pass("bwd", first.knobs("bwd")) == first for plan in others)
    assert {plan.knobs("fwd")["solver"] for plan in convplan.candidates(DESC, "fwd", algorithm="winograd")} == {
        "winograd_gather"
    }
    assert len(list(convplan.candidates(ConvDescriptor((0, 3, 8), (4, 3, 3)), "fwd"))) == 1
    with pytest.raises(DescriptorError, match="pass_name='upd'"):
        convplan.candidates(DESC, "upd", passes="fwd")


def test_a_cost_model_and_a_rule_of_the_users_own():
    def least_copying(decision):
        assert (decision.descriptor, decision.threads, decision.target) == (DESC, 2, host_target())
        return min(decision.candidates, key=lambda each: each.copying) if decision.pass_name == "fwd" else None

    def short_tiles(decision):
        changed = decision.check(decision.candidates[0] | {"tile_height": np.int64(2)})
        assert changed.cycles > decision.candidates[0].cycles
        return changed

    ours, layer = convplan.make_plan(DESC, threads=2), convplan.create_layer(DESC, threads=2, heuristic=least_copying)
    assert layer.plan.knobs("fwd")["solver"].endswith("gather") and "winograd" not in layer.plan.knobs("fwd")["solver"]
    assert layer.plan.knobs("upd") == ours.knobs("upd")
    assert re.findall("chosen by: (.*)", layer.explain()) == ["the heuristic least_copying", *["the heuristics"] * 2]
    assert next(convplan.candidates(DESC, "upd", heuristic=short_tiles)).knobs("upd")["tile_height"] == 2
    assert relative_error(DESC, "upd", heuristic=short_tiles) < 1e-5


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"heuristic": "mine"}, "not callable"),
        ({"heuristic": lambda decision: 3.5}, "<lambda> gave bad knobs for fwd"),
        ({"heuristic": lambda decision: decision.candidates[0] | {"tile_height": 99}}, "tile_height is 99; use 1 to"),
        ({"heuristic": lambda decision: decision.candidates[0] | {"height": 2}}, "knobs are"),
        ({"heuristic": min, "plan": convplan.Plan({})}, "only one"),
        (
            {"plan": convplan.Plan({"fwd": {"solver": "gather", "height": 2}}), "passes": "fwd"},
            "no solver here",
        ),
        ({"target": "avx3"}, "target='avx3'"),
        ({"target": "neon", "isa": "avx2"}, "leave out"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(DescriptorError, match=message):
        convplan.make_plan(DESC, **keywords)


@pytest.mark.parametrize("name", [name for name in TARGET_NAMES if solvers_on(convplan.describe_target(name))])
def test_any_described_machine_is_planned_for_without_compiling(name, monkeypatch):
    monkeypatch.delattr("convplan.codegen.cpu.jit._translate")
    target, desc = convplan.describe_target(name), ConvDescriptor.parse("mb64ic64ih56oc64kh3ph1")
    plan = convplan.make_plan(desc, target=name, threads=64)
    text = convplan.explain(desc, target=target, threads=64, verbose=True)
    assert f"target: {name}" in text and all(plan.knobs(each).get("threads", 64) == 64 for each in plan.passes)
    for pass_name, solver in itertools.product(plan.passes, solvers_on(target)):
        section = text.partition(f"\n{pass_name}: ")[2].partition("chosen by")[0]
        assert section.startswith(f"{solver.name} (") or f"not {solver.name}: " in section


def test_a_description_changes_the_plan():
    desc = ConvDescriptor.parse("mb8ic2048ih28oc256kh1")
    small, large = (
        convplan.make_plan(desc, target=convplan.describe_target("avx512", l2=size), threads=1).knobs("fwd")
        for size in (64 << 10, 8 << 20)
    )
    assert small["chunk"] * np.prod(small["block"]) < large["chunk"] * np.prod(large["block"])
    assert "avx512vnni" not in convplan.describe_target("avx512", features=["avx512bf16"]).features
    for keywords in ({"l2": 0}, {"l4": 1 << 20}, {"multiprocessors": 4}, {"features": ["sve"]}):
        with pytest.raises(DescriptorError):
            convplan.describe_target("avx2", **keywords)


def test_the_manuals_examples_run(capsys):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / "tuning.md").read_text(), re.DOTALL):
        exec(block, names)
    assert "saved tuning" in names["layer"].explain() and "target: avx512" in capsys.readouterr().out


def test_every_knob_is_documented():
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE))
    solvers = {solver for name in TARGET_NAMES for solver in solvers_on(convplan.describe_target(name))}
    knobs = {field.name for solver in solvers for field in dataclasses.fields(solver.knob_type)}
    assert {knob for knob in knobs if f"`{knob}`" not in first_cells} == set()


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda desc: convplan.make_plan(desc, thread=2), "thread is not a keyword"),
        (lambda desc: convplan.make_plan(desc, target=convplan.describe_target("sm_90", l1=4096)), "no plan for"),
        (lambda desc: convplan.describe_target("sm_90", features=["avxvnni"]), "no optional ones"),
        (lambda desc: convplan.describe_target("sm_90", l3=1 << 20), "l3"),
    ],
)
def test_mistakes_in_planning_are_named(mistake, words):
    with pytest.raises(convplan.ConvPlanError, match=words):
        mistake(convplan.ConvDescriptor.parse("mb8ic64ih28oc64kh3"))
