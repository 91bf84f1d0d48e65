"""What machine code needs on Windows, where no C compiler's linker or library comes with it."""

from __future__ import annotations

import ctypes
import functools
import sys

import llvmlite.binding as llvm

from convplan.codegen.targets.cpu import CpuTarget

# Windows grows a stack one page at a time, so LLVM calls this before it takes a frame of %rax bytes. A C compiler
# would supply it. It reads each page from the caller's stack pointer down, and may change only %r10 and %r11.
_STACK_PROBE = """
        .text
__chkstk:
        lea 8(%rsp), %r10
        mov %r10, %r11
        sub %rax, %r11
1:      sub $4096, %r10
        cmp %r11, %r10
        cmovb %r11, %r10
        testb $0, (%r10)
        cmp %r11, %r10
        ja 1b
        ret
"""
_C_FUNCTIONS = ("memset", "memcpy", "sin", "cos", "sinf", "cosf")


def object_triple(target: CpuTarget) -> str:
    """The triple to compile for. On Windows it has that system's calling convention, but in an ELF object.

    A COFF object would refer to `_fltused` and to an image base, which only a linked program has.
    """
    return "x86_64-pc-windows-msvc-elf" if target.is_windows else target.triple


def with_stack_probe(ir: str, target: CpuTarget) -> str:
    if not target.is_windows:
        return ir
    llvm.initialize_native_asmparser()
    lines = [f'module asm "{line}"' for line in _STACK_PROBE.splitlines()]
    return "\n".join([*lines, ir])


@functools.cache
def c_functions() -> dict[str, int | None]:
    """On Windows, the addresses of the C functions that kernels call, in Python's own C library.

    Several DLLs export these names. LLVM would take the one that was loaded last, which may be unloaded again.
    """
    if sys.platform != "win32":
        return {}
    library = ctypes.CDLL("ucrtbase")
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in _C_FUNCTIONS}
