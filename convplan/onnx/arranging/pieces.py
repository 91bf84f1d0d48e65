"""Some nodes of a model that run in one call, whether convplan or ONNX Runtime runs them."""

from __future__ import annotations

from collections.abc import Sequence

from convplan.onnx.reading.dataflow import Dataflow, Op


class ModelPiece:
    """Knows the names of the tensors that its nodes read from outside, and of those that they give out."""

    def __init__(self, model: Dataflow, ops: Sequence[Op]) -> None:
        self.model, self.ops = model, ops
        made, own = [name for op in ops for name in op.outputs if name], set(ops)
        results = set(model.results.values())
        self.inputs = sorted(set().union(*map(model.roots, ops)).difference(made))
        self.outputs = [name for name in made if name in results or not own.issuperset(model.users[name])]
