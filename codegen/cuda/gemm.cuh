// A block of threads multiplies two matrices whose panels stream through shared memory.
#pragma once
#include "atoms.cuh"

// The slots of shared memory that COPIERS threads fill in turn, and WARPS empty. Each has one signal that says that it is
// full, and one that it is free. Those lie from byte SIGNALS. STORES says that copiers make plain stores too.
template <int STAGES, int SIGNALS, int COPIERS, int WARPS, bool STORES_> struct Slots {
    static constexpr int COUNT = STAGES;
    static constexpr bool STORES = STORES_;

    static DEVICE Signal* full(u32 slot) { return reinterpret_cast<Signal*>(shared_memory() + SIGNALS) + slot; }
    static DEVICE Signal* free(u32 slot) { return full(STAGES + slot); }

    DEVICE Slots() {
        if (thread_index() == 0) {
            for (int slot = 0; slot < STAGES; ++slot) set_up(full(slot), COPIERS * (1 + STORES)), set_up(free(slot), WARPS);
            set_up(free(STAGES), WARPS);  // for the step before the first, which then is no special case
        }
        barrier();
    }
};

// The sums of one block, in its warps' registers.
//
// Zero points would not fit the operands' types, so they are taken out afterwards:
//     sum (a - za)(b - zb) = sum ab - za sum b - zb sum a + terms za zb
template <class Atom, class A, class B, int WARP_ROWS, int WARP_COLUMNS, bool A_ZERO, bool B_ZERO> struct Product {
    using Total = typename Atom::Total;
    static constexpr int DOWN = A::SIDE / WARP_ROWS / Atom::ROWS, ACROSS = B::SIDE / WARP_COLUMNS / Atom::COLUMNS;
    static constexpr int THREADS = WARP_ROWS * WARP_COLUMNS * Atom::THREADS, STEP_BYTES = A::BYTES + B::BYTES;
    Total sums[DOWN][ACROSS][Atom::SUMS] = {}, a_sums[DOWN][Atom::SUMS] = {}, b_sums[ACROSS][Atom::SUMS] = {};
    const int team = same_in_warp(u32(thread_index()) / Atom::THREADS);
    const u32 a_start = Atom::template start<A, true>(0, first_row(), lane());
    const u32 b_start = Atom::template start<B, false>(A::BYTES, first_column(), lane());

    static DEVICE int lane() { return u32(thread_index()) % Atom::THREADS; }
    DEVICE int first_row() const { return u32(team) / WARP_COLUMNS % WARP_ROWS * DOWN * Atom::ROWS; }
    DEVICE int first_column() const { return u32(team) % WARP_COLUMNS * ACROSS * Atom::COLUMNS; }

    // Every thread both copies and multiplies. `fill(step, a, b)` starts the copies of one step's panels.
    template <int STAGES, class Step, class Fill> DEVICE void run(Step steps, Fill fill) {
        constexpr int AHEAD = STAGES - 1;
        const auto start = [&](Step step, int panels) {
            if (step < steps) fill(step, shared_memory() + panels, shared_memory() + panels + A::BYTES);
            commit_copies();
        };
#pragma unroll 1
        for (int slot = 0; slot < AHEAD; ++slot) start(slot, slot * STEP_BYTES);
        await_copies<AHEAD - 1>();
        barrier();
        int panels = 0, spare = AHEAD * STEP_BYTES;
        // Fragments are read one slice early, even across the barrier, so that there is always something to multiply.
        Fragments next = fetch(panels, 0);
#pragma unroll 1
        for (Step step = 0; step < steps; ++step) {
            start(step + AHEAD, spare);
#pragma unroll
            for (int end = Atom::DEPTH; end <= A::DEPTH; end += Atom::DEPTH) {
                if (end == A::DEPTH) {
                    await_copies<AHEAD - 1>();
                    barrier();  // the next step's panels have arrived, and this step's are free
                    spare = panels;
                    panels = panels == AHEAD * STEP_BYTES ? 0 : panels + STEP_BYTES;
                }
                const Fragments now = next;
                next = fetch(panels, end % A::DEPTH);
                add(now);
            }
        }
        barrier();  // the results will overwrite the panels
    }

    // With wgmma, a last group of warps only copies, so that the others' loop has no addresses to work out.
    DEVICE bool is_copier() const { return team == WARP_ROWS * WARP_COLUMNS; }

    template <class Slots, class Step, class Fill> DEVICE void copy_all(Slots, Step steps, Fill fill) {
        u32 slot = 0, lap_before = 1;  // which at first counts as done
#pragma unroll 1
        for (Step step = 0; step < steps; ++step) {
            await_signal(Slots::free(slot), lap_before);
            char* const panels = shared_memory() + slot * STEP_BYTES;
            fill(step, panels, panels + A::BYTES);
            arrive_after_copies(Slots::full(slot));
            if constexpr (Slots::STORES) arrive(Slots::full(slot));
            if (++slot == Slots::COUNT) slot = 0, lap_before ^= 1;
        }
        commit_copies();
        await_copies<0>();
    }

    template <class Slots, class Step> DEVICE void add_all(Slots, Step steps) {
        // The assembler would make each wgmma wait for the last, if a path without any led to the final wait.
        if (steps > 0) {
            u32 lap = 0;
            Signal* free_before = Slots::free(Slots::COUNT);
#pragma unroll 1
            do {
                const int filled = steps < Slots::COUNT ? steps : Slots::COUNT;
#pragma unroll 1
                for (int slot = 0; slot < filled; ++slot) {
                    await_signal(Slots::full(slot), lap);
                    start_products(slot * STEP_BYTES);
                    await_products<1>();  // those of the step before, so the tensor cores are never without work
                    if (lane() % 32 == 0) arrive(free_before);
                    free_before = Slots::free(slot);
                }
                steps -= filled, lap ^= 1;
            } while (steps > 0);
            await_products<0>();
            pin_sums();
        }
        barrier_of<THREADS>();  // the results will overwrite the panels
    }

    DEVICE void start_products(int panels) {
        share_with_products();
        pin_sums();
        begin_products();
#pragma unroll
        for (int depth = 0; depth < A::DEPTH; depth += Atom::DEPTH) add(fetch(panels, depth));
        commit_products();
    }

    DEVICE void pin_sums() {
#pragma unroll
        for (int i = 0; i < DOWN * ACROSS * Atom::SUMS; ++i)
            pin(sums[i / Atom::SUMS / ACROSS][i / Atom::SUMS % ACROSS][i % Atom::SUMS]);
    }

    // What a team needs of one slice: as many terms as the atom takes.
    struct Fragments {
        typename Atom::Fragment a[DOWN], b[ACROSS];
    };

    DEVICE Fragments fetch(int panels, int depth) const {
        Fragments slice;
#pragma unroll
        for (int n = 0; n < ACROSS; ++n)
            slice.b[n] = Atom::template fetch<B, false>(panels, b_start, n * Atom::COLUMNS, depth);
#pragma unroll
        for (int m = 0; m < DOWN; ++m) slice.a[m] = Atom::template fetch<A, true>(panels, a_start, m * Atom::ROWS, depth);
        return slice;
    }

    DEVICE void add(const Fragments& slice) {
        if constexpr (A_ZERO) {
#pragma unroll
            for (int n = 0; n < ACROSS; ++n) Atom::multiply(b_sums[n], Atom::ones(), slice.b[n]);
        }
#pragma unroll
        for (int m = 0; m < DOWN; ++m) {
            if constexpr (B_ZERO) Atom::multiply(a_sums[m], slice.a[m], Atom::ones());
#pragma unroll
            for (int n = 0; n < ACROSS; ++n) Atom::multiply(sums[m][n], slice.a[m], slice.b[n]);
        }
    }

    // Puts the results in shared memory, from where any thread can finish any of them. `rounded` takes two at a time.
    template <class Result, int ROW_STRIDE, int COLUMN_STRIDE, class ZeroOfB, class Round>
    DEVICE void publish(u32 terms, u32 a_zero, ZeroOfB b_zero, Round rounded) {
#pragma unroll
        for (int n = 0; n < ACROSS; ++n)
#pragma unroll
            for (int m = 0; m < DOWN; ++m)
#pragma unroll
                for (int i = 0; i < Atom::SUMS; i += 2) {
                    const int row = first_row() + m * Atom::ROWS + Atom::row(lane(), i);
                    const int column = first_column() + n * Atom::COLUMNS + Atom::column(lane(), i);
                    const auto sum = [&](int j) -> Total {
                        if constexpr (!A_ZERO && !B_ZERO) return sums[m][n][i + j];
                        const u32 less_a_zero = u32(sums[m][n][i + j]) - a_zero * b_sums[n][i + j];
                        return less_a_zero - b_zero(column + j) * (a_sums[m][i + j] - terms * a_zero);
                    };
                    const auto pair = same_bits<Pack<Result, 2>>(rounded(sum(0), sum(1)));
                    Result* to = reinterpret_cast<Result*>(shared_memory()) + row * ROW_STRIDE + column * COLUMN_STRIDE;
                    if constexpr (COLUMN_STRIDE == 1) store(to, pair);
                    else store(to, pair.at[0]), store(to + COLUMN_STRIDE, pair.at[1]);
                }
        barrier_of<THREADS>();  // every result is there
    }
};
