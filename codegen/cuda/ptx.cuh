// Everything that only a GPU can do. The tests run the other sources unchanged against an emulation of this file.
#pragma once

#define DEVICE __device__ __forceinline__
#define TABLE __device__ const
// The assembler keeps to the registers with which `blocks` fit a multiprocessor. Given no number, it spills to fit more.
#define KERNEL(name, threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const Arguments arguments)

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE void barrier() { __syncthreads(); }
// A barrier for which only THREADS of the block's threads come.
template <int THREADS> DEVICE void barrier_of() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }
// Shows the compiler that all lanes have this value, so that it may keep it in a uniform register.
DEVICE unsigned same_in_warp(unsigned value) { return __shfl_sync(~0u, value, 0); }

DEVICE char* shared_memory() {
    extern __shared__ __align__(1024) char memory[];  // the period of the swizzle that wgmma reads
    return memory;
}

// `T` is as aligned as it is large, so each of these is one instruction.
template <class T> DEVICE T load(const void* from) { return *static_cast<const T*>(from); }
template <class T> DEVICE void store(void* to, const T& value) { *static_cast<T*>(to) = value; }

DEVICE void raise_to(unsigned* slot, unsigned value) {
    if (value > *static_cast<volatile unsigned*>(slot)) atomicMax(slot, value);
}

DEVICE unsigned shared_address(const void* pointer) { return static_cast<unsigned>(__cvta_generic_to_shared(pointer)); }

// Global to shared memory. If not `valid`, zeros arrive and nothing is read, so `from` may point anywhere.
// L2 fetches the whole line, whose rest the next step usually wants.
template <int BYTES> DEVICE void copy_async(void* to, const void* from, bool valid) {
    const int size = valid ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                     "l"(__cvta_generic_to_global(from)), "r"(size) : "memory");
    else
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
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

// Hopper: a group of four warps adds a 64 x 16 matrix times a 16 x N matrix to its sums, asynchronously. `a` and `b`
// describe where the matrices lie in shared memory. An operand is ACROSS if its lines run across the sum, not along it.
#define NUMBERS_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
    "%24, %25, %26, %27, %28, %29, %30, %31"
#define NUMBERS_64 NUMBERS_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
    "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NUMBERS_128 NUMBERS_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, " \
    "%85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, " \
    "%105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, " \
    "%123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define WGMMA_OF(shape, type, count, descriptors, flags)                                                              \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type " {" NUMBERS_##count "}, " descriptors   \
                 ", 1, 1, 1, " flags ";"                                                                              \
                 : SUMS_##count(0) : "l"(a), "l"(b), "n"(int(A_ACROSS)), "n"(int(B_ACROSS)))
#define WGMMA(name, type)                                                                                             \
    struct name {                                                                                                     \
        template <int N, bool A_ACROSS, bool B_ACROSS>                                                                \
        static DEVICE void run(float* sums, unsigned long long a, unsigned long long b) {                             \
            if constexpr (N == 64) WGMMA_OF("m64n64k16", type, 32, "%32, %33", "%34, %35");                           \
            if constexpr (N == 128) WGMMA_OF("m64n128k16", type, 64, "%64, %65", "%66, %67");                         \
            if constexpr (N == 256) WGMMA_OF("m64n256k16", type, 128, "%128, %129", "%130, %131");                    \
        }                                                                                                             \
    };

WGMMA(wgmma_bf16, "bf16")
WGMMA(wgmma_f16, "f16")

// wgmma sees what threads have put in shared memory only if this comes between the two.
DEVICE void share_with_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// The compiler does not know that wgmma is asynchronous. This keeps it from moving work on a sum across a fence or a wait.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// Hopper: a barrier in shared memory, at which some threads arrive and others wait. A lap ends with every `arrivals`.
using Signal = unsigned long long;
DEVICE void set_up(Signal* signal, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(signal)), "r"(arrivals) : "memory");
}
DEVICE void arrive(Signal* signal) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(signal)) : "memory");
}
// Goes on at once. The arrival comes when all the copies that this thread has started are done.
DEVICE void arrive_after_copies(Signal* signal) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(signal)) : "memory");
}
// Waits while the signal's current lap is even, for a `lap` of 0, or odd, for 1.
DEVICE void await_signal(Signal* signal, unsigned lap) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(shared_address(signal)), "r"(lap) : "memory");
}

// Hopper: a group of four warps changes how many registers its threads have. It waits until its block has them to spare.
template <int COUNT> DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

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

// Two at once, with `first` in the low half.
DEVICE unsigned to_bfloat16_pair(float first, float second) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    return bits;
}

DEVICE unsigned to_float16_pair(float first, float second) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    return bits;
}

DEVICE float from_half(short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
