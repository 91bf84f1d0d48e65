"""Products of activations and attention on a GPU, from their definitions. They use no shared memory or tensor cores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convplan.codegen.ir.access import Guard, Range, Store, whole
from convplan.codegen.ir.index import ceil_div, minimum
from convplan.codegen.ir.program import Program, each_item
from convplan.codegen.ir.recorder import Recorder
from convplan.codegen.ir.sizes import typical
from convplan.codegen.targets.gpu import GpuTarget
from convplan.problem.companions.attention import AttentionDescriptor
from convplan.problem.companions.base import CompanionPass
from convplan.problem.companions.product import ProductDescriptor
from convplan.solvers.base import Solver
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.gpu.rates import INSTRUCTIONS_PER_CYCLE
from convplan.solvers.matrices.attention import as_factor, reciprocal_of_total, replaced
from convplan.solvers.matrices.base import broadcast_at
from convplan.solvers.matrices.factors import Factors

_CHANNELS_PER_THREAD = 32  # of the values


@dataclass(frozen=True)
class NoKnobs:
    pass


class PlainMatrices(Solver[NoKnobs]):
    name, knob_type = "plain_matrices", NoKnobs
    problem_type, target_type = CompanionPass, GpuTarget
    descriptor_type = ProductDescriptor, AttentionDescriptor
    problem: CompanionPass
    target: GpuTarget

    def candidates(self) -> Iterator[NoKnobs]:
        yield NoKnobs()

    def check(self, knobs: NoKnobs) -> None:
        pass

    def estimate(self, knobs: NoKnobs) -> Estimate:
        desc: Any = self.problem.descriptor
        processors = self.target.multiprocessors
        return Estimate(2 * typical(desc.flops) / INSTRUCTIONS_PER_CYCLE, 0, 0, processors, processors)

    def lower(self, knobs: NoKnobs) -> Program:
        code = Recorder(whole("lane", 1).variable)
        record = _product if isinstance(self.problem.descriptor, ProductDescriptor) else _attention
        items = record(code, self.problem)
        return Program([each_item("matrices", items, [code.routine])])

    def reasons(self, knobs: NoKnobs) -> list[str]:
        return ["each thread sums its own results from global memory"]


def _product(code: Recorder, problem: CompanionPass) -> Sequence[Range]:
    """Record one result, and return the ranges of the threads."""
    factors, working = Factors(problem), problem.working
    rows, columns = whole("row", factors.rows), whole("column", factors.columns)
    total = code.cell(code.constant(0, working))
    for *_, term in code.nest([*factors.summed, whole("term", factors.terms)], unroll=0):
        a, b = factors.a(rows.variable, term), factors.b(term, columns.variable)
        total.value = code.load(a, working).fma(code.load(b, working), total.value)
    code.write(Store(factors.result(rows.variable, columns.variable)), total.value)
    return [*factors.kept, rows, columns]


def _attention(code: Recorder, problem: CompanionPass) -> Sequence[Range]:
    """Record some channels of one query's result, and return the ranges of the threads."""
    desc, views, working = problem.descriptor, problem.views, problem.working
    assert isinstance(desc, AttentionDescriptor)
    count = min(desc.value_size, _CHANNELS_PER_THREAD)
    sizes = {"image": desc.input_shape[0], "head": desc.heads, "block": ceil_div(desc.value_size, count)}
    items = [whole(name, size) for name, size in (sizes | {"query": desc.input_shape[2]}).items()]
    image, head, block, query = (span.variable for span in items)
    key_head, channels = head // (desc.heads // desc.key_heads), [block * count + each for each in range(count)]
    keys = whole("key", desc.key_shape[2])

    greatest = code.cell(code.constant(float(np.finfo(working.dtype).min), working))
    total, *sums = (code.cell(code.constant(0, working)) for _ in range(1 + count))
    for key in code.loop(keys._replace(count=minimum(keys.count, query + 1)) if desc.causal else keys, unroll=0):
        dot = code.cell(code.constant(0, working))
        for channel in code.loop(whole("channel", desc.head_size)):
            q = code.load(views["input"].at(image, head * desc.head_size + channel, query), working)
            k = code.load(views["key"].at(image, key_head * desc.head_size + channel, key), working)
            dot.value = q.fma(k, dot.value)
        score, before = dot.value * desc.scale, greatest.value
        if "mask" in views:
            mask = code.load(broadcast_at(views["mask"], image, head, query, key), working)
            score = replaced(score, mask) if desc.mask_replaces else score + mask
        greatest.value = now = score.apply("greater", before)
        weight, decline = ((each - now).apply("flushed decay") for each in (score, before))
        total.value = total.value.fma(decline, weight)
        for channel, cell in zip(channels, sums, strict=True):
            place = views["value"].at(image, key_head * desc.value_size + channel, key)
            value = code.load(place.guarded(Guard(channel, desc.value_size)), working)
            cell.value = cell.value.fma(as_factor(decline, desc), as_factor(weight, desc) * value)
    factor = reciprocal_of_total(total.value, desc)
    for channel, cell in zip(channels, sums, strict=True):
        place = views["output"].at(image, head * desc.value_size + channel, query)
        code.write(Store(place.guarded(Guard(channel, desc.value_size))), cell.value * factor)
    return items
