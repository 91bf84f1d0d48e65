"""A region is a piece of a model that runs on convplan. It has one network for each range of shapes that it has met."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convplan.codegen.ir.sizes import Sizes, typical
from convplan.frontend.operands import NeedsFixedSizes
from convplan.frontend.ranges import RangeCache, with_latest
from convplan.layouts.errors import ConvPlanError, UnsupportedError
from convplan.memory.arrays import Array, address, allocate
from convplan.network.building.graph import Value
from convplan.network.compiling.cached import compile_network
from convplan.network.running.compiled import CompiledNetwork
from convplan.network.running.workspace import Workspace
from convplan.onnx.reading.dataflow import Dataflow, Op
from convplan.onnx.session.fallback import Fallback
from convplan.onnx.session.open_sizes import OpenSizes, TensorAxis
from convplan.onnx.session.pieces import ModelPiece
from convplan.onnx.session.ports import open_axes
from convplan.onnx.translating.operands import Given, Numbers
from convplan.onnx.translating.site import OnnxSite
from convplan.onnx.translating.translation import Refusal, Translation


class SessionSettings(NamedTuple):
    threads: int
    algorithm: str
    can_hand_back: bool  # whether nodes and calls may fall back to ONNX Runtime


class PinnedError(Exception):
    """A node would have to be compiled again for each size, so ONNX Runtime had better run it."""

    def __init__(self, refusal: Refusal) -> None:
        self.op, self.reason = refusal.op, f"its sizes change, and {refusal}"


class Variant:
    """A region translated into one `Graph`, for one range of shapes and one value of each compiled-in input."""

    def __init__(
        self, piece: ModelPiece, settings: SessionSettings, tensors: Mapping[str, Given], sizes: OpenSizes
    ) -> None:
        """Raises a `Refusal` if some node cannot take these sizes. Nothing is compiled yet."""
        self.dtypes = [each.dtype for each in tensors.values()]
        site, shapes = OnnxSite(piece.model, settings.algorithm, settings.can_hand_back), sizes.shapes
        self.lengths = _by_axis(shapes)
        translation = Translation(site, {name: each._replace(shape=shapes[name]) for name, each in tensors.items()})
        for op in piece.ops:
            translation.add(op)
        self.results = [
            _result(site, translation.operand(name), name, f"y{place}") for place, name in enumerate(piece.outputs)
        ]
        self.roles = {role: name for name, (role, _) in site.inputs.items()}
        self.graph, self.assumed = site.graph, site.assumed
        self.network: CompiledNetwork | None = None

    def holds_for(self, tensors: Mapping[str, Any]) -> bool:
        return all(np.array_equal(tensors[name], values) for name, values in self.assumed.items())


def _by_axis(shapes: Mapping[str, Sequence[int]]) -> dict[TensorAxis, int]:
    return {(name, axis): length for name, shape in shapes.items() for axis, length in enumerate(shape)}


class _NetworkOutput(NamedTuple):
    role: str
    shape: tuple[int, ...]
    dtype: Any


def _result(site: OnnxSite, operand: Any, name: str, role: str) -> Any:
    """Make `operand` an output of the graph, unless its numbers are known without running that."""
    if isinstance(operand, np.ndarray | Numbers):
        return operand
    site.op = site.model.makers[name]
    try:
        value: Value = site.tensor(operand)
        site.graph.output(role, value)
    except ConvPlanError as error:
        raise Refusal(site.op, error, []) from error
    return _NetworkOutput(role, operand.shape, np.dtype(value.dtype))


class _SizedVariant:
    """A variant at one size, with its memory planned."""

    def __init__(self, variant: Variant, sizes: Sizes, workspace: Workspace) -> None:
        self.variant, self._workspace = variant, workspace
        self._code = variant.network and variant.network.passes["fwd"].at(sizes)
        self._results = [_at(each, sizes) for each in variant.results]

    def run(self, tensors: Mapping[str, Array]) -> list[Array]:
        inputs = {role: np.require(tensors[name], requirements=("C", "A")) for role, name in self.variant.roles.items()}
        addresses = {role: address(array) for role, array in inputs.items()}
        results = []
        for each in self._results:
            if isinstance(each, _NetworkOutput):
                results.append(allocate(each.shape, each.dtype, zeroed=False))
                addresses[each.role] = address(results[-1])
            else:
                results.append(each.copy())
        if self._code:
            self._workspace.run(self._code, addresses)
        return results


def _at(result: Any, sizes: Sizes) -> Any:
    if isinstance(result, Numbers):
        return np.array(sizes.fixed(tuple(result.items.flat)), result.dtype).reshape(result.shape)
    return result._replace(shape=sizes.all_of(result.shape)) if isinstance(result, _NetworkOutput) else result


class OnnxRegion(ModelPiece):
    def __init__(self, model: Dataflow, ops: Sequence[Op], settings: SessionSettings, workspace: Workspace) -> None:
        super().__init__(model, ops)
        self._settings, self._workspace = settings, workspace
        self.variants = RangeCache[Variant]()
        self._runs: dict[Any, _SizedVariant | Fallback] = {}
        self._changed: set[TensorAxis] = set()  # the axes that have been seen to change
        self._fallback: Fallback | None = None
        self.handed_back = ""  # why ONNX Runtime last took a call, if it ever has

    def run(self, tensors: Mapping[str, Any]) -> Sequence[Any]:
        key = tuple([(tensors[name].shape, tensors[name].dtype) for name in self.inputs])
        found = self._runs.get(key)
        if found is None or (isinstance(found, _SizedVariant) and not found.variant.holds_for(tensors)):
            found = self._new_run({name: tensors[name] for name in self.inputs})
            self._runs = with_latest(self._runs, key, found)
        return found.run(tensors)

    def given(self, arrays: Mapping[str, Any]) -> dict[str, Given]:
        return {name: Given(name, arrays[name].shape, arrays[name].dtype, arrays[name]) for name in self.inputs}

    def translated(self, tensors: Mapping[str, Given], axes: set[TensorAxis] | None = None) -> Variant:
        """Translate the region, with as many of `axes` open, and as widely, as its nodes allow."""
        example = {name: each.shape for name, each in tensors.items()}
        fixed = Variant(self, self._settings, tensors, OpenSizes.widest(example, ()))  # raises what no range would mend
        sizes = OpenSizes.widest(example, axes or ())
        found = self._tried(tensors, sizes) if sizes.symbols else fixed
        while isinstance(found, Refusal):
            refusal, before = found, sizes
            sizes, found = self._narrowed(tensors, sizes, refusal)
            if self._settings.can_hand_back and self._changed & (before.ties.keys() - sizes.ties.keys()):
                raise PinnedError(refusal)
        return found

    def compile(self, tensors: Mapping[str, Given]) -> Variant:
        lengths = _by_axis({name: each.shape for name, each in tensors.items()})
        for _, variant in self.variants.entries:
            self._changed |= {axis for axis, old in variant.lengths.items() if typical(old) != lengths.get(axis)}
        variant = self.translated(tensors, self._changed | self._expected_to_change(tensors))
        if any(isinstance(each, _NetworkOutput) for each in variant.results):
            variant.network = compile_network(
                variant.graph, threads=self._settings.threads, algorithm=self._settings.algorithm
            )
        self.variants.add(variant.lengths, variant)
        return variant

    def _new_run(self, arrays: Mapping[str, Any]) -> _SizedVariant | Fallback:
        lengths = _by_axis({name: each.shape for name, each in arrays.items()})
        dtypes = [each.dtype for each in arrays.values()]
        if found := self.variants.find(lengths, lambda variant: variant.dtypes == dtypes and variant.holds_for(arrays)):
            return _SizedVariant(*found, self._workspace)
        if self._settings.can_hand_back and (reason := self.variants.overflow()):
            with contextlib.suppress(UnsupportedError):  # ONNX Runtime lacks some of what we have, such as float64
                return self._hand_back(arrays, reason)
        try:
            variant = self.compile(self.given(arrays))
        except Refusal as refusal:  # for an empty tensor, say, or wrong shapes
            if not self._settings.can_hand_back:
                raise
            return self._hand_back(arrays, f"node {refusal.op.name} was refused: {refusal}")
        return _SizedVariant(variant, Sizes(), self._workspace)

    def _hand_back(self, arrays: Mapping[str, Any], reason: str) -> Fallback:
        self._fallback = self._fallback or Fallback(self.model, self.ops, self._settings.threads)
        self._fallback.open_for(arrays)
        self.handed_back = reason
        return self._fallback

    def _expected_to_change(self, tensors: Mapping[str, Given]) -> set[TensorAxis]:
        """The axes to open at once. A batch is often declared open but seldom changes, and a fixed one is faster."""
        declared = {(name, axis) for name, value in self.model.inputs.items() for axis in open_axes(value) if axis}
        computed = [(name, each) for name, each in tensors.items() if declared and name not in self.model.inputs]
        return declared | {(name, axis) for name, each in computed for axis in range(1, len(each.shape))}

    def _tried(self, tensors: Mapping[str, Given], sizes: OpenSizes) -> Variant | Refusal:
        try:
            return Variant(self, self._settings, tensors, sizes)
        except Refusal as refusal:
            return refusal

    def _narrowed(
        self, tensors: Mapping[str, Given], sizes: OpenSizes, refusal: Refusal
    ) -> tuple[OpenSizes, Variant | Refusal]:
        """Return the first narrower choice that gets past the node that refused, and the result of translating it."""
        names = [each.name for each in refusal.suspects] or list(sizes.symbols)
        for choice in () if isinstance(refusal.cause, NeedsFixedSizes) else sizes.narrower(names):
            found = self._tried(tensors, choice) if choice != sizes else refusal
            if isinstance(found, Variant) or found.op.place > refusal.op.place:
                return choice, found
        choice = sizes.fixing(names)
        return choice, self._tried(tensors, choice)
