"""Chooses which axes of a network's inputs are `Size`s, their ranges, and which are multiples of one another.

A model seldom says, so the choice starts wide and is narrowed wherever a node refuses it. A run uses a network only if
its shapes fit the choice, so a poor choice costs another compilation and never a wrong result.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from convplan.codegen.ir.sizes import REACH, Size

TensorAxis: TypeAlias = tuple[str, int]  # a tensor's name, and the number of an axis
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 3, 5, 6)


class _Symbol(NamedTuple):
    axis: int  # the number of the first axis that has this size
    value: int  # in the run that the choice is made for
    least: int
    most: int
    multiple_of: int = 1

    def size(self, name: str) -> int:
        step = self.multiple_of
        return Size(name, -(-self.least // step) * step, self.most // step * step, typical=self.value, multiple_of=step)


@dataclass(frozen=True)
class OpenSizes:
    example: Shapes
    symbols: Mapping[str, _Symbol]
    ties: Mapping[TensorAxis, tuple[str, int]]  # each open axis is a symbol times a factor

    @classmethod
    def widest(cls, example: Shapes, axes: Collection[TensorAxis]) -> OpenSizes:
        """Open all of `axes`, and assume that equal sizes stay equal. An axis of 1 may broadcast, so it is fixed."""
        symbols: dict[str, _Symbol] = {}
        ties = {}
        names: dict[tuple[int, int], str] = {}
        for tensor, shape in example.items():
            for axis, value in enumerate(shape):
                if (tensor, axis) in axes and value > 1:
                    name = names.setdefault((value, shape[axis:].count(value)), f"size{len(names)}")
                    symbols.setdefault(name, _Symbol(axis, value, max(value // REACH, 2), value * REACH))
                    ties[tensor, axis] = name, 1
        return cls(example, symbols, ties)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        sizes = {name: symbol.size(name) for name, symbol in self.symbols.items()}
        opened = {axis: sizes[name] * factor for axis, (name, factor) in self.ties.items()}
        return {
            tensor: tuple(opened.get((tensor, axis), value) for axis, value in enumerate(shape))
            for tensor, shape in self.example.items()
        }

    def narrower(self, names: Sequence[str]) -> Iterator[OpenSizes]:
        """Yield choices that restrict these symbols, starting with those that exclude the fewest sizes."""
        for along_one_axis in (True, False):
            if (tied := self._tied(names, along_one_axis)) != self:
                yield tied
        for reach in (4, 2, 1.5, 1):
            yield self._with({name: {"least": int(self.symbols[name].value / reach)} for name in names})
        yield self._with({name: {"most": self.symbols[name].value * 2} for name in names})
        for step in _MULTIPLES:
            allowed = [name for name in names if self.symbols[name].value % step == 0]
            yield from (self._with({name: {"multiple_of": step}}) for name in allowed)
            if len(allowed) > 1:
                yield self._with({name: {"multiple_of": step} for name in allowed})
        yield from (self.fixing([name]) for name in names)
        yield from (self.fixing(set(names) - {name}) for name in names)

    def fixing(self, names: Collection[str]) -> OpenSizes:
        symbols = {name: symbol for name, symbol in self.symbols.items() if name not in names}
        return replace(self, symbols=symbols, ties={axis: tie for axis, tie in self.ties.items() if tie[0] in symbols})

    def _with(self, limits: Mapping[str, Mapping[str, int]]) -> OpenSizes:
        """Tighten the limits of some symbols. No limit is ever loosened."""
        symbols = dict(self.symbols)
        for name, limit in limits.items():
            old = symbols[name]
            step = limit.get("multiple_of", 1)
            symbols[name] = old._replace(
                least=max(old.least, limit.get("least", 0)),
                most=min(old.most, limit.get("most", old.most)),
                multiple_of=math.lcm(old.multiple_of, step),
            )
        return replace(self, symbols=symbols)

    def _tied(self, names: Sequence[str], along_one_axis: bool) -> OpenSizes:
        """Make each symbol a multiple of the smallest that divides it, as a U-Net's level is of the level below."""
        ordered = sorted(names, key=lambda name: self.symbols[name].value)
        symbols, ties = dict(self.symbols), dict(self.ties)
        for place, name in enumerate(ordered):
            own = self.symbols[name]
            for base in ordered[:place]:
                other = self.symbols[base]
                fits = own.value % other.value == 0 if along_one_axis else own.value == other.value
                if base in symbols and fits and (own.axis == other.axis or not along_one_axis):
                    factor = own.value // other.value
                    ties |= {axis: (base, factor * times) for axis, (each, times) in ties.items() if each == name}
                    del symbols[name]
                    break
        return replace(self, symbols=symbols, ties=ties)
