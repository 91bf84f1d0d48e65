"""A compiled `Program`."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Mapping, Sequence

from convplan.codegen.cpu import jit
from convplan.codegen.cpu.emit import emit_program, stage_symbols
from convplan.codegen.cpu.pool import JobStep
from convplan.codegen.index import assign, index
from convplan.codegen.program import IMAGES, Program
from convplan.codegen.target import Target

# Live kernels with the same IR share their machine code.
_libraries: weakref.WeakValueDictionary[tuple[str, Target], jit.Library] = weakref.WeakValueDictionary()


class Kernel:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target, self.ir = program, target, emit_program(program, target)
        symbols = stage_symbols(program)
        library = _libraries.get((self.ir, target)) or jit.Library(self.ir, target, symbols)
        self._library = _libraries[self.ir, target] = library
        self._functions = [library.addresses[symbol] for symbol in symbols]

    def assembly(self) -> str:
        return jit.assembly(self.ir, self.target)


class Call:
    """A kernel with its arguments, which can be pointed at other memory between runs."""

    def __init__(self, kernel: Kernel, parameters: Sequence[int] = ()) -> None:
        self.kernel, program = kernel, kernel.program
        self._parameters = assign(zip(program.parameters, parameters, strict=True))
        self._names = [buffer.name for buffer in program.buffers]
        self._arguments = (ctypes.c_int64 * (len(self._names) + len(parameters)))(*[0] * len(self._names), *parameters)

    def point(self, addresses: Mapping[str, int]) -> None:
        for slot, name in enumerate(self._names):
            self._arguments[slot] = addresses.get(name, 0)

    def steps(self, batch: int, at_bind: bool = False) -> list[JobStep]:
        program, steps = self.kernel.program, []
        for number, first, images in program.schedule(batch, at_bind):
            items = index(program.stages[number].items).substitute(self._parameters | assign([(IMAGES, images)]))
            function = self.kernel._functions[number]
            steps.append(JobStep(function, ctypes.addressof(self._arguments), items.constant, first, images))
        return steps
