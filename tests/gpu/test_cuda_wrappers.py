"""Each wrapper in ptx.cuh does on a card what its emulation does."""

import ctypes

import numpy as np
import pytest

from convplan.codegen.cuda import nvrtc

# Four warps turn 8 words a lane into 4.
_KERNEL = """#include "gemm.cuh"
struct Arguments {{ const u32* in; u32* out; }};
KERNEL(wrapper, 128, 1) {{
    const int lane = thread_index();
    const u32* in = arguments.in + 8 * lane;
    const u32 a[4] = {{in[0], in[1], in[2], in[3]}};
    const f32 x = same_bits<f32>(in[0]);
    char* const mine = shared_memory() + 16 * lane;
    u32 out[4] = {{}};
    {}
    for (int i = 0; i < 4; ++i) arguments.out[4 * lane + i] = out[i];
}}"""
THREADS, SHARED = 128, 40 << 10
_MMA = "{} sums[4] = {{1, 2, 3, 4}}; {}::run(sums, a, in[4], in[5]); memcpy(out, sums, 16);"
_LOAD = (
    "store(mine, load<Pack<u32, 4>>(in)); barrier(); load_matrices<{}>(out, shared_memory() + 16 * (lane * 5 % 32));"
)
_COPY = "copy_async<{0}>(mine, in, lane % 3); commit_copies(); await_copies<0>(); memcpy(out, mine, {0});"
# The sums are whole numbers, so their order does not matter. Each of them has its own weight in the result.
_WGMMA = """
    using A = Panel<i16, 64, 64, {2}>;
    using B = Panel<i16, {1}, 64, {3}>;
    using Atom = GroupMma<{0}, {1}, A, B>;
    for (int i = lane; i < (A::BYTES + B::BYTES) / 4; i += 128) store(shared_memory() + 4 * i, arguments.in[i % 1021]);
    barrier();
    share_with_products();
    f32 sums[Atom::SUMS] = {{}};
    begin_products();
    const u32 a_start = Atom::start<A, true>(0, 0, lane), b_start = Atom::start<B, false>(A::BYTES, 0, lane);
    Atom::multiply(sums, Atom::fetch<A, true>(0, a_start, 0, 16), Atom::fetch<B, false>(0, b_start, 0, 32));
    commit_products();
    await_products<0>();
    for (int i = 0; i < Atom::SUMS; ++i) pin(sums[i]), out[i % 4] = out[i % 4] * 31 + i32(sums[i]);
"""
# In each of three laps, the first two warps copy what the others then read.
_SIGNALS = """
    const Slots<1, 4096, 64, 2, false> slots;
    for (int lap = 0; lap < 3; ++lap) {
        if (lane < 64) {
            await_signal(slots.free(0), lap % 2 ^ 1);
            copy_async<16>(mine, arguments.in + 256 * lap + 4 * lane, true);
            arrive_after_copies(slots.full(0));
        } else {
            await_signal(slots.full(0), lap % 2);
            out[lap] = load<u32>(mine - 1024);
            barrier_of<64>();
            if (lane % 32 == 0) arrive(slots.free(0));
        }
    }
"""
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
    "pairs": ("float32", "out[0] = to_bfloat16_pair(x * 1.2345f, x); out[1] = to_float16_pair(x * 1.2345f, x);"),
    "wgmma_64": ("bfloat16", _WGMMA.format("wgmma_bf16", 64, "true", "true")),
    "wgmma_128": ("float16", _WGMMA.format("wgmma_f16", 128, "false", "true")),
    "wgmma_256": ("bfloat16", _WGMMA.format("wgmma_bf16", 256, "true", "false")),
    "signals": ("int8", _SIGNALS),
    "same_in_warp": ("int8", "out[0] = same_in_warp(arguments.in[lane / 32]);"),
    "from_half": ("float16", "out[0] = same_bits<u32>(from_half(in[0]));"),
    "raise_to": ("int8", "raise_to(arguments.out, in[0]); barrier(); out[0] = arguments.out[0]; barrier();"),
}


def words(dtype):
    return (
        np.random.default_rng(0)
        .integers(-100, 100, 32 * THREADS // np.dtype(dtype).itemsize)
        .astype(dtype)
        .view("uint32")
    )


def emulated(compiler, source, given):
    out, library = np.zeros(4 * THREADS, "uint32"), ctypes.CDLL(compiler.build(source).decode())
    arguments = ctypes.pointer((ctypes.c_uint64 * 2)(given.ctypes.data, out.ctypes.data))
    assert not compiler.launch(library.wrapper, 1, THREADS, SHARED, ctypes.byref(arguments))
    return out


def test_cuda_wrapper_checks_compile_both_ways(compiler):
    source = _KERNEL.format("".join(f"{{{code} barrier();}}" for _, code in WRAPPERS.values()))
    assert emulated(compiler, source, words("int8")).any()
    assert "cp.async.ca" in nvrtc.compile_source(source, "sm_90a").ptx


@pytest.mark.parametrize("name", WRAPPERS)
def test_cuda_wrapper_matches_its_emulation(card, compiler, name):
    isa = "sm_90a" if name.startswith(("wgmma", "signals")) else card.target.isa
    if not isa.startswith(card.target.isa):
        pytest.skip("needs a Hopper card")
    given, source = words(WRAPPERS[name][0]), _KERNEL.format(WRAPPERS[name][1])
    (function,) = card.load(nvrtc.cubin(source, isa), {"wrapper": SHARED})
    arrays = card.cupy.asarray(given), card.cupy.asarray(np.zeros(4 * THREADS, "uint32"))
    arguments = ctypes.pointer((ctypes.c_uint64 * 2)(*(array.data.ptr for array in arrays)))
    with card.current() as stream:
        card.driver.launchKernel(function, 1, 1, 1, THREADS, 1, 1, SHARED, stream, ctypes.addressof(arguments), 0)
    np.testing.assert_array_equal(arrays[1].get(), emulated(compiler, source, given))
