"""Resizing: each output takes the nearest input, or interpolates between its neighbours."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import at_some_sizes, is_sure, may_be, ranges_in, whole_ratio
from convplan.codegen.targets import Target
from convplan.layouts.checks import flag, one_of
from convplan.layouts.elements import FLOAT64
from convplan.layouts.errors import BeyondPrecision, DescriptorError
from convplan.layouts.layout import Layout
from convplan.layouts.stored import stored
from convplan.problem.companions.base import Companion, QuantisableDescriptor
from convplan.problem.descriptor import checked_shape, sizes_per_axis
from convplan.problem.operation import AxisWindow
from convplan.problem.roles import PLAIN, Role

LONGEST_IN_FLOAT32 = 2**20  # beyond it, float32 would misplace an output by a good part of an element
_WHOLE_IN_FLOAT64 = 2**53


class _RoundsDifferently(DescriptorError, BeyondPrecision):
    pass


@stored("ResizeDescriptor")
@dataclass(frozen=True, init=False, repr=False)
class ResizeDescriptor(QuantisableDescriptor):
    """PyTorch's `interpolate`, given the size of its result."""

    output_size: tuple[int, ...]
    kind: str
    align_corners: bool

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: int | Sequence[int],
        *,
        kind: str = "nearest",
        align_corners: bool = False,
        dtype: Any = "float32",
        output_dtype: Any = None,
        input_layout: Layout | str = "auto",
        output_layout: Layout | str = "auto",
        input_halo: int | Sequence[int] = 0,
        output_halo: int | Sequence[int] = 0,
        tensor_scales: Collection[str] = (),
        zero_points: Collection[str] = (),
    ) -> None:
        self._set(input_shape=checked_shape(input_shape, "input_shape", least_first=0, least_rank=1))
        self._set(
            output_size=sizes_per_axis(output_size, "output_size", len(self.input_shape) - 2, 1),
            kind=one_of(kind, "kind", ("nearest", "linear")),
            align_corners=flag(align_corners, "align_corners"),
        )
        if self.align_corners and self.kind == "nearest":
            raise DescriptorError("align_corners=True has no meaning for kind='nearest'; use kind='linear'")
        ranges_in((self.input_shape, self.output_size))  # raises if two share a name
        self._check_lengths()
        self._set_tensors(dtype, output_dtype, input_layout, output_layout, input_halo, output_halo)
        self._set_quantisation(tensor_scales, zero_points)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.input_shape[:2], *self.output_size)

    def _check_lengths(self) -> None:
        for axis, lengths in enumerate(zip(self.input_shape[2:], self.output_size, strict=True)):
            are_long = [length > LONGEST_IN_FLOAT32 for length in lengths]
            if not copies_along(self, axis) and any(map(may_be, are_long)) and not any(map(is_sure, are_long)):
                raise _RoundsDifferently(
                    f"resizing {lengths[0]} to {lengths[1]} rounds in another way beyond 2**20 elements"
                    f"{at_some_sizes(lengths)}; keep the range on one side of that"
                )


class _FrontEndResize(ResizeDescriptor):
    """A resize that only a front end makes. It has a forward pass only."""

    def _arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments()})"


@stored("ResizeDescriptor by table")
@dataclass(frozen=True, init=False, repr=False)
class TabledResize(_FrontEndResize):
    """Along one axis, each output is a weighted sum of the inputs that a table names."""

    axis: int  # among the spatial ones
    terms: int  # of each sum. With 0 there are no weights, and one input is copied

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: Sequence[int],
        *,
        axis: int,
        terms: int,
        **keywords: Any,
    ) -> None:
        super().__init__(input_shape, output_size, **keywords)
        self._set(axis=axis, terms=terms)

    @classmethod
    def along(cls, axis: int, shape: Sequence[int], size: int, terms: int, dtype: Any) -> TabledResize:
        """Resize one axis to `size`. `axis` counts the batch and the channels too."""
        sizes = [size if each == axis else old for each, old in enumerate(shape)]
        return cls(shape, sizes[2:], axis=axis - 2, terms=terms, kind="linear" if terms else "nearest", dtype=dtype)


@stored("ResizeDescriptor line")
class Line(NamedTuple):
    """Output `q` lies at `(q * slope + offset) / divisor` in the input. All three are whole, and may be `Size`s."""

    slope: int
    offset: int
    divisor: int


@stored("ResizeDescriptor exact")
@dataclass(frozen=True, init=False, repr=False)
class ExactResize(_FrontEndResize):
    """A nearest resize in exact arithmetic: each output copies the input at its position rounded down."""

    lines: tuple[Line, ...]  # one for each spatial axis

    def __init__(
        self, input_shape: Sequence[int], output_size: Sequence[int], *, lines: Sequence[Line], **keywords: Any
    ) -> None:
        self._set(lines=tuple(lines))
        super().__init__(input_shape, output_size, **keywords)

    def _check_lengths(self) -> None:
        for inputs, outputs, line in zip(self.input_shape[2:], self.output_size, self.lines, strict=True):
            if may_be(outputs * line.slope + line.offset >= _WHOLE_IN_FLOAT64):
                raise DescriptorError(f"resizing {inputs} to {outputs} has positions past 2**53; use shorter axes")


def copies_along(desc: ResizeDescriptor, axis: int) -> int | None:
    """How often each input is repeated along a spatial axis, if floating point would give exactly that."""
    ratio = whole_ratio(desc.output_size[axis], desc.input_shape[2 + axis])
    if not ratio or (ratio > 1 and desc.kind != "nearest"):
        return None
    # If any input's first copy rounds down to its neighbour, the second input's does. In float32 that begins at 41.
    is_exact = all(real(ratio) * (real(1) / real(ratio)) == 1 for real in (np.float32, np.float64))
    return ratio if is_exact else None


class Resizing(Companion):
    descriptor: ResizeDescriptor
    name = "resize"

    def new_roles(self, target: Target) -> dict[str, Role]:
        desc, found = self.descriptor, self.usual_roles(target)
        if isinstance(desc, TabledResize):
            shape = (desc.output_size[desc.axis] * max(desc.terms, 1),)
            found["positions"] = Role(shape, FLOAT64, PLAIN, read_by=("fwd",))
            if desc.terms:
                found["weights"] = Role(shape, self.working, PLAIN, read_by=("fwd",))
        return found

    def window(self, axis: int) -> AxisWindow | None:
        desc = self.descriptor
        if axis < 2:
            return AxisWindow()
        if isinstance(desc, ExactResize):
            slope, offset, divisor = desc.lines[axis - 2]
            copies = whole_ratio(desc.output_shape[axis], desc.input_shape[axis])
            repeats = copies and slope * copies == divisor and is_sure(offset >= 0) and is_sure(offset < slope)
            return AxisWindow(outputs=copies) if copies and repeats else None
        is_tabled = isinstance(desc, TabledResize) and desc.axis == axis - 2
        copies = None if is_tabled else copies_along(desc, axis - 2)
        return AxisWindow(outputs=copies) if copies else None

    def on_part(
        self, axis: int, shapes: Mapping[str, tuple[int, ...]], padding: tuple[int, int], **layouts: Layout
    ) -> Any:
        return self.changed(input_shape=shapes["input"], output_size=shapes["output"][2:], **layouts)
