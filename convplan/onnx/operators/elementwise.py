"""Activations and broadcast arithmetic."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import onnx

from convplan.network.building.graph import Value
from convplan.onnx.translating.operands import Given, limits_of, require
from convplan.onnx.translating.site import FLOATS, TRANSLATIONS, Site, translates

_POST_OPS = "Abs Cos Erf Exp HardSwish Log Neg Relu Round Sigmoid Sin Softplus Sqrt Tanh"
_POWERS = {1: (), 2: ("square",), 4: ("square", "square"), 0.5: ("sqrt",), -0.5: ("rsqrt",)}


def _post_op(name: str, site: Site, x: Any) -> Value:
    return site.each(x, name)


def _binary(name: str, site: Site, first: Any, second: Any) -> Value:
    return site.binary(name, first, second)


def _of_any_number(name: str, site: Site, *operands: Any) -> Any:
    return functools.reduce(functools.partial(site.binary, name), operands)


for _kind in _POST_OPS.split():
    TRANSLATIONS[_kind] = functools.partial(_post_op, _kind.lower())
for _kind in ("Add", "Sub", "Mul", "Div"):
    TRANSLATIONS[_kind] = functools.partial(_binary, _kind.lower())
for _kind, _name in (("Sum", "add"), ("Max", "max"), ("Min", "min")):
    TRANSLATIONS[_kind] = functools.partial(_of_any_number, _name)


@translates("PRelu")
def _prelu(site: Site, x: Any, slope: Any) -> Value:
    if site.opset < 7 and math.prod(slope.shape) != 1 and slope.shape != x.shape:  # nothing was broadcast then
        require(slope.shape == x.shape[1:2], "with one slope, or one for each channel")
        slope = site.reshaped(slope, (*slope.shape, *[1] * (len(x.shape) - 2)))
    return site.binary("prelu", x, slope)


@translates("Mean")
def _mean(site: Site, *operands: Any) -> Value:
    return site.binary("div", _of_any_number("add", site, *operands), len(operands))


@translates("Reciprocal")
def _reciprocal(site: Site, x: Any) -> Value:
    return site.binary("div", 1, x)


@translates("Pow")
def _power(site: Site, x: Any, exponent: Any) -> Value:
    require(math.prod(exponent.shape) == 1 and len(exponent.shape) <= len(x.shape), "with one exponent")
    number = site.constant(exponent).item()
    if number == 3:
        return site.binary("mul", site.each(x, "square"), x)
    require(number in _POWERS, "with an exponent of 1 to 4, or for roots")
    return site.each(x, *_POWERS[number])


@translates("Clip")
def _clip(site: Site, x: Any, min: Any = None, max: Any = None) -> Any:
    """A bound that is left out is the type's last finite number."""
    largest = float(limits_of(x.dtype).max)
    low, high = -largest if min is None else min, largest if max is None else max
    if not all(isinstance(each, float) or site.is_constant(each) for each in (low, high)):
        return site.binary("min", site.binary("max", x, low), high)
    low, high = site.number(low), site.number(high)
    return site.each(x, ("clamp", high if low > high else low, high))


@translates("LeakyRelu")
def leaky_relu(site: Site, x: Any, *, alpha: float = 0.01) -> Value:
    return site.each(x, ("leaky_relu", alpha))


@translates("Elu")
def _elu(site: Site, x: Any, *, alpha: float = 1.0) -> Value:
    return site.each(x, ("elu", alpha))


@translates("Selu")
def _selu(site: Site, x: Any, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return site.binary("mul", site.each(x, ("elu", alpha)), gamma)


@translates("Celu")
def _celu(site: Site, x: Any, *, alpha: float = 1.0) -> Value:
    require(alpha > 0, "with a positive alpha")
    return site.binary("mul", site.each(site.binary("div", x, alpha), ("elu", 1)), alpha)


@translates("HardSigmoid")
def _hard_sigmoid(site: Site, x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return site.each(site.binary("add", site.binary("mul", x, alpha), beta), ("clamp", 0, 1))


@translates("Gelu", "com.microsoft.Gelu")
def _gelu(site: Site, x: Any, *, approximate: str = "none") -> Value:
    return site.each(x, {"none": "gelu_coarse", "tanh": "gelu_tanh"}[approximate])


@translates("Swish")
def _swish(site: Site, x: Any, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return site.each(x, "silu")
    return site.binary("mul", site.each(site.binary("mul", x, alpha), "sigmoid"), x)


@translates("Mish")
def _mish(site: Site, x: Any) -> Value:
    return site.binary("mul", site.each(x, "softplus", "tanh"), x)


@translates("Softsign")
def _softsign(site: Site, x: Any) -> Value:
    return site.binary("div", x, site.binary("add", site.each(x, "abs"), 1))


@translates("Cast")
def _cast(site: Site, x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """The last two attributes concern only 8-bit floats."""
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(to)).name
    require(dtype in FLOATS, "between floats")
    require(dtype != "float64" or str(x.dtype) == dtype, "to float32 and narrower types")
    if (
        isinstance(x, Given)
        and {str(x.dtype), dtype} == {"float16", "float32"}
        and (x.is_widened or dtype == "float32")
    ):
        # It stays given, so that it can still be a parameter, or have no axis.
        return x._replace(dtype=np.dtype(dtype), is_widened=not x.is_widened)
    return x if str(x.dtype) == dtype else site.each(x, dtype=dtype)


@translates("Identity")
def _identity(site: Site, x: Any) -> Any:
    return x


@translates("Dropout")
def _dropout(
    site: Site, x: Any, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, is_test: int = 0
) -> Any:
    require(site.opset > 6 or is_test, "for inference")
    require(training_mode is None or not site.constant(training_mode).any(), "for inference")
    return x
