"""Decides which loops of a routine run several iterations in step.

A function such as exp is one long chain of dependent instructions, and a core looks too little ahead to overlap many
of them by itself.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from convplan.codegen.cpu.epilogue import MOST_TOGETHER
from convplan.codegen.ir import routine
from convplan.codegen.ir.index import Index, Term, power_of_two_at_most
from convplan.codegen.ir.routine import Instruction
from convplan.codegen.maths.postops import POST_OPS

_LONG = {"decay", "flushed decay", *(name for name, post_op in POST_OPS.items() if not post_op.light)}
_MOST_LONG = 16  # operations in the interleaved body, which bounds its code


def is_long(instruction: Instruction) -> bool:
    return isinstance(instruction, routine.Compute) and instruction.operation.removesuffix(" gradient") in _LONG


def iterations_together(loop: routine.Repeat, carried: Collection[int], lanes: int, vector_bytes: int) -> int:
    """How many iterations to run in step: a power of two, and 1 if the loop cannot or would not gain."""
    long = sum(map(is_long, loop.body))
    is_straight = not any(isinstance(each, routine.Repeat | routine.Branch | routine.Locate) for each in loop.body)
    if not (loop.are_apart and long and is_straight) or loop.span.only_where:
        return 1
    if any(isinstance(each, routine.Write) for each in divided(loop.body, carried)[1]):
        return 1
    registers = max(4 * lanes // vector_bytes, 1)  # for one value in float32
    most = min(MOST_TOGETHER // registers, _MOST_LONG // long, loop.span.count.high)
    return power_of_two_at_most(most)


def divided(body: Sequence[Instruction], carried: Collection[int]) -> tuple[list[Instruction], list[Instruction]]:
    """The instructions that can run in step, and those that depend on a value that the loop carries."""
    waiting = set(carried)
    while True:  # a cell is assigned more than once, so a later instruction can hold back an earlier one
        in_order = [each for each in body if not waiting.isdisjoint(_values_of(each))]
        results = {each.result for each in in_order if hasattr(each, "result")}
        if results <= waiting:
            return [each for each in body if waiting.isdisjoint(_values_of(each))], in_order
        waiting |= results


def at(instruction: Instruction, place: Mapping[Term, Index]) -> Instruction:
    """An instruction in one iteration."""
    match instruction:
        case routine.Load() | routine.Prefetch():
            return replace(instruction, access=instruction.access.where(place))
        case routine.Write():
            return replace(instruction, store=instruction.store.where(place))
        case routine.Position():
            return replace(instruction, position=instruction.position.substitute(place))
        case routine.Holds():
            return replace(
                instruction, guards=tuple(guard.rewrite(lambda x: x.substitute(place)) for guard in instruction.guards)
            )
    return instruction


def _values_of(instruction: Instruction) -> list[int]:
    """The values that an instruction reads or gives."""
    single = [getattr(instruction, name) for name in ("result", "operand") if hasattr(instruction, name)]
    return [*single, *getattr(instruction, "operands", ())]
