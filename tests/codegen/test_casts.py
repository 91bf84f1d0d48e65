import functools
import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from lanewise import NEON, SSE2, TARGETS, assert_identical, lanewise, lanewise_ir, random_bits, with_neighbours

from convplan.codegen.cpu.jit import assembly
from convplan.codegen.maths.casts import cast, rint, storage_kind
from convplan.layouts.elements import ELEMENTS, FLOAT8_E4M3FN, FLOAT32

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN and overflow

NARROW_FLOATS = [e for e in ELEMENTS.values() if e.is_float and e.size < 4]
SETTINGS = [
    pytest.param(target, hardware_half, id=f"{name}-{'hardware' if hardware_half else 'software'}")
    for name, target in TARGETS.items()
    for hardware_half in sorted({False, target.converts_half})
]


def every_value(element):
    return np.arange(1 << 8 * element.size).astype(f"u{element.size}").view(element.dtype)


def ties(element):
    """The points halfway between a narrow float's non-negative values, with the one at which it overflows."""
    values = every_value(element).astype(np.float64)
    values = np.unique(abs(values[np.isfinite(values)]))
    values = np.append(values, 2 * values[-1] - values[-2])
    return (values[:-1] + values[1:]) / 2


@functools.cache
def inputs(source):
    if source.size < 4:
        return every_value(source)
    powers = 2.0 ** np.arange(34)
    edges = np.concatenate([*map(ties, NARROW_FLOATS), np.arange(0, 300, 0.5), powers, powers - 0.5, powers - 1.5])
    if source.is_float:
        edges = with_neighbours(np.append(edges, [np.inf, np.nan]).astype(source.dtype))
    else:
        edges = np.unique(edges[edges <= 2**31].astype(np.int64))
        edges = np.concatenate([sign * edges + step for sign in (1, -1) for step in (-1, 0, 1)]).astype(source.dtype)
    return np.concatenate([edges, random_bits(source.dtype, 20_000)])


def reference(values, destination):
    exact = values.astype(np.float64)
    if not destination.is_float:
        limits = np.iinfo(destination.dtype)
        return np.clip(np.rint(np.nan_to_num(exact)), limits.min, limits.max).astype(destination.dtype)
    if destination == FLOAT8_E4M3FN:
        exact = np.clip(exact, -448, 448)
    if destination in NARROW_FLOATS and values.dtype in (np.float64, np.int32):
        # Rounded here, so that the test does not rely on ml_dtypes avoiding a second rounding through float32.
        limits = ml_dtypes.finfo(destination.dtype)
        step = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, limits.minexp) - limits.nmant)
        exact = np.rint(exact / step) * step
    return exact.astype(destination.dtype)


@pytest.mark.parametrize(("target", "hardware_half"), SETTINGS)
@pytest.mark.parametrize("source", ELEMENTS.values(), ids=ELEMENTS)
def test_every_pair_matches_numpy(source, target, hardware_half):
    values = inputs(source)
    for destination in ELEMENTS.values():
        convert = functools.partial(cast, source=source, destination=destination, hardware_half=hardware_half)
        actual = lanewise(convert, target, values, dtype=destination.dtype)
        assert_identical(actual, reference(values, destination), values)


@pytest.mark.parametrize("target", [SSE2, NEON], ids=["sse2", "neon"])
def test_no_cast_calls_a_helper(target):
    for source, destination in itertools.permutations(ELEMENTS.values(), 2):
        convert = functools.partial(cast, source=source, destination=destination, hardware_half=target.converts_half)
        code = assembly(lanewise_ir(convert, [source.dtype], 4), target)
        assert not re.search(r"^\s+(callq?|bl)\s", code, re.MULTILINE), (source.name, destination.name)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rint(dtype, target):
    powers = 2.0 ** np.arange(55)
    large = with_neighbours(np.concatenate([powers, powers + 0.5, powers + 1.5]).astype(dtype))
    values = np.concatenate([inputs(ELEMENTS[dtype]), large])
    assert_identical(lanewise(rint, target, values), np.rint(values), values)


def test_storage_kinds():
    kinds = {name: storage_kind(ELEMENTS[name]) for name in ("float64", "float32", "float16", "int32", "uint8")}
    assert kinds == {"float64": "f64", "float32": "f32", "float16": "i16", "int32": "i32", "uint8": "i8"}


def test_equal_types_emit_nothing():
    value = object()
    assert cast(value, FLOAT32, FLOAT32, False) is value
