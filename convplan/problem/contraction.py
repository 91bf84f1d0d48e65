"""Every pass as one contraction.

A convolution ties three tensors together: along each spatial axis, `narrow[q]` meets `filter[t]` and
`wide[q * stride + t * dilation - pad]`. A pass multiplies two of them and sums into the third. An ordinary layer's
input is the wide tensor; a transposed layer's is the narrow one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from convplan.codegen.ir.access import Buffer
from convplan.codegen.ir.sizes import may_be, typical
from convplan.codegen.ir.views import View
from convplan.codegen.targets.atoms import Atom, atoms_for, bfloat16_atoms
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import INT16, INT32, Element
from convplan.problem.epilogue import Epilogue
from convplan.problem.passes import PRECISIONS
from convplan.problem.prologue import Prologue

Result: TypeAlias = Literal["wide", "narrow", "filter"]
_FEWEST_ROUNDED = 16  # channels in a group. With fewer, a lower precision would gain nothing


class Axis(NamedTuple):
    wide: int
    narrow: int
    taps: int
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    local: bool = False  # along this axis, a result should depend only on what it reads by definition
    varies: bool = False  # its sizes are given at run time, or are the typical ones of such an axis
    has_varying_pad: bool = False  # and so is its `pad`

    @classmethod
    def pointwise(cls, size: int) -> Axis:
        """An axis that the filter does not move along."""
        return cls(wide=size, narrow=size, taps=1)

    @property
    def extent(self) -> int:
        """How much of the padded wide tensor is reached."""
        return (self.narrow - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return may_be(self.pad > 0) or may_be(self.extent - self.pad > self.wide)

    @property
    def is_pointwise(self) -> bool:
        return self.wide == self.narrow and self.taps == 1 and self.stride == 1 and self.pad == 0


@dataclass(frozen=True)
class Contraction:
    wide: View
    narrow: View
    filter: View  # (narrow channels, wide channels of one group, *taps)
    result: Result
    batch: int
    groups: int
    axes: tuple[Axis, ...]
    padding_mode: str
    epilogue: Epilogue
    constant_filter: bool = False
    input_density: float | None = None  # if given, the share of `input` that is expected not to be zero
    precision: str = "highest"
    tf32: bool = False  # on a GPU, whether float32 operands may be rounded to 11 bits
    transposed: bool = False  # the wide tensor is the layer's output, so padding crops it and stands for no zeros
    bias_gradient: Buffer | None = None  # also wanted: the sum of each channel of the output's gradient
    prologue: Prologue | None = None  # applies to `source`
    reproducible: bool = False  # no result's bits may depend on the work item that it falls in
    has_images_as_pixels: bool = False  # as in a fully connected layer
    trusts_data: bool = False  # Winograd's algorithm need not check that the values suit it

    @property
    def is_backward(self) -> bool:
        """Whether the pass writes the wide tensor, as bwd and a transposed fwd do."""
        return self.result == "wide"

    @property
    def source(self) -> View:
        """The activation tensor that the filter slides over."""
        return self.narrow if self.is_backward else self.wide

    @property
    def input(self) -> View:
        """The layer's input, for the passes that read it."""
        return self.narrow if self.transposed else self.wide

    @property
    def destination(self) -> View:
        return {"wide": self.wide, "narrow": self.narrow, "filter": self.filter}[self.result]

    @property
    def total(self) -> Element:
        return self.epilogue.total

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def products(self) -> int:
        pixels = math.prod(axis.narrow for axis in self.axes)
        return typical(self.batch * pixels) * self.filter.elements

    @property
    def filter_sum_bytes(self) -> int:
        """The size of a filter gradient in the accumulator's type."""
        return self.filter.elements * self.total.size

    def must_skip_padding(self, axis: Axis) -> bool:
        """Whether multiplying by zeros in place of this axis's padding could give a wrong result.

        A transposed layer's padding only crops. Zeros there would spread a NaN in the narrow tensor to taps that it
        never meets.
        """
        return self.result == "filter" and self.transposed and self.total.is_float and axis.is_padded

    @property
    def must_skip_any_padding(self) -> bool:
        return any(self.must_skip_padding(axis) for axis in self.axes)

    @property
    def can_sum_in_place(self) -> bool:
        """Whether partial sums can wait in the destination: it has their type, and nothing reads it first."""
        return self.destination.element == self.total and not (self.epilogue.accumulates or self.epilogue.residual)

    def why_not_rounded(self, precision: str) -> str | None:
        """Why the operands may not be rounded as `precision` allows, or None if they may."""
        if PRECISIONS.index(self.precision) < PRECISIONS.index(precision):
            return f"precision is {self.precision!r}, or the operands are not float32"
        if min(self.wide.axes[1].size, self.narrow.axes[1].size) // self.groups < _FEWEST_ROUNDED:
            return f"a group has fewer than {_FEWEST_ROUNDED} channels"
        return None

    def atoms(self, target: CpuTarget, a: View, b: View, matrix: bool = False) -> list[Atom]:
        """The instructions that can multiply `a` by `b`, best first. The last vector atom is a plain multiply-add."""
        if matrix and not self.why_not_rounded("medium"):
            return bfloat16_atoms(target, matrix)
        # Bytes of `a` keep their zero point, because a Contract corrects the sum for it afterwards.
        a_element = a.element if a.element.size == 1 else _type_without_zero_point(a)
        return atoms_for(target, a_element, _type_without_zero_point(b), self.total, matrix)


def _type_without_zero_point(view: View) -> Element:
    """The type that holds a value less its zero point. That needs one more bit, so it is the next wider type."""
    if not view.zero_point:
        return view.element
    return INT16 if view.element.size == 1 else INT32


def with_joined_axes(problem: Contraction) -> Contraction:
    """Join neighbouring axes that the filter does not move along, where memory allows: longer rows tile better."""
    for i in reversed(range(len(problem.axes) - 1)):
        outer, inner = problem.axes[i : i + 2]
        if not (outer.is_pointwise and inner.is_pointwise):
            continue
        wide = problem.wide.joined(i + 2)
        narrow = problem.narrow.joined(i + 2)
        weights = problem.filter.joined(i + 2)
        if wide and narrow and weights:
            axes = (*problem.axes[:i], Axis.pointwise(outer.wide * inner.wide), *problem.axes[i + 2 :])
            problem = replace(problem, wide=wide, narrow=narrow, filter=weights, axes=axes)
    return problem
