"""What a release promises: its public names, and that the files it wrote open in every later one.

The files in released/ are never changed. A new name adds a line to interface.txt, and a new format a new file.
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path

import pytest
from harness import relative_error

import convplan
from convplan import ConvDescriptor, Plan, cli
from convplan.codegen.target import host_targets
from convplan.solvers import AMX_SOLVERS, GPU_SOLVERS

RELEASED = Path(__file__).parent / "released"
MODULES = ("convplan", "convplan.torch", "convplan.onnx", "convplan.workbench")
MADE_BY_US = ("Layer", "Decision", "Candidate", "Trial", "Tuning", "TuningInterrupted", "Comparison")
PLANS = json.loads((RELEASED / "plans-v1.json").read_text())


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("convplan")]
    bases = [base for base in kind.__mro__[1:-1] if not base.__name__.startswith("_") and base is not BaseException]
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    for member in sorted({each for base in ours for each in (*vars(base), *vars(base).get("__annotations__", ()))}):
        value = getattr(kind, member, None)
        if not member.startswith("_") or (member == "__init__" and kind.__name__ not in MADE_BY_US):
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) or inspect.ismethod(value) else ''}"


def commands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for command in action.choices.values() for line in commands(command))
        elif not isinstance(action, argparse._HelpAction):
            for choice in action.choices or [""]:
                yield f"$ {parser.prog} {' '.join(action.option_strings) or action.dest} {choice}".rstrip()


def interface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield from members(name, value) if inspect.isclass(value) else [name + signature(value)]
    yield from commands(cli._parser())


def test_the_public_interface_is_the_listed_one():
    assert sorted(interface()) == sorted((RELEASED / "interface.txt").read_text().splitlines())


def test_what_a_heuristic_is_told():
    def heuristic(decision):
        told.extend([decision, decision.target, decision.candidates[0]])

    told = []
    convplan.make_plan(ConvDescriptor.parse("ic4ih4oc4kh1"), passes="fwd", heuristic=heuristic)
    names = [
        "descriptor pass_name threads constant_filter",
        "isa features vector_bytes registers l1 l2 l3",
        "cycles arithmetic copying traffic work_items",
    ]
    assert all(hasattr(each, name) for each, listed in zip(told, names, strict=True) for name in listed.split())


@pytest.mark.parametrize("case", PLANS, ids=lambda case: f"{case['solver']}-{case['pass']}")
def test_a_released_plan_opens_whole_and_computes(case):
    desc, plan = ConvDescriptor.parse(case["layer"], **case["keywords"]), Plan.from_json(case["plan"])
    knobs = json.loads(json.dumps(plan.knobs(case["pass"])))
    assert knobs.items() >= json.loads(case["plan"])["passes"][case["pass"]].items()
    assert convplan.make_plan(desc, passes=case["pass"], plan=plan, target=case["target"], threads=2) == plan
    if case["target"] in host_targets():
        assert relative_error(desc, case["pass"], plan=plan, isa=case["target"], threads=2) < 1e-5


def test_every_solver_has_a_released_plan():
    assert {case["solver"] for case in PLANS} == {solver.name for solver in (*AMX_SOLVERS, *GPU_SOLVERS)}


def test_released_tuning_opens_whole_and_is_used(recwarn):
    entries = json.loads((RELEASED / "tuning-v1.json").read_text())["entries"]
    assert convplan.import_tuning(RELEASED / "tuning-v1.json") == len(entries) == 3
    desc = ConvDescriptor.parse("mb2ic32ih14oc48kh3ph1", bias=True, input_layout="NHWC", output_halo=1)
    target = convplan.describe_target("avx2", features=(), l1=32 << 10, l2=512 << 10, l3=32 << 20)
    plan = convplan.make_plan(desc, target=target, threads=2)
    assert convplan.explain(desc, target=target, threads=2).count("saved tuning") == 3 and not recwarn
    assert all(json.loads(plan.to_json())["passes"][entry["pass"]] == entry["knobs"] for entry in entries)
