// Runs a CUDA grid on one host thread: a block at a time, each of its threads a fiber.
//
// It is as unkind as the hardware may be, so that missing synchronisation changes results. A warp runs until it has to
// wait for the others. Shared memory starts as NaN, and so does the target of a copy until that is waited for.
// wgmma reads its operands both as it is issued and as it is waited for, and only then adds to its sums.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "blocks.h"

#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <map>
#include <vector>

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, STACK = 1 << 18, MOST_SHARED = 256 << 10, MARGIN = 1 << 20;

enum State { READY, AT_WARP, AT_BARRIER, AT_SIGNAL, DONE };

struct Copy {
    void* to;
    const void* from;
    int size;
};

struct RunningProduct {
    GroupProduct instruction;
    std::vector<float> operands;  // as it was issued
};

struct SignalState {
    int arrivals, missing;
    unsigned lap;
    std::deque<std::vector<Copy>> late;  // arrivals that come when these copies are done
};

struct Fiber {
    jmp_buf place;
    State state;
    std::deque<std::vector<Copy>> groups;  // the last is still open
    std::deque<std::vector<RunningProduct>> products;  // likewise
    bool sees_unshared_stores, has_begun_products;
    int barrier_threads;
    Signal* signal;  // that it waits for, to leave this lap
    unsigned lap;
    void (*collective)(Fiber* warp);
    void* result;
    const void *a, *b;
    int a_format, b_format;
};

Fiber fibers[MOST_THREADS];
jmp_buf scheduler;
alignas(128) char arena[MARGIN + MOST_SHARED + MARGIN];
void (*kernel)(const void*);
const void* arguments;
const char* fault;
std::map<Signal*, SignalState> signals;
int started, threads, shared_bytes, thread, block;

void yield(State state) {
    fibers[thread].state = state;
    if (!_setjmp(fibers[thread].place)) _longjmp(scheduler, 1);
}

void resume(int number) {
    thread = number;
    if (!_setjmp(scheduler)) _longjmp(fibers[number].place, 1);
}

void fiber_main() {
    for (;;) {
        yield(DONE);
        kernel(arguments);
    }
}

void start_fiber(int number) {
    static char* stacks[MOST_THREADS];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = stacks[number] = stacks[number] ? stacks[number] : new char[STACK];
    context.uc_stack.ss_size = STACK;
    makecontext(&context, fiber_main, 0);
    thread = number;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// Until it is done, or has to wait for other warps.
void run_warp(Fiber* warp) {
    for (;;) {
        for (int lane = 0; lane < WARP && !fault; ++lane) resume(warp - fibers + lane);
        for (int lane = 0; lane < WARP && !fault; ++lane)
            if (warp[lane].state != warp->state) fault = "the lanes of a warp diverge at a barrier or a collective";
        if (fault || warp->state != AT_WARP) return;
        warp->collective(warp);
    }
}

void land(const std::vector<Copy>& copies) {
    for (const Copy& copy : copies) copy.from ? memcpy(copy.to, copy.from, copy.size) : memset(copy.to, 0, copy.size);
}

void count_arrival(SignalState& signal) {
    if (--signal.missing == 0) signal.missing = signal.arrivals, signal.lap ^= 1;
}

// Copies arrive only now that something waits for them.
bool is_signalled(const Fiber& fiber) {
    SignalState& signal = signals.at(fiber.signal);
    for (; signal.lap == fiber.lap && !signal.late.empty(); signal.late.pop_front())
        land(signal.late.front()), count_arrival(signal);
    return signal.lap != fiber.lap;
}

// A barrier is known by the number of threads that it is for.
void open_barrier_if_full(int wanted) {
    const auto waits = [&](const Fiber& fiber) { return fiber.state == AT_BARRIER && fiber.barrier_threads == wanted; };
    if (std::count_if(fibers, fibers + threads, waits) < wanted) return;
    for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber)
        if (waits(*fiber)) fiber->state = READY;
}

void run_block() {
    memset(shared_memory(), 0xff, shared_bytes);
    signals.clear();
    for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber) {
        fiber->groups.assign(1, {}), fiber->products.assign(1, {});
        fiber->sees_unshared_stores = fiber->has_begun_products = false;
        fiber->state = READY;
    }
    // The warp that goes on is always the first that can or, in every other block, the last. So some get far ahead.
    while (!fault) {
        Fiber* next = nullptr;
        for (int i = 0; i < threads && !next; i += WARP) {
            Fiber* warp = fibers + (block % 2 ? threads - WARP - i : i);
            if (warp->state == READY || (warp->state == AT_SIGNAL && is_signalled(*warp))) next = warp;
        }
        if (!next) break;
        run_warp(next);
        if (next->state == AT_BARRIER) open_barrier_if_full(next->barrier_threads);
    }
    const auto is_done = [](const Fiber& fiber) { return fiber.state == DONE; };
    if (!fault && !std::all_of(fibers, fibers + threads, is_done)) fault = "some warps wait for ever at a barrier or a signal";
}

bool is_shared(const void* address) { return address >= arena && address < arena + sizeof arena; }

double decode(const void* words, int index, int format) {
    float value = 0;
    const uint16_t half = format <= F16 ? static_cast<const uint16_t*>(words)[index] : 0;
    const uint32_t bits = format == TF32 ? static_cast<const uint32_t*>(words)[index] & ~0x1fffu : uint32_t(half) << 16;
    memcpy(&value, &bits, 4);
    if (format == F16) return *reinterpret_cast<const Half*>(&half);
    if (format == S8) return static_cast<const int8_t*>(words)[index];
    return format == U8 ? static_cast<const uint8_t*>(words)[index] : value;
}

void multiply(Fiber* warp) {
    const bool integers = warp->a_format >= S8;
    const int e = integers ? 4 : warp->a_format == TF32 ? 1 : 2;  // elements in a register
    double a[16][32], b[8][32];
    for (int lane = 0; lane < WARP; ++lane)
        for (int j = 0; j < e; ++j) {
            const int g = lane / 4, t = lane % 4;
            for (int r = 0; r < 4; ++r)
                a[g + 8 * (r % 2)][e * (t + 4 * (r / 2)) + j] = decode(warp[lane].a, r * e + j, warp->a_format);
            for (int r = 0; r < 2; ++r) b[g][e * (t + 4 * r) + j] = decode(warp[lane].b, r * e + j, warp->b_format);
        }
    for (int lane = 0; lane < WARP; ++lane)
        for (int i = 0; i < 4; ++i) {
            double sum = 0;
            for (int k = 0; k < 8 * e; ++k) sum += a[lane / 4 + 8 * (i / 2)][k] * b[2 * (lane % 4) + i % 2][k];
            if (integers) static_cast<uint32_t*>(warp[lane].result)[i] += int32_t(sum);
            else static_cast<float*>(warp[lane].result)[i] += sum;
        }
}

template <bool TRANSPOSED> void load(Fiber* warp) {
    for (int lane = 0; lane < WARP; ++lane)
        for (int q = 0; q < 4; ++q)
            for (int j = 0; j < 2; ++j) {
                const int g = lane / 4, pair = 2 * (lane % 4) + j;
                const auto* row = static_cast<const uint16_t*>(warp[8 * q + (TRANSPOSED ? pair : g)].a);
                static_cast<uint16_t*>(warp[lane].result)[2 * q + j] = row[TRANSPOSED ? g : pair];
            }
}

// Appends the 16 terms of one row of A, or one column of B.
void read_terms(const GroupProduct::Operand& operand, int side, Format format, std::vector<float>& terms) {
    const auto field = [&](int first_bit) { return unsigned(operand.descriptor >> first_bit) % (1 << 14) * 16; };
    const unsigned start = field(0), leading = field(16), stride = field(32);
    require(operand.descriptor >> 46 == 1 << 16, "a descriptor without the swizzle of 128 bytes");
    for (int k = 0; k < 16; ++k) {
        unsigned address = start + (operand.across ? side / 64 * leading + k / 8 * stride + k % 8 * 128 + side % 64 * 2
                                                   : side / 8 * stride + side % 8 * 128 + k * 2);
        address ^= address / 128 % 8 * 16;
        require(address - SHARED_START < unsigned(shared_bytes), "wgmma reads outside the block's shared memory");
        terms.push_back(decode(shared_memory() + address - SHARED_START, 0, format));
    }
}

// What this thread's sums need: two rows, then two of every eight columns.
std::vector<float> operands_of(const GroupProduct& product) {
    const int warp = thread / WARP % 4, lane = thread % WARP;
    std::vector<float> terms;
    for (int i = 0; i < 2; ++i) read_terms(product.a, 16 * warp + lane / 4 + 8 * i, product.format, terms);
    for (int j = 0; j < product.columns / 4; ++j) read_terms(product.b, j / 2 * 8 + lane % 4 * 2 + j % 2, product.format, terms);
    return terms;
}

void finish(const RunningProduct& product) {
    const std::vector<float> terms = operands_of(product.instruction);
    require(!memcmp(terms.data(), product.operands.data(), 4 * terms.size()), "an operand changes under wgmma");
    for (int i = 0; i < product.instruction.columns / 2; ++i) {
        const float *row = &terms[16 * (i / 2 % 2)], *column = &terms[16 * (2 + i / 4 * 2 + i % 2)];
        double sum = 0;
        for (int k = 0; k < 16; ++k) sum += double(row[k]) * column[k];
        product.instruction.sums[i] += sum;
    }
}

void meet(void (*collective)(Fiber*), void* result, const void* a, const void* b, int a_format, int b_format) {
    Fiber& own = fibers[thread];
    own.collective = collective, own.result = result, own.a = a, own.b = b;
    own.a_format = a_format, own.b_format = b_format;
    yield(AT_WARP);
}

}  // namespace

int thread_index() { return thread; }
int block_index() { return block; }
int block_threads() { return threads; }
char* shared_memory() { return arena + MARGIN; }

void meet_at_barrier(int threads) {
    fibers[thread].barrier_threads = threads;
    yield(AT_BARRIER);
    fibers[thread].sees_unshared_stores = true;
}

void require(bool condition, const char* what) {
    if (!condition) fault = what, yield(DONE);
}

void check_access(const void* address, int size) {
    require(size <= 16 && reinterpret_cast<uintptr_t>(address) % size == 0, "a misaligned access");
    const bool inside = address >= shared_memory() && static_cast<const char*>(address) + size <= shared_memory() + shared_bytes;
    require(inside || !is_shared(address), "an access outside the block's shared memory");
}

void check_store(const void* address, int size) {
    check_access(address, size);
    for (const auto& [signal, _] : signals)
        require(address >= signal + 1 || static_cast<const char*>(address) + size <= (char*)signal, "a store to a signal");
}

void start_copy(void* to, const void* from, int size, bool valid) {
    require(is_shared(to) && !(valid && is_shared(from)), "cp.async goes from global to shared memory");
    check_store(to, size);
    require(reinterpret_cast<uintptr_t>(from) % size == 0, "a misaligned copy");
    memset(to, 0xff, size);
    fibers[thread].groups.back().push_back({to, valid ? from : nullptr, size});
}

void commit_copies() { fibers[thread].groups.emplace_back(); }

void finish_copies(unsigned pending) {
    for (auto& groups = fibers[thread].groups; groups.size() > pending + 1; groups.pop_front()) land(groups.front());
}

void set_up(Signal* signal, int arrivals) {
    require(is_shared(signal), "a signal lies in shared memory");
    check_store(signal, sizeof(Signal));
    signals[signal] = {arrivals, arrivals, 0, {}};
}

void arrive(Signal* signal) {
    require(signals.count(signal), "an arrival at a signal that is not set up");
    count_arrival(signals[signal]);
}

void arrive_after_copies(Signal* signal) {
    require(signals.count(signal), "an arrival at a signal that is not set up");
    std::vector<Copy>& copies = signals[signal].late.emplace_back();
    for (std::vector<Copy>& group : fibers[thread].groups) {
        copies.insert(copies.end(), group.begin(), group.end());
        group.clear();
    }
}

void await_signal(Signal* signal, unsigned lap) {
    require(signals.count(signal), "a wait for a signal that is not set up");
    fibers[thread].signal = signal, fibers[thread].lap = lap;
    yield(AT_SIGNAL);
    fibers[thread].sees_unshared_stores = true;
}

void warp_agree(unsigned value) {
    const auto compare = [](Fiber* warp) {
        for (int lane = 0; lane < WARP; ++lane)
            if (memcmp(warp[lane].a, warp->a, sizeof value)) fault = "the lanes of a warp differ in a uniform value";
    };
    meet(compare, nullptr, &value, nullptr, 0, 0);
}

void warp_load(unsigned* to, const void* row, bool transposed) {
    require(is_shared(row), "ldmatrix reads shared memory");
    check_access(row, 16);
    meet(transposed ? load<true> : load<false>, to, row, nullptr, 0, 0);
}

void warp_multiply(void* sums, const unsigned* a, const unsigned* b, Format a_format, Format b_format) {
    meet(multiply, sums, a, b, a_format, b_format);
}

void share_with_products() { fibers[thread].sees_unshared_stores = false; }
void begin_products() { fibers[thread].has_begun_products = true; }
void commit_products() { fibers[thread].products.emplace_back(); }

void start_product(const GroupProduct& product) {
    require(threads % (4 * WARP) == 0, "wgmma needs groups of four warps");
    require(!fibers[thread].sees_unshared_stores && fibers[thread].has_begun_products, "wgmma is issued without its fences");
    fibers[thread].products.back().push_back({product, operands_of(product)});
}

void finish_products(unsigned pending) {
    for (auto& groups = fibers[thread].products; groups.size() > pending + 1; groups.pop_front())
        for (const RunningProduct& product : groups.front()) finish(product);
}

// Returns what went wrong, if anything. Blocks run last to first, since a kernel may not count on their order.
extern "C" const char* launch(void (*function)(const void*), int blocks, int size, int shared, void** parameters) {
    kernel = function, arguments = parameters[0], threads = size, shared_bytes = shared;
    if (fault) started = 0;  // those fibers are stuck in a kernel
    fault = nullptr;
    while (started < threads) start_fiber(started++);
    for (block = blocks - 1; block >= 0 && !fault; --block) run_block();
    return fault;
}
