"""Pooling: the greatest value of each window, its mean or its sum."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.sizes import at_some_sizes, is_sure, larger, may_be, smaller, varies
from convplan.codegen.targets import Target
from convplan.layouts.checks import MAX_EXTENT, flag, one_of, per_axis
from convplan.layouts.elements import INT32, UINT8
from convplan.layouts.errors import DescriptorError
from convplan.layouts.layout import Layout
from convplan.layouts.stored import stored
from convplan.problem.companions.base import Companion, QuantisableDescriptor
from convplan.problem.descriptor import MAX_TAPS, checked_padding, checked_shape, sizes_per_axis
from convplan.problem.operation import AxisWindow, with_entry
from convplan.problem.roles import Role

_MAX_WINDOW = 2**30  # so that an int32 can say which tap won


class Window(NamedTuple):
    """Along one axis: output `q` reads the inputs `q * stride - low + tap * dilation`."""

    size: int  # of the input
    taps: int
    stride: int
    dilation: int
    low: int
    high: int
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_whole_axis(self) -> bool:
        return self.taps == self.size and self.dilation == 1 and self.low == self.high == 0

    @property
    def outputs(self) -> int:
        if self.is_whole_axis:
            return 1
        room = self.size + self.low + self.high - self.reach
        if not self.ceil_mode:
            return room // self.stride + 1
        last = ceil_div(room, self.stride)
        starting_inside = ceil_div(self.size + self.low, self.stride)
        return smaller(last + 1, larger(starting_inside, last))


@stored("PoolDescriptor")
@dataclass(frozen=True, init=False, repr=False)
class PoolDescriptor(QuantisableDescriptor):
    """Max, average or sum pooling, in logical shapes and PyTorch's conventions."""

    kernel: tuple[int, ...]
    kind: str
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    ceil_mode: bool
    count_padding: bool
    backward: bool

    def __init__(
        self,
        input_shape: Sequence[int],
        kernel: int | Sequence[int],
        *,
        kind: str = "max",
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int | Sequence[int]] = 0,
        dilation: int | Sequence[int] = 1,
        ceil_mode: bool = False,
        count_padding: bool = True,
        backward: bool = True,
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
        rank = len(self.input_shape) - 2
        self._set(kernel=sizes_per_axis(kernel, "kernel", rank, 1, _MAX_WINDOW))
        self._set(
            kind=one_of(kind, "kind", ("max", "average", "sum")),
            stride=self._windows_apart() if stride is None else per_axis(stride, "stride", rank, 1),
            padding=checked_padding(padding, rank, 0),
            dilation=per_axis(dilation, "dilation", rank, 1),
            ceil_mode=flag(ceil_mode, "ceil_mode"),
            count_padding=flag(count_padding, "count_padding"),
            backward=flag(backward, "backward"),
        )
        self._check_windows()
        self._set_tensors(dtype, output_dtype, input_layout, output_layout, input_halo, output_halo)
        self._set_quantisation(tensor_scales, zero_points)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.input_shape[:2], *(window.outputs for window in windows(self)))

    def _implied(self) -> dict[str, Any]:
        return super()._implied() | {"stride": self._windows_apart()}

    def _windows_apart(self) -> tuple[int, ...]:
        """The default stride. A kernel that is a `Size` is the only window along its axis."""
        return tuple(1 if varies(taps) else taps for taps in self.kernel)

    def _check_windows(self) -> None:
        for window in windows(self):
            if varies(window.low, window.high) or (varies(window.taps) and not window.is_whole_axis):
                raise DescriptorError(
                    f"kernel={self.kernel} with padding={self.padding} does not fit input_shape={self.input_shape}; "
                    "the only Size that a pool takes is a kernel as long as its axis, without padding or dilation"
                )
            if not window.is_whole_axis and window.taps > MAX_TAPS:
                raise DescriptorError(
                    f"kernel={self.kernel} is too large; short of its whole axis, it has at most 2**20 taps"
                )
            if may_be(window.reach > MAX_EXTENT):
                raise DescriptorError(f"dilation={self.dilation} is too large; a dilated kernel spans at most 2**40")
            if max(window.low, window.high) > window.reach // 2:
                raise DescriptorError(
                    f"padding={self.padding} is too wide for kernel={self.kernel}; a window of {window.reach} "
                    f"elements takes at most {window.reach // 2} on each side"
                )
            if may_be(window.outputs < 1):
                raise DescriptorError(
                    f"input_shape={self.input_shape} and kernel={self.kernel} with padding={self.padding} and "
                    f"dilation={self.dilation} leave no output{at_some_sizes(window.size)}; use more padding, or a "
                    "smaller kernel or dilation"
                )
        if may_be(math.prod(self.kernel) > _MAX_WINDOW):
            raise DescriptorError(f"kernel={self.kernel} is too large; a window has at most 2**30 taps")


def windows(desc: PoolDescriptor) -> list[Window]:
    axes = zip(desc.input_shape[2:], desc.kernel, desc.stride, desc.dilation, desc.padding, strict=True)
    return [Window(size, taps, stride, gap, *pads, desc.ceil_mode) for size, taps, stride, gap, pads in axes]


class Pooling(Companion):
    descriptor: PoolDescriptor
    name = "pool"
    why_fewer_passes = f"{Companion.why_fewer_passes}, as has one with backward=False"

    @property
    def passes(self) -> tuple[str, ...]:
        return super().passes if self.descriptor.backward else ("fwd",)

    def standard(self, pass_name: str, constant_filter: bool) -> Any:
        return self.with_images(1)

    def new_roles(self, target: Target) -> dict[str, Role]:
        found = self.usual_roles(target)
        if self.descriptor.kind == "max" and "bwd" in self.passes:
            output = found["output"]
            fits_a_byte = is_sure(math.prod(self.descriptor.kernel) <= 256)
            layout = Layout(output.layout.tag)
            found["winners"] = Role(output.shape, UINT8 if fits_a_byte else INT32, layout, ("bwd",), ("fwd",))
        return found

    def window(self, axis: int) -> AxisWindow | None:
        desc = self.descriptor
        if axis < 2:
            return AxisWindow()
        own = windows(desc)[axis - 2]
        has_short_windows = (own.ceil_mode and own.stride > 1) or ((own.low or own.high) and not desc.count_padding)
        if desc.kind == "average" and has_short_windows:
            return None
        return AxisWindow(own.reach, own.stride, (own.low, own.high), "lowest" if desc.kind == "max" else "zeros")

    def on_part(
        self, axis: int, shapes: Mapping[str, tuple[int, ...]], padding: tuple[int, int], **layouts: Layout
    ) -> Any:
        desc = self.descriptor
        ceil_mode = desc.ceil_mode and any(each > 1 for each in with_entry(desc.stride, axis, 1))  # for the other axes
        paddings = with_entry(desc.padding, axis, padding)
        return self.changed(input_shape=shapes["input"], padding=paddings, ceil_mode=ceil_mode, **layouts)

    @property
    def row_window(self) -> AxisWindow | None:
        rows = windows(self.descriptor)[0]
        return None if rows.ceil_mode else AxisWindow(rows.reach, rows.stride, (rows.low, rows.high))

    def for_training(self, is_trained: bool) -> Any:
        return self.changed(backward=is_trained)
