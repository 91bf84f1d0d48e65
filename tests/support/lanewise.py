"""Compiles a lane-wise function of `Number`s and runs it over NumPy arrays."""

import ctypes

import numpy as np

from convplan.codegen.cpu.builder import LlvmModule
from convplan.codegen.cpu.jit import Library
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.targets.cpu import CpuTarget, host_target
from convplan.layouts.elements import element

# The host at its best, and without fused multiply-add, rounding or half-precision instructions on x86.
TARGETS = {"host": host_target(), "generic": host_target("generic")}
# For reading assembly only, whatever the host is.
SSE2 = CpuTarget("generic", "x86_64-unknown-linux-gnu", frozenset(), 16, 16)
NEON = CpuTarget("neon", "aarch64-unknown-linux-gnu", frozenset({"neon"}), 16, 32)


def lanewise_ir(function, dtypes, lanes):
    """IR for `lanewise(vectors, result, *operands)`, with operands of `dtypes`."""
    module = LlvmModule()
    fn = module.function("lanewise", "i64", *["ptr"] * (1 + len(dtypes)))
    vectors, result, *pointers = fn.arguments
    kinds = [storage_kind(element(dtype)) for dtype in dtypes]
    with fn.loop(vectors) as loop:
        first = loop.index * lanes
        value = function(*(p.at(first, kind).load(kind, lanes) for p, kind in zip(pointers, kinds, strict=True)))
        result.at(first, value.kind).store(value)
    return str(module)


def lanewise(function, target, *arrays, dtype=None):
    """`function` of one-dimensional `arrays`, as an array of `dtype` (by default the first array's)."""
    lanes, size = target.vector_bytes // 4, len(arrays[0])
    vectors = -(-size // lanes)
    operands = [np.resize(array, vectors * lanes) for array in arrays]
    result = np.empty(vectors * lanes, dtype or arrays[0].dtype)
    library = Library(lanewise_ir(function, [array.dtype for array in arrays], lanes), target, ["lanewise"])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(arrays)))
    signature(library.addresses["lanewise"])(vectors, *(array.ctypes.data for array in (result, *operands)))
    return result[:size]


def random_bits(dtype, count):
    """Values of every magnitude, NaN included."""
    return np.frombuffer(np.random.default_rng(0).bytes(count * np.dtype(dtype).itemsize), dtype)


def with_neighbours(values):
    """`values`, the floats on either side of each, and the negatives of all these."""
    values = np.concatenate([values, np.nextafter(values, -np.inf), np.nextafter(values, np.inf)])
    return np.concatenate([values, -values])


def assert_identical(actual, expected, inputs):
    """The same bits, except that any NaN is as good as another."""
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    wrong = (actual.view(bits) != expected.view(bits)) & ~(np.isnan(actual) & np.isnan(expected))
    assert not wrong.any(), f"{inputs[wrong][:5]} gave {actual[wrong][:5]}, not {expected[wrong][:5]}"
