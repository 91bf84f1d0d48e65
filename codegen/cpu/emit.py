"""Emits a `Program` as LLVM IR: one function for each stage, which runs one work item."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from convplan.codegen.cpu.amx import AmxEmitter, configured_tiles
from convplan.codegen.cpu.builder import LlvmFunction, LlvmModule, LlvmValue
from convplan.codegen.cpu.contract import ContractEmitter
from convplan.codegen.cpu.maps import emit_map
from convplan.codegen.cpu.routines import emit_routine
from convplan.codegen.cpu.skipping import emit_dots, emit_mark, emit_skipping, has_few_bits
from convplan.codegen.cpu.transforms import emit_transform
from convplan.codegen.cpu.vectors import Vectors
from convplan.codegen.ir.access import Buffer
from convplan.codegen.ir.program import FIRST_IMAGE, IMAGES, ITEM, THREAD, THREAD_BYTES, Program, Stage
from convplan.codegen.ir.routine import Routine
from convplan.codegen.ir.statements import Contract, Dots, Either, Fetch, Map, Mark, Statement, Transform
from convplan.codegen.targets.cpu import CpuTarget


def emit_program(program: Program, target: CpuTarget) -> str:
    """The program as LLVM IR. Each stage's function takes (arguments, item, thread, first image, images).

    The arguments are 64-bit words: the address of each of the program's buffers, then its parameters.
    """
    module = LlvmModule(has_rounding=target.is_arm or "avx2" in target.features)
    for stage, symbol in zip(program.stages, program.symbols, strict=True):
        _emit_stage(module.function(symbol, "ptr", "i64", "i64", "i64", "i64"), stage, program, target)
    return str(module)


def _emit_stage(fn: LlvmFunction, stage: Stage, program: Program, target: CpuTarget) -> None:
    arguments, *numbers = fn.arguments

    def base(buffer: Buffer) -> LlvmValue:
        pointer = arguments.at(program.buffers.index(buffer), "ptr").load("ptr")
        if buffer.home != "private":
            return pointer
        return pointer.at(memory.value(THREAD * (THREAD_BYTES if THREAD_BYTES in program.parameters else buffer.bytes)))

    memory = Vectors(fn, target, base)
    for name, value in zip((ITEM, THREAD, FIRST_IMAGE, IMAGES), numbers, strict=True):
        memory.bind(name, value)
    for i, name in enumerate(program.parameters, len(program.buffers)):
        memory.bind(name, arguments.at(i, "i64").load("i64"))
    with configured_tiles(fn, stage.body):
        _emit_statements(memory, stage.body)


def _emit_statements(memory: Vectors, statements: Sequence[Statement]) -> None:
    for statement in statements:
        if isinstance(statement, Map):
            emit_map(memory, statement)
        elif isinstance(statement, Contract) and statement.nonzeros:
            emit_skipping(memory, statement)
        elif isinstance(statement, Contract):
            emitter = AmxEmitter if statement.tile.atom.rows > 1 else ContractEmitter
            emitter(memory, statement).emit()
        elif isinstance(statement, Transform):
            emit_transform(memory, statement)
        elif isinstance(statement, Routine):
            emit_routine(memory, statement)
        elif isinstance(statement, Mark):
            emit_mark(memory, statement)
        elif isinstance(statement, Dots):
            emit_dots(memory, statement)
        elif isinstance(statement, Fetch):
            with memory.nest(statement.lines):
                memory.touch(statement.access)
        elif isinstance(statement, Either):
            few, many = (partial(_emit_statements, memory, body) for body in (statement.few, statement.many))
            memory.fn.either(has_few_bits(memory, statement), few, many)
        else:
            with memory.nest(statement.ranges):
                _emit_statements(memory, statement.body)
