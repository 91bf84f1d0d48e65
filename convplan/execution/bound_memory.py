"""All the memory that one layer has been given, and the scratch that it owns until it is given some."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from convplan.codegen.cuda.gpu import Gpu
from convplan.execution.binding import Binding, bind_role, bind_scratch, check_overlap
from convplan.layouts.errors import BindError, shown
from convplan.memory.arrays import Pin, allocate_bytes
from convplan.problem.roles import Role


class BoundMemory:
    """Its layer's lock guards it."""

    def __init__(self, roles: Mapping[str, Role], gpu: Gpu | None, scratch_sizes: Collection[int]) -> None:
        """`scratch_sizes` are those of the layer's passes."""
        self._roles, self._gpu, self._scratch_sizes = roles, gpu, scratch_sizes
        self.bindings: dict[str, Binding] = {}
        self.own_scratch: Binding | None = None
        self._movable: list[tuple[str, Pin]] = []  # bindings of PyTorch's memory

    def role(self, name: str) -> Role:
        if not isinstance(name, str) or name not in self._roles:
            known = ", ".join(self._roles)
            raise BindError(f"{shown(name)} is not a role of this layer; its descriptor calls for {known}")
        return self._roles[name]

    def given(self, name: str) -> Any:
        binding = self.bindings.get(self._bindable(name))
        return binding and binding.given

    def bind(self, memory: Mapping[str, Any]) -> None:
        """All of it, or on an error none."""
        self._replace(self.bindings | {name: self._binding(name, value) for name, value in memory.items()})
        if "scratch" in memory:
            self.own_scratch = None

    def release(self, names: Collection[str]) -> None:
        """With no names, everything."""
        names = [self._bindable(name) for name in names]
        self._replace({name: kept for name, kept in self.bindings.items() if names and name not in names})

    def scratch(self) -> Binding:
        """The bound scratch, or else the layer's own."""
        if "scratch" in self.bindings:
            return self.bindings["scratch"]
        if self.own_scratch is None:
            self.own_scratch = bind_scratch(allocate_bytes(max(self._scratch_sizes), self._gpu), 0, self._gpu)
        return self.own_scratch

    def check_in_place(self) -> None:
        for name, pin in self._movable:
            pin.check(name)

    def in_place(self) -> dict[str, int]:
        """The addresses of all that has not moved."""
        return {name: binding.start for name, binding in self.bindings.items() if not binding.pin.has_moved()}

    def for_pass(self, pass_name: str, parts: Collection[str], scratch_size: int) -> dict[str, int]:
        """The addresses of its roles and of "scratch", if they are all there and apart."""
        written = [name for name, role in self._roles.items() if any(part in role.written_by for part in parts)]
        read = [name for name, role in self._roles.items() if any(part in role.read_by for part in parts)]
        if missing := [name for name in (*read, *written) if name not in self.bindings]:
            example = ", ".join(f"{name}=layer.tensor({name!r})" for name in missing)
            raise BindError(f"{pass_name} needs {', '.join(missing)}; call layer.bind({example})")
        if (scratch := self.scratch()).size < scratch_size:
            raise BindError(
                f"scratch has {scratch.size} bytes and {pass_name} needs {scratch_size}; see layer.scratch_size"
            )
        used = {name: self.bindings[name] for name in (*read, *written)}
        used["scratch"] = scratch._replace(size=scratch_size)
        check_overlap(pass_name, used, [*written, "scratch"])
        return {name: binding.start for name, binding in used.items()}

    def _replace(self, bindings: dict[str, Binding]) -> None:
        movable = [(name, binding.pin) for name, binding in bindings.items() if binding.pin.storage is not None]
        self.bindings, self._movable = bindings, movable

    def _binding(self, name: str, value: Any) -> Binding:
        if name == "scratch":
            return bind_scratch(value, min(self._scratch_sizes), self._gpu)
        return bind_role(name, self.role(name), value, self._gpu)

    def _bindable(self, name: str) -> str:
        if not isinstance(name, str) or name != "scratch":
            self.role(name)
        return name
