"""The meaning of a `ConvDescriptor`: each of its passes is one `Contraction`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from convplan.codegen.ir.access import Access, Buffer
from convplan.codegen.ir.index import ceil_div, index
from convplan.codegen.ir.program import FIRST_IMAGE
from convplan.codegen.ir.sizes import bounds, varies
from convplan.codegen.ir.views import View
from convplan.codegen.targets import Target
from convplan.layouts.elements import Element
from convplan.layouts.layout import Layout, Placement
from convplan.problem import conv_roles
from convplan.problem.contraction import Axis, Contraction, Result, with_joined_axes
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.descriptor import PostOps
from convplan.problem.epilogue import Epilogue
from convplan.problem.locality import is_one_sided
from convplan.problem.operation import AxisWindow, Operation, PlanOptions, extents_in_words, with_entry
from convplan.problem.passes import PASSES
from convplan.problem.prologue import prologue_of
from convplan.problem.roles import Role, total_element

# The batches for which reproducible sums are planned, and the elements of an image that is planned alone.
_STANDARD_ROWS, _STANDARD_TRAINING_BATCH, _LARGE_IMAGE = 64, 8, 1 << 22


class Convolution(Operation):
    descriptor: ConvDescriptor
    main_roles = ("input", "filter", "output")
    layout_roles = main_roles
    why_fewer_passes = "a layer with post_ops, scaled, tensor_scales or zero_points has a forward pass only"

    @property
    def batch(self) -> int:
        return 1 if self._has_images_as_pixels else super().batch

    @property
    def passes(self) -> tuple[str, ...]:
        return conv_roles.allowed_passes(self.descriptor)

    def new_roles(self, target: Target) -> dict[str, Role]:
        return conv_roles.roles(self.descriptor, target)

    def key(self) -> dict[str, Any]:
        """Defaults are left out, so that a later keyword changes no key."""
        desc = self.descriptor
        return {"input_shape": desc.input_shape, "filter_shape": desc.filter_shape, **desc._keywords()}

    @property
    def has_float32_products(self) -> bool:
        return self.descriptor.filter_dtype == "float32" and self.descriptor.dtype in ("float32", "bfloat16")

    def local_axes(self, algorithm: str) -> list[int]:
        paddings = self.descriptor.padding
        if algorithm == "local":
            return list(range(len(paddings)))
        if algorithm == "auto":
            return [axis for axis, padding in enumerate(paddings) if is_one_sided(padding)]
        return []

    def problem(self, pass_name: str, options: PlanOptions) -> Contraction:
        desc, roles = self.descriptor, self.roles(options.target)
        buffers = {name: Buffer(name, role.element) for name, role in roles.items() if role.is_used_by(pass_name)}

        def view(name: str) -> View:
            """The tensor of this name or its gradient, whichever the pass uses."""
            role = f"grad_{name}" if f"grad_{name}" in buffers else name
            first_image = index(0) if name == "filter" else FIRST_IMAGE
            axes = roles[role].arrangement.axes
            if self._has_images_as_pixels and name != "filter":
                images, channels = axes
                axes = Placement.plain(1, images.size * images.stride), channels, images
            elif len(axes) == 2:  # a fully connected layer is a convolution of one pixel
                axes += (Placement.plain(1, axes[1].block),)
            return View(buffers[role], axes, first_image, buffers.get(f"{name}_zero_point"))

        wide, narrow = (view("output"), view("input")) if desc.transposed else (view("input"), view("output"))
        axes = self._axes(wide, narrow, options.algorithm) or (Axis.pointwise(wide.axes[2].size),)
        is_padded = any(axis.is_padded for axis in axes)
        contraction = Contraction(
            wide=wide,
            narrow=narrow,
            filter=view("filter"),
            result=self._result(pass_name),
            batch=self.batch,
            groups=desc.groups,
            axes=axes,
            padding_mode=desc.padding_mode if is_padded else "zeros",
            epilogue=self._epilogue(pass_name, roles, buffers, options.threads),
            constant_filter=options.constant_filter,
            input_density=options.input_density,
            tf32=desc.tf32 or options.precision != "highest",
            precision=options.precision,
            transposed=desc.transposed,
            bias_gradient=buffers.get("grad_bias"),
            prologue=prologue_of(desc),
            reproducible=options.reproducible,
            has_images_as_pixels=self._has_images_as_pixels,
            trusts_data=options.algorithm == "winograd",
        )
        return with_joined_axes(contraction)

    def cuts_sums_for_threads(self, pass_name: str) -> bool:
        return pass_name == "upd" or "batch" in self.descriptor.stats

    def standard(self, pass_name: str, constant_filter: bool) -> Any:
        desc, (_, *image) = self.descriptor, self.descriptor.input_shape
        if pass_name == "upd":
            return desc
        largest = max(bounds(math.prod(shape[1:]))[1] for shape in (desc.input_shape, desc.output_shape))
        if self._has_images_as_pixels:
            images = _STANDARD_ROWS
        elif constant_filter or "batch" in desc.stats or largest > _LARGE_IMAGE:
            images = 1
        else:
            images = _STANDARD_TRAINING_BATCH
        changes: dict[str, Any] = {"input_shape": (images, *image)}
        if prologue := prologue_of(desc):
            changes["prologue"] = prologue._replace(shape=(1, prologue.shape[1]))
        return self.changed(**changes)

    @property
    def post_ops(self) -> PostOps:
        return self.descriptor.post_ops

    @property
    def tensor_scales(self) -> tuple[str, ...]:
        return self.descriptor.tensor_scales

    @property
    def zero_points(self) -> tuple[str, ...]:
        return self.descriptor.zero_points

    @property
    def standalone_options(self) -> list[str]:
        return [name for name in ("accumulate", "stats", "relu_mask") if getattr(self.descriptor, name)]

    @property
    def is_pointwise(self) -> bool:
        desc = self.descriptor
        is_plain = not desc.transposed and not any(map(any, desc.padding))
        return is_plain and {*desc.filter_shape[2:], *desc.stride} <= {1}

    def window(self, axis: int) -> AxisWindow | None:
        desc = self.descriptor
        if axis < 2:
            return None if axis else AxisWindow()
        reach, stride, (low, high) = desc._reach[axis - 2], desc.stride[axis - 2], desc.padding[axis - 2]
        if not desc.transposed:
            return AxisWindow(reach, stride, (low, high), desc.padding_mode if low or high else "zeros")
        # Each input completes `stride` outputs, which some earlier inputs reach too. A negative crop adds windows.
        earlier, added = (reach - 1) // stride, ceil_div(max(-low, 0), stride)
        return AxisWindow(earlier + 1, 1, (earlier + added, 0), outputs=stride, skipped=low + added * stride)

    def on_part(
        self, axis: int, shapes: Mapping[str, tuple[int, ...]], padding: tuple[int, int], **layouts: Layout
    ) -> Any:
        desc = self.descriptor
        if desc.transposed and axis:  # crop the outputs that inputs outside the part would reach
            reach, stride = desc._reach[axis - 2], desc.stride[axis - 2]
            padding = (reach - 1) // stride * stride, reach - stride
        return self.changed(
            input_shape=shapes["input"],
            padding=with_entry(desc.padding, axis, padding),
            output_padding=with_entry(desc.output_padding, axis, 0),
            **layouts,
        )

    @property
    def row_window(self) -> AxisWindow | None:
        desc, prologue = self.descriptor, prologue_of(self.descriptor)
        depends_on_image = prologue and prologue.shape[0] > 1  # a band does not know which image it belongs to
        if desc.transposed or desc.padding_mode != "zeros" or depends_on_image:
            return None
        return self.window(2)

    def in_words(self) -> str:
        desc = self.descriptor
        channels = f"{desc.input_shape[1]}>{desc.output_shape[1]}"
        if not desc.stride:
            return f"fully connected {channels}"
        kind = "transposed conv" if desc.transposed else "conv"
        if prologue := prologue_of(desc):
            kind = f"{prologue.in_words()}, then {kind}"
        stride = f"/{extents_in_words(desc.stride)}" if max(desc.stride) > 1 else ""
        groups = f" in {desc.groups} groups" if desc.groups > 1 else ""
        return f"{kind} {extents_in_words(desc.filter_shape[2:])}{stride} {channels}{groups}"

    def with_post_ops(self, post_ops: PostOps, residual_shape: tuple[int, ...] | None) -> Any:
        fits = residual_shape in (None, self.descriptor.output_shape)
        return self.changed(post_ops=post_ops) if fits else None

    def with_gradient_types(self, wanted: Mapping[str, Element], given: Element) -> Any:
        keywords = {"input": "grad_input_dtype", "filter": "grad_filter_dtype", "bias": "bias_dtype"}
        return self.changed(**{keywords[role]: self._writable(element) for role, element in wanted.items()})

    def on_pixels(self, input_shape: tuple[int, ...], residual_shape: tuple[int, ...] | None) -> Any:
        filter_shape = (*self.descriptor.filter_shape[:2], *[1] * (len(input_shape) - 2))
        no_border = dict.fromkeys(("padding", "output_padding", "input_halo", "output_halo"), 0)
        return self.changed(input_shape=input_shape, filter_shape=filter_shape, stride=1, dilation=1, **no_border)

    @property
    def _has_images_as_pixels(self) -> bool:
        """Whether the batch is treated as pixels. That suits a fully connected layer, unless it keeps statistics."""
        desc = self.descriptor
        return len(desc.input_shape) == 2 and desc.input_shape[0] > 0 and "batch" not in desc.stats

    def _result(self, pass_name: str) -> Result:
        if pass_name == "upd":
            return "filter"
        if self.descriptor.transposed:
            return "wide" if pass_name == "fwd" else "narrow"
        return "narrow" if pass_name == "fwd" else "wide"

    def _axes(self, wide: View, narrow: View, algorithm: str) -> tuple[Axis, ...]:
        desc, local = self.descriptor, self.local_axes(algorithm)
        return tuple(
            Axis(
                wide=wide.axes[2 + i].size,
                narrow=narrow.axes[2 + i].size,
                taps=taps,
                stride=desc.stride[i],
                dilation=desc.dilation[i] if taps > 1 else 1,  # one that is never stepped would only complicate solvers
                pad=desc.padding[i][0],
                local=i in local,
                varies=varies(wide.axes[2 + i].size, narrow.axes[2 + i].size, *desc.padding[i]),
                has_varying_pad=varies(desc.padding[i][0]),
            )
            for i, taps in enumerate(desc.filter_shape[2:])
        )

    def _epilogue(
        self, pass_name: str, roles: Mapping[str, Role], buffers: Mapping[str, Buffer], threads: int
    ) -> Epilogue:
        desc, max_stats = self.descriptor, buffers.get("max_stats")
        return Epilogue(
            total=total_element(roles["input"].element),
            accumulates=pass_name in desc.accumulate,
            bias=buffers.get("bias"),
            scale=buffers.get("scale"),
            zero_point=buffers.get("output_zero_point"),
            output_scale=buffers.get("output_scale"),
            residual=buffers.get("residual"),
            residual_scale=buffers.get("residual_scale"),
            residual_zero_point=buffers.get("residual_zero_point"),
            relu_input=buffers.get("input") if pass_name == "bwd" else None,
            post_ops=desc.post_ops,
            batch_stats=buffers.get("batch_stats"),
            max_stats=Access(max_stats, index(PASSES.index(pass_name))) if max_stats else None,
            shape=desc.output_shape[:2],
            threads=threads,
        )
