"""A region is a piece of a model that runs on convplan. It becomes one graph, for the widest sizes that it allows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from convplan.codegen.ir.sizes import SizeRange, bounds, ranges_in, substituted, varies
from convplan.frontend import logic
from convplan.frontend.size_search import Replacements, narrowed
from convplan.layouts.errors import BeyondPrecision, ConvPlanError
from convplan.onnx.arranging.open_axes import OpenAxes
from convplan.onnx.arranging.pieces import ModelPiece
from convplan.onnx.reading.dataflow import Op
from convplan.onnx.session.image import NetworkOutput, SessionSettings, TensorAxis
from convplan.onnx.translating.operands import Given, Numbers, dtype_of
from convplan.onnx.translating.site import OnnxSite
from convplan.onnx.translating.translation import Refusal, Translation

Tensors = Mapping[str, Any]  # each is a `Given`, or a constant array


class ChangingSizes(Refusal):
    """A node would have to be compiled again for each size."""

    def __str__(self) -> str:
        return f"its sizes change, and {super().__str__()}"


class RegionGraph:
    """Some of a region's nodes, translated in order."""

    def __init__(self, piece: ModelPiece, settings: SessionSettings, given: Tensors) -> None:
        self.piece, self.given = piece, given
        self.site = OnnxSite(piece.model, settings.algorithm, settings.can_hand_back)
        self.results: dict[str, Any] = {}  # for the piece's outputs
        self._translation = Translation(self.site, given)

    def add(self, op: Op) -> Tensors:
        """Translate a node, or raise a `Refusal`. Returns its results, as another graph would be given them."""
        self._translation.add(op)
        found = {}
        for name in op.outputs:
            if name in self.piece.outputs:
                self.results[name] = self._output(op, name)
            if name and self.piece.model.users[name]:
                operand = self._translation.operand(name)
                is_kept = isinstance(operand, np.ndarray | Given)
                found[name] = operand if is_kept else Given(name, operand.shape, dtype_of(operand))
        return found

    def _output(self, op: Op, name: str) -> Any:
        """Make a tensor an output of the graph, unless its numbers are known without running that."""
        operand, role = self._translation.operand(name), f"y{self.piece.outputs.index(name)}"
        if isinstance(operand, np.ndarray | Numbers):
            return operand
        try:
            is_truth = operand.dtype == bool
            value = logic.as_bytes(self.site, operand) if is_truth else self.site.tensor(operand)
            self.site.graph.output(role, value)
        except ConvPlanError as error:
            raise Refusal(op, error, [operand.shape]) from error
        return NetworkOutput(role, operand.shape, np.dtype(bool if is_truth else value.dtype))


def translated_region(piece: ModelPiece, settings: SessionSettings, given: Tensors) -> RegionGraph:
    graph = RegionGraph(piece, settings, given)
    for op in piece.ops:
        graph.add(op)
    return graph


def widest_region(piece: ModelPiece, settings: SessionSettings, example: Tensors, axes: OpenAxes) -> RegionGraph:
    """Raises a `Refusal` for a node that convplan cannot run at the sizes of `example`, or should not at others."""
    shapes = axes.shapes(piece.inputs)
    given: Tensors = {name: example[name]._replace(shape=shapes[name]) for name in piece.inputs}
    while True:
        sweep = _Sweep(piece, settings, _with_settled_sizes(given, axes), axes)
        if sweep.graph:
            return sweep.graph
        given = sweep.inputs


class _Sweep:
    """One pass over a region's nodes. It narrows the sizes at each node that refuses them, and goes on from there."""

    def __init__(self, piece: ModelPiece, settings: SessionSettings, given: Tensors, axes: OpenAxes) -> None:
        self._piece, self._settings, self._axes = piece, settings, axes
        self._tensors = dict(given)
        first = latest = RegionGraph(piece, settings, given)
        for op in piece.ops:
            try:
                self._tensors |= latest.add(op)
            except Refusal as refusal:
                self._tensors = _replaced(self._tensors, self._replacements(refusal))
                latest = RegionGraph(piece, settings, dict(self._tensors))
                self._tensors |= latest.add(op)
        self.graph = first if latest is first else None  # the whole region, if nothing had to be narrowed

    @property
    def inputs(self) -> Tensors:
        return {name: self._tensors[name] for name in self._piece.inputs}

    def _replacements(self, refusal: Refusal) -> Replacements:
        op = refusal.op
        read = {name: self._tensors[name] for name in sorted(self._piece.model.roots(op))}
        shapes = [*refusal.shapes, *(each.shape for each in read.values())]
        sizes, accepts = ranges_in(tuple(shapes)), functools.partial(self._accepts, op, read)
        fixed = {each.name: each.typical for each in sizes}
        if not sizes or not accepts(fixed):
            raise refusal
        sources = _sources(self.inputs)
        found = narrowed(shapes, accepts, [each.name for each in sizes if self._axes.is_changing(sources[each])])
        if all(found[each.name] == each.size for each in sizes):  # it refuses them only together with earlier nodes
            found = fixed

        def accepts_at(name: str, value: int) -> bool:
            return accepts(fixed | {name: value})

        # Sizes may also be narrowed because they must agree, or because together they would make too large a tensor.
        are_tied = any(other.name != name for name, size in found.items() for other in ranges_in(size))
        for each in () if are_tied or isinstance(refusal.cause, BeyondPrecision) else sizes:
            if _cuts_top(each, found[each.name]) and not accepts_at(each.name, each.size):
                self._axes.limited_by[sources[each]] = f"{op.kind} [{op.name}]"

        for each in sizes:
            if op.kind == "If" and self._axes.is_promised(sources[each]) and _is_one_side(each, found[each.name]):
                continue  # the other side gets an arrangement of its own
            if self._loses_sizes(each, sources[each], found[each.name], functools.partial(accepts_at, each.name)):
                raise ChangingSizes(op, refusal.cause, [])
        return found

    def _loses_sizes(self, size: SizeRange, axis: TensorAxis, narrower: int, accepts: Callable[[int], bool]) -> bool:
        """Whether calls will bring sizes that a node takes, but that `narrower` leaves out.

        If the node does not take them either, the limit is the model's own.
        """
        if not self._must_stay_open(axis):
            return False
        if not varies(narrower):
            return self._axes.has_changed(axis) or accepts(2 * size.typical)
        kept = next((each for each in ranges_in(narrower) if each.name == size.name), None)
        if kept is None or not self._settings.can_hand_back:
            return False

        def is_lost(value: int) -> bool:
            return size.holds(value) and not kept.holds(value) and accepts(value)

        if self._axes.has_changed(axis) and kept.most < 2 * kept.least and is_lost(2 * size.typical):
            return True
        # A feature pyramid also takes a few sizes just below each multiple. Those alone are not worth a cut.
        takes_any_size = is_lost(size.typical - 1) and is_lost(size.typical + 1)
        return self._axes.is_promised(axis) and (takes_any_size or is_lost(size.least) or is_lost(size.most))

    def _must_stay_open(self, axis: TensorAxis) -> bool:
        if self._settings.can_hand_back:
            return self._axes.has_changed(axis) or self._axes.is_expected_to_change(axis)
        return self._axes.is_promised(axis)

    def _accepts(self, op: Op, read: Tensors, replacements: Replacements) -> bool:
        try:
            RegionGraph(self._piece, self._settings, _replaced(read, replacements)).add(op)
        except (Refusal, ConvPlanError):
            return False
        return True


def _cuts_top(size: SizeRange, narrower: int) -> bool:
    """Whether `narrower` leaves out the largest sizes, beyond those that are no multiple of its step."""
    return bounds(narrower)[1] + max((each.multiple_of for each in ranges_in(narrower)), default=1) <= size.most


def _is_one_side(size: SizeRange, narrower: int) -> bool:
    """Whether `narrower` is all of a range from one of its ends up to some size."""
    has_no_gaps = all(each.multiple_of == size.multiple_of for each in ranges_in(narrower))
    return has_no_gaps and not {size.least, size.most}.isdisjoint(bounds(narrower))


def _replaced(tensors: Tensors, replacements: Replacements) -> dict[str, Any]:
    new_length = functools.cache(lambda length: substituted(length, replacements))
    return {
        name: each._replace(shape=tuple(map(new_length, each.shape))) if isinstance(each, Given) else each
        for name, each in tensors.items()
    }


def _sources(inputs: Tensors) -> dict[SizeRange, TensorAxis]:
    """The first axis that is exactly each size, in the order of the axes."""
    sizes = {each.size: each for each in ranges_in(tuple(tensor.shape for tensor in inputs.values()))}
    found: dict[SizeRange, TensorAxis] = {}
    for name, tensor in inputs.items():
        for axis, length in enumerate(tensor.shape):
            if length in sizes:
                found.setdefault(sizes[length], (name, axis))
    return found


def _with_settled_sizes(inputs: Tensors, axes: OpenAxes) -> Tensors:
    """Name the sizes by their order, so that the equal layers of different regions share their kernels."""
    sources = enumerate(_sources(inputs).items())
    return _replaced(inputs, {size.name: axes.settled(size, axis, number).size for number, (size, axis) in sources})
