"""Activations, broadcast arithmetic and logic."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import onnx

from convplan.frontend import elementwise, logic
from convplan.frontend.operands import FLOATS, is_constant, require
from convplan.layouts.elements import element
from convplan.network.building.graph import Value
from convplan.onnx.reading.evaluation import limits_of
from convplan.onnx.translating.operands import Given
from convplan.onnx.translating.site import TRANSLATIONS, OnnxSite, translates

_POST_OPS = "Abs Cos Erf Exp HardSwish Log Neg Relu Round Sigmoid Sin Softplus Sqrt Tanh"
_SELU_ALPHA, _SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def _chained(name: str, site: OnnxSite, *operands: Any) -> Any:
    return functools.reduce(functools.partial(site.binary, name), operands)


TRANSLATIONS |= {kind: elementwise.unary(kind.lower()) for kind in _POST_OPS.split()}
TRANSLATIONS |= {kind: elementwise.binary(kind.lower()) for kind in ("Add", "Sub", "Mul", "Div")}
TRANSLATIONS |= {
    "Celu": lambda site, x, *, alpha=1.0: elementwise.celu(site, x, alpha),
    "Elu": lambda site, x, *, alpha=1.0: elementwise.elu(site, x, alpha),
    "Gelu": elementwise.gelu,
    "com.microsoft.Gelu": elementwise.gelu,
    "HardSigmoid": lambda site, x, *, alpha=0.2, beta=0.5: elementwise.hard_sigmoid(site, x, alpha, beta),
    "Identity": lambda site, x: x,
    "LeakyRelu": lambda site, x, *, alpha=0.01: site.elementwise(x, ("leaky_relu", alpha)),
    "Max": functools.partial(_chained, "max"),
    "Mean": lambda site, *terms: site.binary("div", _chained("add", site, *terms), len(terms)),
    "Min": functools.partial(_chained, "min"),
    "Mish": elementwise.mish,
    "Reciprocal": elementwise.reciprocal,
    "Selu": lambda site, x, *, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: elementwise.elu(site, x, alpha, gamma),
    "Softsign": elementwise.softsign,
    "Sum": functools.partial(_chained, "add"),
    "Swish": elementwise.swish,
}
TRANSLATIONS |= {
    "And": logic.both,
    "Equal": logic.equal,
    "Greater": logic.greater,
    "GreaterOrEqual": logic.at_least,
    "IsNaN": logic.is_nan,
    "Less": logic.less,
    "LessOrEqual": logic.at_most,
    "Not": logic.negated,
    "Or": logic.either,
    "Xor": logic.only_one,
}


@translates("Where")
def _where(site: OnnxSite, condition: Any, if_true: Any, if_false: Any) -> Value:
    if isinstance(condition, Given) and not condition.shape and (if_true.shape or if_false.shape):
        condition = condition._replace(shape=(1,))
    return logic.where(site, condition, if_true, if_false)


@translates("PRelu")
def _prelu(site: OnnxSite, x: Any, slope: Any) -> Value:
    if site.opset < 7 and math.prod(slope.shape) != 1 and slope.shape != x.shape:  # opset 6 has no broadcasting
        require(slope.shape == x.shape[1:2], "with one slope, or one for each channel")
        slope = site.reshaped(slope, (*slope.shape, *[1] * (len(x.shape) - 2)))
    return site.binary("prelu", x, slope)


@translates("Pow")
def _power(site: OnnxSite, x: Any, exponent: Any) -> Value:
    require(math.prod(exponent.shape) == 1 and len(exponent.shape) <= len(x.shape), "with one exponent")
    return elementwise.power(site, x, site.number(exponent))


@translates("Clip")
def _clip(site: OnnxSite, x: Any, min: Any = None, max: Any = None) -> Any:
    """An omitted bound defaults to the type's largest finite number, and not to infinity."""
    largest = float(limits_of(x.dtype).max)
    low, high = -largest if min is None else min, largest if max is None else max
    if not all(isinstance(each, float) or is_constant(each) for each in (low, high)):
        return site.binary("min", site.binary("max", x, low), high)
    return elementwise.clamp(site, x, site.number(low), site.number(high))


@translates("Cast")
def _cast(site: OnnxSite, x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(to)).name
    if dtype == "bool":
        return x if x.dtype == bool else logic.not_equal(site, x, np.zeros((), element(x.dtype).dtype))
    x = site.ones_and_zeros(x) if x.dtype == bool else x
    require(dtype in FLOATS, "between floats and booleans")
    require(dtype != "float64" or str(x.dtype) == dtype, "to float32 and narrower types")
    types = str(x.dtype), dtype
    if isinstance(x, Given) and types == (("float32", "float16") if x.is_widened else ("float16", "float32")):
        # The result stays `Given`, so that it can still be a node's parameter, or a scalar.
        return x._replace(dtype=np.dtype(dtype), is_widened=not x.is_widened)
    return site.cast(x, dtype)


@translates("Dropout")
def _dropout(
    site: OnnxSite, x: Any, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, is_test: int = 0
) -> Any:
    require(site.opset > 6 or is_test, "for inference")
    require(training_mode is None or not site.constant(training_mode).any(), "for inference")
    return x
