"""The `Layer` handle."""

from __future__ import annotations

from typing import Any

from convplan.execution.compiled_layer import CompiledLayer
from convplan.execution.compiled_pass import LayerPass
from convplan.execution.handle import Handle
from convplan.execution.zero_points import ZeroPoints, zero_point_types
from convplan.layouts.errors import UnsupportedError
from convplan.planning.plan import Plan


class Layer(Handle[LayerPass]):
    """Compiled passes and the memory bound to them. `create_layer` makes one."""

    _kind = "layer"
    _for_more_passes = "see create_layer's passes"

    def __init__(self, compiled: CompiledLayer) -> None:
        points = {name: [ZeroPoints(element)] for name, element in zero_point_types(compiled.roles).items()}
        super().__init__(compiled.passes, compiled.roles, compiled.ranges, compiled.device, compiled.threads, points)
        self._desc = compiled.descriptor
        self._decided = compiled.decided
        self._plan = compiled.plan

    @property
    def descriptor(self) -> Any:
        return self._desc

    @property
    def plan(self) -> Plan:
        return self._plan

    def explain(self, *, verbose: bool = False) -> str:
        """The plan in words, with its reasons. `verbose` adds why each other solver does not apply."""
        self._check_open()
        return self._decided.explain({name: compiled.scratch_size for name, compiled in self._passes.items()}, verbose)

    def source(self, pass_name: str) -> str:
        return "\n".join(self._passes[name].source() for name in self._parts(pass_name))

    def assembly(self, pass_name: str) -> str:
        return "\n".join(self._passes[name].assembly() for name in self._parts(pass_name))

    def __reduce__(self) -> Any:
        raise UnsupportedError("a Layer holds machine code and cannot be copied; keep its descriptor and plan instead")

    def __repr__(self) -> str:
        return f"<{'Layer' if self._passes else 'closed Layer'} {'/'.join(self.passes)} of {self._desc!r}>"
