// What emulated kernels call in blocks.cpp.
#pragma once
#include <stdint.h>

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

enum Format { BF16, F16, TF32, S8, U8 };

constexpr unsigned SHARED_START = 1024;  // the address of a block's first byte, as on a card

// One wgmma instruction.
struct GroupProduct {
    float* sums;
    int columns;
    Format format;
    struct Operand {
        uint64_t descriptor;
        bool across;
    } a, b;
};

int thread_index();
int block_index();
int block_threads();
char* shared_memory();
void meet_at_barrier(int threads);
void warp_agree(unsigned value);
void require(bool condition, const char* fault);
void check_access(const void* address, int size);
void check_store(const void* address, int size);
void start_copy(void* to, const void* from, int size, bool valid);
void commit_copies();
void finish_copies(unsigned pending);
void warp_load(unsigned* to, const void* row, bool transposed);
void warp_multiply(void* sums, const unsigned* a, const unsigned* b, Format a_format, Format b_format);
void share_with_products();
void begin_products();
void start_product(const GroupProduct& product);
void commit_products();
void finish_products(unsigned pending);

using Signal = unsigned long long;
void set_up(Signal* signal, int arrivals);
void arrive(Signal* signal);
void arrive_after_copies(Signal* signal);
void await_signal(Signal* signal, unsigned lap);
