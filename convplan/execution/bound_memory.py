"""The memory bound to one layer or network, and the scratch that the handle allocates until some is bound."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import Sizes, varies
from convplan.execution.binding import Binding, bind_role, bind_scratch, check_overlap
from convplan.execution.zero_points import ZeroPointCheck, ZeroPoints
from convplan.layouts.errors import BindError, shown
from convplan.memory.arrays import Pin
from convplan.memory.device import Device
from convplan.problem.roles import Role, roles_at


class BoundMemory:
    """One handle's bindings. It is not thread-safe: the handle holds its lock around every change."""

    def __init__(
        self,
        roles: Mapping[str, Role],
        device: Device,
        scratch_sizes: Collection[int],
        kind: str,
        zero_points: Mapping[str, Sequence[ZeroPoints]],
    ) -> None:
        """`scratch_sizes` has one size for each pass. `kind` is "layer" or "network", for messages."""
        self._kind = kind
        self._general_roles = roles
        self.sizes = Sizes()
        self._roles = roles_at(roles, self.sizes)
        self._device = device
        self._scratch_sizes = scratch_sizes
        self._zero_points = ZeroPointCheck(zero_points, device) if zero_points else None
        self.bindings: dict[str, Binding] = {}
        self.own_scratch: Binding | None = None
        self._is_own_scratch_in_use = False  # a stream or a captured graph may need it at any time until `close`
        self._outgrown: list[Binding] = []  # own scratch that was in use
        self._movable: list[tuple[str, Pin]] = []  # bindings of PyTorch's memory

    def role(self, name: str) -> Role:
        if not isinstance(name, str) or name not in self._roles:
            known = ", ".join(self._roles)
            raise BindError(f"{shown(name)} is not a role of this {self._kind}, which calls for {known}")
        return self._roles[name]

    def given(self, name: str) -> Any:
        binding = self.bindings.get(self._bindable(name))
        return binding.given if binding else None

    def bind(self, memory: Mapping[str, Any]) -> None:
        """Bind all of `memory`. On an error nothing changes."""
        new = {name: self._binding(name, value) for name, value in memory.items()}
        if self._zero_points:
            self._zero_points.check(new)
        self._replace(self.bindings | new)

    def release(self, names: Collection[str]) -> None:
        """Release the bindings with these names, or all of them if none is named."""
        released = [self._bindable(name) for name in names] or list(self.bindings)
        self._replace({name: binding for name, binding in self.bindings.items() if name not in released})

    def resize(self, sizes: Sizes, scratch_sizes: Collection[int]) -> None:
        """Release the roles whose shapes vary. The handle's own scratch grows if it must, and never shrinks."""
        roles, own = roles_at(self._general_roles, sizes), self.own_scratch
        if own and own.size < max(scratch_sizes):
            if self._is_own_scratch_in_use:
                self._outgrown.append(own)
            self.own_scratch = self._new_scratch(max(*scratch_sizes, own.size * 3 // 2))
        varying = [name for name, role in self._general_roles.items() if varies(*role.shape)]
        self._replace({name: binding for name, binding in self.bindings.items() if name not in varying})
        self.sizes, self._roles, self._scratch_sizes = sizes, roles, scratch_sizes

    def close(self) -> None:
        self._movable = []
        self._outgrown = []
        self.bindings = {}
        self.own_scratch = None

    def check_changes(self) -> None:
        """Raise if bound memory has moved or holds an invalid zero point. This never waits for a GPU."""
        for name, pin in self._movable:
            pin.check(name)
        if self._zero_points and not self._device.runs_later:
            self._zero_points.check(self.bindings)

    def in_place(self) -> dict[str, int]:
        """The addresses of the bindings whose memory has not moved."""
        return {name: binding.start for name, binding in self.bindings.items() if not binding.pin.has_moved()}

    def for_pass(self, pass_name: str, parts: Collection[str], scratch_size: int) -> dict[str, int]:
        """The addresses of a pass's roles and of "scratch". Raises if one is unbound, or if two overlap."""
        passes = set(parts)
        written = [name for name, role in self._roles.items() if passes.intersection(role.written_by)]
        read = [name for name, role in self._roles.items() if passes.intersection(role.read_by)]
        if missing := [name for name in dict.fromkeys((*read, *written)) if name not in self.bindings]:
            example = ", ".join(f"{name}={self._kind}.tensor({name!r})" for name in missing)
            raise BindError(f"{pass_name} needs {', '.join(missing)}; call {self._kind}.bind({example})")
        scratch = self.bindings.get("scratch") or self.own_scratch
        assert scratch
        if scratch.size < scratch_size:
            raise BindError(
                f"scratch has {scratch.size} bytes and {pass_name} needs {scratch_size}; see {self._kind}.scratch_size"
            )
        used = {name: self.bindings[name] for name in (*read, *written)}
        used["scratch"] = scratch._replace(size=scratch_size)
        may_replace = {name: self._replaceable_by(name) for name in written}
        may_replace["scratch"] = ()
        self._check_lying_alike(pass_name, written)
        check_overlap(pass_name, used, may_replace)
        if "fwd" not in passes:
            self._check_not_replaced(pass_name, read)
        if scratch is self.own_scratch and self._device.runs_later:
            self._is_own_scratch_in_use = True
        return {name: binding.start for name, binding in used.items()}

    def _replaceable_by(self, name: str) -> tuple[str, ...]:
        role = self._roles[name]
        return tuple(other for other in role.may_replace if other in self._roles and role.lies_as(self._roles[other]))

    def _check_lying_alike(self, pass_name: str, written: Collection[str]) -> None:
        for name in written:
            for other in set(self._roles[name].may_replace) & self._roles.keys() - set(self._replaceable_by(name)):
                if self.bindings[name].overlaps(self.bindings[other]):
                    raise BindError(
                        f"{pass_name} writes {name}, whose memory overlaps {other}; to work in place the two need the "
                        "same shape, layout, halo and size of element, or else bind separate memory"
                    )

    def _check_not_replaced(self, pass_name: str, read: Collection[str]) -> None:
        output = self.bindings.get("output")
        if output is None:
            return
        for name in self._roles["output"].may_replace:
            if name in read and output.overlaps(self.bindings[name]):
                raise BindError(f"{pass_name} reads {name}, which fwd overwrites with output; bind separate memory")

    def _replace(self, bindings: dict[str, Binding]) -> None:
        if "scratch" in bindings:
            own = self.own_scratch if self._is_own_scratch_in_use else None
        elif bindings:  # made now, so that `execute` need not allocate
            own = self.own_scratch or self._new_scratch(max(self._scratch_sizes))
        else:
            own = self.own_scratch
        movable = [(name, binding.pin) for name, binding in bindings.items() if binding.pin.storage is not None]
        self.bindings, self._movable, self.own_scratch = bindings, movable, own

    def _new_scratch(self, size: int) -> Binding:
        memory = self._device.allocate((size,), np.dtype("uint8"), zeroed=False)
        return bind_scratch(memory, 0, self._device, self._kind)

    def _binding(self, name: str, value: Any) -> Binding:
        if name == "scratch":
            return bind_scratch(value, min(self._scratch_sizes), self._device, self._kind)
        return bind_role(name, self.role(name), value, self._device, self._kind)

    def _bindable(self, name: str) -> str:
        """Return `name` if it is "scratch" or a role, and raise otherwise."""
        if not isinstance(name, str) or name != "scratch":
            self.role(name)
        return name
