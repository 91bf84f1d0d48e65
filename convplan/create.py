"""`create_layer`: from a descriptor and options to a plan, and from that to a `Layer`."""

from __future__ import annotations

from collections.abc import Collection

from convplan.codegen.cpu.pool import MAX_THREADS, default_threads
from convplan.descriptor import PASSES, ConvDescriptor, flag, one_of, some_of
from convplan.devices import open_device
from convplan.layer import PARTS, Layer
from convplan.layouts.errors import DescriptorError
from convplan.layouts.layout import whole_number
from convplan.plan import Plan
from convplan.planner import ALGORITHMS, PassPlanner
from convplan.roles import allowed_passes


def create_layer(
    desc: ConvDescriptor,
    *,
    passes: str | Collection[str] | None = None,
    device: str = "cpu",
    threads: int | None = None,
    isa: str | None = None,
    algorithm: str = "auto",
    constant_filter: bool = False,
    flush_subnormals: bool = False,
    plan: Plan | str | None = None,
) -> Layer:
    """Plan the passes of `desc` and compile them."""
    if not isinstance(desc, ConvDescriptor):
        raise DescriptorError(f"desc is a {type(desc).__name__}; pass ConvDescriptor(input_shape, filter_shape, ...)")
    place = open_device(device, isa)
    asked = allowed_passes(desc) if passes is None else some_of(passes, "passes", tuple(PARTS))
    names = [name for name in PASSES if any(name in PARTS[each] for each in asked)]
    if not names or not set(names) <= set(allowed_passes(desc)):
        why = "a layer with post_ops, scaled or zero_points has a forward pass only; " * bool(names)
        raise DescriptorError(f"passes={passes!r}: {why}choose from {', '.join(allowed_passes(desc))}")
    threads = default_threads() if threads is None else whole_number(threads, "threads", 1, MAX_THREADS)
    target, algorithm = place.target, one_of(algorithm, "algorithm", ALGORITHMS)
    constant_filter = flag(constant_filter, "constant_filter")
    planners = {name: PassPlanner(desc, name, target, threads, algorithm, constant_filter) for name in names}
    if not isinstance(plan, Plan):
        one_of("heuristic" if plan is None else plan, "plan", ("heuristic",))
        plan = Plan({name: planner.best() for name, planner in planners.items()})
    if missing := [name for name in names if name not in plan.passes]:
        raise DescriptorError(f"plan has nothing for {', '.join(missing)}; ask only for passes={plan.passes}")
    return Layer(desc, planners, plan, place, threads, flag(flush_subnormals, "flush_subnormals"))
