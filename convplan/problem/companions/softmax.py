"""Softmax over the channels of each point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convplan.codegen.targets import Target
from convplan.layouts.checks import flag
from convplan.layouts.layout import Layout
from convplan.layouts.stored import stored
from convplan.problem.companions.base import Companion, CompanionDescriptor
from convplan.problem.descriptor import checked_shape
from convplan.problem.roles import Role


@stored("SoftmaxDescriptor")
@dataclass(frozen=True, init=False, repr=False)
class SoftmaxDescriptor(CompanionDescriptor):
    """Softmax over the channels or, with `log`, its logarithm."""

    log: bool

    def __init__(
        self,
        input_shape: Sequence[int],
        *,
        log: bool = False,
        dtype: Any = "float32",
        output_dtype: Any = None,
        input_layout: Layout | str = "auto",
        output_layout: Layout | str = "auto",
        input_halo: int | Sequence[int] = 0,
        output_halo: int | Sequence[int] = 0,
    ) -> None:
        self._set(input_shape=checked_shape(input_shape, "input_shape", least_first=0), log=flag(log, "log"))
        self._set_tensors(dtype, output_dtype, input_layout, output_layout, input_halo, output_halo)


class Softmax(Companion):
    name = "softmax"
    is_pointwise = True

    def new_roles(self, target: Target) -> dict[str, Role]:
        found = self.usual_roles(target, may_replace=["input"])
        found["output"] = found["output"]._replace(read_by=("bwd",))
        return found
