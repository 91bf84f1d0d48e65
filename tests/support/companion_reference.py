"""The layers beside a convolution from their definitions, in float64. It shares no code with the library.

Pooling and resizing are matrices along each axis. The slopes of smooth post-ops are taken by central differences.
"""

import itertools

import numpy as np
from reference import BINARY_OPS, KEPT_OPS, POST_OPS, stored

import convplan


def _along_axes(array, matrices):
    for axis, matrix in enumerate(matrices, 2):
        array = np.moveaxis(np.tensordot(array, matrix, (axis, 0)), -1, axis)
    return array


def _linear_map(matrices, data):
    """`matrices` are [input, output] for each axis."""
    found = {"output": _along_axes(data["input"], matrices)}
    if "grad_output" in data:
        found["grad_input"] = _along_axes(data["grad_output"], [matrix.T for matrix in matrices])
    return found


def _windows(desc):
    """For each axis, the input position of every [output, tap]."""
    axes = zip(desc.output_shape[2:], desc.kernel, desc.stride, desc.dilation, desc.padding, strict=True)
    return [np.arange(n)[:, None] * stride - low + np.arange(k) * gap for n, k, stride, gap, (low, _) in axes]


def _average_pool(desc, data):
    matrices = []
    for positions, size, (_, high) in zip(_windows(desc), desc.input_shape[2:], desc.padding, strict=True):
        meets = (positions == np.arange(size)[:, None, None]).sum(2)
        counts = (positions < size + high).sum(1) if desc.count_padding else meets.sum(0)
        matrices.append(meets / np.maximum(counts, 1) if desc.kind == "average" else meets)
    return _linear_map(matrices, data)


def _max_pool(desc, data):
    x, windows = data["input"], _windows(desc)
    output, grad_input = np.full(desc.output_shape, -np.inf), np.zeros(x.shape)
    for place in np.ndindex(*desc.output_shape[2:]):
        inside = [[p for p in axis[q] if 0 <= p < n] for axis, q, n in zip(windows, place, x.shape[2:], strict=True)]
        pixels = list(itertools.product(*inside))
        if not pixels:
            continue
        values = np.stack([x[(..., *pixel)] for pixel in pixels])
        last_nan = len(pixels) - 1 - np.isnan(values)[::-1].argmax(0)
        winner = np.where(np.isnan(values).any(0), last_nan, values.argmax(0))
        output[(..., *place)] = values.max(0)
        for number, pixel in enumerate(pixels if "grad_output" in data else ()):
            grad_input[(..., *pixel)] += np.where(winner == number, data["grad_output"][(..., *place)], 0)
    return {"output": output, "grad_input": grad_input}


def _pool(desc, data):
    return _max_pool(desc, data) if desc.kind == "max" else _average_pool(desc, data)


def _resize(desc, data):
    matrices = []
    for size, outputs in zip(desc.input_shape[2:], desc.output_size, strict=True):
        q, inputs = np.arange(outputs), np.arange(size)[:, None]
        if desc.kind == "nearest":  # PyTorch's rule, which rounds to float32
            place = np.floor(q.astype("f") * (np.float32(size) / np.float32(outputs)))
        elif desc.align_corners:
            place = q * (size - 1) / max(outputs - 1, 1)
        else:
            place = (q + 0.5) * size / outputs - 0.5
        matrices.append(np.maximum(1 - np.abs(np.clip(place, 0, size - 1) - inputs), 0))
    return _linear_map(matrices, data)


# Of the post-ops with a kink. A binary one gives its slopes along both operands.
_SLOPES = {
    "relu": lambda v: v > 0,
    "clamp": lambda v, low, high: (v >= low) & (v <= high),
    "add": lambda v, r: (1, 1),
    "sub": lambda v, r: (1, -1),
    "mul": lambda v, r: (r, v),
}


def _slope(name, value, *others):
    if name in _SLOPES:
        return _SLOPES[name](value, *others)
    step = 2.0**-17
    return (POST_OPS[name](value + step, *others) - POST_OPS[name](value - step, *others)) / (2 * step)


def _through_post_ops(desc, value, data):
    """The output and the residual's gradient by role, and the gradient of `value`."""
    residual, gradient = data.get("residual"), data.get("grad_output")
    along_value, along_residual = 1, 0
    for name, *numbers in desc.post_ops:
        if name == "keep":
            kept, kept_along_value, kept_along_residual = value, along_value, along_residual
            continue
        if name in KEPT_OPS:
            own, other = _slope(KEPT_OPS[name], value, kept)
            along_value = own * along_value + other * kept_along_value
            along_residual = own * along_residual + other * kept_along_residual
            value = BINARY_OPS[KEPT_OPS[name]](value, kept)
            continue
        if gradient is not None:
            own, direct = _slope(name, value, residual) if name in BINARY_OPS else (_slope(name, value, *numbers), 0)
            along_value, along_residual = own * along_value, own * along_residual + direct
        value = BINARY_OPS[name](value, residual) if name in BINARY_OPS else POST_OPS[name](value, *numbers)
    if gradient is None:
        return {"output": value}, 0
    found = {"output": value}
    if residual is not None:
        repeated = tuple(axis for axis, size in enumerate(residual.shape) if size != value.shape[axis])
        found["grad_residual"] = (gradient * along_residual).sum(repeated, keepdims=True)
    return found, gradient * along_value


def _elementwise(desc, data):
    found, gradient = _through_post_ops(desc, data["input"], data)
    return found | {"grad_input": gradient}


def _softmax(desc, data):
    x, gradient = data["input"], data.get("grad_output", np.zeros(desc.input_shape))
    log = x - np.logaddexp.reduce(x, 1, keepdims=True)
    if not desc.log:
        gradient = gradient * np.exp(log)
    grad_input = gradient - np.exp(log) * gradient.sum(1, keepdims=True)
    return {"output": log if desc.log else np.exp(log), "grad_input": grad_input}


def _norm(desc, data):
    x, kind = data["input"], desc.kind
    batch, channels, *sizes = x.shape
    groups = {"batch": channels, "instance": channels, "group": desc.groups}.get(kind, 1)
    axes = {"batch": (0, 3), "instance": (3,), "group": (2, 3)}.get(kind, (2,))

    def per_channel(role):
        return data[role].reshape(-1, *[1] * len(sizes))

    def mean(array):
        grouped = array.reshape(batch, groups, channels // groups, int(np.prod(sizes)))
        count = np.prod([grouped.shape[axis] for axis in axes])
        return np.broadcast_to(grouped.sum(axes, keepdims=True) / count, grouped.shape).reshape(x.shape)

    is_running, subtracts = desc.statistics == "running", kind != "rms"
    centre = per_channel("running_mean") if is_running else mean(x) * subtracts
    variance = per_channel("running_variance") if is_running else mean((x - centre) ** 2)
    deviation = np.sqrt(variance + desc.epsilon)
    z = (x - centre) / deviation
    found, g = _through_post_ops(desc, z * per_channel("scale") + per_channel("bias"), data)
    scaled = g * per_channel("scale")
    if not is_running:
        scaled = scaled - mean(scaled) * subtracts - z * mean(scaled * z)
    found["grad_input"] = scaled / deviation
    others = (0, *range(2, x.ndim))
    found |= {"grad_scale": (g * z).sum(others), "grad_bias": g.sum(others)}
    if desc.momentum is not None:
        for role, new in (("running_mean", x.mean), ("running_variance", lambda axes: x.var(axes, ddof=1))):
            found[role] = data[role] + desc.momentum * (new(others) - data[role]) if batch else data[role]
    return found


def _product(desc, data):
    def summed_to(shape, gradient):
        return gradient.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)

    x, other, gradient = data["input"], data["other"], data.get("grad_output", np.zeros(desc.output_shape))
    return {
        "output": x @ other,
        "grad_input": summed_to(x.shape, gradient @ other.swapaxes(-1, -2)),
        "grad_other": summed_to(other.shape, x.swapaxes(-1, -2) @ gradient),
    }


def _attention(desc, data):
    batch, channels, length = data["input"].shape
    query = data["input"].reshape(batch, desc.heads, -1, length)
    shared = channels // data["key"].shape[1]
    key, value = (
        data[role].reshape(batch, desc.heads // shared, -1, data[role].shape[2]).repeat(shared, 1)
        for role in ("key", "value")
    )
    scores = desc.scale * np.einsum("nhcq,nhck->nhqk", query, key)
    scores = np.where(data["mask"] != 0, data["mask"], scores) if desc.mask_replaces else scores + data.get("mask", 0)
    if desc.causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)
    if desc.all_masked == "zero":
        weights[(scores == -np.inf).all(3)] = 0
    if desc.nan_to_zero:
        weights[np.isnan(weights)] = 0
    return {"output": np.einsum("nhqk,nhck->nhcq", weights, value).reshape(batch, -1, length)}


_DEFINITIONS = {
    convplan.ProductDescriptor: _product,
    convplan.AttentionDescriptor: _attention,
    convplan.PoolDescriptor: _pool,
    convplan.ResizeDescriptor: _resize,
    convplan.ElementwiseDescriptor: _elementwise,
    convplan.SoftmaxDescriptor: _softmax,
    convplan.NormDescriptor: _norm,
}


@np.errstate(all="ignore")
def expected(desc, data):
    """What fwd, and then the way back, write. Results are not rounded, unless they are integers."""
    given = {role: array.astype("d") for role, array in data.items()}
    for role in given.keys() & {"input", "residual"}:
        given[role] = (given[role] - given.get(f"{role}_zero_point", 0)) * given.get(f"{role}_scale", 1)
    found = _DEFINITIONS[type(desc)](desc, given)
    found["output"] = found["output"] / given.get("output_scale", 1)
    if "int" in desc.output_dtype:
        found["output"] = stored(found["output"], desc.output_dtype, given.get("output_zero_point", 0))
    return found
