"""A `Program` as CUDA C: one kernel for each stage."""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.casts import storage_kind
from convplan.codegen.cuda.gemm import emit_gemm
from convplan.codegen.cuda.grid import Grid
from convplan.codegen.cuda.packs import Packs
from convplan.codegen.cuda.statements import Gemm, Sweep
from convplan.codegen.cuda.sweep import as_sweep, emit_sweep
from convplan.codegen.cuda.target import GpuTarget
from convplan.codegen.index import Index, assign, ceil_div, index, variable
from convplan.codegen.program import FIRST_IMAGE, IMAGES, ITEM, THREAD, Loop, Map, Program, Range, Stage


class Source(NamedTuple):
    """Each kernel takes one struct of 64-bit words: the address of each buffer, the first image, the images."""

    text: str
    grids: dict[str, Grid]  # by kernel, in the order of the stages
    images: Index

    def blocks(self, grid: Grid, images: int) -> int:
        return ceil_div(grid.points.substitute(assign([(self.images, images)])).constant, grid.points_per_block)


def emit_program(program: Program, target: GpuTarget, batch: int, aligned: bool) -> Source:
    """`aligned` promises 16-byte alignment of all bound memory. The code suits batches up to the next power of two."""
    most = 1 << max(batch - 1, 0).bit_length()
    images = variable("arguments.images", most + 1)
    tables: dict[tuple[int, ...], str] = {}
    grids, kernels = {}, []
    for stage, symbol in zip(program.stages, program.symbols, strict=True):
        code = Packs(tables, {buffer: f"arguments.{buffer.name}" for buffer in program.buffers}, aligned)
        in_rounds = stage.when == "round" and program.images_per_round < batch
        code.bind(FIRST_IMAGE, variable("arguments.first_image", most if in_rounds else 1))
        code.bind(IMAGES, images)
        code.bind(THREAD, 0)
        grid = grids[symbol] = _emit_stage(code, stage, target)
        kernels += ["", f"KERNEL({symbol}, {grid.threads}) {{", *code.lines, "}"]
    kind = "i32" if most < 2**31 else "i64"
    fields = [f"{storage_kind(buffer.element)}* {buffer.name}" for buffer in program.buffers]
    lines = [
        '#include "gemm.cuh"\n\nstruct Arguments {',
        *(f"    alignas(8) {field};" for field in [*fields, f"{kind} first_image", f"{kind} images"]),
        "};",
        *(f"TABLE i64 {name}[] = {{{', '.join(map(str, table))}}};" for table, name in tables.items()),
    ]
    return Source("\n".join([*lines, *kernels, ""]), grids, images)


def _emit_stage(code: Packs, stage: Stage, target: GpuTarget) -> Grid:
    (statement,) = stage.body
    if isinstance(statement, Gemm):
        return emit_gemm(code, statement)
    if isinstance(statement, Sweep):
        return emit_sweep(code, statement, target)
    outer = [Range(ITEM, index(stage.items))]
    if isinstance(statement, Loop):
        outer, (statement,) = [*outer, *statement.ranges], statement.body
    assert isinstance(statement, Map)
    return emit_sweep(code, as_sweep(statement, outer), target)
