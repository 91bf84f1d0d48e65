"""Runs each matrix atom on a small product with a known answer, before the planner may use any."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convplan.codegen.cpu.emit import emit_program
from convplan.codegen.cpu.jit import Library
from convplan.codegen.ir.access import Store, whole
from convplan.codegen.ir.index import assign
from convplan.codegen.ir.program import Program, Stage
from convplan.codegen.ir.statements import Contract, Tile
from convplan.codegen.ir.views import packed
from convplan.codegen.targets.atoms import ATOMS, Atom, is_available
from convplan.codegen.targets.cpu import CpuTarget
from convplan.layouts.elements import BFLOAT16, Element

_ROWS = 48  # enough for both registers of `a`, and then for one
_BLOCKS, _VECTORS, _LANES = 2, 2, 16
_FEW_STEPS = 3  # steps of the sum in a tile that is not full
_STAGE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 4)


def gives_known_answers(target: CpuTarget) -> bool:
    """Whether every matrix atom gives the right result. The process must already be allowed to use tiles."""
    atoms = [atom for atom in ATOMS if atom.rows > 1 and is_available(atom, target)]
    # Every other atom gets narrow tiles, so that both shapes are tested.
    products = [_product(atom, atom.rows if i % 2 == 0 else _FEW_STEPS) for i, atom in enumerate(atoms)]
    program = Program([Stage("product", 1, [product]) for product in products])
    symbols = program.symbols
    library = Library(emit_program(program, target), target, symbols)
    rng = np.random.default_rng(0)
    memory = {buffer: _stored(rng.integers(-9, 10, buffer.size), buffer.element) for buffer in program.buffers}
    arguments = np.array([array.ctypes.data for array in memory.values()], np.uint64)
    for symbol, product in zip(symbols, products, strict=True):
        _STAGE(library.addresses[symbol])(arguments.ctypes.data, 0, 0, 0, 0)
        a, b, result = (_values(memory[access.buffer]) for access in (product.a, product.b, product.store.to))
        b = b.reshape(-1, _VECTORS * _LANES, product.tile.atom.depth).transpose(0, 2, 1)
        expected = a.reshape(_ROWS, -1) @ b.reshape(-1, _VECTORS * _LANES)
        if not np.array_equal(result, expected.ravel()):
            return False
    return True


def _stored(values: NDArray[Any], element: Element) -> NDArray[Any]:
    """`values` as type `element`. Negative numbers wrap in an unsigned type, so a mistake of signedness shows."""
    if element == BFLOAT16:  # as bits, because ml_dtypes is slow to import
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(element.dtype)


def _values(stored: NDArray[Any]) -> NDArray[np.int64]:
    """Undoes `_stored`."""
    widened = (stored.astype(np.uint32) << 16).view(np.float32) if stored.dtype == np.uint16 else stored
    return widened.astype(np.int64)


def _product(atom: Atom, steps: int) -> Contract:
    """A matrix product whose instruction takes `steps` steps of the sum at once."""
    rows, member = whole("row", _ROWS), whole("member", atom.depth)
    sums = [whole("block", _BLOCKS), whole("step", steps)]
    tile = Tile(atom, 2 * atom.rows, whole("vector", _VECTORS), whole("lane", _LANES))
    across = [tile.vector, tile.lane]
    a = packed(f"{atom.name} a", atom.a, "bound", [rows, *sums, member])
    b = packed(f"{atom.name} b", atom.b, "bound", [*sums, *across, member])
    result = packed(f"{atom.name} sums", atom.total, "bound", [rows, *across])
    first = assign([(member.variable, 0)])
    return Contract(tile, [rows], whole("column", 1), sums, a.where(first), b.where(first), Store(result))
