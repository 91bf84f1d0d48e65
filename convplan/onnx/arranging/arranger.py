"""Divides a model into pieces at the shapes of one call, and compiles each for all the sizes that it allows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convplan.codegen.compiling.workshop import Workshop
from convplan.codegen.ir.sizes import bounds, varies
from convplan.codegen.targets.cpu import host_target
from convplan.frontend.partition import NO_CONVOLUTION
from convplan.layouts.errors import BindError, ConvPlanError, UnsupportedError
from convplan.layouts.memo import cached_property
from convplan.network.compiling.compiler import network_images
from convplan.network.compiling.request import Request, constant_arrays
from convplan.onnx.arranging import costs, explanation
from convplan.onnx.arranging.open_axes import OpenAxes
from convplan.onnx.arranging.outline import input_ports
from convplan.onnx.arranging.partition import UNPAID, OnnxPartition, lacking_nodes, unsupported
from convplan.onnx.arranging.pieces import ModelPiece
from convplan.onnx.arranging.probe import ShapeProbe
from convplan.onnx.arranging.regions import ChangingSizes, RegionGraph, translated_region, widest_region
from convplan.onnx.arranging.runtime_models import runtime_pieces
from convplan.onnx.reading.branches import BRANCHES, branch_of
from convplan.onnx.reading.dataflow import Dataflow, Op, holds_convolution, is_convolution
from convplan.onnx.reading.tensors import declared
from convplan.onnx.session.image import (
    ArrangementImage,
    Branch,
    BranchPiece,
    NetworkPiece,
    SessionSettings,
    Shapes,
    TensorAxis,
)
from convplan.onnx.session.ports import ModelInputs, shapes_in_words, shapes_of
from convplan.onnx.translating.operands import Given
from convplan.onnx.translating.translation import Refusal
from convplan.planning.calibrated import calibrated


class Arranger:
    def __init__(
        self,
        model: Dataflow,
        settings: SessionSettings,
        feeds: Mapping[str, Any],
        earlier: Sequence[Shapes],
        are_made_up: bool,
        is_branch: bool = False,
    ) -> None:
        self._is_branch = is_branch
        self._model, self._settings, self.feeds, self._earlier = model, settings, feeds, earlier
        self._inputs = ModelInputs(input_ports(model))
        self._axes = OpenAxes(self._inputs, shapes_of(self.feeds), earlier, settings.sizes, settings.reproducible)
        # The values of made-up inputs must not be compiled in.
        self._tensors = {
            name: Given(name, each.shape, each.dtype, None if are_made_up else each)
            for name, each in self.feeds.items()
            if isinstance(each, np.ndarray)
        }
        self.reasons = lacking_nodes(model)
        self.pieces: list[ModelPiece] = []
        self._regions: dict[tuple[Op, ...], RegionGraph] = {}
        self._branches: dict[Op, dict[bool, Arranger]] = {}  # of each If that was tried as a piece of its own

    def divide(self) -> None:
        """Choose the pieces, and translate those that are convplan's."""
        if not self.reasons and self._fits_whole():
            return
        if not self._has_convolution:
            self._hand_back_all("the model has no convolution, and convplan would not run all of it faster")
            return
        partition = OnnxPartition(
            self._model, self._probed(), self.reasons, weighs_cuts=not self._settings.reproducible
        )
        self.reasons = partition.reasons
        while True:
            self.pieces = [
                ModelPiece(self._model, ops) for part in partition.pieces() for ops in self._around_ifs(part)
            ]
            crossing = {name for piece in self.pieces for name in piece.inputs if name not in self._model.inputs}
            if odd := sorted(crossing - self._tensors.keys()):
                self._hand_back_all(f"{odd[0]} would cross a cut, which only a plain tensor can")
                return
            self._follow_batch()
            try:
                for piece in self._ours():
                    self._region(piece)
                return
            except Refusal as refusal:
                self.reasons[refusal.op] = str(refusal)

    def whole_region(self) -> RegionGraph:
        """The one region of a model that was divided without a fallback."""
        (piece,) = self._ours()
        return self._region(piece)

    @property
    def limited_by(self) -> Mapping[TensorAxis, str]:
        return self._axes.limited_by

    def skips_a_convolution(self) -> bool:
        """Whether a convolution was handed back for an input that this call left empty, as by detecting nothing."""
        if any(0 in shape for shape in shapes_of(self.feeds).values()):
            return False
        inputs = [self._tensors.get(op.inputs[0]) for op in self.reasons if is_convolution(op.proto)]
        return any(each and 0 in each.shape for each in inputs)

    def settings_left_out(self) -> list[SessionSettings]:
        """Settings whose sizes make up the given ones that lie beyond the ends of this division's."""
        rest, found = dict(self._settings.sizes or {}), []
        for piece in self._ours():
            given = self._region(piece).given
            for name in filter(self._inputs.ports.__contains__, given):
                for axis, key in sorted(self._inputs.ports[name].keys.items()):
                    if key in rest:
                        (least, most), (low, high) = rest[key], bounds(given[name].shape[axis])
                        found += [
                            rest | {key: ends} for ends in ((least, low - 1), (high + 1, most)) if ends[0] <= ends[1]
                        ]
                        rest[key] = max(least, low), min(most, high)
        return [self._settings._replace(sizes=each) for each in found]

    def sketch(self, made_up: Shapes | None = None) -> str:
        branches = {
            piece: {holds: each.sketch() for holds, each in both.items()} for piece, both in self._ifs().items()
        }
        return explanation.explain(self.pieces, self.reasons, {}, branches, made_up)

    def image(self, workshop: Workshop) -> ArrangementImage:
        regions = {piece: self._region(piece) for piece in self._ours()}
        graphs = {piece: each.site.graph for piece, each in regions.items() if each.site.graph._outputs}
        settings = self._settings
        method = settings.algorithm, settings.precision, settings.reproducible
        request = Request(settings.target or calibrated(host_target()), settings.threads, *method)
        networks = dict(zip(graphs, network_images(list(graphs.values()), request, workshop), strict=True))
        ifs = {piece: self._branch_piece(piece, workshop) for piece in self._ifs()}
        within = {
            piece: {holds: each.arrangement for holds, each in found.branches.items()} for piece, found in ifs.items()
        }
        models, theirs = runtime_pieces([each for each in self.pieces if each not in regions | ifs], self._tensors)
        ours = {piece: _network_piece(region, networks.get(piece)) for piece, region in regions.items()}
        named = {*self._tensors.keys() & self.feeds.keys(), *(name for piece in regions for name in piece.inputs)}
        pinned = {
            (name, axis)
            for piece in ours.values()
            for name, (shape, _) in piece.inputs.items()
            for axis, length in enumerate(shape)
            if name in self.feeds and not varies(length)
        }
        example = {name: self._tensors[name].shape for name in sorted(named)}
        for inner in (each for both in within.values() for each in both.values()):
            example = {**inner.example, **example}
        texts = {piece: {holds: each.explanation for holds, each in both.items()} for piece, both in within.items()}
        return ArrangementImage(
            pieces=[ours.get(each) or ifs.get(each) or theirs[each] for each in self.pieces],
            runtime_models=models,
            example=example,
            earlier=self._earlier,
            held=frozenset(self._axes.held | pinned),
            explanation=explanation.explain(self.pieces, self.reasons, networks, texts),
        )

    def _fits_whole(self) -> bool:
        piece = ModelPiece(self._model, self._model.placed)
        try:
            region = self._region(piece)
        except Refusal as refusal:
            if self._settings.can_hand_back:
                if isinstance(refusal, ChangingSizes):
                    self.reasons[refusal.op] = str(refusal)
                return False
            raise self._error_of(piece, refusal) from None
        self.pieces = [piece]
        if self._has_convolution or self._is_branch or not self._settings.can_hand_back:
            return True
        if self._settings.reproducible:  # what the network would save depends on the batch
            return True
        return sum(costs.saving(node.op) for node in region.site.graph._builder.nodes) > costs.cost_of_cuts(0)

    @property
    def _has_convolution(self) -> bool:
        return any(holds_convolution(op.proto) for op in self._model.placed)

    def _hand_back_all(self, reason: str) -> None:
        self.reasons = {op: self.reasons.get(op, reason) for op in self._model.placed}
        self.pieces = [ModelPiece(self._model, self._model.placed)]
        self._branches = {}

    # An If that no network can hold, with convolutions in its branches

    def _ifs(self) -> dict[ModelPiece, dict[bool, Arranger]]:
        return {piece: both for piece in self.pieces if (both := self._branches.get(piece.ops[0]))}

    def _around_ifs(self, part: Sequence[Op]) -> list[list[Op]]:
        """Cut a part for ONNX Runtime, so that each If with networks in its branches is a piece of its own."""
        for op in part:
            is_refused = self.reasons.get(op) not in (None, UNPAID, NO_CONVOLUTION)
            if is_refused and op in self._model.conditions and op not in self._branches:
                self._branches[op] = self._divided_branches(op)
        levels: dict[Op, int] = {}  # an If has an odd one, and the other nodes come as early as they can
        for op in part:
            makers = [self._model.makers.get(name) for name in self._model.roots(op)]
            level = max((levels[each] + levels[each] % 2 for each in makers if each in levels), default=0)
            levels[op] = level + bool(self._branches.get(op))
        in_order = sorted(part, key=levels.__getitem__)
        return [list(ops) for _, ops in itertools.groupby(in_order, lambda op: op if levels[op] % 2 else None)]

    def _divided_branches(self, op: Op) -> dict[bool, Arranger]:
        """Divide each branch as a model of its own. The result is empty if ONNX Runtime had better keep the If."""
        model, names = self._model, sorted(self._model.roots(op))
        if not self._tensors.keys() >= {*names, *op.outputs}:
            return {}
        values, inputs, found = self._probe.values(names, self.feeds), {}, {}
        for name, shape in self._axes.shapes(names).items():
            lengths = [None if varies(length) else length for length in shape]
            inputs[name] = model.inputs.get(name) or declared(name, self._tensors[name].dtype, lengths)
        for holds in BRANCHES:
            try:
                branch = branch_of(model, op, holds, inputs)
                feeds = {name: values[name] for name in branch.inputs}
                arranger = Arranger(branch, self._settings, feeds, self._earlier, are_made_up=True, is_branch=True)
                arranger.divide()
            except BindError:  # so this call took the other branch. One that takes this will compile again
                continue
            except ConvPlanError:
                return {}
            found[holds] = arranger
        gains = any(each._has_convolution and (each._ours() or each._ifs()) for each in found.values())
        return found if gains or len(found) == 1 else {}

    def _branch_piece(self, piece: ModelPiece, workshop: Workshop) -> BranchPiece:
        (op,), branches = piece.ops, {}
        for holds, arranger in self._branches[op].items():
            branch = arranger._model
            results = [branch.results[each.name] for each in branch.proto.graph.output]
            wanted = [results[op.outputs.index(name)] for name in piece.outputs]
            branches[holds] = Branch(arranger.image(workshop), list(branch.inputs), wanted)
        return BranchPiece(self._model.conditions[op], piece.inputs, piece.outputs, branches)

    def _error_of(self, piece: ModelPiece, refusal: Refusal) -> ConvPlanError:
        """The error for a refused node, where nothing can fall back."""
        try:  # at fixed sizes, the message has plain numbers
            translated_region(piece, self._settings, self._tensors)
        except Refusal as plainer:
            refusal = plainer
        is_empty = any(0 in each.shape for each in self._tensors.values())
        is_ours = isinstance(refusal, ChangingSizes) or (isinstance(refusal.cause, UnsupportedError) and not is_empty)
        if is_ours or self._inputs.are_fixed:
            return unsupported({refusal.op: str(refusal)})
        return BindError(f"node {refusal.op.name} cannot run with {shapes_in_words(shapes_of(self.feeds))}: {refusal}")

    def _ours(self) -> list[ModelPiece]:
        return [piece for piece in self.pieces if piece.ops[0] not in self.reasons]

    def _region(self, piece: ModelPiece) -> RegionGraph:
        ops = tuple(piece.ops)
        if ops not in self._regions:
            self._regions[ops] = widest_region(piece, self._settings, self._tensors, self._axes)
        return self._regions[ops]

    @cached_property
    def _probe(self) -> ShapeProbe:
        return ShapeProbe(self._model, self._settings.threads)

    def _probed(self) -> Mapping[str, Given]:
        names = {name for op in self._model.placed for name in op.outputs}
        self._tensors |= self._probe.tensors(names, self.feeds)
        longer = functools.partial(self._probe.shapes_if_doubled, names, self.feeds, self._axes.lengths)
        self._axes.learn({name: each.shape for name, each in self._tensors.items()}, self._probe.fixed, longer)
        return self._tensors

    def _follow_batch(self) -> None:
        """Learn which axes of the networks' inputs follow the batch."""
        if self._ours() and (batches := self._axes.batches_to_double()):
            names = {name for piece in self._ours() for name in piece.inputs}
            self._axes.learn_batch(self._probe.shapes_if_doubled(names, self.feeds, batches))


def _network_piece(region: RegionGraph, network: Any) -> NetworkPiece:
    site, piece = region.site, region.piece
    return NetworkPiece(
        inputs={name: (region.given[name].shape, region.given[name].dtype) for name in piece.inputs},
        assumed=site.assumed,
        roles={role: name for name, (role, _) in site.inputs.items()},
        outputs=piece.outputs,
        results=[region.results[name] for name in piece.outputs],
        network=network,
        constants=constant_arrays(site.graph) if network else [],
    )
