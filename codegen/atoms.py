"""Multiply-accumulate instructions as data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from convplan.codegen.target import Target
from convplan.layouts.elements import BFLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8, Element


@dataclass(frozen=True)
class Atom:
    """Each lane of `total` gains the sum of `depth` products of neighbouring elements of `a` and `b`."""

    name: str
    a: Element
    b: Element
    total: Element
    depth: int = 1
    intrinsic: str = ""  # without one, plain IR of the same meaning
    vector_bytes: int = 0  # the intrinsic's width
    needs: str = ""  # the intrinsic's feature
    accumulates: bool = True  # False: a separate addition follows, through one more register
    per_cycle: float = 2
    latency: int = 4
    folds: bool = False  # one lane: the `depth` products have a lane each until the sum is over
    flips: bool = False  # the instruction wants the other signedness of `a`, so its top bit is flipped on the way in
    indexed: bool = False  # the instruction takes `a` from any lane of a register, so one load serves several steps

    def tallest(self, registers: int, width: int) -> int:
        """How many rows of `width` vectors fit in the registers beside their operands."""
        spare = registers - self.flips - (not self.accumulates)
        # Indexed, each row keeps its `a` and `b` passes through. Otherwise it is the other way round.
        return (spare - 2) // (width + 1) if self.indexed else (spare - 1 - width) // width

    def folded(self, target: Target) -> Atom:
        """This plain multiply-add as a dot product of whole vectors, for results too narrow to fill one."""
        return replace(self, name=f"{self.name} across lanes", depth=target.vector_bytes // self.total.size, folds=True)


# Best first.
ATOMS = (
    Atom("vdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, 2, "x86.avx512bf16.dpbf16ps.512", 64, "avx512bf16", latency=6),
    Atom("vpdpbusd", UINT8, INT8, INT32, 4, "x86.avx512.vpdpbusd.512", 64, "avx512vnni"),
    Atom("vpdpbusd", UINT8, INT8, INT32, 4, "x86.avx512.vpdpbusd.256", 32, "avxvnni"),
    Atom("vpdpwssd", INT16, INT16, INT32, 2, "x86.avx512.vpdpwssd.512", 64, "avx512vnni"),
    Atom("vpdpwssd", INT16, INT16, INT32, 2, "x86.avx512.vpdpwssd.256", 32, "avxvnni"),
    # vpmaddubsw would take bytes as they are, but it saturates: 255 * 127 twice does not fit its 16 bits.
    Atom("vpmaddwd", INT16, INT16, INT32, 2, "x86.avx512.pmaddw.d.512", 64, "avx512bw", accumulates=False, latency=2),
    Atom("vpmaddwd", INT16, INT16, INT32, 2, "x86.avx2.pmadd.wd", 32, "avx2", accumulates=False, latency=2),
    Atom("fma", FLOAT32, FLOAT32, FLOAT32),
    Atom("fma", FLOAT64, FLOAT64, FLOAT64),
    Atom("mul+add", INT32, INT32, INT32, accumulates=False, per_cycle=1, latency=2),
)


def atoms_for(target: Target, a: Element, b: Element, total: Element) -> list[Atom]:
    """The target's atoms that multiply values of types `a` and `b` exactly, best first."""
    return [
        atom
        for atom in ATOMS
        if atom.total == total and _holds(atom.a, a) and _holds(atom.b, b) and is_available(atom, target)
    ]


def is_available(atom: Atom, target: Target) -> bool:
    return not atom.intrinsic or (atom.needs in target.features and atom.vector_bytes == target.vector_bytes)


def _holds(wide: Element, narrow: Element) -> bool:
    return wide == narrow or (wide.size > narrow.size and (not wide.is_float or wide.size >= 4))
