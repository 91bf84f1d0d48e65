"""Normalisation and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from convplan.frontend import norms
from convplan.frontend.operands import checked_axis, require, require_fixed, require_wide
from convplan.frontend.pools import reduced
from convplan.network.building.graph import Value
from convplan.onnx.translating.site import OnnxSite, translates


@translates("BatchNormalization")
def _batch_norm(
    site: OnnxSite,
    x: Any,
    *vectors: Any,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 0,
) -> Value:
    """Training is the default in opset 6. In opsets 7 to 13, a node with more than one output is training."""
    is_training = training_mode or any(site.op.outputs[1:]) or (site.opset < 7 and not is_test)
    require(spatial and not is_training, "for inference")
    roles = ("scale", "bias", "running_mean", "running_variance")
    return norms.norm(site, x, dict(zip(roles, vectors, strict=True)), statistics="running", epsilon=epsilon)


@translates("InstanceNormalization")
def _instance_norm(site: OnnxSite, x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Value:
    return norms.norm(site, x, {"scale": scale, "bias": bias}, kind="instance", epsilon=epsilon)


@translates("GroupNormalization")
def _group_norm(
    site: OnnxSite, x: Any, scale: Any, bias: Any, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    require_fixed(x.shape[1])
    if site.opset < 21:  # older opsets give a scale and a bias for each group
        scale, bias = (np.repeat(site.constant(each), x.shape[1] // num_groups) for each in (scale, bias))
    return norms.norm(site, x, {"scale": scale, "bias": bias}, kind="group", groups=num_groups, epsilon=epsilon)


@translates("LayerNormalization", "RMSNormalization")
def _layer_norm(
    site: OnnxSite, x: Any, scale: Any, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Any]:
    axis, kind = checked_axis(axis, len(x.shape)), "rms" if site.op.kind == "RMSNormalization" else "layer"
    require(str(scale.dtype) == str(x.dtype), "within one type")
    y = norms.layer_norm(site, x, axis, scale, bias, kind=kind, epsilon=epsilon)
    if not any(site.op.outputs[1:]):
        return [y]
    require(str(x.dtype) == "float32" and stash_type == 1, "in float32, if its statistics are read")
    mean, _, variance = _moments(site, x, range(axis, len(x.shape)))
    return [y, mean, site.elementwise(site.binary("add", variance, epsilon), "rsqrt")]


@translates("MeanVarianceNormalization")
def _mean_variance_norm(site: OnnxSite, x: Any, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    require_wide(x)
    _, centred, variance = _moments(site, x, [checked_axis(axis, len(x.shape)) for axis in axes or range(len(x.shape))])
    return site.binary("div", centred, site.binary("add", site.elementwise(variance, "sqrt"), epsilon))


def _moments(site: OnnxSite, x: Any, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, `x` minus the mean, and the variance."""
    mean = reduced(site, x, axes)
    centred = site.binary("sub", x, mean)
    return mean, centred, reduced(site, site.elementwise(centred, "square"), axes)


@translates("LpNormalization")
def _lp_norm(site: OnnxSite, x: Any, *, axis: int = -1, p: int = 2) -> Value:
    """The divisor is clamped, so that a vector of zeros stays zero."""
    require(p in (1, 2), "with p of 1 or 2")
    require_wide(x)
    total = reduced(site, site.elementwise(x, "abs" if p == 1 else "square"), [checked_axis(axis, len(x.shape))], "sum")
    least = float(np.finfo(x.dtype).smallest_subnormal)
    return site.binary("div", x, site.elementwise(total, *["sqrt"] * (p == 2), ("clamp", least, math.inf)))


@translates("Softmax", "LogSoftmax")
def _softmax(site: OnnxSite, x: Any, *, axis: int | None = None) -> Any:
    return softmax(site, x, axis, site.opset)


def softmax(site: OnnxSite, x: Any, axis: int | None, opset: int) -> Any:
    """Before opset 13, a softmax runs over `axis` and all later axes together."""
    axis = checked_axis((1 if opset < 13 else -1) if axis is None else axis, len(x.shape))
    rows = site.reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:]))) if opset < 13 else x
    return site.reshaped(norms.softmax(site, rows, axis, log=site.op.kind == "LogSoftmax"), x.shape)
