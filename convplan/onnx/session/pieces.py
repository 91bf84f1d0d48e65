"""The base class of a model's pieces, whether convplan or ONNX Runtime runs them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from convplan.onnx.reading.dataflow import Dataflow, Op


class ModelPiece(ABC):
    """Some nodes that run in one call, with the names of the tensors that they read from outside and give out."""

    def __init__(self, model: Dataflow, ops: Sequence[Op]) -> None:
        self.model, self.ops = model, ops
        made, own = [name for op in ops for name in op.outputs if name], set(ops)
        results = set(model.results.values())
        self.inputs = sorted(set().union(*map(model.roots, ops)).difference(made))
        self.outputs = [name for name in made if name in results or not own.issuperset(model.users[name])]

    @abstractmethod
    def run(self, tensors: Mapping[str, Any]) -> Sequence[Any]:
        """Return the piece's outputs, in order. `tensors` has its inputs, by name."""
