"""The meaning of a `ConvDescriptor`: each of its passes is one `Contraction`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from convplan.codegen.ir.index import index
from convplan.codegen.ir.program import FIRST_IMAGE, Access, Buffer
from convplan.codegen.ir.sizes import varies
from convplan.codegen.ir.views import View
from convplan.codegen.targets import Target
from convplan.layouts.layout import Placement
from convplan.problem import conv_roles
from convplan.problem.contraction import Axis, Contraction, Result, with_joined_axes
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.epilogue import Epilogue
from convplan.problem.locality import is_one_sided
from convplan.problem.operation import Operation, PlanOptions
from convplan.problem.passes import PASSES
from convplan.problem.prologue import prologue_of
from convplan.problem.roles import Role, total_element


class Convolution(Operation):
    descriptor: ConvDescriptor
    main_roles = ("input", "filter", "output")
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
        ones = (1,) * len(self.descriptor.input_shape)
        defaults = vars(ConvDescriptor(ones, ones)) | {"input_shape": None, "filter_shape": None}
        values = {field.name: getattr(self.descriptor, field.name) for field in dataclasses.fields(self.descriptor)}
        return {name: value for name, value in values.items() if value != defaults.get(name)}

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
            tf32=desc.tf32,
            transposed=desc.transposed,
            bias_gradient=buffers.get("grad_bias"),
            prologue=prologue_of(desc),
            trusts_data=options.algorithm == "winograd",
        )
        return with_joined_axes(contraction)

    @property
    def _has_images_as_pixels(self) -> bool:
        """A fully connected layer does, since the solvers are best along pixels. Statistics need the images apart."""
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
