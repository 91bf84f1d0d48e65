"""`Session`: a whole model as convplan's networks, with ONNX Runtime between them for what convplan lacks."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from convplan.codegen.targets.cpu import host_target
from convplan.layouts.checks import flag, one_of
from convplan.layouts.errors import BindError, ConvPlanError, UnsupportedError, shown
from convplan.onnx.reading.dataflow import Dataflow
from convplan.onnx.session import explanation
from convplan.onnx.session.arrangement import PieceArrangement
from convplan.onnx.session.fallback import is_installed
from convplan.onnx.session.ports import ModelInputs, NodeArg, described
from convplan.onnx.session.regions import SessionSettings
from convplan.planning.layer_planner import checked_threads
from convplan.planning.planner import ALGORITHMS


class Session:
    """Runs an ONNX model, and is called as `onnxruntime.InferenceSession` is."""

    def __init__(
        self, model: Any, *, threads: int | None = None, algorithm: str = "auto", fallback: bool = True
    ) -> None:
        """`model` is a path, bytes or a ModelProto. Without `fallback`, nothing runs on ONNX Runtime."""
        can_hand_back = flag(fallback, "fallback") and is_installed()
        settings = SessionSettings(
            checked_threads(threads, host_target()), one_of(algorithm, "algorithm", ALGORITHMS), can_hand_back
        )
        self._model = Dataflow(model, can_hand_back)
        self._inputs = ModelInputs(self._model.inputs)
        self._arrangement = PieceArrangement(self._model, settings)
        self._locks: dict[int, threading.Lock] = {}  # by process: a forked child may inherit one that is held
        if self._inputs.are_fixed:
            self._arrangement.prepare(self._inputs.forms)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Return new arrays for these outputs, or for all. Threads take turns, unless ONNX Runtime runs everything."""
        wanted = self._wanted(output_names)
        feeds = self._inputs.checked(input_feed)
        if piece := self._arrangement.only_piece(feeds):
            tensors = dict(zip(piece.outputs, piece.run(feeds), strict=True))
        else:
            with self._lock():
                tensors = self._arrangement.run(feeds)
        results, seen = [], set()
        for name in wanted:
            results.append(copy.deepcopy(tensors[name]) if name in seen else tensors[name])
            seen.add(name)
        return results

    def get_inputs(self) -> list[NodeArg]:
        return [described(each) for each in self._model.inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        return [described(each) for each in self._model.proto.graph.output]

    def explain(self) -> str:
        """Say what runs where, and why. Before the first run, the answer is for made-up inputs."""
        try:
            return self._explain_for(None if self._arrangement.pieces else self._inputs.examples({}))
        except ConvPlanError as error:
            return explanation.explain_lacking(self._arrangement, error)

    def _explain_for(self, feeds: Mapping[str, Any] | None) -> str:
        with self._lock():
            if self._arrangement.pieces or feeds is None:
                return explanation.explain(self._arrangement)
            return explanation.explain(self._arrangement.sketch(feeds), feeds)

    def __reduce__(self) -> Any:
        raise UnsupportedError("a Session holds machine code and cannot be copied; create another from its model")

    def __repr__(self) -> str:
        return f"<Session from {list(self._model.inputs)} to {list(self._model.results)}>"

    def _lock(self) -> threading.Lock:
        return self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.Lock())

    def _wanted(self, names: Any) -> list[str]:
        results = self._model.results
        if not isinstance(names, list | tuple | None):
            raise BindError(f"output_names={shown(names)} must be a list of names, or None for all the outputs")
        for name in names or ():
            if not isinstance(name, str) or name not in results:
                raise BindError(f"the model has no output {shown(name)}; its outputs are {shown(list(results))}")
        return [results[name] for name in names or [each.name for each in self._model.proto.graph.output]]
