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
        """A CPU returns when they are complete. A GPU enqueues them on `stream`, or on the current one."""

    @property
    def job_for_callers(self) -> Any:
        """On a CPU: the same work as a `Job`, for all of the handle's threads to carry out themselves."""


class CompiledPass(ABC):
    """Machine code for one pass. It trusts every address that it is given, and serves one caller at a time."""

    scratch_size: int
    sizes: Sizes  # those given to `at`

    def at(self, sizes: Sizes) -> Self:
        """The same code for other run-time sizes. The two share what is prepared, and are pointed apart."""
        other = copy.copy(self)
        vars(other).pop("_alone", None)
        other.sizes = sizes
        other._take_sizes(sizes)
        return other

    @abstractmethod
    def _take_sizes(self, sizes: Sizes) -> None:
        """Work out anew all that depends on them, without changing any object that a copy shares."""

    def prepare(self, addresses: Addresses, changed: Collection[str]) -> None:  # noqa: B027
        """Do what need be done only once for the memory of the `changed` roles. Some roles may have none yet."""

    @abstractmethod
    def point(self, addresses: Addresses) -> None:
        """Use this memory from the next launch on."""

    @classmethod
    @abstractmethod
    def chain(cls, passes: Sequence[Self]) -> Launch: ...

    def parts(self, addresses: Addresses) -> list[tuple[CompiledPass, Addresses]]:
        """The single kernels that it is made of, each with its own addresses."""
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
