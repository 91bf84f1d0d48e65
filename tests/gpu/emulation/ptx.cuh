// Stands in for codegen/cuda/ptx.cuh on the host. The fragment layouts are those of the PTX manual.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "blocks.h"

#define DEVICE inline
#define TABLE static const
#define KERNEL(name, threads, blocks)                                                   \
    static void name##_thread(const Arguments arguments);                               \
    extern "C" void name(const void* arguments) {                                       \
        require(block_threads() <= threads, "more threads than the kernel's bound");    \
        name##_thread(*static_cast<const Arguments*>(arguments));                       \
    }                                                                                   \
    static void name##_thread(const Arguments arguments)

template <class T> T load(const void* from) {
    check_access(from, sizeof(T));
    T value;
    memcpy(&value, from, sizeof(T));
    return value;
}

template <class T> void store(void* to, const T& value) {
    check_store(to, sizeof(T));
    memcpy(to, &value, sizeof(T));
}

inline void barrier() { meet_at_barrier(block_threads()); }
template <int THREADS> void barrier_of() { meet_at_barrier(THREADS); }
inline unsigned same_in_warp(unsigned value) { return warp_agree(value), value; }

inline unsigned shared_address(const void* pointer) { return static_cast<const char*>(pointer) - shared_memory() + SHARED_START; }
inline void raise_to(unsigned* slot, unsigned value) { *slot = value > *slot ? value : *slot; }
template <int BYTES> void copy_async(void* to, const void* from, bool valid) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
    start_copy(to, from, BYTES, valid);
}
template <int PENDING> void await_copies() { finish_copies(PENDING); }
template <bool TRANSPOSED> void load_matrices(unsigned (&to)[4], const void* row) { warp_load(to, row, TRANSPOSED); }

#define MMA(name, Total, a_format, b_format)                                            \
    struct name {                                                                       \
        static void run(Total* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) { \
            const unsigned b[] = {b0, b1};                                              \
            warp_multiply(sums, a, b, a_format, b_format);                              \
        }                                                                               \
    };

MMA(mma_bf16, float, BF16, BF16)
MMA(mma_f16, float, F16, F16)
MMA(mma_tf32, float, TF32, TF32)
MMA(mma_s8s8, int, S8, S8)
MMA(mma_s8u8, int, S8, U8)
MMA(mma_u8s8, int, U8, S8)
MMA(mma_u8u8, int, U8, U8)

#define WGMMA(name, format)                                                                                 \
    struct name {                                                                                           \
        template <int N, bool A_ACROSS, bool B_ACROSS> static void run(float* sums, uint64_t a, uint64_t b) { \
            static_assert(N == 64 || N == 128 || N == 256);                                                 \
            start_product({sums, N, format, {a, A_ACROSS}, {b, B_ACROSS}});                                 \
        }                                                                                                   \
    };

WGMMA(wgmma_bf16, BF16)
WGMMA(wgmma_f16, F16)

template <int PENDING> void await_products() { finish_products(PENDING); }
inline void pin(float&) {}
template <int COUNT> void lower_registers() { static_assert(COUNT % 8 == 0 && COUNT >= 24); }
template <int COUNT> void raise_registers() { static_assert(COUNT % 8 == 0 && COUNT <= 256); }

inline unsigned to_tf32(float value) {  // ties away from zero
    const unsigned bits = load<unsigned>(&value);
    return value != value ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffu;
}

inline short to_bfloat16(float value) {
    const unsigned bits = load<unsigned>(&value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline short to_half(float value) {
    const Half half = value;
    return value != value ? 0x7fff : load<short>(&half);
}

inline unsigned pair_of(uint16_t first, uint16_t second) { return first | unsigned(second) << 16; }
inline unsigned to_bfloat16_pair(float first, float second) { return pair_of(to_bfloat16(first), to_bfloat16(second)); }
inline unsigned to_float16_pair(float first, float second) { return pair_of(to_half(first), to_half(second)); }

inline float from_half(short bits) { return load<Half>(&bits); }
