// How panels of two matrices lie in shared memory, and how a team of threads multiplies them.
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
// 2i + 1 are neighbours in a row. P is a Panel, and FIRST says that it is the first operand's. It lies `origin` bytes
// into a step's slot, and that `slot` bytes into shared memory.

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

    template <class P, bool FIRST> static DEVICE u32 start(u32 origin, int side, int lane) {
        return origin + P::place(side + (FIRST ? row(lane, 0) : column(lane, 0)), 0);
    }

    template <class P, bool FIRST> static DEVICE Fragment fetch(int slot, u32 start, int side, int depth) {
        Fragment fragment;
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const u32 line = P::DEPTH_INNER ? P::place(side + i, depth) : P::place(side, depth + i);
            const auto pack = load<Pack<T, DEPTH>>(shared_memory() + slot + P::joined(start, line));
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

    template <class P, bool FIRST> static DEVICE u32 start(u32 origin, int side, int lane) {
        const int quarter_side = side + side_of<FIRST>(lane / 8), quarter_depth = depth_of<FIRST>(lane / 8);
        if (P::DEPTH_INNER) return origin + P::place(quarter_side + lane % 8, quarter_depth);
        if (sizeof(T) == 2) return origin + P::place(quarter_side, quarter_depth + lane % 8);
        return origin + P::place(side + lane / 4, lane % 4 * PER_WORD);
    }

    template <class P, bool FIRST> static DEVICE Fragment fetch(int slot, u32 start, int side, int depth) {
        Fragment fragment;
        if constexpr (P::DEPTH_INNER || sizeof(T) == 2) {
            load_matrices<!P::DEPTH_INNER>(fragment.words, shared_memory() + slot + P::joined(start, P::place(side, depth)));
        } else {  // the hardware transposes 16-bit elements only
#pragma unroll
            for (int q = 0; q < 4; ++q) {
                Pack<T, PER_WORD> word;
#pragma unroll
                for (int j = 0; j < PER_WORD; ++j) {
                    const u32 place = P::place(side + side_of<FIRST>(q), depth + depth_of<FIRST>(q) + j);
                    word.at[j] = load<T>(shared_memory() + slot + P::joined(start, place));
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

    // The low word of a descriptor: an address, and the distance between strips. Both count units of 16 bytes.
    template <class P, bool FIRST> static DEVICE u32 start(u32 origin, int side, int) {
        constexpr u32 STRIP = P::LINES * 128 / 16;
        const u32 address = shared_address(shared_memory()) + origin + P::place(side, 0);
        return same_in_warp(address % (1 << 18) / 16 + (STRIP << 16));
    }

    template <class P, bool FIRST> static DEVICE Fragment fetch(int slot, u32 start, int side, int depth) {
        constexpr u64 EIGHT_LINES = 1024 / 16, SWIZZLE_OF_128_BYTES = 1;
        // An addition of 64 bits is one instruction, and one of 32 would need a second to copy the high word.
        return (SWIZZLE_OF_128_BYTES << 62 | EIGHT_LINES << 32 | (start + slot / 16)) + P::place(side, depth) / 16;
    }

    static DEVICE void multiply(f32 (&sums)[SUMS], Fragment a, Fragment b) {
        Instruction::template run<COLUMNS, !A::DEPTH_INNER, !B::DEPTH_INNER>(sums, a, b);
    }
};
