// The types and the arithmetic that generated kernels are written in.
#pragma once
#include "ptx.cuh"

using i1 = bool;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f16 = short;
using f32 = float;
using f64 = double;

// Neighbouring elements.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

template <class To, class From> DEVICE To same_bits(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    memcpy(&result, &value, sizeof(To));
    return result;
}

template <int N, class T> DEVICE Pack<T, N> filled(T value) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = value;
    return pack;
}

// Zeros, if not `valid`. It loads whole words, or the compiler would make that choice for each narrow element in turn.
template <class T> DEVICE T load_if(bool valid, const void* from) {
    if constexpr (sizeof(T) >= 4) {
        Pack<u32, sizeof(T) / 4> words = {};
        if (valid) words = load<decltype(words)>(from);
        return same_bits<T>(words);
    } else {
        return valid ? load<T>(from) : T{};
    }
}

// The N elements of `whole` from `first`.
template <int N, class T, int ALL> DEVICE Pack<T, N> get(const Pack<T, ALL>& whole, int first) {
    Pack<T, N> piece;
#pragma unroll
    for (int i = 0; i < N; ++i) piece.at[i] = whole.at[first + i];
    return piece;
}

template <int N, class T, int ALL> DEVICE void put(Pack<T, ALL>& whole, int first, const Pack<T, N>& piece) {
#pragma unroll
    for (int i = 0; i < N; ++i) whole.at[first + i] = piece.at[i];
}

DEVICE f32 multiply_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f64 multiply_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }
DEVICE i32 multiply_add(i32 a, i32 b, i32 c) { return u32(a) * u32(b) + u32(c); }

// A block has SLICES slices of POINTS threads, each with a Pack in `value`. Combines the slices' values in a tree, and
// leaves the results with the threads of slice 0.
template <int SLICES, int POINTS, class Value, class Combine> DEVICE void across_slices(Value& value, Combine combine) {
    Value* values = reinterpret_cast<Value*>(shared_memory());
    const int thread = thread_index();
    barrier();
#pragma unroll 1
    for (int half = SLICES / 2 * POINTS; half >= POINTS; half /= 2) {
        if (thread >= half && thread < 2 * half) values[thread] = value;
        barrier();
        if (thread < half) {
#pragma unroll
            for (int i = 0; i < int(sizeof(Value) / sizeof(value.at[0])); ++i)
                value.at[i] = combine(value.at[i], values[thread + half].at[i]);
        }
    }
}
