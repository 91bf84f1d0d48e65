"""The options that shape a plan, checked once for everything that takes them."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from convplan.codegen.cpu.cores import MAX_THREADS, default_threads
from convplan.codegen.cpu.target import Target
from convplan.codegen.cuda.target import GpuTarget
from convplan.layouts.checks import flag, one_of, some_of, whole_number
from convplan.layouts.errors import DescriptorError, shown
from convplan.planning.planner import ALGORITHMS, PassPlanner
from convplan.problem.conv_descriptor import PARTS, PASSES, ConvDescriptor
from convplan.problem.roles import allowed_passes


class Request(NamedTuple):
    desc: ConvDescriptor
    target: Target
    threads: int
    planners: dict[str, PassPlanner]  # by pass


def checked_request(
    desc: ConvDescriptor,
    target: Target,
    passes: str | Collection[str] | None,
    threads: int | None,
    algorithm: str,
    constant_filter: bool,
) -> Request:
    if not isinstance(desc, ConvDescriptor):
        raise DescriptorError(f"desc is a {type(desc).__name__}; pass ConvDescriptor(input_shape, filter_shape, ...)")
    asked = allowed_passes(desc) if passes is None else some_of(passes, "passes", tuple(PARTS))
    names = [name for name in PASSES if any(name in PARTS[each] for each in asked)]
    if not names or not set(names) <= set(allowed_passes(desc)):
        why = "a layer with post_ops, scaled or zero_points has a forward pass only; " * bool(names)
        raise DescriptorError(f"passes={shown(passes)}: {why}choose from {', '.join(allowed_passes(desc))}")
    threads = default_threads() if threads is None else whole_number(threads, "threads", 1, MAX_THREADS)
    threads = 1 if isinstance(target, GpuTarget) else threads  # one thread enqueues all of a GPU's work
    options = one_of(algorithm, "algorithm", ALGORITHMS), flag(constant_filter, "constant_filter")
    return Request(desc, target, threads, {name: PassPlanner(desc, name, target, threads, *options) for name in names})
