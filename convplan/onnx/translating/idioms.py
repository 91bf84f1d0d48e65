"""Recognises operators that exporters spell out in several nodes, such as SiLU written as `Mul(x, Sigmoid(x))`.

Each node is first translated as usual. When a node completes an idiom, the whole idiom is translated again as one
layer, and the network drops the layers that nothing reads any more.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from convplan.frontend.norms import norm
from convplan.network.building.graph import Value
from convplan.onnx.reading.dataflow import Op
from convplan.onnx.reading.tensors import attributes_of
from convplan.onnx.translating.site import OnnxSite

# A pattern is a name, which matches any tensor; a constant number; or an operator with patterns for its first inputs.
Pattern: TypeAlias = str | float | tuple[Any, ...]
Names: TypeAlias = dict[str, str]  # the tensor that each name or operator in a pattern has matched

_SIGMOID = ("Sigmoid", "x")
_ERFS = [("Add", ("Erf", each), 1.0) for each in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5)))]
_GELUS = [
    pattern
    for erf in _ERFS
    for pattern in (("Mul", ("Mul", "x", erf), 0.5), ("Mul", ("Mul", "x", 0.5), erf), ("Mul", "x", ("Mul", erf, 0.5)))
]
_CENTRED = ("Sub", "x", "mean")
_LAYER_NORM = ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2.0)), "epsilon")))
_GROUP_NORM = ("Reshape", ("InstanceNormalization", ("Reshape", "x"), "ones", "zeros"))


class Match:
    def __init__(self, site: OnnxSite, names: Names, operand: Callable[[str], Any]) -> None:
        self.site, self._names, self._operand = site, names, operand

    def __getitem__(self, name: str) -> Any:
        """The tensor that matched a name, or the result of the outermost operator of that kind, or else None."""
        return self._operand(self._names[name]) if name in self._names else None

    def maker(self, kind: str) -> Op:
        return self.site.model.makers[self._names[kind]]

    def is_mean_of(self, mean: str, name: str) -> bool:
        op = self.site.model.makers.get(self._names[mean])
        return op is not None and op.kind == "ReduceMean" and op.inputs[0] == self._names[name]

    def vectors(self, axis: int) -> dict[str, Any] | None:
        """The matched scale and bias by role, or None unless they are constants that run along this axis."""
        shape, found = self["x"].shape, {role: self[role] for role in ("scale", "bias") if self[role] is not None}
        along = (shape[axis], *[1] * (len(shape) - axis - 1))
        fits = [
            isinstance(each, np.ndarray) and each.shape[-len(along) :] == along and each.size == along[0]
            for each in found.values()
        ]
        return found if all(fits) else None


def _hard_swish(match: Match) -> Value | None:
    attributes = attributes_of(match.maker("HardSigmoid").proto)
    fits = math.isclose(attributes.get("alpha", 0), 1 / 6, rel_tol=1e-6) and attributes.get("beta", 0.5) == 0.5
    return match.site.elementwise(match["x"], "hardswish") if fits else None


def _layer_norm(match: Match) -> Any:
    site, x, epsilon, kept = match.site, match["x"], match["epsilon"], match["ReduceMean"].shape  # the variance's shape
    if not match.is_mean_of("mean", "x") or match["mean"].shape != kept:
        return None
    axes = [axis for axis, size in enumerate(x.shape) if len(kept) == len(x.shape) and size != kept[axis]]
    if len(axes) != 1 or match["Sqrt"].shape != kept or not (isinstance(epsilon, np.ndarray) and epsilon.size == 1):
        return None
    if (vectors := match.vectors(axes[0])) is None:
        return None
    y = norm(site, site.to_channels(x, axes[0]), vectors, kind="layer", epsilon=epsilon.item())
    return site.from_channels(y, axes[0])


def _group_norm(match: Match) -> Value | None:
    x, (batch, groups, *_) = match["x"], match["InstanceNormalization"].shape
    is_bare = all(
        isinstance(match[name], np.ndarray) and (match[name] == number).all()
        for name, number in (("ones", 1), ("zeros", 0))
    )
    keeps_shape = match["Reshape"].shape == x.shape and batch == x.shape[0]
    if not (is_bare and keeps_shape and len(x.shape) > 2 and x.shape[1] % groups == 0):
        return None
    epsilon, vectors = attributes_of(match.maker("InstanceNormalization").proto).get("epsilon", 1e-5), match.vectors(1)
    return None if vectors is None else norm(match.site, x, vectors, kind="group", groups=groups, epsilon=epsilon)


def _with_affine(pattern: Pattern) -> list[Pattern]:
    return [pattern, ("Add", ("Mul", pattern, "scale"), "bias")]


_IDIOMS: list[tuple[list[Any], Callable[[Match], Any]]] = [
    ([("Mul", "x", _SIGMOID)], lambda match: match.site.elementwise(match["x"], "silu")),
    ([("Mul", "x", ("HardSigmoid", "x"))], _hard_swish),
    (_GELUS, lambda match: match.site.elementwise(match["x"], "gelu_coarse")),
    (_with_affine(_LAYER_NORM), _layer_norm),
    (_with_affine(_GROUP_NORM), _group_norm),
]


def as_one_layer(site: OnnxSite, translated: Callable[[Op], bool], operand: Callable[[str], Any]) -> Any:
    """The result of the idiom that the site's node completes, or None. All its nodes must be `translated` already."""

    def matches(pattern: Pattern, name: str, names: Names) -> Iterator[Names]:
        if isinstance(pattern, str):
            if names.get(pattern, name) == name:
                yield {**names, pattern: name}
        elif isinstance(pattern, float):
            number = site.model.constants.get(name)
            if number is not None and number.size == 1 and math.isclose(number.item(), pattern, rel_tol=1e-7):
                yield names
        elif (op := site.model.makers.get(name)) and op.kind == pattern[0] and translated(op):
            for inputs in (op.inputs, op.inputs[::-1]) if op.kind in ("Add", "Mul") else (op.inputs,):
                found = [{op.kind: name, **names}]
                for inner, each in zip(pattern[1:], inputs, strict=False):
                    found = [more for so_far in found for more in matches(inner, each, so_far)]
                yield from found

    for patterns, translate in _IDIOMS:
        for pattern in patterns:
            for names in matches(pattern, site.op.outputs[0], {}):
                if (result := translate(Match(site, names, operand))) is not None:
                    return result
    return None
