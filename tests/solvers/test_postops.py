import functools
import re

import numpy as np
import pytest
from lanewise import NEON, SSE2, TARGETS, assert_identical, lanewise, lanewise_ir, random_bits, with_neighbours

from convplan.codegen.cpu.jit import assembly
from convplan.codegen.maths.postops import POST_OPS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN and overflow
on_each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
in_each_precision = pytest.mark.parametrize("dtype", ["float32", "float64"])

PI = 4 * np.arctan(np.longdouble(1))
NUMBERS = {"clamp": (-1.5, 6.0), "hardtanh": (-1.5, 6.0), "leaky_relu": (0.1,), "elu": (1.5,)}
NUMBERS |= dict.fromkeys(("plus", "times", "divided_by"), (3.0,))
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normal_probability(x):
    """In the precision of x, which NumPy has no function for: a series near zero, a continued fraction beyond."""
    distance, series, fraction = abs(x), 0, abs(x)
    for k in range(400, 0, -1):
        fraction = distance + k / fraction
    for k in range(30, 0, -1):
        series = (series + 1) * x * x / (2 * k + 1)
    # Squaring in two parts keeps the exponent exact.
    leading = np.minimum(distance, 64).astype(np.float32).astype(x.dtype)
    density = np.exp(-(leading**2) / 2) * np.exp((leading - distance) * (leading + distance) / 2) / np.sqrt(2 * PI)
    tail = np.where(distance < 1.5, 0.5 - density * distance * (series + 1), density / fraction)
    return np.where(x < 0, tail, 1 - tail)


def erf(x):
    near, series = np.clip(x, -1, 1), 0
    for k in range(30, 0, -1):
        series = (series + 1) * 2 * near * near / (2 * k + 1)
    far = np.copysign(1 - 2 * normal_probability(-np.minimum(abs(x), 10) * np.sqrt(x.dtype.type(2))), x)
    return np.where(abs(x) < 1, 2 / np.sqrt(PI) * near * np.exp(-near * near) * (series + 1), far)


def gelu_tanh_argument(x):
    return np.sqrt(8 / PI) * (x + 44715 * x**3 / 1_000_000)


# Name: the definition, and the largest error in ulp.
APPROXIMATE = {
    "exp": (np.exp, 1.5),
    "log": (np.log, 1.5),
    "sin": (np.sin, 2.5),
    "cos": (np.cos, 2.5),
    "tanh": (np.tanh, 3),
    "sigmoid": (sigmoid, 3),
    "elu": (lambda x: np.where(x < 0, 1.5 * np.expm1(x), x), 2.5),
    "erf": (erf, 3),
    "softplus": (lambda x: np.logaddexp(x, 0), 3),
    "silu": (lambda x: x * sigmoid(x), 4),
    "gelu": (lambda x: x * normal_probability(x), 4.5),
    "gelu_tanh": (lambda x: x * sigmoid(gelu_tanh_argument(x)), 4),
    "hardsigmoid": (lambda x: np.clip(x + 3, 0, 6) / 6, 2),
    "hardswish": (lambda x: x * np.clip(x + 3, 0, 6) / 6, 3),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1.5),
}
EXACT = {
    "relu": lambda x: np.maximum(x, 0),
    "clamp": lambda x: np.clip(x, -1.5, 6.0),
    "hardtanh": lambda x: np.clip(x, -1.5, 6.0),
    "leaky_relu": lambda x: np.where(x < 0, x * 0.1, x),
    "abs": np.abs,
    "round": np.rint,
    "neg": np.negative,
    "square": np.square,
    "sqrt": np.sqrt,
    "plus": lambda x: x + 3,
    "times": lambda x: x * 3,
    "divided_by": lambda x: x / 3,
    "keep": lambda x: x,
}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "max": np.maximum, "min": np.minimum}
BINARY["prelu"] = lambda x, slope: np.where(x < 0, x * slope, x)
BINARY |= {"plus_kept": np.add, "times_kept": np.multiply}
BINARY |= {
    "equal_to": lambda x, y: (x == y).astype(x.dtype),
    "less_than": lambda x, y: (x < y).astype(x.dtype),
    "greater_than": lambda x, y: (x > y).astype(x.dtype),
    "selects": lambda x, y: np.where(x != 0, y, -0.0),
}


def emitter(name):
    return lambda *values: POST_OPS[name].apply(*values, *NUMBERS.get(name, ()))


def code_of(name, dtype, target):
    return assembly(lanewise_ir(emitter(name), [dtype] * (1 + (name in BINARY)), 4), target)


@functools.cache
def inputs(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    extremes = np.array([limits.max, limits.smallest_normal, limits.smallest_subnormal], dtype)
    quadrants = np.concatenate([np.arange(1, 3000), random.integers(1, 1 << 20, 1000)]) * (PI / 2)
    edges = np.concatenate([extremes, np.log(extremes), quadrants, [1, 3, np.sqrt(2), 2**12, 2**20]]).astype(dtype)
    spread = [random.uniform(-reach, reach, 5000) for reach in (0.01, 1, 4, 16, 40, 120, 800)]
    return np.concatenate([SPECIAL, with_neighbours(edges), *spread, random_bits(dtype, 10_000)], dtype=dtype)


@functools.cache
def reference(name, dtype):
    return APPROXIMATE[name][0](inputs(dtype).astype(np.longdouble))


def ulp_errors(actual, exact):
    limits = np.finfo(actual.dtype)
    exponent = np.frexp(np.maximum(abs(exact), limits.smallest_normal))[1]
    return np.ldexp(abs(actual - exact), limits.nmant + 1 - exponent)


def test_every_post_op_is_tested():
    assert set(POST_OPS) == {*APPROXIMATE, *EXACT, *BINARY, "gelu_coarse"}
    for name, post_op in POST_OPS.items():
        assert (post_op.uses_residual or post_op.uses_kept) == (name in BINARY)
        assert len(post_op.parameters) == len(NUMBERS.get(name, ()))


@on_each_target
@in_each_precision
@pytest.mark.parametrize("name", APPROXIMATE)
def test_error_bounds_and_special_values(name, dtype, target):
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype).nmant:
        pytest.skip("this platform has no wider float to compare with")
    x, exact, bound = inputs(dtype), reference(name, dtype), APPROXIMATE[name][1]
    actual, rounded = lanewise(emitter(name), target, x), exact.astype(dtype)
    special = ~np.isfinite(rounded) | ~np.isfinite(x) | (exact == 0)
    assert_identical(actual[special], rounded[special], x[special])
    if name == "gelu_tanh":
        bound = bound + 3 * np.maximum(-gelu_tanh_argument(x[~special].astype(np.longdouble)), 0)
    x, errors = x[~special], ulp_errors(actual[~special], exact[~special])
    worst = np.argmax(errors / bound)
    assert (errors <= bound).all(), f"{errors[worst]} ulp at {x[worst]!r}"


@on_each_target
@in_each_precision
def test_the_coarse_gelu_is_within_a_few_ulp_of_its_argument(dtype, target):
    x, exact = inputs(dtype), reference("gelu", dtype)
    actual, finite = lanewise(emitter("gelu_coarse"), target, x), np.isfinite(x)
    assert_identical(actual[~finite], exact[~finite].astype(dtype), x[~finite])
    assert (abs(actual - exact) <= (3 if dtype == "float32" else 4.5) * np.spacing(abs(x) / 2) * 2)[finite].all()
    if dtype == "float32":
        assert not actual[finite & (x <= -5.5)].any()


@on_each_target
@in_each_precision
@pytest.mark.parametrize("name", EXACT)
def test_exact_operations(name, dtype, target):
    x = inputs(dtype)
    actual, expected = lanewise(emitter(name), target, x), EXACT[name](x)
    if name == "relu":  # NumPy leaves open which of two zeros is the larger
        actual, expected = actual + 0, expected + 0
    assert_identical(actual, expected, x)


@on_each_target
@in_each_precision
@pytest.mark.parametrize("name", BINARY)
def test_operations_with_a_residual(name, dtype, target):
    values = np.concatenate([SPECIAL, random_bits(dtype, 50)], dtype=dtype)
    x, residual = (grid.ravel() for grid in np.meshgrid(values, values))
    actual, expected = lanewise(emitter(name), target, x, residual), BINARY[name](x, residual)
    if name in ("max", "min"):
        actual, expected = actual + 0, expected + 0
    assert_identical(actual, expected, x)


@on_each_target
@in_each_precision
@pytest.mark.parametrize("name", ["gelu", "gelu_coarse", "gelu_tanh", "silu", "hardswish"])
def test_gates_pass_large_values_unchanged(name, dtype, target):
    x = np.geomspace(41, 1e38, 100).astype(dtype)
    assert_identical(lanewise(emitter(name), target, x), x, x)


@pytest.mark.parametrize("target", [SSE2, NEON], ids=["sse2", "neon"])
@in_each_precision
def test_only_sin_and_cos_call_the_library(dtype, target):
    for name in POST_OPS:
        called = set(re.findall(r"^\s+(?:callq?|bl)\s+(\w+)", code_of(name, dtype, target), re.MULTILINE))
        assert called <= {"sin", "sinf", "cos", "cosf"}, name


def test_relu_is_one_maximum_on_x86():
    code = code_of("relu", "float32", SSE2)
    assert code.count("maxps") == 1 and "cmpltps" not in code
