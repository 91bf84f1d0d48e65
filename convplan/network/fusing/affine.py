"""Folds a run of per-channel sums, products and batch norms into one scale and one bias."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from convplan.layouts.elements import Element
from convplan.network.building.builder import Builder
from convplan.network.building.nodes import Node, Variable, constant


class Affine:
    """A scale and a bias for each channel. Unless they are constant, small layers compute them on each run."""

    def __init__(self, channels: int, element: Element, start: Mapping[str, Variable], builder: Builder) -> None:
        self._channels, self._element, self._builder = channels, element, builder
        self.rows = {role: self._row(start[role]) for role in ("scale", "bias") if role in start}  # of shape (1, C)

    def apply(self, post_op: str, operand: Variable) -> None:
        operand, rows = self._row(operand), self.rows
        if post_op == "mul":
            self.rows = {role: self._builder.arithmetic("mul", each, operand) for role, each in rows.items()}
            self.rows.setdefault("scale", operand)
        elif post_op == "add" and "bias" not in rows:
            rows["bias"] = operand
        else:
            rows["bias"] = self._builder.arithmetic(post_op, rows.get("bias") or self._filled(0), operand)

    def normalise(self, norm: Node) -> None:
        arithmetic, reads = self._builder.arithmetic, norm.reads
        variance = arithmetic("add", self._row(reads["running_variance"]), self._filled(norm.layer.descriptor.epsilon))
        self.apply("sub", reads["running_mean"])
        self.apply("mul", arithmetic("mul", arithmetic("rsqrt", variance), self._row(reads["scale"])))
        self.apply("add", reads["bias"])

    def _row(self, vector: Variable) -> Variable:
        shape = 1, self._channels
        if vector.data is not None:
            rounded = vector.data if vector.element == self._element else vector.data.astype(vector.element.dtype)
            return constant(np.broadcast_to(rounded.reshape(1, -1), shape), self._element)
        return self._builder.cast(self._builder.reshape(vector, shape), self._element)

    def _filled(self, number: float) -> Variable:
        return constant(np.full((1, self._channels), number), self._element)
