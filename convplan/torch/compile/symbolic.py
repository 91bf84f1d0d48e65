"""Turns a graph's symbolic sizes into `Size`s, each for as wide a range as the graph allows."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from convplan.codegen.ir.sizes import Size, Sizes, bounds, larger, smaller, typical, whole_ratio
from convplan.frontend.size_search import open_range, widest_sizes
from convplan.layouts.checks import MAX_EXTENT
from convplan.memory.strides import dense_strides
from convplan.torch import private

aten = torch.ops.aten

_MOST_MULTIPLE = 64
_MULTIPLES_TRIED = 4
_LARGEST_FOLLOWED = MAX_EXTENT // 1024  # which leaves room for its range, and for upsampling
_MOST_ELEMENTS = MAX_EXTENT // 4  # of a tensor, so that it can be flattened into one axis and padded
_REFLECTIONS = (aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default)
_FUNCTIONS: dict[str, Any] = {  # by the names of SymPy's and PyTorch's classes
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, exponent: math.prod([base] * exponent) if type(exponent) is int and exponent > 0 else None,
    "Max": lambda *values: functools.reduce(larger, values),
    "Min": lambda *values: functools.reduce(smaller, values),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b if type(b) is int and b > 0 else whole_ratio(a, b)),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b if type(b) is int and b > 0 else None),
    **dict.fromkeys(("ToFloat", "TruncToInt", "FloorToInt", "CeilToInt"), lambda whole: whole),
}


class Unknown:
    """A symbolic number that cannot be written as a `Size`."""


@dataclass(frozen=True)
class TracedTensor:
    """A traced tensor whose sizes vary. A size is None if it depends on data, or cannot be written as a `Size`."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: Any
    device: Any
    layout: Any

    @property
    def is_understood(self) -> bool:
        return None not in (*self.shape, *self.strides) and all(bounds(size)[0] > 0 for size in self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def storage_offset(self) -> Any:
        return self.offset

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        return self.strides == dense_strides(self.shape, channels_last=False)


def at_typical_sizes(traced: Any) -> Any:
    """Return a real tensor of the typical sizes, for PyTorch's functions that look only at shapes and strides."""
    if not isinstance(traced, TracedTensor):
        return traced
    shape, strides = map(Sizes().all_of, (traced.shape, traced.strides))
    return torch.empty_strided(shape, strides, dtype=traced.dtype, device=traced.device)


def size_in_run() -> None:
    """Marks a node that asked a tensor for its size. `StitchedGraph` answers, so the tensor can stay in a network."""


def is_number(node: Any) -> bool:
    """Whether a node is a size, or is computed from sizes alone."""
    return isinstance(node.meta.get("val"), int | Size | Unknown)


def devices_of(nodes: Iterable[Any]) -> list[Any]:
    """The devices of these nodes' tensors, each once."""
    traced = private.leaves([node.meta.get("val") for node in nodes])
    return list(dict.fromkeys(each.device for each in traced if isinstance(each, torch.Tensor | TracedTensor)))


def numbers_in(arguments: Any) -> Any:
    """A node's arguments that are no tensors, with sizes in the place of their nodes."""
    return torch.fx.map_arg(arguments, lambda node: node.meta["val"])


class Symbols:
    """A graph's symbolic sizes: where a call's inputs give their values, and which ranges they may take."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._equations = private.equations_about(private.leaves([node.meta.get("val") for node in module.graph.nodes]))
        self._places: dict[str, tuple[int, int | None]] = {}  # an input, and its axis unless it is a number
        for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
            traced = node.meta.get("val")
            for axis, size in enumerate(traced.shape) if isinstance(traced, torch.Tensor) else [(None, traced)]:
                if isinstance(size, torch.SymInt) and private.expression_of(size).is_Symbol:
                    name = private.expression_of(size).name
                    if self._places.get(name, (0, None))[1] is None:  # an axis says more than a number does
                        self._places[name] = place, axis

    def values(self, inputs: Sequence[Any]) -> dict[str, int]:
        """Return each symbol's value in this call, leaving out any that is too small or too large to be a `Size`."""
        places = self._places.items()
        found = {name: inputs[place] if axis is None else inputs[place].shape[axis] for name, (place, axis) in places}
        return {name: value for name, value in found.items() if 1 <= value <= _LARGEST_FOLLOWED}

    def widest_sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        """Choose a `Size` for each symbol, over whose range the whole graph stays valid. Plans suit this call."""
        values, full = self.values(inputs), []
        for name, value in values.items():
            place, axis = self._places[name]
            rank = 1 if axis is None else inputs[place].dim()
            full.append(open_range(name, value, axis or 0, rank, self._multiple(name, values)))
        wide = _Converter({name: Size(name, 1, MAX_EXTENT, typical=value) for name, value in values.items()})
        limits, shapes = self._limits(wide), self._shapes(wide)

        def is_valid(given: dict[str, int]) -> bool:
            sizes = Sizes(given)
            is_long_enough = all(sizes.of(size) >= least for size, least in limits)
            return is_long_enough and all(math.prod(sizes.all_of(shape)) <= _MOST_ELEMENTS for shape in shapes)

        return widest_sizes(full, is_valid)

    def module_with(self, sizes: Mapping[str, int]) -> Any:
        """Copy the graph, with a `TracedTensor` or a `Size` in place of each symbolic value.

        Each node's `meta["symbols"]` names the sizes whose ranges it relies on. Its converted value may not show them:
        `n // 32` is the plain number 0 if `n` stays below 32.
        """
        converter = _Converter(sizes)
        graph = copy.deepcopy(self._module.graph)
        for node in graph.nodes:
            if "val" in node.meta:
                traced = node.meta["val"]
                node.meta = {**node.meta, "val": converter.traced(traced), "symbols": _symbols_in(traced)}
            if node.target is aten.sym_size.int and not isinstance(node.meta["val"], Unknown):
                node.target, node.args = size_in_run, ()
        return torch.fx.GraphModule(self._module, graph)

    def _limits(self, converter: _Converter) -> set[tuple[int, int]]:
        """Pair each size in the graph with the least that it may become. Axes of length 1 would make plans slower."""
        found: set[tuple[int, int]] = set()
        for node in self._module.graph.nodes:
            least = 2
            if node.target in _REFLECTIONS:
                least = max(least, *(pad + 1 for pad in node.args[1] if isinstance(pad, int)))
            for traced in private.leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)]):
                sizes = [converter.size(size) for size in getattr(traced, "shape", ())]
                found |= {(size, min(least, typical(size))) for size in sizes if isinstance(size, Size)}
        return found

    def _shapes(self, converter: _Converter) -> set[tuple[int, ...]]:
        tensors = private.leaves([node.meta.get("val") for node in self._module.graph.nodes])
        return {tuple(converter.size(size) or 1 for size in getattr(each, "shape", ())) for each in tensors}

    def _multiple(self, name: str, values: Mapping[str, int]) -> int:
        """Find what this size must be a multiple of, as in a U-Net. A wrong answer only makes for a poor range."""
        equations = [each for each in self._equations if name in map(str, each.free_symbols)]

        def is_allowed(value: int) -> bool:
            given = {**values, name: value}
            return all(
                each.subs({s: given.get(s.name, s) for s in each.free_symbols}) != sympy.false for each in equations
            )

        for step in range(1, _MOST_MULTIPLE + 1):
            following = [values[name] + step * (times + 1) for times in range(_MULTIPLES_TRIED)]
            if values[name] % step == 0 and all(map(is_allowed, following)):
                return step
        return 1


class _Converter:
    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._of_expression = functools.cache(lambda expression: self._converted(sympy.factor(expression)))

    def traced(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self.traced(each) for each in value]
        if not is_symbolic(value):
            return value
        if not isinstance(value, torch.Tensor):
            return Unknown() if self.size(value) is None else self.size(value)
        shape, strides = (tuple(map(self.size, each)) for each in (value.shape, value.stride()))
        return TracedTensor(shape, strides, self.size(value.storage_offset()), value.dtype, value.device, value.layout)

    def size(self, value: Any) -> Any:
        """Convert one of PyTorch's sizes to an `int` or a `Size`, or to None if it is neither."""
        if isinstance(value, torch.SymInt):
            return self._of_expression(private.expression_of(value))
        return value if isinstance(value, int) else None

    def _converted(self, expression: Any) -> Any:
        if expression.is_Symbol:
            return self._sizes.get(expression.name)
        if expression.is_Number:
            return int(expression) if expression.is_finite and expression % 1 == 0 else None
        # PyTorch writes a stride with Max(1, size), which only the size in factors shows to be the size itself.
        name = type(expression).__name__
        operands = list(map(self._of_expression if name == "Max" else self._converted, expression.args))
        function = _FUNCTIONS.get(name)
        return function(*operands) if function and None not in operands else None


def has_symbolic_sizes(module: Any) -> bool:
    """AOTAutograd and Dynamo each have their own name for a node's traced value."""
    traced = [node.meta.get("val", node.meta.get("example_value")) for node in module.graph.nodes]
    return any(map(is_symbolic, private.leaves(traced)))


def is_symbolic(value: Any) -> bool:
    return bool(_symbolic_numbers(value))


def _symbols_in(traced: Any) -> set[str]:
    numbers = [number for value in private.leaves(traced) for number in _symbolic_numbers(value)]
    return {symbol.name for number in numbers for symbol in private.expression_of(number).free_symbols}


def _symbolic_numbers(value: Any) -> list[Any]:
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    numbers = [*value.shape, *value.stride()] if is_strided else [value]
    return [each for each in numbers if isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool)]
