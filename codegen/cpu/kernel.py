"""A compiled `Program`, and the bytes that it can be loaded from again."""

from __future__ import annotations

import ctypes
import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convplan.codegen.cpu import jit
from convplan.codegen.cpu.emit import emit_program, stage_symbols
from convplan.codegen.cpu.pool import JobStep
from convplan.codegen.index import Index, Int, Term, assign, index
from convplan.codegen.program import IMAGES, Home, Program, Stage
from convplan.codegen.target import Target

# Live kernels with the same machine code load it once.
_libraries: weakref.WeakValueDictionary[bytes, jit.Library] = weakref.WeakValueDictionary()


class Argument(NamedTuple):
    """What a caller has to know of a buffer."""

    name: str
    home: Home
    bytes: int
    is_used_at_bind: bool


def kernel_image(program: Program, target: Target) -> bytes:
    """A line of JSON with all that it takes to run the program, then its object code."""
    at_bind = Program([stage for stage in program.stages if stage.when == "bind"]).buffers
    header = {
        "buffers": [Argument(buffer.name, buffer.home, buffer.bytes, buffer in at_bind) for buffer in program.buffers],
        "stages": [(stage.name, _written(stage.items), stage.when) for stage in program.stages],
        "images_per_round": program.images_per_round,
        "parameters": [_written(parameter) for parameter in program.parameters],
    }
    return json.dumps(header).encode() + b"\n" + jit.object_code(emit_program(program, target), target)


class Kernel:
    def __init__(self, source: Program | bytes, target: Target) -> None:
        """`source` is a program, or its `kernel_image`."""
        line, _, code = (source if isinstance(source, bytes) else kernel_image(source, target)).partition(b"\n")
        header = json.loads(line)
        self.buffers = [Argument(*buffer) for buffer in header["buffers"]]
        stages = [Stage(name, _read(items), (), when) for name, items, when in header["stages"]]
        # The program without its statements.
        self.outline = Program(stages, header["images_per_round"], [_read(each) for each in header["parameters"]])
        symbols = stage_symbols(self.outline)
        self._library = _libraries[code] = _libraries.get(code) or jit.Library(code, target, symbols)
        self.functions = [self._library.addresses[symbol] for symbol in symbols]


class Call:
    """A kernel with its arguments, which can be pointed at other memory between runs."""

    def __init__(self, kernel: Kernel, parameters: Sequence[int] = ()) -> None:
        self.kernel = kernel
        self._parameters = assign(zip(kernel.outline.parameters, parameters, strict=True))
        self._names = [buffer.name for buffer in kernel.buffers]
        self._arguments = (ctypes.c_int64 * (len(self._names) + len(parameters)))(*[0] * len(self._names), *parameters)

    def point(self, addresses: Mapping[str, int]) -> None:
        for slot, name in enumerate(self._names):
            self._arguments[slot] = addresses.get(name, 0)

    def steps(self, batch: int, at_bind: bool = False) -> list[JobStep]:
        outline, steps = self.kernel.outline, []
        for number, first, images in outline.schedule(batch, at_bind):
            items = index(outline.stages[number].items).substitute(self._parameters | assign([(IMAGES, images)]))
            function = self.kernel.functions[number]
            steps.append(JobStep(function, ctypes.addressof(self._arguments), items.constant, first, images))
        return steps


def _written(value: Int) -> list[Any]:
    terms = [
        (weight, term.operation, [_written(operand) for operand in term.operands], term.low, term.high, term.label)
        for term, weight in index(value).terms.items()
    ]
    return [index(value).constant, *terms]


def _read(stored: list[Any]) -> Index:
    terms = {
        Term(operation, tuple(map(_read, operands)), low, high, label if type(label) is str else tuple(label)): weight
        for weight, operation, operands, low, high, label in stored[1:]
    }
    return Index(terms, stored[0])
