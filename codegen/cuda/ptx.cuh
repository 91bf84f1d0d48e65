// Everything that only a GPU can do. The tests run the other sources unchanged against an emulation of this file.
#pragma once

#define DEVICE __device__ __forceinline__
#define TABLE __device__ const
// Without the bound of one block, the assembler spills registers to make room for more.
#define KERNEL(name, threads) extern "C" __global__ void __launch_bounds__(threads, 1) name(const Arguments arguments)

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE void barrier() { __syncthreads(); }

DEVICE char* shared_memory() {
    extern __shared__ __align__(128) char memory[];
    return memory;
}

// `T` is as aligned as it is large, so each of these is one instruction.
template <class T> DEVICE T load(const void* from) { return *static_cast<const T*>(from); }
template <class T> DEVICE void store(void* to, const T& value) { *static_cast<T*>(to) = value; }

DEVICE void raise_to(unsigned* slot, unsigned value) {
    if (value > *static_cast<volatile unsigned*>(slot)) atomicMax(slot, value);
}

DEVICE unsigned shared_address(const void* pointer) { return static_cast<unsigned>(__cvta_generic_to_shared(pointer)); }

// Global to shared memory. If not `valid`, nothing is read and zeros arrive.
template <int BYTES> DEVICE void copy_async(void* to, const void* from, bool valid) {
    const int size = valid ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                     "l"(__cvta_generic_to_global(from)), "r"(size) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                     "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"(size) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8x8 matrices of 16-bit elements. Lanes 8q to 8q + 7 point to the rows of matrix q.
template <bool TRANSPOSED> DEVICE void load_matrices(unsigned (&to)[4], const void* row) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

// A warp adds a 16 x depth matrix times a depth x 8 matrix to its sums, where the depth is 32 bytes.
#define MMA(name, Total, holder, shape_and_types)                                                                     \
    struct name {                                                                                                     \
        static DEVICE void run(Total* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {                       \
            asm volatile("mma.sync.aligned." shape_and_types                                                          \
                         " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
                         : holder(sums[0]), holder(sums[1]), holder(sums[2]), holder(sums[3])                         \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                             \
        }                                                                                                             \
    };

MMA(mma_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(mma_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MMA(mma_tf32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
MMA(mma_s8s8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
MMA(mma_s8u8, int, "+r", "m16n8k32.row.col.s32.s8.u8.s32")
MMA(mma_u8s8, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
MMA(mma_u8u8, int, "+r", "m16n8k32.row.col.s32.u8.u8.s32")

DEVICE unsigned to_tf32(float value) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

DEVICE short to_bfloat16(float value) {
    short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE short to_half(float value) {
    short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE float from_half(short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
