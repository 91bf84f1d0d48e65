"""The protocol of a compiled pass, which `cpu_pass.py` and `gpu_pass.py` implement."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol, Self, TypeAlias

from convplan.codegen.ir.sizes import Sizes
from convplan.layouts.memo import cached_property
from convplan.memory.device import Device

Addresses: TypeAlias = Mapping[str, int]  # by role, and of "scratch"


class Launch(Protocol):
    """Passes that run one after another, on the memory that each was last pointed at."""

    def run(self, stream: Any = None) -> None:
        """Run the passes. A CPU returns when they are complete. A GPU enqueues them on `stream`, or the current one."""

    @property
    def job_for_callers(self) -> Any:
        """The same work as a `Job` that the caller's own threads carry out. Only a CPU has one."""


class CompiledPass(ABC):
    """Machine code for one pass. It trusts every address that it is given, and serves one caller at a time."""

    scratch_size: int
    sizes: Sizes  # those given to `at`
    report: Any = None  # in a network, the `StepReport`

    def at(self, sizes: Sizes) -> Self:
        """A copy for other run-time sizes. It shares the code and prepared filters, but has its own addresses."""
        other = copy.copy(self)
        vars(other).pop("_alone", None)
        other.sizes = sizes
        other._take_sizes(sizes)
        return other

    @abstractmethod
    def _take_sizes(self, sizes: Sizes) -> None:
        """Recompute everything that depends on the sizes, without changing any object that a copy shares."""

    def prepare(self, addresses: Addresses, changed: Collection[str]) -> None:  # noqa: B027
        """Do the bind-time work, such as packing a filter, for the `changed` roles. Some roles may be unbound."""

    @abstractmethod
    def point(self, addresses: Addresses) -> None:
        """Use this memory from the next launch on."""

    @classmethod
    @abstractmethod
    def chain(cls, passes: Sequence[Self]) -> Launch: ...

    def parts(self, addresses: Addresses) -> list[tuple[CompiledPass, Addresses]]:
        """The kernels that make up this pass, each with its own addresses."""
        return [(self, addresses)]

    def run_at(self, addresses: Addresses, stream: Any = None) -> None:
        """Point and launch, for a caller that has checked the memory itself."""
        self.point(addresses)
        self._alone.run(stream)

    @cached_property
    def _alone(self) -> Launch:
        return self.chain([self])


class CodeImage(Protocol):
    """Compiled code as a plain value, which holds no address."""

    def load(self, device: Device, flushes: bool) -> CompiledPass: ...


class LayerPass(CompiledPass):
    """The pass of a `Layer`, whose source and assembly can be read."""

    @abstractmethod
    def source(self) -> str: ...

    @abstractmethod
    def assembly(self) -> str: ...
