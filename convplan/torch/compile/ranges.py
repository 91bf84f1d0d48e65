"""A graph's programs: one if its sizes are fixed, and else one for each range of sizes that its calls have met."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from convplan.codegen.ir.sizes import Sizes
from convplan.torch.compile.programs import Program
from convplan.torch.compile.symbolic import Symbols, has_symbolic_sizes

_MOST_RANGES = 4  # each holds a copy of the frozen weights
_FIXED = Sizes()


class Programs:
    def __init__(self, module: Any, weight_places: Collection[int], freeze: bool) -> None:
        """`weight_places` are those of the inputs of `module` that are parameters or buffers."""
        self._arguments = weight_places, freeze
        self._symbols = Symbols(module) if has_symbolic_sizes(module) else None
        self._fixed = None if self._symbols else Program(module, *self._arguments)
        self._programs: list[tuple[Program, set[str]]] = []  # each with the symbols that it was able to follow

    def find(self, inputs: Sequence[Any]) -> tuple[Program, Sizes] | str:
        """The program for a call and the sizes to run it at, or else the reason why there is none.

        The earliest that fits is taken, so a size always gets the same one and rounds in the same way.
        """
        if self._fixed:
            return self._fixed, _FIXED
        if torch.are_deterministic_algorithms_enabled():
            return "its sizes may change, and with deterministic algorithms its plans must not depend on earlier calls"
        assert self._symbols
        values = self._symbols.values(inputs)
        for program, followed in self._programs:
            if followed == values.keys() and all(each.holds(values[each.name]) for each in program.ranges):
                break
        else:
            if len(self._programs) >= _MOST_RANGES:
                return f"these sizes lie outside the {_MOST_RANGES} ranges that it has networks for"
            program = Program(self._symbols.module_around(values), *self._arguments)
            self._programs.append((program, set(values)))
        return program, Sizes({each.name: values[each.name] for each in program.ranges})
