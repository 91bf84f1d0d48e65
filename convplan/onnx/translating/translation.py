"""Translates some of a model's nodes, in order, into one graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convplan.frontend import logic
from convplan.frontend.operands import Quantised, Truth, is_constant, require
from convplan.layouts.errors import ConvPlanError, UnsupportedError
from convplan.onnx import operators  # noqa: F401
from convplan.onnx.reading.branches import branch_of
from convplan.onnx.reading.dataflow import DEQUANTISING, MEASURING, Dataflow, Op, Wiring
from convplan.onnx.reading.evaluation import FOLDED, MALFORMED
from convplan.onnx.reading.tensors import attributes_of, declared
from convplan.onnx.reading.versions import why_unchecked
from convplan.onnx.translating import folding, idioms
from convplan.onnx.translating.operands import Given, Numbers, dtype_of
from convplan.onnx.translating.site import TRANSLATIONS, NeedsData, OnnxSite

REFUSING = (ConvPlanError, *MALFORMED)


class Refusal(Exception):
    """Says why a node cannot be translated."""

    def __init__(self, op: Op, cause: Exception, shapes: Sequence[tuple[int, ...]]) -> None:
        """`shapes` are those of the node's operands, and those that it is given as numbers."""
        is_ours = isinstance(cause, ConvPlanError)
        super().__init__(str(cause) if is_ours else f"convplan cannot read it as it stands ({cause})")
        self.op, self.cause, self.shapes = op, cause, shapes


def why_lacking(op: Op, model: Wiring) -> str | None:
    """Why the node cannot be translated, as far as its operator and opset tell, or None."""
    is_folded = op.kind in FOLDED and isinstance(model, Dataflow) and model.independent.issuperset(op.reads)
    is_known = is_folded or op.kind in TRANSLATIONS or (op.kind == "If" and isinstance(model, Dataflow))
    return why_unchecked(op.proto, model.opsets) if is_known else "convplan lacks it"


def translated(site: OnnxSite, op: Op, inputs: Sequence[Any]) -> list[Any]:
    """Add one node to the site's graph, and return its results. Raises one of `REFUSING` if that is impossible."""
    site.op = op
    if op.kind in FOLDED and all(each is None or site.is_known(each) for each in inputs):
        return folding.folded(op, [site.constant(x) if isinstance(x, Given) else x for x in inputs], site.opset)
    require(op.kind in TRANSLATIONS, "on constants")
    moves_truth = op.kind in folding.MOVING and inputs[0].dtype == bool
    if moves_truth:
        count = len(inputs) if op.kind == "Concat" else 1
        inputs = [*map(site.ones_and_zeros, inputs[:count]), *inputs[count:]]
    with np.errstate(all="ignore"):
        found = TRANSLATIONS[op.kind](site, *inputs, **attributes_of(op.proto))
    results = found if isinstance(found, list) else [found]
    return [Truth(site.floats(each)) for each in results] if moves_truth else results


class Translation:
    """Translates a model's nodes one by one, and keeps the operand that each tensor has become."""

    def __init__(self, site: OnnxSite, given: Mapping[str, Any]) -> None:
        assert isinstance(site.model, Dataflow)
        self.site = site
        self._model, self._given = site.model, given
        self._results: dict[str, Any] = {}
        self._done: set[Op] = set()
        self._latest: list[Any] = []  # the operands of the node that is being translated

    def add(self, op: Op) -> None:
        """Translate a placed node, or raise a `Refusal`. Later nodes read a refused node's results as given tensors."""
        self._latest, self.site.op = [], op
        try:
            inputs = [self.operand(name) if name else None for name in op.inputs]
            self._require_widened(op, inputs)
            self._latest = [each for each in inputs if each is not None]
            self._keep(op, self._if(op, *inputs) if op.kind == "If" else translated(self.site, op, inputs))
            self._done.add(op)
            whole = idioms.as_one_layer(self.site, self._done.__contains__, self.operand)
        except NeedsData:
            raise
        except REFUSING as error:
            self._done.discard(op)
            for name in op.outputs:
                self._results.pop(name, None)
            shapes = [each.sizes if isinstance(each, Numbers) else each.shape for each in self._latest]
            raise Refusal(op, error, shapes) from error
        if whole is not None and whole.shape == self._results[op.outputs[0]].shape:
            self._results[op.outputs[0]] = whole

    def operand(self, name: str) -> Any:
        """The operand for a tensor. The free nodes that it depends on are evaluated when first needed."""
        waiting = [name]
        while waiting:
            op = self._model.makers.get(waiting[-1])
            if op not in self._model.free or waiting[-1] in self._results:
                waiting.pop()
            elif missing := [
                each
                for each in op.reads
                if self._model.makers.get(each) in self._model.free and each not in self._results
            ]:
                waiting += missing
            else:
                self._keep(op, self._free(op, [self._at_hand(each) if each else None for each in op.inputs]))
        return self._at_hand(name)

    def _if(self, op: Op, condition: Any) -> list[Any]:
        """Translate the branch that is taken. Without a fallback, a condition that the graph computes takes both."""
        require(math.prod(condition.shape) == 1 and condition.dtype == bool, "with one boolean as its condition")
        if not isinstance(condition, Truth) or self.site.can_hand_back:
            return self._branch(op, bool(self.site.constant(condition).item()))
        pairs = list(zip(self._branch(op, True), self._branch(op, False), strict=True))
        require(all(a.shape == b.shape for a, b in pairs), "where both branches give the same shapes")
        holds = Truth(self.site.reshaped(condition.numbers, (1,)))
        return [logic.where(self.site, holds, *pair) for pair in pairs]

    def _branch(self, op: Op, holds: bool) -> list[Any]:
        given = {name: self._at_hand(name) for name in sorted(self._model.roots(op))}
        branch = branch_of(self._model, op, holds, {name: declared(name, dtype_of(x)) for name, x in given.items()})
        inner = Translation(self.site.within(branch), given)
        try:
            for each in branch.placed:
                inner.add(each)
        except Refusal as refusal:
            raise UnsupportedError(f"in a branch, {refusal.op.kind} [{refusal.op.name}]: {refusal}") from None
        return [inner.operand(branch.results[each.name]) for each in branch.proto.graph.output]

    def _require_widened(self, op: Op, inputs: list[Any]) -> None:
        """Refuse float16 arithmetic. It remains only where widening cannot tell a type, as after an unknown node."""
        types = {str(each.dtype) for each in inputs if each is not None and not is_constant(each)}
        require(
            "float16" not in types or op.kind in ("Cast", "Identity", "If"), "on float16 that it has widened to float32"
        )

    def _at_hand(self, name: str) -> Any:
        for known in (self._results, self._model.constants, self._given):
            if name in known:
                return known[name]
        raise UnsupportedError("convplan has it only on tensors of numbers")

    def _free(self, op: Op, inputs: list[Any]) -> list[Any]:
        self._latest = [each for each in inputs if each is not None]
        if op.kind in DEQUANTISING:
            return translated(self.site, op, inputs)
        if op.kind in MEASURING:
            return [folding.measured(op, inputs[0].shape)]
        known = [self.site.constant(each) if isinstance(each, Quantised) else each for each in inputs]
        return folding.folded(op, known, self.site.opset)

    def _keep(self, op: Op, results: list[Any]) -> None:
        unmade = [name for name in op.outputs[len(results) :] if name]
        is_wanted = any(self._model.readers.get(name) or name in self._model.results for name in unmade)
        require(not is_wanted, "with its first output")
        self._results.update((name, each) for name, each in zip(op.outputs, results, strict=False) if name)
