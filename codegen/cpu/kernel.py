"""A compiled `Program`, and the bytes that it can be loaded from again."""

from __future__ import annotations

import ctypes
import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convplan.codegen.compiling import cache
from convplan.codegen.cpu import jit
from convplan.codegen.ir.access import Home
from convplan.codegen.ir.index import Index, Term, index, shared_term
from convplan.codegen.ir.program import IMAGES, Program, Stage
from convplan.codegen.ir.sizes import SizeRange, Sizes, size_of
from convplan.codegen.runtime.pool import JobStep
from convplan.codegen.targets.cpu import CpuTarget

_IMAGES = IMAGES.term


class Argument(NamedTuple):
    """What a caller has to know of a buffer."""

    name: str
    home: Home
    bytes: int
    is_used_at_bind: bool


class _Code:
    """The machine code of an image, loaded into the process."""

    def __init__(self, kernel: KernelOutline, target: CpuTarget) -> None:
        self.image = kernel.image
        self.library = jit.Library(kernel.object_code, target, kernel.outline.symbols)


# Live kernels of equal programs share their machine code, even without a cache on disk.
_live: weakref.WeakValueDictionary[str, _Code] = weakref.WeakValueDictionary()


def program_ir(program: Program, target: CpuTarget) -> str:
    from convplan.codegen.cpu.emit import emit_program  # a process whose kernels are all in the cache needs no emitter

    return emit_program(program, target)


def kernel_image(program: Program, target: CpuTarget) -> bytes:
    """A line of JSON with all that it takes to run the program, then its object code."""
    name = cache.digest((jit.COMPILER, target, program))

    def compile_image() -> bytes:
        at_bind = Program([stage for stage in program.stages if stage.when == "bind"]).buffers
        header = {
            "name": name,
            "buffers": [Argument(each.name, each.home, each.bytes, each in at_bind) for each in program.buffers],
            "stages": [(stage.name, index(stage.items), stage.when, stage.is_early) for stage in program.stages],
            "images_per_round": program.images_per_round,
            "parameters": program.parameters,
        }
        code = jit.object_code(program_ir(program, target), target)
        return json.dumps(header, default=cache.plain).encode() + b"\n" + code

    if live := _live.get(name):
        return live.image
    return cache.cached(("kernel", name), compile_image)


class KernelOutline:
    """What a `kernel_image` says of itself. Nothing is loaded."""

    def __init__(self, image: bytes) -> None:
        self.image = image
        header = json.loads(image.partition(b"\n")[0])
        self.name: str = header["name"]
        self.buffers = [Argument(name, home, _size(size), early) for name, home, size, early in header["buffers"]]
        stages = [Stage(name, _index(items), (), *order) for name, items, *order in header["stages"]]
        # The program without its statements.
        self.outline = Program(stages, header["images_per_round"], [_index(each) for each in header["parameters"]])
        self.functions: Sequence[Any] = ()  # the address of each stage's, once it has one

    @property
    def object_code(self) -> bytes:
        return self.image.partition(b"\n")[2]

    def steps(
        self, sizes: Sizes, values: Mapping[Term, int], batch: int, arguments: int, at_bind: bool = False
    ) -> list[JobStep]:
        """`values` are those of the parameters that are not sizes. `arguments` is an address."""
        steps = []
        for number, first, images in self.outline.schedule(batch, at_bind):
            stage = self.outline.stages[number]
            items = sizes.of(stage.items, {**values, _IMAGES: images})
            steps.append(JobStep(self.functions[number], arguments, items, first, images, int(stage.is_early)))
        return steps


class Kernel(KernelOutline):
    """A kernel that is loaded into this process."""

    def __init__(self, source: Program | bytes, target: CpuTarget) -> None:
        """`source` is a program, or its `kernel_image`."""
        super().__init__(source if isinstance(source, bytes) else kernel_image(source, target))
        self._code = _live[self.name] = _live.get(self.name) or _Code(self, target)
        self.functions = [self._code.library.addresses[symbol] for symbol in self.outline.symbols]


class Call:
    """A kernel with its arguments, which can be pointed at other memory between runs."""

    def __init__(self, kernel: KernelOutline, sizes: Sizes, numbers: Mapping[Term, int] | None = None) -> None:
        """`numbers` are the values of the parameters that are not sizes. They may be formulas of the sizes."""
        self.kernel = kernel
        self._sizes, self.numbers = sizes, numbers or {}
        self._values = {name: sizes.of(number) for name, number in self.numbers.items()}
        self._names = [buffer.name for buffer in kernel.buffers]
        parameters = [sizes.of(each, self._values) for each in kernel.outline.parameters]
        # The address of each buffer, which `point` fills in, and then the parameters.
        self._arguments = (ctypes.c_int64 * (len(self._names) + len(parameters)))()
        self._arguments[len(self._names) :] = list(parameters)

    def twin(self) -> Call:
        """A copy with the same parameters, which can be pointed at other memory."""
        return self.at(self._sizes)

    def at(self, sizes: Sizes) -> Call:
        return Call(self.kernel, sizes, self.numbers)

    def point(self, addresses: Mapping[str, int]) -> None:
        for slot, name in enumerate(self._names):
            self._arguments[slot] = addresses.get(name, 0)

    def steps(self, batch: int, at_bind: bool = False) -> list[JobStep]:
        return self.kernel.steps(self._sizes, self._values, batch, ctypes.addressof(self._arguments), at_bind)


def _size(stored: int | list[Any]) -> Any:
    return stored if isinstance(stored, int) else size_of(_index(stored))


def _index(stored: list[Any]) -> Index:
    """Undoes `cache.plain`."""
    terms = {}
    for weight, operation, operands, label, low, high in stored[1:]:
        if isinstance(label, list):  # JSON has no tuples
            label = SizeRange(*label) if operation == "size" else tuple(label)
        terms[shared_term(operation, tuple(map(_index, operands)), low, high, label)] = weight
    return Index(terms, stored[0])
