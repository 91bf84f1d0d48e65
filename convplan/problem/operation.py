"""What every kind of layer offers to planning, binding, saved tuning and the kernel cache."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from convplan.codegen.ir.sizes import SizeRange, ranges_in
from convplan.codegen.targets import Target
from convplan.layouts.memo import cached_property
from convplan.problem.roles import Role


class PlanOptions(NamedTuple):
    """All that shapes a plan, beside the layer itself."""

    target: Target
    threads: int
    algorithm: str = "auto"
    constant_filter: bool = False
    input_density: float | None = None  # the share of the input that is expected not to be zero


class Operation(ABC):
    """The meaning of a descriptor. The descriptor itself is only the user's value: a frozen dataclass."""

    main_roles: ClassVar[tuple[str, ...]]  # those whose layouts `explain` shows
    why_fewer_passes: ClassVar[str]  # for the user who asks for a pass that is not in `passes`
    joins_gradients: ClassVar[bool] = False  # whether "bwdupd" is a problem of its own, which takes bwd's knobs

    def __init__(self, descriptor: Any) -> None:
        self.descriptor = descriptor
        self._roles: dict[Target, dict[str, Role]] = {}

    @property
    def batch(self) -> int:
        """The images that its programs are run on."""
        return self.descriptor.input_shape[0]  # type: ignore[no-any-return]

    @cached_property
    def ranges(self) -> list[SizeRange]:
        """Of the sizes that are given at run time."""
        return ranges_in(self.descriptor)

    @property
    @abstractmethod
    def passes(self) -> tuple[str, ...]:
        """Those that this layer can have."""

    def roles(self, target: Target) -> dict[str, Role]:
        """Every tensor that a pass reads or writes, by name."""
        if target not in self._roles:
            self._roles[target] = self.new_roles(target)
        return self._roles[target]

    @abstractmethod
    def new_roles(self, target: Target) -> dict[str, Role]: ...

    @abstractmethod
    def key(self) -> dict[str, Any]:
        """What saved tuning knows this layer by. It is stored, so it must stay the same in every release."""

    @abstractmethod
    def problem(self, pass_name: str, options: PlanOptions) -> Any:
        """One pass, as a value that solvers take."""

    def local_axes(self, algorithm: str) -> list[int]:
        """The spatial axes along which a result must depend only on what it reads by definition."""
        return []
