"""Post-ops as a layer of their own, with a residual that may be broadcast."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from convplan.codegen.targets import Target
from convplan.layouts.elements import ELEMENTS
from convplan.layouts.errors import DescriptorError
from convplan.layouts.layout import ACTIVATION, Layout
from convplan.layouts.stored import stored
from convplan.problem.companions.base import Companion, QuantisableDescriptor
from convplan.problem.descriptor import (
    BYTES,
    PostOps,
    checked_layout,
    checked_post_ops,
    checked_shape,
    require_residual,
    uses_residual,
)
from convplan.problem.operation import AxisWindow
from convplan.problem.roles import Role, activation_layout


@stored("ElementwiseDescriptor")
@dataclass(frozen=True, init=False, repr=False)
class ElementwiseDescriptor(QuantisableDescriptor):
    """Applies `post_ops` in order to each element."""

    post_ops: PostOps
    residual_shape: tuple[int, ...] | None  # None, as is its type, if no post-op reads it
    residual_dtype: str | None
    residual_layout: Layout | str | None  # None to follow the output

    def __init__(
        self,
        input_shape: Sequence[int],
        post_ops: Sequence[str | Sequence[Any]],
        *,
        residual_shape: Sequence[int] | None = None,
        residual_dtype: Any = None,
        residual_layout: Layout | str | None = None,
        dtype: Any = "float32",
        output_dtype: Any = None,
        input_layout: Layout | str = "auto",
        output_layout: Layout | str = "auto",
        input_halo: int | Sequence[int] = 0,
        output_halo: int | Sequence[int] = 0,
        tensor_scales: Collection[str] = (),
        zero_points: Collection[str] = (),
    ) -> None:
        self._set(input_shape=checked_shape(input_shape, "input_shape", least_first=0, channels_may_vary=True))
        self._set(post_ops=checked_post_ops(post_ops), residual_shape=None, residual_dtype=None, residual_layout=None)
        self._set_tensors(dtype, output_dtype, input_layout, output_layout, input_halo, output_halo)
        if any(given is not None for given in (residual_shape, residual_dtype, residual_layout)):
            require_residual(self.post_ops, "the residual is given a shape, a type or a layout")
        types = {}
        if uses_residual(self.post_ops):
            shape = self._residual_shape(residual_shape)
            types["residual"] = self._other_type("residual_dtype", residual_dtype, self.output_dtype)
            self._set(residual_shape=shape, residual_dtype=types["residual"])
            if residual_layout is not None:
                self._set(residual_layout=checked_layout(residual_layout, "residual_layout", shape, ACTIVATION))
        self._set_quantisation(tensor_scales, zero_points, types)

    def _residual_shape(self, given: Any) -> tuple[int, ...]:
        shape = (
            self.input_shape
            if given is None
            else checked_shape(given, "residual_shape", least_first=0, channels_may_vary=True)
        )
        pairs = zip(shape, self.input_shape, strict=False)
        if len(shape) != len(self.input_shape) or any(size not in (1, full) for size, full in pairs):
            raise DescriptorError(
                f"residual_shape={shape} does not fit input_shape={self.input_shape}; give as many sizes, each the "
                "input's or 1"
            )
        return shape

    def _implied(self) -> dict[str, Any]:
        implied = super()._implied()
        if self.residual_shape:
            implied |= {"residual_shape": self.input_shape, "residual_dtype": self.output_dtype}
        return implied


class Elementwise(Companion):
    descriptor: ElementwiseDescriptor
    name = "elementwise"
    layout_roles = ("input", "output", "residual")
    is_elementwise = True

    @property
    def passes(self) -> tuple[str, ...]:
        return ("fwd",) if self.descriptor.residual_dtype in BYTES else super().passes

    def new_roles(self, target: Target) -> dict[str, Role]:
        desc = self.descriptor
        found = self.usual_roles(target, input_read_by=("fwd", "bwd"), may_replace=["input", "residual"])
        if desc.residual_shape and desc.residual_dtype:
            shape, element, output = desc.residual_shape, ELEMENTS[desc.residual_dtype], found["output"]
            if desc.residual_layout is None and shape == desc.input_shape:
                layout = output.layout
            else:
                follows = Layout(output.layout.tag) if isinstance(desc.output_layout, Layout) else "auto"
                no_halo = (0,) * len(desc.output_halo)
                layout = activation_layout(desc.residual_layout or follows, shape, no_halo, element, target)
            found["residual"] = Role(shape, element, layout, read_by=("fwd", "bwd"))
            found["grad_residual"] = Role(shape, output.element, layout, written_by=("bwd",))
        return found

    @property
    def post_ops(self) -> PostOps:
        return self.descriptor.post_ops

    @property
    def row_window(self) -> AxisWindow:
        return AxisWindow()

    def with_post_ops(self, post_ops: PostOps, residual_shape: tuple[int, ...] | None) -> Any:
        shape = residual_shape or self.descriptor.residual_shape
        return self.changed(post_ops=post_ops, residual_shape=shape)

    def on_pixels(self, input_shape: tuple[int, ...], residual_shape: tuple[int, ...] | None) -> Any:
        return self.changed(input_shape=input_shape, residual_shape=residual_shape, input_halo=0, output_halo=0)

    def on_part(
        self, axis: int, shapes: Mapping[str, tuple[int, ...]], padding: tuple[int, int], **layouts: Layout
    ) -> Any:
        return self.changed(input_shape=shapes["input"], residual_shape=shapes.get("residual"), **layouts)
