"""Convolution from its definition, in float64 (int64 for integers). It shares no code with the library.

Each spatial axis is a 0/1 array `meets[tap, narrow, wide]`, and every pass is a sum of products through those arrays.
"""

import math

import ml_dtypes
import numpy as np

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _meets(desc, axis):
    wide, narrow = desc.input_shape[2 + axis], desc.output_shape[2 + axis]
    if desc.transposed:
        wide, narrow = narrow, wide
    taps, stride, dilation = desc.filter_shape[2 + axis], desc.stride[axis], desc.dilation[axis]
    low = desc.padding[axis][0]
    wanted = np.arange(taps)[:, None] * dilation + np.arange(narrow) * stride - low
    before, after = max(low, 0), max(wanted.max() + 1 - wide, 0)
    if desc.padding_mode == "zeros":
        origins = np.pad(np.arange(wide), (before, after), constant_values=-1)
    else:
        origins = np.pad(np.arange(wide), (before, after), _NUMPY_MODES[desc.padding_mode])
    return origins[wanted + before][:, :, None] == np.arange(wide)


def _along_axes(array, matrices):
    for axis, matrix in enumerate(matrices, 2):
        if matrix.sum(0).max() > 1:
            array = np.moveaxis(np.tensordot(array, matrix.astype(array.dtype), (axis, 0)), -1, axis)
        else:  # each column selects one element or none, which is much faster done than multiplied
            array = array.take(matrix.argmax(0), axis)
            np.moveaxis(array, axis, 0)[~matrix.any(0)] = 0
    return array


def contract(desc, pass_name, x=None, w=None, dy=None):
    """The bare sums of one pass."""
    meets = [_meets(desc, axis) for axis in range(len(desc.stride))]
    wide, narrow = (dy, x) if desc.transposed else (x, dy)
    wide_shape, narrow_shape = desc.input_shape, desc.output_shape
    if desc.transposed:
        wide_shape, narrow_shape = narrow_shape, wide_shape
    result = "filter" if pass_name == "upd" else "narrow" if (pass_name == "fwd") != desc.transposed else "wide"
    shape = {"filter": desc.filter_shape, "narrow": narrow_shape, "wide": wide_shape}[result]
    total = np.zeros(shape, (x if dy is None else dy).dtype)
    batch, groups, (k, c) = desc.input_shape[0], desc.groups, desc.filter_shape[:2]
    pixels = math.prod(narrow_shape[2:])
    for tap in np.ndindex(*desc.filter_shape[2:]):
        here = [axis[t] for axis, t in zip(meets, tap, strict=True)]
        if result != "wide":
            window = _along_axes(wide, [matrix.T for matrix in here]).reshape(batch, groups, c, pixels)
        if result != "narrow":
            grouped = narrow.reshape(batch, groups, k // groups, pixels)
        if result == "filter":
            total[(..., *tap)] = (grouped @ window.mT).sum(0).reshape(k, c)
            continue
        weights = np.ascontiguousarray(w[(..., *tap)]).reshape(groups, k // groups, c)  # so that BLAS takes it
        if result == "narrow":
            total += (weights @ window).reshape(shape)
        else:
            spread = (weights.mT @ grouped).reshape(batch, groups * c, *narrow_shape[2:])
            total += _along_axes(spread, here)
    return total


def _sigmoid(v):
    return 1 / (1 + np.exp(-v))


POST_OPS = {
    "relu": lambda v: np.maximum(v, 0),
    "clamp": np.clip,
    "hardtanh": np.clip,
    "leaky_relu": lambda v, slope: np.where(v < 0, v * slope, v),
    "elu": lambda v, alpha: np.where(v < 0, alpha * np.expm1(np.minimum(v, 0)), v),
    "gelu": lambda v: v * np.vectorize(math.erfc, otypes="d")(-v / math.sqrt(2)) / 2,
    "gelu_coarse": lambda v: POST_OPS["gelu"](v),
    "gelu_tanh": lambda v: v * _sigmoid(2 * math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)),
    "erf": np.vectorize(math.erf, otypes="d"),
    "round": np.rint,
    "softplus": lambda v: np.logaddexp(v, 0),
    "silu": lambda v: v * _sigmoid(v),
    "sigmoid": _sigmoid,
    "hardsigmoid": lambda v: np.clip(v + 3, 0, 6) / 6,
    "hardswish": lambda v: v * np.clip(v + 3, 0, 6) / 6,
    "neg": np.negative,
    "plus": np.add,
    "times": np.multiply,
    "divided_by": np.divide,
    "keep": lambda v: v,
    "rsqrt": lambda v: 1 / np.sqrt(v),
    **{name: getattr(np, name) for name in ("tanh", "abs", "square", "sqrt", "exp", "log", "sin", "cos")},
}
KEPT_OPS = {"plus_kept": "add", "times_kept": "mul"}
BINARY_OPS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "prelu": lambda v, slope: np.where(v < 0, v * slope, v),
    "min": np.minimum,
    "equal_to": lambda v, other: np.equal(v, other).astype(v.dtype),
    "less_than": lambda v, other: np.less(v, other).astype(v.dtype),
    "greater_than": lambda v, other: np.greater(v, other).astype(v.dtype),
    "selects": lambda v, other: np.where(v != 0, other, -0.0),
}
WRITES = {"fwd": "output", "bwd": "grad_input", "upd": "grad_filter"}


def stored(value, dtype, zero_point=0):
    """`value` as memory of `dtype` holds it."""
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return np.clip(np.rint(np.nan_to_num(value)) + zero_point, limits.min, limits.max).astype(dtype)
    if dtype == "float8_e4m3fn":
        value = np.clip(value, -448, 448)
    return np.asarray(value, np.float64).astype(getattr(ml_dtypes, dtype, dtype))


def _real_residual(desc, given):
    has_own = desc.residual_dtype or "residual" in desc.zero_points + desc.tensor_scales
    owner = "residual" if has_own else "output"
    return (given["residual"] - given.get(f"{owner}_zero_point", 0)) * given.get(f"{owner}_scale", 1)


@np.errstate(all="ignore")
def expected(desc, pass_name, data):
    """Every role that a pass writes, from the contents of all roles before it. "value" is the main one unrounded."""
    exact = np.int64 if "int" in desc.dtype else np.float64
    given = {
        role: np.array(array, np.int64 if array.dtype.kind in "iu" else np.float64) for role, array in data.items()
    }
    spatial = (1,) * len(desc.stride)
    x, w, dy = (given[role].astype(exact) if role in given else None for role in ("input", "filter", "grad_output"))
    if "input_zero_point" in given:
        x = x - given["input_zero_point"][0]
    if "filter_zero_point" in given and desc.transposed:
        per_input = np.repeat(given["filter_zero_point"].reshape(desc.groups, -1), len(w) // desc.groups, 0)
        w = w - per_input.reshape(*w.shape[:2], *spatial)
    elif "filter_zero_point" in given:
        w = w - given["filter_zero_point"].reshape(-1, 1, *spatial)
    value, role, found = contract(desc, pass_name, x, w, dy), WRITES[pass_name], {}
    zero_point = given["output_zero_point"][0] if "output_zero_point" in given else 0
    bias = given["bias"].reshape(-1, *spatial) if pass_name == "fwd" and desc.bias else 0
    if desc.bias_dtype == "int32":
        value, bias = value + bias, 0

    def rounded(value):
        """After an integer sum, each step is in float32, which shows above 2**24. Unscaled int32 results stay exact."""
        is_rounded = exact is np.int64 and (desc.scaled or data[role].dtype != np.int32)
        return value.astype(np.float32).astype(np.float64) if is_rounded else value

    if exact is np.int64:
        value = rounded(value.astype(np.int32))
    if desc.scaled:
        value = value * given["scale"].reshape(-1, *spatial)
    scale = given["output_scale"][0] if "output_scale" in given else 1
    value = rounded(rounded(value + bias) + ((given[role] - zero_point) * scale if pass_name in desc.accumulate else 0))
    if pass_name == "bwd" and desc.relu_mask:
        value = np.where(given["input"] <= 0, 0, value)
    for name, *numbers in desc.post_ops:
        value = value.astype(np.float64)
        if name == "keep":
            kept = value
        elif name in KEPT_OPS:
            value = rounded(BINARY_OPS[KEPT_OPS[name]](value, kept))
        elif name in BINARY_OPS:
            value = rounded(BINARY_OPS[name](value, _real_residual(desc, given)))
        else:
            value = rounded(POST_OPS[name](value, *numbers))
    found["value"], found[role] = (
        value,
        stored(value / scale if scale != 1 else value, data[role].dtype.name, zero_point),
    )
    if pass_name == "upd" and desc.bias:
        total = dy.sum((0, *range(2, dy.ndim))) + (given["grad_bias"] if "upd" in desc.accumulate else 0)
        found["grad_bias"] = stored(total, desc.bias_dtype)
    if pass_name == "fwd" and "batch" in desc.stats:
        pixels = tuple(range(2, value.ndim))
        found["batch_stats"] = np.stack([value.sum(pixels, np.float64), np.square(value, dtype=np.float64).sum(pixels)])
    if "max" in desc.stats:
        found["max_stats"] = data["max_stats"].copy()
        found["max_stats"][list(WRITES).index(pass_name)] = np.abs(found[role].astype(np.float64)).max(initial=0)
    return found
