"""Multiply-accumulate instructions as data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import BFLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8, Element

_MOST_INDEXED_ROWS = 8  # some indexed instructions can name only a few of the registers


@dataclass(frozen=True)
class Atom:
    """A multiply-accumulate instruction: each lane of `total` gains `depth` products of neighbours in `a` and `b`."""

    name: str
    a: Element
    b: Element
    total: Element
    depth: int = 1
    intrinsic: str = ""  # without one, a plain multiply and add
    vector_bytes: int = 0  # the instruction's width, if it has only one
    needs: str = ""  # the instruction's feature
    accumulates: bool = True  # False: a separate addition follows, through one more register
    per_cycle: float = 2  # instructions started in a cycle
    latency: int = 4  # cycles
    sums_across_lanes: bool = False  # the `depth` products get a lane each, and the lanes are added at the end
    flips: bool = False  # the instruction wants the other signedness of `a`, so its top bit is flipped on the way in
    swaps: bool = False  # the instruction takes `b` as its first factor
    indexed: bool = False  # the instruction takes `a` from any lane of a register, so one load serves several steps
    rows: int = 1  # above one, a matrix instruction: it takes this many rows, and up to as many steps of the sum

    @property
    def commutes(self) -> bool:
        """Whether the instruction takes both operands as one type."""
        return (self.a == self.b) != self.flips

    def tallest(self, registers: int, width: int) -> int:
        """The most rows of `width` vectors that fit in the registers beside their operands."""
        spare = registers
        if self.flips:
            spare -= 1  # for the sign bits
        if not self.accumulates:
            spare -= 1  # for a product on its way to the sum
        if self.indexed:  # each row keeps its `a` in a register, and `b` passes through two
            return min((spare - 2) // (width + 1), _MOST_INDEXED_ROWS)
        return (spare - 1 - width) // width  # one register for `a`, and a row of them for `b`

    def across_lanes(self, target: CpuTarget) -> Atom:
        """This plain multiply-add as a dot product of whole vectors, for results too narrow to fill one."""
        lanes = target.vector_bytes // self.total.size
        return replace(self, name=f"{self.name} across lanes", depth=lanes, sums_across_lanes=True)

    def flipped(self) -> Atom:
        """This byte atom for an `a` of the other signedness. Flipping adds 128 to it, which `Contract` takes out."""
        rate = self.per_cycle * (0.95 if self.indexed else 0.8)  # an indexed atom flips several steps' `a` at once
        return replace(self, a=INT8 if self.a == UINT8 else UINT8, flips=True, per_cycle=rate)


_amx = partial(Atom, vector_bytes=64, per_cycle=1 / 16, latency=52, rows=16)
_arm = partial(Atom, vector_bytes=16, needs="neon", indexed=True)
_vpmaddwd = partial(Atom, "vpmaddwd", INT16, INT16, INT32, 2, accumulates=False, latency=2)
# Dot products of four bytes.
_QUADS = (
    Atom("vpdpbusd", UINT8, INT8, INT32, 4, "x86.avx512.vpdpbusd.512", 64, "avx512vnni"),
    Atom("vpdpbusd", UINT8, INT8, INT32, 4, "x86.avx512.vpdpbusd.256", 32, "avxvnni"),
    _arm("usdot", UINT8, INT8, INT32, 4, "aarch64.neon.usdot.v4i32.v16i8", needs="i8mm"),
    _arm("sdot", INT8, INT8, INT32, 4, "aarch64.neon.sdot.v4i32.v16i8", needs="dotprod"),
    _arm("udot", UINT8, UINT8, INT32, 4, "aarch64.neon.udot.v4i32.v16i8", needs="dotprod"),
)
# The same instructions for an unsigned `b`.
_SWAPPED = tuple(replace(atom, a=INT8, b=UINT8, swaps=True) for atom in _QUADS if atom.name == "vpdpbusd")
# Best first.
ATOMS = (
    _amx("tdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, 2, "x86.tdpbf16ps", needs="amx-bf16"),
    _amx("tdpbusd", UINT8, INT8, INT32, 4, "x86.tdpbusd", needs="amx-int8"),
    _amx("tdpbssd", INT8, INT8, INT32, 4, "x86.tdpbssd", needs="amx-int8"),
    _amx("tdpbsud", INT8, UINT8, INT32, 4, "x86.tdpbsud", needs="amx-int8"),
    _amx("tdpbuud", UINT8, UINT8, INT32, 4, "x86.tdpbuud", needs="amx-int8"),
    Atom("vdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, 2, "x86.avx512bf16.dpbf16ps.512", 64, "avx512bf16", latency=6),
    # LLVM does not select the indexed form of bfdot.
    Atom("bfdot", BFLOAT16, BFLOAT16, FLOAT32, 2, "aarch64.neon.bfdot.v4f32.v8bf16", 16, "bf16"),
    *_QUADS,
    *(atom.flipped() for atom in _QUADS),
    Atom("vpdpwssd", INT16, INT16, INT32, 2, "x86.avx512.vpdpwssd.512", 64, "avx512vnni"),
    Atom("vpdpwssd", INT16, INT16, INT32, 2, "x86.avx512.vpdpwssd.256", 32, "avxvnni"),
    # vpmaddubsw would take bytes as they are, but it saturates: 255 * 127 twice does not fit its 16 bits.
    _vpmaddwd("x86.avx512.pmaddw.d.512", 64, "avx512bw"),
    _vpmaddwd("x86.avx2.pmadd.wd", 32, "avx2"),
    _vpmaddwd("x86.sse2.pmadd.wd", 16, "sse2"),
    _arm("smlal", INT16, INT16, INT32),
    _arm("fmla", FLOAT32, FLOAT32, FLOAT32),
    _arm("fmla", FLOAT64, FLOAT64, FLOAT64),
    Atom("fma", FLOAT32, FLOAT32, FLOAT32),
    Atom("fma", FLOAT64, FLOAT64, FLOAT64),
    Atom("mul+add", INT32, INT32, INT32, accumulates=False, per_cycle=1, latency=2),
)


def atoms_for(target: CpuTarget, a: Element, b: Element, total: Element, matrix: bool = False) -> list[Atom]:
    """The target's vector atoms, or its `matrix` ones, that multiply types `a` and `b` exactly. Best first."""
    exact = (atom for atom in ATOMS if atom.total == total and _holds(atom.a, a) and _holds(atom.b, b))
    return [atom for atom in exact if (atom.rows > 1) == matrix and is_available(atom, target)]


def byte_atom(target: CpuTarget, a: Element, b: Element) -> Atom | None:
    """The best dot product of four bytes for these types, either way round."""
    for atom in (*ATOMS, *_SWAPPED, *(each.flipped() for each in _SWAPPED)):
        if (atom.a, atom.b, atom.depth, atom.rows) == (a, b, 4, 1) and is_available(atom, target):
            return atom
    return None


def word_atom(target: CpuTarget) -> Atom | None:
    """The best dot product of two 16-bit integers, which does twice the products of a float32 instruction."""
    return next((atom for atom in atoms_for(target, INT16, INT16, INT32) if atom.depth == 2), None)


def bfloat16_atoms(target: CpuTarget, matrix: bool = False) -> list[Atom]:
    """The target's dot products of bfloat16, if it has any."""
    return [atom for atom in atoms_for(target, BFLOAT16, BFLOAT16, FLOAT32, matrix) if atom.a == BFLOAT16]


def is_available(atom: Atom, target: CpuTarget) -> bool:
    return not atom.needs or (atom.needs in target.features and atom.vector_bytes == target.vector_bytes)


def _holds(wide: Element, narrow: Element) -> bool:
    """Whether every value of `narrow` converts exactly to `wide`."""
    return wide == narrow or (wide.size > narrow.size and (not wide.is_float or wide.size >= 4))
