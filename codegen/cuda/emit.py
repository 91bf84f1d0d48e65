"""Emits a `Program` as CUDA C: one kernel for each stage."""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.cuda.gemm import emit_gemm
from convplan.codegen.cuda.grid import Grid
from convplan.codegen.cuda.packs import Packs
from convplan.codegen.cuda.routines import emit_routines
from convplan.codegen.cuda.statements import Gemm, Sweep
from convplan.codegen.cuda.sweep import as_sweep, emit_sweep
from convplan.codegen.cuda.writer import kind_of
from convplan.codegen.ir.access import Range
from convplan.codegen.ir.index import Index, ceil_div, index, power_of_two_at_least, variable
from convplan.codegen.ir.program import FIRST_IMAGE, IMAGES, ITEM, THREAD, Program, Stage
from convplan.codegen.ir.routine import Routine
from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.ir.statements import Loop, Map
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.targets.gpu import GpuTarget


class Source(NamedTuple):
    """CUDA C whose kernels each take one struct of 64-bit words: buffer addresses, sizes, first image and images."""

    text: str
    grids: dict[str, Grid]  # by kernel, in the order of the stages
    images: Index
    isa: str  # the instruction set to compile for

    def blocks(self, grid: Grid, images: int, sizes: Sizes) -> int:
        """How many blocks to launch for this many images."""
        points = sizes.of(grid.points.given(self.images, images))
        return ceil_div(points, grid.points_per_block)


def emit_program(program: Program, target: GpuTarget, batch: int, aligned: bool) -> Source:
    """CUDA C for batches up to the next power of two. `aligned` promises 16-byte alignment of all bound memory."""
    most_images = power_of_two_at_least(batch)
    images = variable("arguments.images", most_images + 1)
    pointers = {buffer: f"arguments.{buffer.name}" for buffer in program.buffers}
    tables: dict[tuple[int, ...], str] = {}  # filled by the kernels, which share them
    grids = {}
    kernels = []
    for stage, symbol in zip(program.stages, program.symbols, strict=True):
        code = Packs(tables, pointers, aligned)
        in_rounds = stage.when == "round" and program.images_per_round < batch
        code.bind(FIRST_IMAGE, variable("arguments.first_image", most_images) if in_rounds else 0)
        code.bind(IMAGES, images)
        code.bind(THREAD, 0)
        code.size_names = {size.term: f"arguments.size{number}" for number, size in enumerate(program.parameters)}
        grid = grids[symbol] = _emit_stage(code, stage, target)
        kernels += ["", f"KERNEL({symbol}, {grid.threads}, {grid.resident}) {{", *code.lines, "}"]

    lines = ['#include "gemm.cuh"', "", *_arguments_struct(program, most_images)]
    for table, name in tables.items():
        entries = ", ".join(map(str, table))
        lines.append(f"TABLE i64 {name}[] = {{{entries}}};")
    return Source("\n".join([*lines, *kernels, ""]), grids, images, _isa(program, target))


def _isa(program: Program, target: GpuTarget) -> str:
    """The target's instruction set, or the variant of it that one of the program's atoms needs."""
    atoms = [each.tile.atom for stage in program.stages for each in stage.body if isinstance(each, Gemm)]
    return next((atom.isa for atom in atoms if atom.isa), target.isa)


def _arguments_struct(program: Program, most_images: int) -> list[str]:
    kind = "i32" if most_images < 2**31 else "i64"
    fields = [f"{storage_kind(buffer.element)}* {buffer.name}" for buffer in program.buffers]
    fields += [f"{kind_of(size)} size{number}" for number, size in enumerate(program.parameters)]
    fields += [f"{kind} first_image", f"{kind} images"]
    return ["struct Arguments {", *(f"    alignas(8) {field};" for field in fields), "};"]


def _emit_stage(code: Packs, stage: Stage, target: GpuTarget) -> Grid:
    (statement,) = stage.body
    if isinstance(statement, Gemm):
        return emit_gemm(code, statement)
    if isinstance(statement, Sweep):
        return emit_sweep(code, statement, target)
    # A plain map, or routines. The work items, and any loop around them, become threads.
    outer, body = [Range(ITEM, index(stage.items))], stage.body
    if isinstance(statement, Loop):
        outer += statement.ranges
        body = statement.body
    if isinstance(body[0], Map):
        (only,) = body
        assert isinstance(only, Map)
        return emit_sweep(code, as_sweep(only, outer), target)
    routines = [each for each in body if isinstance(each, Routine)]
    assert len(routines) == len(body)
    return emit_routines(code, routines, outer)
