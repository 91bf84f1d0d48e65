"""The matrix instructions of a team of threads, as data. atoms.cuh has their code."""

from __future__ import annotations

from typing import NamedTuple

from convplan.layouts.elements import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8, Element

WARP = 32


class WarpAtom(NamedTuple):
    """A team's product of `rows` by `depth` with `depth` by `columns`. The shape must agree with atoms.cuh."""

    name: str
    a: Element
    b: Element
    total: Element
    rows: int
    columns: int
    depth: int
    per_cycle: int  # multiply-adds of one multiprocessor
    instruction: str = ""  # in ptx.cuh; without one, ordinary multiply-adds
    threads: int = WARP  # in a team: one warp, or a group of four
    isa: str = ""  # what it must be compiled for, if only the cards of one compute capability have it

    @property
    def is_warp_group(self) -> bool:
        """Whether four warps share the instruction. It reads 128-byte lines of shared memory, asynchronously."""
        return self.threads > WARP


# Best first.
WARP_ATOMS = (
    WarpAtom("wgmma float16", FLOAT16, FLOAT16, FLOAT32, 64, 64, 16, 2048, "wgmma_f16", 4 * WARP, "sm_90a"),
    WarpAtom("wgmma bfloat16", BFLOAT16, BFLOAT16, FLOAT32, 64, 64, 16, 2048, "wgmma_bf16", 4 * WARP, "sm_90a"),
    WarpAtom("mma float16", FLOAT16, FLOAT16, FLOAT32, 16, 16, 16, 1024, "mma_f16"),
    WarpAtom("mma bfloat16", BFLOAT16, BFLOAT16, FLOAT32, 16, 16, 16, 1024, "mma_bf16"),
    WarpAtom("mma tf32", FLOAT32, FLOAT32, FLOAT32, 16, 16, 8, 512, "mma_tf32"),
    WarpAtom("mma 8-bit", INT8, INT8, INT32, 16, 16, 32, 2048, "mma_s8s8"),
    WarpAtom("mma 8-bit", INT8, UINT8, INT32, 16, 16, 32, 2048, "mma_s8u8"),
    WarpAtom("mma 8-bit", UINT8, INT8, INT32, 16, 16, 32, 2048, "mma_u8s8"),
    WarpAtom("mma 8-bit", UINT8, UINT8, INT32, 16, 16, 32, 2048, "mma_u8u8"),
    WarpAtom("fma", FLOAT32, FLOAT32, FLOAT32, 32, 16, 4, 128),
    WarpAtom("fma", FLOAT64, FLOAT64, FLOAT64, 16, 8, 2, 32),
    WarpAtom("fma", INT32, INT32, INT32, 32, 16, 4, 64),
)


def warp_atoms(a: Element, b: Element, total: Element, tf32: bool, isa: str) -> list[WarpAtom]:
    """A card's atoms that multiply types `a` and `b` exactly or, with `tf32`, to 11 bits. Best first."""
    present = [atom for atom in WARP_ATOMS if atom.isa.removesuffix("a") in ("", isa.removesuffix("a"))]
    allowed = [atom for atom in present if tf32 or atom.name != "mma tf32"]
    return [atom for atom in allowed if atom.total == total and _holds(atom.a, a) and _holds(atom.b, b)]


def _holds(wide: Element, narrow: Element) -> bool:
    return wide == narrow or (wide.size > narrow.size and wide.is_float == narrow.is_float)
