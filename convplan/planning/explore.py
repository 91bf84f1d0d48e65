"""Plans without compiling, for this machine or for one that is only described."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import ISAS, CpuTarget, typical_cpu
from convplan.codegen.targets.gpu import GPU_ISAS, typical_gpu
from convplan.layouts.checks import flag, one_of, some_of, whole_number
from convplan.layouts.errors import DescriptorError, shown
from convplan.memory.device import open_device
from convplan.planning.calibrated import calibrated
from convplan.planning.decisions import Decided, Heuristic, decide
from convplan.planning.layer_planner import planner_for
from convplan.planning.partial_knobs import valid_values
from convplan.planning.plan import Plan
from convplan.problem.descriptor import Descriptor

TARGET_NAMES = (*ISAS, *GPU_ISAS)
_LIMITS = {
    "registers": (8, 255),
    "l1": (4 << 10, 1 << 30),
    "l2": (16 << 10, 1 << 40),
    "l3": (16 << 10, 1 << 40),
    "multiprocessors": (1, 1 << 16),
    "total_l3_bytes_per_cycle": (1, 1 << 20),
    "total_memory_bytes_per_cycle": (1, 1 << 20),
}


def describe_target(isa: str, *, features: Collection[str] | None = None, **sizes: int) -> Target:
    """A typical processor with this instruction set, or a GPU such as "sm_90", changed by `sizes`.

    `sizes` are `registers`, the bytes of `l1`, `l2` and `l3`, a GPU's `multiprocessors`, and what a CPU's cores
    share: `total_l3_bytes_per_cycle` and `total_memory_bytes_per_cycle`. `features` are the
    optional extensions that it has, by default all.
    """
    if one_of(isa, "isa", TARGET_NAMES) in GPU_ISAS:
        _checked_features(isa, features, ())
        changes = _checked_sizes(isa, sizes, ("registers", "l1", "l2", "multiprocessors"))
        if "l1" in changes:
            changes["shared_memory"] = changes.pop("l1")
        return dataclasses.replace(typical_gpu(isa), **changes)
    cpu, optional = typical_cpu(isa), ISAS[isa].may_use
    missing = set(optional) - set(_checked_features(isa, features, optional))
    changes = _checked_sizes(isa, sizes, tuple(name for name in _LIMITS if name != "multiprocessors"))
    return dataclasses.replace(cpu, features=cpu.features - missing, **changes)


def _checked_features(isa: str, features: Collection[str] | None, optional: tuple[str, ...]) -> tuple[str, ...]:
    if features is None:
        return optional
    try:
        return some_of(features, "features", optional)
    except DescriptorError:
        if optional:
            raise
        raise DescriptorError(f"features={shown(features)}, but {isa} has no optional ones; leave it out") from None


def _checked_sizes(isa: str, sizes: Mapping[str, int], allowed: tuple[str, ...]) -> dict[str, Any]:
    for name in sizes:
        one_of(name, f"a size of {isa}", allowed)
    return {name: whole_number(size, name, *_LIMITS[name]) for name, size in sizes.items()}


def target_of(device: object, isa: str | None) -> Target:
    """The target that `create_layer` plans for, given its `device` and `isa`."""
    if not (isa is None or isinstance(isa, str)):
        raise DescriptorError(
            f"isa={shown(isa)} is not the name of an instruction set; use one such as 'avx2', or None"
        )
    target = open_device(device).target(isa)
    return calibrated(target) if isinstance(target, CpuTarget) else target


def chosen_target(target: Target | str | None, device: object, isa: str | None) -> Target:
    """The machine that is described, or else this one."""
    if target is None:
        return target_of(device, isa)
    if isa is not None or str(device) != "cpu":
        raise DescriptorError("target= describes the machine, so leave out device= and isa=")
    return target if isinstance(target, Target) else describe_target(one_of(target, "target", TARGET_NAMES))


def make_plan(desc: Descriptor, **keywords: Any) -> Plan:
    """The plan that `create_layer` would make with these keywords, or would make on the machine given as `target`."""
    layer, plan, _ = decided_for(desc, **keywords)
    if isinstance(keywords.get("plan"), Plan):
        for name, planner in layer.passes.items():
            planner.checked(plan.knobs(name))
    return plan


def explain(desc: Descriptor, *, verbose: bool = False, **keywords: Any) -> str:
    """`make_plan`'s result in words, with the solvers that lost. `verbose` adds why each other one does not apply."""
    return decided_for(desc, **keywords).explain(verbose=verbose)


def candidates(desc: Descriptor, pass_name: str, **keywords: Any) -> Iterator[Plan]:
    """Whole plans that differ in one pass: the heuristics' choice, then the other proposals by their estimates."""
    if keywords.get("plan") is None:
        keywords["plan"] = "heuristic"
    layer, plan, _ = decided_for(desc, **keywords)
    planner = layer.passes[one_of(pass_name, "pass_name", layer.passes)]
    first = planner.best() if isinstance(keywords["plan"], Plan) else plan.knobs(pass_name)
    proposals = [choice.as_mapping() for choice in planner.choices()]
    ordered = [first, *(knobs for knobs in proposals if knobs != first)]
    return (plan.with_pass(pass_name, knobs) for knobs in ordered)


def knob_values(desc: Descriptor, pass_name: str, knob: str, **keywords: Any) -> Iterator[Any]:
    """Every valid value of one knob, while the others are as `make_plan` gives them with these keywords."""
    layer, plan, _ = decided_for(desc, **keywords)
    planner = layer.passes[one_of(pass_name, "pass_name", layer.passes)]
    return valid_values(planner, plan.knobs(pass_name), knob)


def decided_for(
    desc: Descriptor,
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
    input_density: float | None = None,
    precision: str = "highest",
    reproducible: bool = False,
    **unknown: Any,
) -> Decided:
    """The steps of `create_layer` up to the point where it compiles."""
    if unknown:
        raise DescriptorError(f"{', '.join(unknown)} is not a keyword here; use target or those of create_layer")
    flag(flush_subnormals, "flush_subnormals")
    target = chosen_target(target, device, isa)
    planner = planner_for(
        desc, target, passes, threads, algorithm, constant_filter, input_density, precision, reproducible
    )
    return decide(planner, plan, heuristic)
