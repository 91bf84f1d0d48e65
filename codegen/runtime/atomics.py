"""The IR of what threads do to words that they share: read, change and wait for them."""

from __future__ import annotations

from collections.abc import Callable

from convplan.codegen.cpu.builder import LlvmFunction, LlvmValue
from convplan.codegen.runtime.system_threads import system_threads
from convplan.codegen.targets.cpu import CpuTarget

_PAUSES = 48  # between two yields of the processor
YIELDS = 256  # before a worker sleeps: a few hundred microseconds


def spin(fn: LlvmFunction, target: CpuTarget, ready: Callable[[], LlvmValue], yields: int = 2**50) -> LlvmValue:
    """Wait until `ready`, giving way to other threads now and then. Returns whether it came true in time."""
    with fn.loop(yields * _PAUSES, [fn.constant("i1", 0)], runs=True) as loop:
        done = ready()
        with fn.when(done.eq(0)):
            if target.is_x86:
                fn.call("llvm.x86.sse2.pause", "void", 0)
            elif target.is_arm:
                fn.call("llvm.aarch64.isb", "void", 0, fn.constant("i32", 15))
            with fn.when((loop.index % _PAUSES).eq(_PAUSES - 1)):
                fn.call(system_threads(target).give_way, "i32", 0)
        loop.values = [done]
        loop.step = done.select(loop.index.constant(yields * _PAUSES), 1)  # a step past the end leaves the loop
    return loop.values[0]


def word_at(pointer: LlvmValue, position: int) -> LlvmValue:
    return pointer.at(position, "i64")


def peek(pointer: LlvmValue) -> LlvmValue:
    return pointer.fn.emit("i64", 0, f"load atomic i64, {pointer} seq_cst, align 8")


def add_to(pointer: LlvmValue, amount: LlvmValue) -> LlvmValue:
    return pointer.fn.emit("i64", 0, f"atomicrmw add {pointer}, {amount} seq_cst")


def raise_to(pointer: LlvmValue, least: LlvmValue) -> None:
    pointer.fn.emit("i64", 0, f"atomicrmw max {pointer}, {least} seq_cst")


def swap(pointer: LlvmValue, expected: LlvmValue, new: LlvmValue) -> LlvmValue:
    """Store `new` if `expected` is there, and say whether it was."""
    pair = pointer.fn.emit("i64", 0, f"cmpxchg {pointer}, {expected}, {new} seq_cst seq_cst")
    return pointer.fn.emit("i1", 0, f"extractvalue {{i64, i1}} {pair.name}, 1")
