"""Runs a pass that was compiled for Arm as a bare static program under qemu-user."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import system_packages
from laying_out import laid_out

from convplan.codegen.cpu import jit
from convplan.codegen.cpu.builder import LlvmModule
from convplan.codegen.cpu.emit import emit_program
from convplan.codegen.ir.index import round_up
from convplan.codegen.ir.program import IMAGES
from convplan.codegen.ir.sizes import Sizes

_BASE, _PAGE = 1 << 32, 1 << 16  # where the memory goes, and the largest page that an Arm host may have

# Standard input is a file with all the memory. There is no C library, so any other call fails to link.
_START = """
        .global _start, map, memcpy, memset
_start: bl main
        mov x0, #0
        mov x8, #93     // exit
        svc #0
map:    mov x5, x2      // (address, size, offset)
        mov x2, #3      // read and write
        mov x3, #0x11   // shared and fixed
        mov x4, #0
        mov x8, #222    // mmap
        svc #0
        ret
memcpy: subs x2, x2, #1
        b.lo 1f
        ldrb w3, [x1, x2]
        strb w3, [x0, x2]
        b memcpy
memset: subs x2, x2, #1
        b.lo 1f
        strb w1, [x0, x2]
        b memset
1:      ret
"""


def run(planner, knobs, data, cpu, at_end=True, sizes=None):
    """The logical contents of all roles after the pass. Each buffer lies against unmapped memory."""
    program, threads, sizes = planner.lower(knobs), planner.threads, Sizes(sizes or {})
    tensors = {role: laid_out(values, planner.roles[role].layout) for role, values in data.items()}
    contents = [_first_contents(buffer, tensors, threads, sizes) for buffer in program.buffers]
    module, image, starts = LlvmModule(), bytearray(), []
    main = module.function("main")
    for content in contents:
        size = round_up(len(content) + 1, _PAGE)
        main.call("map", "void", 0, *(main.constant("i64", n) for n in (_BASE + len(image), size, len(image))))
        pages = content.rjust(size, b"\0") if at_end else content.ljust(size, b"\0")
        starts.append(len(image) + size - len(content) if at_end else len(image))
        image += pages + bytes(_PAGE)
    words = [*(_BASE + start for start in starts), *map(sizes.of, program.parameters)]
    arguments = main.stack(8 * len(words) + 8)
    for i, word in enumerate(words):
        arguments.at(i, "i64").store(main.constant("i64", word))
    steps = [*program.schedule(0, at_bind=True), *program.schedule(sizes.of(planner.operation.batch))]
    for number, first, images in steps:
        module.declarations[symbol := program.symbols[number]] = ""
        items = sizes.of(program.stages[number].items, {IMAGES.term: images})
        with main.loop(items) as loop:
            batch = (main.constant("i64", n) for n in (first, images))
            main.call(symbol, "void", 0, arguments, loop.index, loop.index % threads, *batch)

    image = _execute(jit.object_code(f"{emit_program(program, planner.target)}\n{module}", planner.target), image, cpu)
    for buffer, start in zip(program.buffers, starts, strict=True):
        if buffer.home == "bound":
            physical = tensors[buffer.name].data
            physical[...] = np.frombuffer(image, physical.dtype, physical.size, start).reshape(physical.shape)
    return tensors


def _first_contents(buffer, tensors, threads, sizes):
    if buffer.home == "bound":
        return tensors[buffer.name].data.tobytes()
    copies = threads if buffer.home == "private" else 1
    return b"\xff" * sizes.of(buffer.bytes) * copies  # NaN in every floating type


def _execute(code, image, cpu):
    system_packages.require("aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.o").write_bytes(code)
        (folder / "memory").write_bytes(image)
        subprocess.run(["aarch64-linux-gnu-as", "-o", "start.o"], input=_START, text=True, cwd=folder, check=True)
        subprocess.run(["aarch64-linux-gnu-ld", "-o", "layer", "start.o", "kernel.o"], cwd=folder, check=True)
        with open(folder / "memory", "r+b") as memory:
            subprocess.run(["qemu-aarch64", "-cpu", cpu, "./layer"], stdin=memory, cwd=folder, check=True)
        return (folder / "memory").read_bytes()
