"""Every pass as one contraction.

A convolution ties three tensors together: along each spatial axis, `narrow[q]` meets `filter[t]` and
`wide[q * stride + t * dilation - pad]`. A pass multiplies two of them and sums into the third. An ordinary layer's
input is the wide tensor; a transposed layer's is the narrow one.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from convplan.codegen.atoms import Atom, atoms_for
from convplan.codegen.cpu.target import Target
from convplan.codegen.index import index
from convplan.codegen.program import FIRST_IMAGE, Access, Buffer
from convplan.codegen.views import View
from convplan.layouts.elements import INT16, INT32, Element
from convplan.layouts.layout import Placement
from convplan.problem.conv_descriptor import PASSES, ConvDescriptor
from convplan.problem.epilogue import Epilogue
from convplan.problem.roles import Role, total_element


class Axis(NamedTuple):
    wide: int
    narrow: int
    taps: int
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    local: bool = False  # along this axis, a result should depend only on what it reads by definition

    @property
    def extent(self) -> int:
        """How much of the padded wide tensor is reached."""
        return (self.narrow - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return self.pad > 0 or self.extent - self.pad > self.wide

    @property
    def is_pointwise(self) -> bool:
        return (self.wide, self.taps, self.stride, self.pad) == (self.narrow, 1, 1, 0)


@dataclass(frozen=True)
class Contraction:
    wide: View
    narrow: View
    filter: View  # (narrow channels, wide channels of one group, *taps)
    result: Literal["wide", "narrow", "filter"]
    batch: int
    groups: int
    axes: tuple[Axis, ...]
    padding_mode: str
    epilogue: Epilogue
    constant_filter: bool = False
    tf32: bool = False  # whether float32 operands may be rounded to 11 bits
    crops: bool = False  # padding cuts the wide tensor short, as in a transposed layer, and so stands for no zeros

    @property
    def is_backward(self) -> bool:
        """Whether it writes the wide tensor, as bwd and a transposed fwd do."""
        return self.result == "wide"

    @property
    def source(self) -> View:
        """The activation tensor that the filter slides over."""
        return self.narrow if self.is_backward else self.wide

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
        return self.batch * pixels * math.prod(axis.size for axis in self.filter.axes)

    def must_skip_padding(self, axis: Axis) -> bool:
        """Whether zeros for this axis's padding would carry a NaN in the narrow tensor to taps that it never meets."""
        return self.result == "filter" and self.crops and self.total.is_float and axis.is_padded

    @property
    def can_sum_in_place(self) -> bool:
        """Whether unfinished sums can wait in the destination: it has their type, and nothing reads it first."""
        return self.destination.element == self.total and not (self.epilogue.accumulates or self.epilogue.residual)

    def atoms(self, target: Target, a: View, b: View, matrix: bool = False) -> list[Atom]:
        """Best first. The last vector atom is a plain multiply-add."""

        def needed(view: View) -> Element:  # a value less its zero point needs one more bit
            return view.element if not view.zero_point else INT16 if view.element.size == 1 else INT32

        # An atom that takes bytes leaves the zero point of `a` to the Contract.
        return atoms_for(target, a.element if a.element.size == 1 else needed(a), needed(b), self.total, matrix)


def contraction(
    desc: ConvDescriptor,
    roles: dict[str, Role],
    pass_name: str,
    threads: int,
    constant_filter: bool,
    local_axes: Collection[int] = (),
) -> Contraction:
    used = {
        name: Buffer(name, role.element) for name, role in roles.items() if pass_name in role.read_by + role.written_by
    }

    def view(name: str) -> View:
        role = name if name in used else f"grad_{name}"
        first_image = index(0) if name == "filter" else FIRST_IMAGE
        return View(used[role], roles[role].arrangement.axes, first_image, used.get(f"{name}_zero_point"))

    x, y = view("input"), view("output")
    wide, narrow = (y, x) if desc.transposed else (x, y)
    axes = tuple(
        Axis(
            wide=wide.axes[2 + i].size,
            narrow=narrow.axes[2 + i].size,
            taps=taps,
            stride=desc.stride[i],
            dilation=desc.dilation[i] if taps > 1 else 1,  # one that is never stepped would only complicate the solvers
            pad=desc.padding[i][0],
            local=i in local_axes,
        )
        for i, taps in enumerate(desc.filter_shape[2:])
    )
    epilogue = Epilogue(
        total_element(roles["input"].element),
        pass_name in desc.accumulate,
        bias=used.get("bias"),
        scale=used.get("scale"),
        zero_point=used.get("output_zero_point"),
        residual=used.get("residual"),
        post_ops=desc.post_ops,
        batch_stats=used.get("batch_stats"),
        max_stats=Access(used["max_stats"], index(PASSES.index(pass_name))) if "max_stats" in used else None,
        shape=desc.output_shape[:2],
        threads=threads,
    )
    writes_narrow = (pass_name == "fwd") != desc.transposed
    mode = desc.padding_mode if any(axis.is_padded for axis in axes) else "zeros"
    whole = Contraction(
        wide,
        narrow,
        view("filter"),
        "filter" if pass_name == "upd" else "narrow" if writes_narrow else "wide",
        desc.input_shape[0],
        desc.groups,
        axes,
        mode,
        epilogue,
        constant_filter and pass_name != "upd",
        desc.tf32,
        desc.transposed,
    )
    return _coalesced(whole)


def _coalesced(problem: Contraction) -> Contraction:
    """Join neighbouring axes that the filter does not move along, where memory allows: longer rows tile better."""
    for i in reversed(range(len(problem.axes) - 1)):
        outer, inner = problem.axes[i : i + 2]
        views = [_joined(view, i + 2) for view in (problem.wide, problem.narrow, problem.filter)]
        if outer.is_pointwise and inner.is_pointwise and views[0] and views[1] and views[2]:
            size = outer.wide * inner.wide
            axes = (*problem.axes[:i], Axis(size, size, 1), *problem.axes[i + 2 :])
            problem = replace(problem, wide=views[0], narrow=views[1], filter=views[2], axes=axes)
    return problem


def _joined(view: View, axis: int) -> View | None:
    outer, inner = view.axes[axis : axis + 2]
    if outer.halo or inner.halo or not (outer.size == 1 or outer.continues(inner)):
        return None
    joined = Placement.plain(outer.size * inner.size, inner.stride)
    return replace(view, axes=(*view.axes[:axis], joined, *view.axes[axis + 2 :]))
