// A block of threads multiplies two matrices whose panels stream through shared memory.
#pragma once
#include "values.cuh"

// SIDE rows of the first matrix, or columns of the second, over DEPTH terms of the sum. Sizes are powers of two.
template <class T, int SIDE_, int DEPTH_, bool DEPTH_INNER_> struct Panel {
    using Value = T;
    static constexpr bool DEPTH_INNER = DEPTH_INNER_;
    static constexpr int SIDE = SIDE_, DEPTH = DEPTH_, BYTES = SIDE * DEPTH * sizeof(T);
    static constexpr int LINES = DEPTH_INNER ? SIDE : DEPTH, PITCH = BYTES / LINES;
    // The hardware transposes no 32-bit elements. Four lines of those are read at once, 32 bytes of each.
    static constexpr int CHUNK = sizeof(T) == 4 && !DEPTH_INNER ? 32 : 16;

    // The byte at which an element lies. Longer lines are cut into strips of 128 bytes. The chunks of every 128 bytes
    // are swizzled, so that reading the same chunk of neighbouring lines causes no bank conflict.
    static DEVICE u32 place(u32 element) {
        u32 byte = element * sizeof(T);
        if (PITCH > 128) byte = byte % PITCH / 128 * (LINES * 128) + byte / PITCH * 128 + byte % 128;
        return byte ^ (byte / 128 * CHUNK % 128);
    }
    static DEVICE u32 place(int side, int depth) { return place(DEPTH_INNER ? side * DEPTH + depth : depth * SIDE + side); }

    // place(p + q) from place(p) and place(q), if p and q share no bits. Most of `constant` becomes an immediate offset.
    static DEVICE u32 joined(u32 own, u32 constant) { return (own ^ (constant & 127)) + (constant & ~127u); }
};

// An atom says how a team of THREADS multiplies ROWS x DEPTH by DEPTH x COLUMNS: where a lane starts in a panel
// (`start`), what it reads from there (`fetch`), and which of the results its SUMS are (`row`, `column`). Sums 2i and
// 2i + 1 are neighbours in a row. P is a Panel, and FIRST says that it is the first operand's.

// Each lane multiplies small squares of 16-byte sides on the ordinary arithmetic units.
template <class T> struct Fma {
    using Total = T;
    static constexpr int DEPTH = 16 / sizeof(T), ROWS = 8 * DEPTH, COLUMNS = 4 * DEPTH, SUMS = DEPTH * DEPTH;
    static constexpr int THREADS = 32;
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
    static constexpr int THREADS = 32;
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

// Four warps issue one instruction, which reads the panels of A and B itself while they go on.
template <class Instruction, int COLUMNS_, class A, class B> struct GroupMma {
    using Total = f32;
    using Fragment = u64;  // a descriptor of shared memory
    static constexpr int DEPTH = 16, ROWS = 64, COLUMNS = COLUMNS_, SUMS = COLUMNS / 2, THREADS = 128;

    static DEVICE int row(int lane, int i) { return lane / 32 * 16 + lane % 32 / 4 + i / 2 % 2 * 8; }
    static DEVICE int column(int lane, int i) { return lane % 4 * 2 + i % 2 + i / 4 * 8; }

    template <class P, bool FIRST> static DEVICE u32 start(int side, int) { return P::place(side, 0); }

    template <class P, bool FIRST> static DEVICE Fragment fetch(const char* panel, u32 start, int side, int depth) {
        // Distances count units of 16 bytes.
        constexpr u32 STRIP = P::LINES * 128 / 16, EIGHT_LINES = 1024 / 16, SWIZZLE_OF_128_BYTES = 1;
        const u32 address = (shared_address(panel) + start) % (1 << 18) / 16 + P::place(side, depth) / 16;
        return same_bits<u64>(Pack<u32, 2>{address + (STRIP << 16), EIGHT_LINES | SWIZZLE_OF_128_BYTES << 30});
    }

    static DEVICE void multiply(f32 (&sums)[SUMS], Fragment a, Fragment b) {
        Instruction::template run<COLUMNS, !A::DEPTH_INNER, !B::DEPTH_INNER>(sums, a, b);
    }
};

// The sums of one block, in its warps' registers.
//
// Zero points would not fit the operands' types, so they are taken out afterwards:
//     sum (a - za)(b - zb) = sum ab - za sum b - zb sum a + terms za zb
template <class Atom, class A, class B, int WARP_ROWS, int WARP_COLUMNS, bool A_ZERO, bool B_ZERO> struct Product {
    using Total = typename Atom::Total;
    static constexpr int DOWN = A::SIDE / WARP_ROWS / Atom::ROWS, ACROSS = B::SIDE / WARP_COLUMNS / Atom::COLUMNS;
    static constexpr bool ASYNCHRONOUS = Atom::THREADS > 32;
    Total sums[DOWN][ACROSS][Atom::SUMS] = {}, a_sums[DOWN][Atom::SUMS] = {}, b_sums[ACROSS][Atom::SUMS] = {};

    static DEVICE int lane() { return u32(thread_index()) % Atom::THREADS; }
    static DEVICE int team() { return u32(thread_index()) / Atom::THREADS; }
    static DEVICE int first_row() { return u32(team()) / WARP_COLUMNS * DOWN * Atom::ROWS; }
    static DEVICE int first_column() { return u32(team()) % WARP_COLUMNS * ACROSS * Atom::COLUMNS; }

    // `fill(step, a, b)` starts the copies of one step's panels. They have AHEAD steps of time to arrive.
    template <int STAGES, class Step, class Fill> DEVICE void run(Step steps, Fill fill) {
        // With a stage to spare, one step's products may still be running as the next are issued.
        constexpr int BEHIND = ASYNCHRONOUS && STAGES > 3, AHEAD = STAGES - 1 - BEHIND;
        const u32 a_start = Atom::template start<A, true>(first_row(), lane());
        const u32 b_start = Atom::template start<B, false>(first_column(), lane());
        const auto panels = [](int slot) { return shared_memory() + slot * (A::BYTES + B::BYTES); };
        const auto next = [](int slot) { return slot == STAGES - 1 ? 0 : slot + 1; };
        const auto start = [&](Step step, int slot) {
            if (step < steps) fill(step, panels(slot), panels(slot) + A::BYTES);
            commit_copies();
        };
#pragma unroll 1
        for (int slot = 0; slot < AHEAD; ++slot) start(slot, slot);
        int slot = 0, spare = AHEAD;
#pragma unroll 1
        for (Step step = 0; step < steps; ++step) {
            await_copies<AHEAD - 1>();
            if constexpr (ASYNCHRONOUS) share_with_products();
            barrier();  // this step's panels have arrived, and the spare ones are free
            if constexpr (ASYNCHRONOUS) {
                pin_sums();
                begin_products();
                add(panels(slot), a_start, b_start);
                commit_products();
                start(step + AHEAD, spare);
                await_products<BEHIND>();
            } else {
                start(step + AHEAD, spare);
                add(panels(slot), a_start, b_start);
            }
            slot = next(slot), spare = next(spare);
        }
        if constexpr (ASYNCHRONOUS) await_products<0>(), pin_sums();
        barrier();  // the results will overwrite the panels
    }

    DEVICE void pin_sums() {
#pragma unroll
        for (int i = 0; i < DOWN * ACROSS * Atom::SUMS; ++i)
            pin(sums[i / Atom::SUMS / ACROSS][i / Atom::SUMS % ACROSS][i % Atom::SUMS]);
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
        barrier();  // every result is there
    }
};
