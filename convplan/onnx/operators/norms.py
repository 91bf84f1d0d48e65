"""Normalisation and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from convplan.network.building.graph import Value
from convplan.onnx.operators.pools import reduced
from convplan.onnx.translating.operands import checked_axis, require, require_fixed, require_wide
from convplan.onnx.translating.site import Site, translates
from convplan.problem.companions.norm import NormDescriptor
from convplan.problem.companions.softmax import SoftmaxDescriptor


def norm(site: Site, x: Any, vectors: dict[str, Any], **keywords: Any) -> Value:
    """`vectors` have an element for each channel. The scale and the bias may be None."""
    require_fixed(*x.shape[1:2])
    values = site.floats(x)
    working = "float64" if values.dtype == "float64" else "float32"
    operands: dict[str, Any] = {"scale": np.ones(x.shape[1]), "bias": np.zeros(x.shape[1])}
    for role, vector in vectors.items():
        if vector is not None and site.is_constant(vector):
            operands[role] = site.constant(vector).ravel()
        elif vector is not None:
            widened = vector if str(vector.dtype) == working else site.each(vector, dtype=working)
            operands[role] = site.reshaped(site.floats(widened), x.shape[1:2])
    return site.add(NormDescriptor(x.shape, dtype=values.dtype, **keywords), input=values, **operands)


@translates("BatchNormalization")
def _batch_norm(
    site: Site,
    x: Any,
    *vectors: Any,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 0,
) -> Value:
    """Training is the default in opset 6. From 7 to 13, a node asks for it by having more than one output."""
    is_training = training_mode or any(site.op.outputs[1:]) or (site.opset < 7 and not is_test)
    require(spatial and not is_training, "for inference")
    roles = ("scale", "bias", "running_mean", "running_variance")
    return norm(site, x, dict(zip(roles, vectors, strict=True)), statistics="running", epsilon=epsilon)


@translates("InstanceNormalization")
def _instance_norm(site: Site, x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Value:
    return norm(site, x, {"scale": scale, "bias": bias}, kind="instance", epsilon=epsilon)


@translates("GroupNormalization")
def _group_norm(
    site: Site, x: Any, scale: Any, bias: Any, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    require_fixed(x.shape[1])
    if site.opset < 21:  # they were given for each group
        scale, bias = (np.repeat(site.constant(each), x.shape[1] // num_groups) for each in (scale, bias))
    return norm(site, x, {"scale": scale, "bias": bias}, kind="group", groups=num_groups, epsilon=epsilon)


@translates("LayerNormalization", "RMSNormalization")
def _layer_norm(
    site: Site, x: Any, scale: Any, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Any]:
    axis, kind = checked_axis(axis, len(x.shape)), "rms" if site.op.kind == "RMSNormalization" else "layer"
    require(str(scale.dtype) == str(x.dtype), "within one type")
    is_affine = all(each is None or each.shape == x.shape[axis:] for each in (scale, bias))
    vectors = {"scale": scale, "bias": bias} if is_affine else {}
    rows = site.to_channels(site.reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), axis)
    y = site.reshaped(site.from_channels(norm(site, rows, vectors, kind=kind, epsilon=epsilon), axis), x.shape)
    if not is_affine:
        y = site.binary("mul", y, scale)
        y = y if bias is None else site.binary("add", y, bias)
    if not (site.wants(1) or site.wants(2)):
        return [y]
    require(str(x.dtype) == "float32" and stash_type == 1, "in float32, if its statistics are read")
    mean, _, variance = _moments(site, x, range(axis, len(x.shape)))
    return [y, mean, site.each(site.binary("add", variance, epsilon), "rsqrt")]


@translates("MeanVarianceNormalization")
def _mean_variance_norm(site: Site, x: Any, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    require_wide(x)
    _, centred, variance = _moments(site, x, [checked_axis(axis, len(x.shape)) for axis in axes or range(len(x.shape))])
    return site.binary("div", centred, site.binary("add", site.each(variance, "sqrt"), epsilon))


def _moments(site: Site, x: Any, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, `x` less that, and the variance."""
    mean = reduced(site, x, axes)
    centred = site.binary("sub", x, mean)
    return mean, centred, reduced(site, site.each(centred, "square"), axes)


@translates("LpNormalization")
def _lp_norm(site: Site, x: Any, *, axis: int = -1, p: int = 2) -> Value:
    """A vector of zeros stays as it is."""
    require(p in (1, 2), "with p of 1 or 2")
    require_wide(x)
    total = reduced(site, site.each(x, "abs" if p == 1 else "square"), [checked_axis(axis, len(x.shape))], "sum")
    least = float(np.finfo(x.dtype).smallest_subnormal)
    return site.binary("div", x, site.each(total, *["sqrt"] * (p == 2), ("clamp", least, math.inf)))


@translates("Softmax", "LogSoftmax")
def _softmax(site: Site, x: Any, *, axis: int | None = None) -> Any:
    return softmax(site, x, axis, site.opset)


def softmax(site: Site, x: Any, axis: int | None, opset: int) -> Any:
    """Before opset 13 it took `axis` together with all the later ones."""
    axis = checked_axis((1 if opset < 13 else -1) if axis is None else axis, len(x.shape))
    values = site.floats(x)
    if opset < 13:
        values = site.reshaped(values, (*x.shape[:axis], math.prod(x.shape[axis:])))
    values = site.to_channels(values, axis)
    desc = SoftmaxDescriptor(values.shape, log=site.op.kind == "LogSoftmax", dtype=values.dtype)
    return site.reshaped(site.from_channels(site.add(desc, input=values), axis), x.shape)
