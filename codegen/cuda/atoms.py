"""What a warp can multiply in one go, as data. gemm.cuh has the code."""

from __future__ import annotations

from typing import NamedTuple

from convplan.layouts.elements import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8, Element


class WarpAtom(NamedTuple):
    name: str
    a: Element
    b: Element
    total: Element
    per_cycle: int  # multiply-adds of one multiprocessor
    instruction: str = ""  # in ptx.cuh; without one, ordinary multiply-adds

    # A warp multiplies `rows` by `depth` with `depth` by `columns`. These must agree with Mma and Fma in gemm.cuh.
    @property
    def depth(self) -> int:
        return (32 if self.instruction else 16) // self.a.size

    @property
    def rows(self) -> int:
        return 16 if self.instruction else 8 * self.depth

    @property
    def columns(self) -> int:
        return 16 if self.instruction else 4 * self.depth


# Best first.
WARP_ATOMS = (
    WarpAtom("mma float16", FLOAT16, FLOAT16, FLOAT32, 1024, "mma_f16"),
    WarpAtom("mma bfloat16", BFLOAT16, BFLOAT16, FLOAT32, 1024, "mma_bf16"),
    WarpAtom("mma tf32", FLOAT32, FLOAT32, FLOAT32, 512, "mma_tf32"),
    WarpAtom("mma 8-bit", INT8, INT8, INT32, 2048, "mma_s8s8"),
    WarpAtom("mma 8-bit", INT8, UINT8, INT32, 2048, "mma_s8u8"),
    WarpAtom("mma 8-bit", UINT8, INT8, INT32, 2048, "mma_u8s8"),
    WarpAtom("mma 8-bit", UINT8, UINT8, INT32, 2048, "mma_u8u8"),
    WarpAtom("fma", FLOAT32, FLOAT32, FLOAT32, 128),
    WarpAtom("fma", FLOAT64, FLOAT64, FLOAT64, 32),
    WarpAtom("fma", INT32, INT32, INT32, 64),
)


def warp_atoms(a: Element, b: Element, total: Element, tf32: bool) -> list[WarpAtom]:
    """Those that multiply values of types `a` and `b` exactly, or with `tf32` to 11 bits. Best first."""
    allowed = [atom for atom in WARP_ATOMS if tf32 or atom.name != "mma tf32"]
    return [atom for atom in allowed if atom.total == total and _holds(atom.a, a) and _holds(atom.b, b)]


def _holds(wide: Element, narrow: Element) -> bool:
    return wide == narrow or (wide.size > narrow.size and wide.is_float == narrow.is_float)
