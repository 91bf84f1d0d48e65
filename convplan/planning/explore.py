"""Planning alone, for this machine or for one that is only described."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any

from convplan.codegen.cpu.target import ISAS, Target, typical_cpu
from convplan.codegen.cuda.target import GPU_ISAS, typical_gpu
from convplan.layouts.checks import flag, one_of, some_of, whole_number
from convplan.layouts.errors import DescriptorError, shown
from convplan.memory.devices import open_device
from convplan.planning.decide import Decided, Heuristic, decide
from convplan.planning.layer_planner import checked_request
from convplan.planning.plan import Plan
from convplan.problem.conv_descriptor import ConvDescriptor

TARGET_NAMES = (*ISAS, *GPU_ISAS)
_LIMITS = {
    "registers": (8, 255),
    "l1": (4 << 10, 1 << 30),
    "l2": (16 << 10, 1 << 40),
    "l3": (16 << 10, 1 << 40),
    "multiprocessors": (1, 1 << 16),
}


def describe_target(isa: str, *, features: Collection[str] | None = None, **sizes: int) -> Target:
    """A typical processor with this instruction set, or a GPU such as "sm_90", changed by `sizes`.

    `sizes` are `registers`, the bytes of `l1`, `l2` and `l3`, and a GPU's `multiprocessors`. `features` are the
    optional extensions that it has, by default all.
    """
    if one_of(isa, "isa", TARGET_NAMES) in GPU_ISAS:
        target: Target = typical_gpu(isa)
        optional: tuple[str, ...] = ()
    else:
        target, optional = typical_cpu(isa), ISAS[isa].may_use
    if features is not None:
        if features and not optional:
            raise DescriptorError(f"features={shown(features)}, but {isa} has no optional ones; leave it out")
        missing = set(optional) - set(some_of(features, "features", optional))
        target = dataclasses.replace(target, features=target.features - missing)
    allowed = [name for name in _LIMITS if getattr(target, name, 0)]
    changes: dict[str, Any] = {
        one_of(name, f"a size of {isa}", allowed): whole_number(size, name, *_LIMITS[name])
        for name, size in sizes.items()
    }
    return dataclasses.replace(target, **changes)


def make_plan(desc: ConvDescriptor, **keywords: Any) -> Plan:
    """The plan that `create_layer` would make with these keywords, or would make on the machine given as `target`."""
    request, plan, _ = decided_for(desc, **keywords)
    for name, planner in request.planners.items():
        if isinstance(keywords.get("plan"), Plan) and not planner.is_empty:
            planner.checked(plan.knobs(name))
    return plan


def explain(desc: ConvDescriptor, **keywords: Any) -> str:
    """`make_plan`'s result in words, with its reasons and the solvers that lost or declined."""
    return decided_for(desc, **keywords).explain()


def candidates(desc: ConvDescriptor, pass_name: str, **keywords: Any) -> Iterator[Plan]:
    """Whole plans that differ in one pass: the heuristics' choice, then the other proposals by their estimates."""
    if keywords.get("plan") is None:
        keywords["plan"] = "heuristic"
    request, plan, _ = decided_for(desc, **keywords)
    planner = request.planners[one_of(pass_name, "pass_name", request.planners)]
    first = planner.best() if isinstance(keywords["plan"], Plan) else plan.knobs(pass_name)
    others = [] if planner.is_empty else (choice.as_mapping() for choice in planner.choices())
    return (plan.with_pass(pass_name, knobs) for knobs in itertools.chain([first], (k for k in others if k != first)))


def decided_for(
    desc: ConvDescriptor,
    *,
    target: Target | str | None = None,
    passes: str | Collection[str] | None = None,
    device: str = "cpu",
    threads: int | None = None,
    isa: str | None = None,
    algorithm: str = "auto",
    constant_filter: bool = False,
    flush_subnormals: bool = False,
    plan: Plan | str | None = None,
    heuristic: Heuristic | None = None,
    **unknown: Any,
) -> Decided:
    """`create_layer` up to the point where it compiles."""
    if unknown:
        raise DescriptorError(f"{', '.join(unknown)} is not a keyword here; use target or those of create_layer")
    flag(flush_subnormals, "flush_subnormals")
    if target is None:
        target = open_device(device, isa).target
    elif isa is not None or str(device) != "cpu":
        raise DescriptorError("target= describes the machine, so leave out device= and isa=")
    elif not isinstance(target, Target):
        target = describe_target(one_of(target, "target", TARGET_NAMES))
    return decide(checked_request(desc, target, passes, threads, algorithm, constant_filter), plan, heuristic)
