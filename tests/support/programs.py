"""Runs a `Program` on NumPy arrays, without a descriptor, a planner or a layer."""

import numpy as np

from convplan.codegen.cpu.kernel import Call, Kernel
from convplan.codegen.ir.access import Access, Buffer
from convplan.codegen.ir.index import ravel
from convplan.codegen.ir.program import Program, Stage
from convplan.codegen.ir.sizes import Sizes
from convplan.codegen.runtime.pool import Job
from convplan.layouts.elements import element
from convplan.memory.arrays import address, allocate


def at(name, array, *position):
    """The access `array[position]`, in the bound buffer `name`."""
    return Access(Buffer(name, element(array.dtype)), ravel(position, array.shape))


def single_stage(*statements):
    """A program whose one work item runs `statements`."""
    return Program([Stage("only", 1, statements)])


class Runner:
    """A compiled program that is bound to `arrays`, by buffer name. It allocates the other buffers itself."""

    def __init__(self, program, target, arrays, threads=1, parameters=()):
        assert all(array.flags.c_contiguous for array in arrays.values())
        self._threads = threads
        numbers = {name.term: value for name, value in zip(program.parameters, parameters, strict=True)}
        self._call = Call(Kernel(program, target), Sizes(), numbers)
        self._memory = {}
        for buffer in program.buffers:
            if buffer.home == "bound":
                self._memory[buffer.name] = arrays[buffer.name]
            else:
                copies = threads if buffer.home == "private" else 1
                self._memory[buffer.name] = allocate((copies * buffer.bytes,), np.dtype("uint8"), zeroed=False)
                self._memory[buffer.name][:] = 0xFF  # NaN in every float type, so a read before a write shows
        self._call.point({name: address(array) for name, array in self._memory.items()})
        Job(self._call.steps(0, at_bind=True), threads).run()

    def run(self, batch=1):
        Job(self._call.steps(batch), self._threads).run()


def run(program, target, arrays, batch=1, threads=1, parameters=()):
    """Compile, bind and run once. The results are written into `arrays`."""
    Runner(program, target, arrays, threads, parameters).run(batch)
