"""Normalisation: subtract a mean, divide by a deviation, then apply a scale, a bias and post-ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convplan.codegen.ir.sizes import at_some_sizes, may_be
from convplan.codegen.targets import Target
from convplan.layouts.checks import is_number, one_of, whole_number
from convplan.layouts.elements import FLOAT64
from convplan.layouts.errors import DescriptorError, shown
from convplan.layouts.layout import Layout
from convplan.layouts.stored import stored
from convplan.problem.companions.base import Companion, CompanionDescriptor
from convplan.problem.descriptor import PostOps, checked_post_ops, checked_shape, uses_residual
from convplan.problem.passes import PASSES
from convplan.problem.roles import PLAIN, Role

CHANNEL_KINDS = ("batch", "group", "instance")  # whose statistics are taken over pixels
POINT_KINDS = ("layer", "rms")  # and over the channels of each point


@stored("NormDescriptor")
@dataclass(frozen=True, init=False, repr=False)
class NormDescriptor(CompanionDescriptor):
    """One of five norms, in logical shapes and PyTorch's conventions."""

    kind: str
    groups: int
    epsilon: float
    post_ops: PostOps
    statistics: str
    momentum: float | None

    def __init__(
        self,
        input_shape: Sequence[int],
        *,
        kind: str = "batch",
        groups: int = 1,
        epsilon: float = 1e-5,
        post_ops: Sequence[str | Sequence[Any]] = (),
        statistics: str = "input",
        momentum: float | None = None,
        dtype: Any = "float32",
        output_dtype: Any = None,
        input_layout: Layout | str = "auto",
        output_layout: Layout | str = "auto",
        input_halo: int | Sequence[int] = 0,
        output_halo: int | Sequence[int] = 0,
    ) -> None:
        self._set(
            input_shape=checked_shape(input_shape, "input_shape", least_first=0),
            kind=one_of(kind, "kind", CHANNEL_KINDS + POINT_KINDS),
            groups=whole_number(groups, "groups", 1),
            epsilon=_number(epsilon, "epsilon", most=1e30),
            post_ops=checked_post_ops(post_ops),
            statistics=one_of(statistics, "statistics", ("input", "batch_stats", "running")),
            momentum=None if momentum is None else _number(momentum, "momentum", most=1),
        )
        self._check_kind()
        self._check_count()
        self._set_tensors(dtype, output_dtype, input_layout, output_layout, input_halo, output_halo)

    def _check_kind(self) -> None:
        kind, channels = self.kind, self.input_shape[1]
        if self.groups > 1 and kind != "group":
            raise DescriptorError(f"groups={self.groups} has no meaning for kind={kind!r}; use kind='group'")
        if channels % self.groups:
            raise DescriptorError(f"groups={self.groups} must divide the input's {channels} channels")
        if kind != "batch" and (self.statistics == "running" or self.momentum is not None):
            raise DescriptorError(f"kind={kind!r} has no running statistics; use kind='batch'")
        if self.statistics == "running" and self.momentum is not None:
            raise DescriptorError("statistics='running' only reads the running statistics; leave momentum out")
        if self.statistics == "batch_stats" and kind in POINT_KINDS:
            raise DescriptorError(f"batch_stats are sums over pixels, which kind={kind!r} cannot use; leave it out")

    def _check_count(self) -> None:
        """Refuse statistics over a single value, as PyTorch does."""
        batch, channels, *sizes = self.input_shape
        pixels = math.prod(sizes)
        values = {"batch": batch * pixels, "instance": pixels, "group": batch * pixels * channels // self.groups}
        count = values.get(self.kind, 0)
        if count and may_be(count <= 1) and self.statistics != "running":
            fix = "give it more, or use statistics='running'" if self.kind == "batch" else "give it more"
            raise DescriptorError(
                f"input_shape={self.input_shape} has a single value per channel for kind={self.kind!r}, "
                f"which has no deviation{at_some_sizes(self.input_shape)}; {fix}"
            )


def _number(value: Any, argument: str, most: float) -> float:
    if isinstance(value, bool) or not is_number(value) or not 0 <= value <= most:
        raise DescriptorError(f"{argument}={shown(value)}; use a number from 0 to {most:g}")
    return float(value) + 0.0


class Normalisation(Companion):
    descriptor: NormDescriptor
    name = "norm"
    joins_gradients = True

    @property
    def passes(self) -> tuple[str, ...]:
        return PASSES

    def standard(self, pass_name: str, constant_filter: bool) -> Any:
        """Two images, since one might be refused for having a single value."""
        return self.with_images(2) if self.descriptor.kind in ("group", "instance") else self.descriptor

    def new_roles(self, target: Target) -> dict[str, Role]:
        desc = self.descriptor
        batch, channels, *sizes = desc.input_shape
        found = self.usual_roles(target, input_read_by=PASSES, may_replace=["input", "residual"])

        def per_channel(read_by: tuple[str, ...] = (), written_by: tuple[str, ...] = ()) -> Role:
            return Role((channels,), self.working, PLAIN, read_by, written_by)

        for name in ("scale", "bias"):
            found[name] = per_channel(read_by=PASSES)
            found[f"grad_{name}"] = per_channel(written_by=("upd",))
        if uses_residual(desc.post_ops):
            shape, element, layout = desc.input_shape, found["output"].element, found["output"].layout
            found["residual"] = Role(shape, element, layout, read_by=PASSES)
            found["grad_residual"] = Role(shape, element, layout, written_by=("bwd",))
        # The mean, what rounding took from it, and the inverse of the deviation.
        saved = (3, 1 if desc.kind == "batch" else batch, math.prod(sizes) if desc.kind in POINT_KINDS else channels)
        found["saved_stats"] = Role(saved, self.working, PLAIN, read_by=("bwd", "upd"), written_by=("fwd",))
        if desc.statistics == "batch_stats":
            found["batch_stats"] = Role((2, batch, channels), FLOAT64, PLAIN, read_by=("fwd",))
        if desc.statistics == "running" or desc.momentum is not None:
            running = per_channel(read_by=("fwd",), written_by=() if desc.momentum is None else ("fwd",))
            found["running_mean"] = found["running_variance"] = running
        return found

    @property
    def post_ops(self) -> PostOps:
        return self.descriptor.post_ops

    @property
    def updated_roles(self) -> tuple[str, ...]:
        return () if self.descriptor.momentum is None else ("running_mean", "running_variance")

    @property
    def standalone_options(self) -> list[str]:
        return ["statistics='batch_stats'"] if self.descriptor.statistics == "batch_stats" else []

    @property
    def is_pointwise(self) -> bool:
        return self.descriptor.kind in POINT_KINDS or self.descriptor.statistics == "running"

    def with_post_ops(self, post_ops: PostOps, residual_shape: tuple[int, ...] | None) -> Any:
        fits = residual_shape in (None, self.descriptor.output_shape)
        return self.changed(post_ops=post_ops) if fits else None
