"""The heuristics choose plans that a card could run well."""

import pytest
from harness import pass_planner

from convplan import ConvDescriptor
from convplan.codegen.targets.gpu import typical_gpu
from convplan.workbench.suites import SUITES

LAYERS = sorted({entry.geometry for entry in SUITES["resnet50"].entries()})


def planner_for(layer, pass_name, target):
    return pass_planner(ConvDescriptor.parse(f"mb64{layer}", dtype="bfloat16"), pass_name, target, 1, "auto", False)


@pytest.mark.parametrize("isa", ["sm_80", "sm_90a"])
def test_cuda_plans_hide_latency_and_split_few_sums(isa):
    parts = tensors = 0
    for layer in LAYERS:
        for pass_name in ("fwd", "bwd", "upd"):
            planner = planner_for(layer, pass_name, typical_gpu(isa))
            knobs, problem = planner.best(), planner.choices()[0].solver.problem
            if "kh3" in layer:
                assert knobs["stages"] >= 3, (layer, pass_name)
            parts += sum(2 * each.bytes for each in planner.lower(knobs).buffers if each.name == "partial_sums")
            tensors += sum(view.bytes for view in (problem.wide, problem.narrow, problem.filter))
    assert 0 < parts < tensors / 5


def test_cuda_parts_that_l2_cannot_hold_cost_what_memory_does():
    planner = planner_for("ic256ih14oc256kh3ph1", "upd", typical_gpu("sm_90"))
    choices = [planner.checked(planner.best() | {"split": split}) for split in (2, 3, 20, 21)]
    two, three, many, one_more = (solver.estimate(knobs) for solver, knobs in choices)
    assert two.traffic == three.traffic < many.traffic
    assert one_more.copying - many.copying > 2 * (three.copying - two.copying)
