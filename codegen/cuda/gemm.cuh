// A block of threads multiplies two matrices whose panels stream through shared memory.
#pragma once
#include "values.cuh"

// SIDE rows of the first matrix, or columns of the second, over DEPTH terms of the sum. Sizes are powers of two.
template <class T, int SIDE_, int DEPTH_, bool DEPTH_INNER_> struct Panel {
    using Value = T;
    static constexpr bool DEPTH_INNER = DEPTH_INNER_;
    static constexpr int SIDE = SIDE_, DEPTH = DEPTH_, BYTES = SIDE * DEPTH * sizeof(T);
    static constexpr int PITCH = (DEPTH_INNER ? DEPTH : SIDE) * sizeof(T);

    // The byte at which an element lies. The 16-byte chunks of every 128 bytes are swizzled, so that reading the same
    // chunk of eight lines causes no bank conflict.
    static DEVICE u32 place(u32 element) {
        const u32 byte = element * sizeof(T);
        return byte ^ (byte / (PITCH > 128 ? PITCH : 128) % 8 * 16);
    }
    static DEVICE u32 place(int side, int depth) { return place(DEPTH_INNER ? side * DEPTH + depth : depth * SIDE + side); }

    // place(p + q) from place(p) and place(q), if p and q share no bits. Most of `constant` becomes an immediate offset.
    static DEVICE u32 joined(u32 own, u32 constant) { return (own ^ (constant & 127)) + (constant & ~127u); }
};

// An atom says how a warp multiplies ROWS x DEPTH by DEPTH x COLUMNS: where a lane starts in a panel (`start`), what it
// reads from there (`fetch`), and which of the results its SUMS are (`row`, `column`). P is a Panel, and FIRST says that
// it is the first operand's.

// Each lane multiplies small squares of 16-byte sides on the ordinary arithmetic units.
template <class T> struct Fma {
    using Total = T;
    static constexpr int DEPTH = 16 / sizeof(T), ROWS = 8 * DEPTH, COLUMNS = 4 * DEPTH, SUMS = DEPTH * DEPTH;
    struct Fragment {
        T at[DEPTH][DEPTH];  // side, depth
    };

    static DEVICE int row(int lane, int i) { return lane / 4 * DEPTH + i / DEPTH; }
    static DEVICE int column(int lane, int i) { return lane % 4 * DEPTH + i % DEPTH; }

    template <class P, bool FIRST> static DEVICE u32 start(int side, int lane) {
        return P::place(side + (FIRST ? row(lane, 0) : column(lane, 0)), 0);
    }

    template <class P, bool FIRST> static DEVICE Fragment fetch(const char* panel, u32 start, int side, int depth) {
        Fragment fragment;
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const u32 line = P::DEPTH_INNER ? P::place(side + i, depth) : P::place(side, depth + i);
            const auto pack = load<Pack<T, DEPTH>>(panel + P::joined(start, line));
#pragma unroll
            for (int j = 0; j < DEPTH; ++j) (P::DEPTH_INNER ? fragment.at[i][j] : fragment.at[j][i]) = pack.at[j];
        }
        return fragment;
    }

    static DEVICE Fragment ones() { return same_bits<Fragment>(filled<SUMS>(T(1))); }

    static DEVICE void multiply(T (&sums)[SUMS], const Fragment& a, const Fragment& b) {
#pragma unroll
        for (int depth = 0; depth < DEPTH; ++depth)
#pragma unroll
            for (int i = 0; i < SUMS; ++i) sums[i] = multiply_add(a.at[i / DEPTH][depth], b.at[i % DEPTH][depth], sums[i]);
    }
};

// Two tensor-core instructions side by side, so that both operands are 16 wide and are fetched alike.
template <class Instruction, class T, class Total_> struct Mma {
    using Total = Total_;
    static constexpr int PER_WORD = 4 / sizeof(T), DEPTH = 8 * PER_WORD, ROWS = 16, COLUMNS = 16, SUMS = 8;
    struct Fragment {
        u32 words[4];  // one from each quarter
    };

    // Where quarter `q` starts. The order is such that an instruction's operands arrive in adjacent registers.
    template <bool FIRST> static DEVICE int side_of(int q) { return (FIRST ? q % 2 : q / 2) * 8; }
    template <bool FIRST> static DEVICE int depth_of(int q) { return (FIRST ? q / 2 : q % 2) * DEPTH / 2; }

    static DEVICE int row(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
    static DEVICE int column(int lane, int i) { return lane % 4 * 2 + i % 2 + i / 4 * 8; }

    template <class P, bool FIRST> static DEVICE u32 start(int side, int lane) {
        if (P::DEPTH_INNER) return P::place(side + side_of<FIRST>(lane / 8) + lane % 8, depth_of<FIRST>(lane / 8));
        if (sizeof(T) == 2) return P::place(side + side_of<FIRST>(lane / 8), depth_of<FIRST>(lane / 8) + lane % 8);
        return P::place(side + lane / 4, lane % 4 * PER_WORD);
    }

    template <class P, bool FIRST> static DEVICE Fragment fetch(const char* panel, u32 start, int side, int depth) {
        Fragment fragment;
        if constexpr (P::DEPTH_INNER || sizeof(T) == 2) {
            load_matrices<!P::DEPTH_INNER>(fragment.words, panel + P::joined(start, P::place(side, depth)));
        } else {  // the hardware transposes 16-bit elements only
#pragma unroll
            for (int q = 0; q < 4; ++q) {
                Pack<T, PER_WORD> word;
#pragma unroll
                for (int j = 0; j < PER_WORD; ++j) {
                    const u32 place = P::place(side + side_of<FIRST>(q), depth + depth_of<FIRST>(q) + j);
                    word.at[j] = load<T>(panel + P::joined(start, place));
                }
                fragment.words[q] = same_bits<u32>(word);
            }
        }
        if constexpr (sizeof(T) == 4) {
#pragma unroll
            for (int q = 0; q < 4; ++q) fragment.words[q] = to_tf32(same_bits<f32>(fragment.words[q]));
        }
        return fragment;
    }

    static DEVICE Fragment ones() { return same_bits<Fragment>(filled<4 * PER_WORD>(T(1))); }

    static DEVICE void multiply(Total (&sums)[SUMS], const Fragment& a, const Fragment& b) {
        Instruction::run(sums, a.words, b.words[0], b.words[1]);
        Instruction::run(sums + 4, a.words, b.words[2], b.words[3]);
    }
};

// The sums of one block, in its warps' registers.
//
// Zero points would not fit the operands' types, so they are taken out afterwards:
//     sum (a - za)(b - zb) = sum ab - za sum b - zb sum a + terms za zb
template <class Atom, class A, class B, int WARP_ROWS, int WARP_COLUMNS, bool A_ZERO, bool B_ZERO> struct Product {
    using Total = typename Atom::Total;
    static constexpr int DOWN = A::SIDE / WARP_ROWS / Atom::ROWS, ACROSS = B::SIDE / WARP_COLUMNS / Atom::COLUMNS;
    Total sums[DOWN][ACROSS][Atom::SUMS] = {}, a_sums[DOWN][Atom::SUMS] = {}, b_sums[ACROSS][Atom::SUMS] = {};

    static DEVICE int lane() { return u32(thread_index()) % 32; }
    static DEVICE int first_row() { return u32(thread_index()) / 32 / WARP_COLUMNS * DOWN * Atom::ROWS; }
    static DEVICE int first_column() { return u32(thread_index()) / 32 % WARP_COLUMNS * ACROSS * Atom::COLUMNS; }

    // `fill(step, a, b)` starts the copies of one step's panels. They have STAGES - 1 steps of time to arrive.
    template <int STAGES, class Step, class Fill> DEVICE void run(Step steps, Fill fill) {
        const u32 a_start = Atom::template start<A, true>(first_row(), lane());
        const u32 b_start = Atom::template start<B, false>(first_column(), lane());
        const auto panels = [](int slot) { return shared_memory() + slot * (A::BYTES + B::BYTES); };
        const auto start = [&](Step step, int slot) {
            if (step < steps) fill(step, panels(slot), panels(slot) + A::BYTES);
            commit_copies();
        };
#pragma unroll 1
        for (int slot = 0; slot < STAGES - 1; ++slot) start(slot, slot);
        int slot = 0, spare = STAGES - 1;
#pragma unroll 1
        for (Step step = 0; step < steps; ++step) {
            await_copies<STAGES - 2>();
            barrier();  // this step's panels have arrived, and the last step's are free
            start(step + (STAGES - 1), spare);
            add(panels(slot), a_start, b_start);
            spare = slot;
            slot = slot == STAGES - 1 ? 0 : slot + 1;
        }
        barrier();  // the results will overwrite the panels
    }

    DEVICE void add(const char* panels, u32 a_start, u32 b_start) {
#pragma unroll
        for (int depth = 0; depth < A::DEPTH; depth += Atom::DEPTH) {
            typename Atom::Fragment b[ACROSS];
#pragma unroll
            for (int n = 0; n < ACROSS; ++n) {
                b[n] = Atom::template fetch<B, false>(panels + A::BYTES, b_start, n * Atom::COLUMNS, depth);
                if constexpr (A_ZERO) Atom::multiply(b_sums[n], Atom::ones(), b[n]);
            }
#pragma unroll
            for (int m = 0; m < DOWN; ++m) {
                const auto a = Atom::template fetch<A, true>(panels, a_start, m * Atom::ROWS, depth);
                if constexpr (B_ZERO) Atom::multiply(a_sums[m], a, Atom::ones());
#pragma unroll
                for (int n = 0; n < ACROSS; ++n) Atom::multiply(sums[m][n], a, b[n]);
            }
        }
    }

    // Puts the results in shared memory, from where any thread can finish any of them.
    template <int ROW_STRIDE, int COLUMN_STRIDE, class ZeroOfB> DEVICE void publish(u32 terms, u32 a_zero, ZeroOfB b_zero) {
        Total* results = reinterpret_cast<Total*>(shared_memory());
#pragma unroll
        for (int n = 0; n < ACROSS; ++n)
#pragma unroll
            for (int m = 0; m < DOWN; ++m)
#pragma unroll
                for (int i = 0; i < Atom::SUMS; ++i) {
                    const int row = first_row() + m * Atom::ROWS + Atom::row(lane(), i);
                    const int column = first_column() + n * Atom::COLUMNS + Atom::column(lane(), i);
                    Total sum = sums[m][n][i];
                    if constexpr (A_ZERO || B_ZERO)
                        sum = u32(sum) - a_zero * b_sums[n][i] - b_zero(column) * (a_sums[m][i] - terms * a_zero);
                    store(results + row * ROW_STRIDE + column * COLUMN_STRIDE, sum);
                }
        barrier();  // every result is there
    }
};
