"""Chooses a model's pieces when the shapes of its inputs are first known, and runs them in order."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from convplan.layouts.errors import BindError, UnsupportedError
from convplan.network.running.workspace import Workspace
from convplan.onnx.reading.dataflow import Dataflow, Op, is_convolution
from convplan.onnx.session import fallback
from convplan.onnx.session.fallback import Fallback, ShapeProbe
from convplan.onnx.session.partition import OnnxPartition, Reasons
from convplan.onnx.session.pieces import ModelPiece
from convplan.onnx.session.ports import ModelInputs
from convplan.onnx.session.regions import OnnxRegion, PinnedError, SessionSettings
from convplan.onnx.translating.operands import Given
from convplan.onnx.translating.site import NeedsData
from convplan.onnx.translating.translation import Refusal, why_lacking

_MOST_NAMED = 3  # how many of the nodes that share a reason are named
_GROWTH = 4  # inputs that are this many times as large may pay for other cuts


class PieceArrangement:
    def __init__(self, model: Dataflow, settings: SessionSettings) -> None:
        self._model, self._settings, self._workspace = model, settings, Workspace()
        self.reasons: Reasons = {op: reason for op in model.placed if (reason := why_lacking(op, model))}
        self.pieces: list[ModelPiece] = []
        self._partition: OnnxPartition | None = None
        self._probe: ShapeProbe | None = None
        self._at_any_size = dict(self.reasons)  # the nodes that fall back whatever the sizes
        self._judged_at = 0  # the inputs' number of elements when the partition was made
        if not settings.can_hand_back:
            self.reasons |= {
                op: "convplan has it only on tensors" for op in model.placed if self._reads_other_than_tensors(op)
            }
            if self.reasons:
                raise _unsupported(self.reasons)
        elif not any(is_convolution(op.proto) for op in model.placed):
            self._hand_back_all("the model has no convolution")
        elif self.reasons:
            self._probe = ShapeProbe(model, settings.threads)  # raises if ONNX Runtime cannot run the model

    def only_piece(self, feeds: Mapping[str, Any]) -> Fallback | None:
        """The piece that takes this whole call, if it is ONNX Runtime's. Threads may share it, unlike a network."""
        pieces = self.pieces
        is_settled = len(pieces) == 1 and not self._is_outgrown(feeds)
        return pieces[0] if is_settled and isinstance(pieces[0], Fallback) else None

    def prepare(self, forms: Mapping[str, tuple[Any, Any]]) -> None:
        """Compile now, if the whole model is one network that depends only on its inputs' types and shapes."""
        if self.pieces or self.reasons:
            return
        region = self._region(self._model.placed)
        try:
            with contextlib.suppress(NeedsData):
                region.compile({name: Given(name, forms[name][1], forms[name][0]) for name in region.inputs})
                self.pieces = [region]
        except Refusal as refusal:
            if not self._settings.can_hand_back:
                raise _unsupported({refusal.op: str(refusal)}) from None
            self._probe = ShapeProbe(self._model, self._settings.threads)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model, and return its results by name, among other tensors."""
        if not self.pieces:
            self._arrange(feeds)
        elif self._is_outgrown(feeds):
            self._divide(feeds)
        while True:
            try:
                return self._run_pieces(feeds)
            except PinnedError as error:
                self._at_any_size[error.op] = error.reason
                if self._partition:
                    self._partition.reasons[error.op] = error.reason
                    self._cut()
                else:
                    self._divide(feeds)
            except Refusal as refusal:
                raise _misfit(refusal, feeds) from None

    def sketch(self, feeds: Mapping[str, Any]) -> PieceArrangement:
        """Return a copy with the pieces that a first run on `feeds` would choose. Nothing is compiled."""
        other = copy.copy(self)
        other._arrange(feeds)
        return other

    def _run_pieces(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        tensors, results = dict(feeds), self._model.results.values()
        last_readers = {name: piece for piece in self.pieces for name in piece.inputs if name not in results}
        for piece in self.pieces:
            tensors.update(zip(piece.outputs, piece.run(tensors), strict=True))
            for name in piece.inputs:
                if last_readers.get(name) is piece:
                    tensors.pop(name, None)
        return tensors

    def _arrange(self, feeds: Mapping[str, Any]) -> None:
        if self._probe is None and not any(map(self._reads_other_than_tensors, self._model.placed)):
            region = self._region(self._model.placed)
            try:
                region.translated(region.given(feeds))
                self.pieces = [region]
                return
            except Refusal as refusal:
                if not self._settings.can_hand_back:
                    if isinstance(refusal.cause, UnsupportedError) or ModelInputs(self._model.inputs).are_fixed:
                        raise _unsupported({refusal.op: str(refusal)}) from None
                    raise _misfit(refusal, feeds) from None
        self._divide(feeds)

    def _is_outgrown(self, feeds: Mapping[str, Any]) -> bool:
        """Whether nodes fell back at inputs so much smaller than these that the choice may now be wrong."""
        depends_on_size = self._partition is not None and len(self.reasons) > len(self._at_any_size)
        return depends_on_size and _elements(feeds) > _GROWTH * self._judged_at

    def _divide(self, feeds: Mapping[str, Any]) -> None:
        model, reasons = self._model, self._at_any_size
        self._probe = self._probe or ShapeProbe(model, self._settings.threads)
        names = {name for op in model.placed if op not in reasons for name in (*model.roots(op), *op.outputs)}
        self._partition = OnnxPartition(model, self._probe.tensors(sorted(names), feeds), reasons)
        self._judged_at = _elements(feeds)
        self._cut()

    def _cut(self) -> None:
        assert self._partition and self._probe
        groups, threads = self._partition.pieces(), self._settings.threads
        self.reasons = self._partition.reasons
        known = {(tuple(piece.ops), isinstance(piece, Fallback)): piece for piece in self.pieces}
        pieces = []
        for ops in groups:
            is_handed_back = ops[0] in self.reasons
            if piece := known.get((tuple(ops), is_handed_back)):
                pieces.append(piece)
            elif is_handed_back:
                pieces.append(Fallback(self._model, ops, threads, is_alone=len(groups) == 1))
            else:
                pieces.append(self._region(ops))
        crossing = {name for piece in pieces for name in piece.inputs if name not in self._model.inputs}
        if odd := sorted(crossing - self._probe.dtypes.keys()):
            self._hand_back_all(f"{odd[0]} would cross a cut, which only a plain tensor can")
        else:
            self.pieces = pieces

    def _hand_back_all(self, reason: str) -> None:
        self.reasons = dict.fromkeys(self._model.placed, reason)
        self.pieces = [Fallback(self._model, self._model.placed, self._settings.threads, is_alone=True)]

    def _region(self, ops: Sequence[Op]) -> OnnxRegion:
        return OnnxRegion(self._model, ops, self._settings, self._workspace)

    def _reads_other_than_tensors(self, op: Op) -> bool:
        inputs = self._model.inputs
        return any(name in inputs and not inputs[name].type.tensor_type.elem_type for name in self._model.roots(op))


def listed(reasons: Reasons) -> list[str]:
    """Describe the nodes that fall back, in one line for each operator and reason."""
    names: dict[tuple[str, str], list[str]] = {}
    for op, reason in reasons.items():
        names.setdefault((op.kind, reason), []).append(op.name)
    lines = []
    for (kind, reason), each in names.items():
        more = f" and {len(each) - _MOST_NAMED} more" if len(each) > _MOST_NAMED else ""
        lines.append(f"{kind} [{', '.join(each[:_MOST_NAMED])}{more}]: {reason}")
    return lines


def _elements(feeds: Mapping[str, Any]) -> int:
    return sum(getattr(each, "size", 0) for each in feeds.values())


def _misfit(refusal: Refusal, feeds: Mapping[str, Any]) -> BindError:
    shapes = ", ".join(f"{name} of shape {list(each.shape)}" for name, each in feeds.items())
    return BindError(f"node {refusal.op.name} cannot run with {shapes}: {refusal}")


def _unsupported(reasons: Reasons) -> UnsupportedError:
    fix = "pass fallback=True" if fallback.is_installed() else "install onnxruntime"
    lines = "".join(f"\n- {line}" for line in listed(reasons))
    return UnsupportedError(f"convplan cannot run these nodes; {fix}, so that ONNX Runtime runs them:{lines}")
