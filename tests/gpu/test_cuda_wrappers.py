"""Each wrapper in ptx.cuh does on a card what its emulation does."""

import ctypes

import numpy as np
import pytest

from convplan.codegen.cuda import nvrtc
from convplan.codegen.cuda.target import typical_gpu

# One warp turns 8 words a lane into 4.
_KERNEL = """#include "values.cuh"
struct Arguments {{ const u32* in; u32* out; }};
KERNEL(wrapper, 32) {{
    const int lane = thread_index();
    const u32* in = arguments.in + 8 * lane;
    const u32 a[4] = {{in[0], in[1], in[2], in[3]}};
    const f32 x = same_bits<f32>(in[0]);
    char* const mine = shared_memory() + 16 * lane;
    u32 out[4] = {{}};
    {}
    for (int i = 0; i < 4; ++i) arguments.out[4 * lane + i] = out[i];
}}"""
_MMA = "{} sums[4] = {{1, 2, 3, 4}}; {}::run(sums, a, in[4], in[5]); memcpy(out, sums, 16);"
_LOAD = (
    "store(mine, load<Pack<u32, 4>>(in)); barrier(); load_matrices<{}>(out, shared_memory() + 16 * (lane * 5 % 32));"
)
_COPY = "copy_async<{0}>(mine, in, lane % 3); commit_copies(); await_copies<0>(); memcpy(out, mine, {0});"
# name: (the type of the data, the code)
WRAPPERS = {
    "mma_bf16": ("bfloat16", _MMA.format("f32", "mma_bf16")),
    "mma_f16": ("float16", _MMA.format("f32", "mma_f16")),
    "mma_tf32": ("float32", _MMA.format("f32", "mma_tf32")),
    **{f"mma_{a}{b}": ("int8", _MMA.format("i32", f"mma_{a}{b}")) for a in ("s8", "u8") for b in ("s8", "u8")},
    **{f"load_matrices_{flag}": ("int8", _LOAD.format(flag)) for flag in ("false", "true")},
    **{f"copy_async_{size}": ("int8", _COPY.format(size)) for size in (4, 8, 16)},
    "rounding": (
        "float32",
        "const f32 y = x * 1.2345f; out[0] = to_tf32(y); out[1] = to_bfloat16(y); out[2] = to_half(y);",
    ),
    "from_half": ("float16", "out[0] = same_bits<u32>(from_half(in[0]));"),
    "raise_to": ("int8", "raise_to(arguments.out, in[0]); barrier(); out[0] = arguments.out[0]; barrier();"),
}


def words(dtype):
    return np.random.default_rng(0).integers(-100, 100, 1024 // np.dtype(dtype).itemsize).astype(dtype).view("uint32")


def emulated(compiler, source, given):
    out, library = np.zeros(128, "uint32"), ctypes.CDLL(compiler.build(source).decode())
    arguments = ctypes.pointer((ctypes.c_uint64 * 2)(given.ctypes.data, out.ctypes.data))
    assert not compiler.launch(library.wrapper, 1, 32, 512, ctypes.byref(arguments))
    return out


def test_cuda_wrapper_checks_compile_both_ways(compiler):
    source = _KERNEL.format("".join(f"{{{code} barrier();}}" for _, code in WRAPPERS.values()))
    assert emulated(compiler, source, words("int8")).any()
    assert "cp.async.ca" in nvrtc.compile_source(source, typical_gpu("sm_80")).ptx


@pytest.mark.parametrize("name", WRAPPERS)
def test_cuda_wrapper_matches_its_emulation(card, compiler, name):
    given, source = words(WRAPPERS[name][0]), _KERNEL.format(WRAPPERS[name][1])
    (function,) = card.load(nvrtc.cubin(source, card.target), {"wrapper": 512})
    arrays = card.cupy.asarray(given), card.cupy.asarray(np.zeros(128, "uint32"))
    arguments = ctypes.pointer((ctypes.c_uint64 * 2)(*(array.data.ptr for array in arrays)))
    with card.current() as stream:
        card.driver.launchKernel(function, 1, 1, 1, 32, 1, 1, 512, stream, ctypes.addressof(arguments), 0)
    np.testing.assert_array_equal(arrays[1].get(), emulated(compiler, source, given))
