"""Lets small steps that do not depend on each other share a barrier, so that their work items run side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from convplan.codegen.ir.sizes import is_sure, typical
from convplan.codegen.targets import Target
from convplan.codegen.targets.cpu import CpuTarget
from convplan.network.scheduling.places import Place
from convplan.network.scheduling.steps import NetworkStep

_FEWEST_THREADS = 4  # fewer lose next to nothing at a barrier
_MOST_STEPS = 4  # in a group. Their operands are all alive at once


def with_joins(steps: Sequence[NetworkStep], target: Target, threads: int) -> list[NetworkStep]:
    """Mark each step that need not wait for the group of steps before it."""
    if not isinstance(target, CpuTarget) or threads < _FEWEST_THREADS:
        return list(steps)
    found: list[NetworkStep] = []
    group: list[NetworkStep] = []
    for step in steps:
        size = sum(typical(place.end - place.offset) for each in (*group, step) for place in each.places.values())
        is_small = size <= threads * target.l2 and 0 < len(group) < _MOST_STEPS
        joins = is_small and not any(_writes_over(step, other) or _writes_over(other, step) for other in group)
        found.append(replace(step, joins=True) if joins else step)
        group = [*group, step] if joins else [step]
    return found


def _writes_over(step: NetworkStep, other: NetworkStep) -> bool:
    return any(_may_overlap(written, used) for written in step.writes.values() for used in other.places.values())


def _may_overlap(first: Place, second: Place) -> bool:
    return first.block is second.block and not (
        is_sure(first.end <= second.offset) or is_sure(second.end <= first.offset)
    )
