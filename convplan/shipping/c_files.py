"""Writes a program's three files for C: the header, the object and the weights."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from convplan.codegen.cpu import jit
from convplan.codegen.standalone import elf
from convplan.codegen.standalone.driver import driver_ir, exported_names
from convplan.codegen.standalone.weights import BLOCK_BYTES, Seal
from convplan.codegen.targets.cpu import CpuTarget, described_cpu
from convplan.execution.saved_file import write_file
from convplan.layouts.errors import DescriptorError, UnsupportedError, shown
from convplan.native.program import NativeProgram
from convplan.native.tables import TableWriter
from convplan.shipping.c_header import header

# These mean something else in C or C++, as the names that end in _t may.
_TAKEN = """alignas alignof and asm auto bool break case catch char class const constexpr continue default delete do
    double else enum explicit export extern false float for friend goto if inline int long main namespace new not
    nullptr operator or private protected public register restrict return short signed sizeof static struct switch
    template this throw true try typedef typename typeof union unsigned using virtual void volatile while xor
    NULL linux unix"""


def checked_name(name: Any) -> str:
    if (
        not isinstance(name, str)
        or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}(?<!_t)", name)
        or name in _TAKEN.split()
    ):
        raise DescriptorError(f"name={shown(name)} cannot begin the names of C functions; use one such as 'net'")
    return name


def require_linux(target: Any) -> CpuTarget:
    if not isinstance(target, CpuTarget) or "linux" not in target.triple or not (target.is_x86 or target.is_arm):
        raise UnsupportedError(
            "a C object is for the CPU, under Linux on x86-64 or AArch64; name a target such as 'avx2'"
        )
    return target


def write_files(program: NativeProgram, folder: Path, name: str) -> list[Path]:
    """Nothing is written until all three are made."""
    constants = program.constants
    if len(constants) % BLOCK_BYTES:
        constants = memoryview(b"".join([constants, bytes(-len(constants) % BLOCK_BYTES)]))
    seal, writer = Seal.of(constants), TableWriter(program)
    anywhere = described_cpu("generic", program.target.triple)
    driver = jit.object_code(driver_ir(name, writer.tables, seal, program.target), anywhere)
    contents: dict[str, list[Any]] = {
        "weights": [seal.header, constants],
        "o": [elf.joined({"": driver, **writer.objects}, exported_names(name, writer.tables))],
        "h": [header(name, program).encode()],
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DescriptorError(f"cannot make the folder {folder}: {error}") from None
    for ending, chunks in contents.items():
        write_file(folder / f"{name}.{ending}", *chunks)
    return [folder / f"{name}.{ending}" for ending in reversed(contents)]
