"""As much of Windows as Linux can try: its machine code, and Python without POSIX's calls."""

import ctypes
import dataclasses
import mmap
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import check_exact
from test_assembly import best_ir, undefined_symbols

from convplan import ConvDescriptor
from convplan.codegen.compiling import cache
from convplan.codegen.cpu import jit
from convplan.codegen.runtime.workers import runtime_module
from convplan.codegen.targets.cpu import described_cpu, host_target

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")

WINDOWS = "x86_64-pc-windows-msvc"
LAYER = "mb2ic40ih14oc40kh3ph1"
# Windows code would call this system's with the wrong registers.
MEMORY_FUNCTIONS = """
module asm "memset: push %rdi; mov %rcx, %rdi; mov %edx, %eax; xchg %r8, %rcx; rep stosb; mov %r8, %rax; pop %rdi; ret"
module asm "memcpy: mov %rcx, %rax; 1: sub $1, %r8; jb 2f; mov (%rdx,%r8), %r9b; mov %r9b, (%rcx,%r8); jmp 1b; 2: ret"
"""


def on_windows(target):
    return dataclasses.replace(target, triple=WINDOWS)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "generic"])
def test_large_frames_and_floats_need_nothing_from_a_c_compiler(isa):
    target = described_cpu(isa, WINDOWS)
    desc = ConvDescriptor.parse(LAYER, post_ops=["sin"])
    ir = best_ir(desc, "fwd", target, "winograd") + "\n" + large_frame(100_000)
    assert "callq\t__chkstk" in jit.assembly(ir, target)
    assert undefined_symbols(jit.object_code(ir, target)) - {"memset", "memcpy"} == {"sinf"}


def test_the_thread_runtime_needs_only_kernel32():
    target = described_cpu("generic", WINDOWS)
    assert undefined_symbols(jit.object_code(str(runtime_module(target, posix=False)), target)) == {"SwitchToThread"}


def large_frame(size):
    return f"""
        define void @large_frame() nounwind noinline {{
          %frame = alloca [{size} x i8], align 64
          store volatile i8 1, ptr %frame
          ret void
        }}"""


@pytest.mark.parametrize("size", [5000, 16 * 4096, 100_001])
def test_a_large_frame_touches_every_page_of_its_stack(size):
    caller = """
        define x86_64_sysvcc void @on_stack(ptr %top) nounwind "frame-pointer"="all" {
          %own = call ptr @llvm.stacksave()
          call void @llvm.stackrestore(ptr %top)
          call void @large_frame()
          call void @llvm.stackrestore(ptr %own)
          ret void
        }"""
    library = jit.Library(large_frame(size) + caller, on_windows(host_target()), ["on_stack"])
    stack, resident = np.frombuffer(mmap.mmap(-1, 64 * 4096), np.uint8), np.zeros(64, np.uint8)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.addresses["on_stack"])(stack.ctypes.data + stack.size - 256)
    assert ctypes.CDLL(None).mincore(stack.ctypes, ctypes.c_size_t(stack.size), resident.ctypes) == 0
    (frame_start,) = np.flatnonzero(stack[: stack.size - size + 64] == 1)
    assert np.flatnonzero(resident & 1).tolist() == list(range(frame_start // 4096, 64))


@pytest.mark.parametrize("pass_name", ["fwd", "bwd", "upd"])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_kernels_for_windows_load_and_compute(pass_name, dtype, monkeypatch):
    real, entries = jit.object_code, []

    def for_windows(ir, target):
        """Each stage is compiled for Windows, and entered through a function that Linux can call."""
        for name, arguments in re.findall(r"define void @(\w+)\((ptr %\w+(?:, i64 %\w+){4})\)", ir):
            entries.append(name)
            ir = ir.replace(f"@{name}(", f"@{name}.windows(")
            ir += f"\ndefine x86_64_sysvcc void @{name}({arguments}) nounwind {{"
            ir += f"\n  call void @{name}.windows({arguments})\n  ret void\n}}"
        return real(MEMORY_FUNCTIONS + ir, on_windows(target)) if ".windows" in ir else real(ir, target)

    monkeypatch.setattr(jit, "object_code", for_windows)
    check_exact(ConvDescriptor.parse(LAYER, dtype=dtype), pass_name, algorithm="direct")
    assert entries


def test_the_library_works_without_posix():
    code = """
import contextlib, os, signal, numpy as np
import filelock, platformdirs  # which have code of their own for Windows
filelock.FileLock = lambda *_: contextlib.nullcontext()
for name in ("O_NONBLOCK", "geteuid", "getuid", "fork", "register_at_fork", "sched_getaffinity"):
    delattr(os, name)
del signal.pthread_sigmask
import convplan.codegen.runtime.pool
from convplan.codegen.compiling import cache
convplan.codegen.runtime.pool._POOL.is_native = False

assert (convplan.conv(np.ones((4, 32, 30, 30), "f"), np.ones((32, 32, 1, 1), "f"), threads=2) == 32).all()
assert cache.cached(["key"], lambda: b"a\\r\\n\\x1a") == b"a\\r\\n\\x1a"
for path in cache.folder().glob("kernels/*/*"):
    path.chmod(0o666)  # as Windows reports any writable file
assert cache.cached(["key"], lambda: b"made again") == b"a\\r\\n\\x1a"
assert convplan.export_tuning(cache.folder() / "exported.json") == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_file_that_a_reader_has_open_is_replaced_once_it_is_closed(tmp_path, monkeypatch):
    real, refusals = Path.replace, [PermissionError()] * 2

    def replace(draft, path):
        if refusals:
            raise refusals.pop()
        return real(draft, path)

    monkeypatch.setattr(Path, "replace", replace)
    cache.write_whole(tmp_path / "tuning.json", b"new", durable=True)
    assert os.listdir(tmp_path) == ["tuning.json"] and (tmp_path / "tuning.json").read_bytes() == b"new"


def test_clearing_passes_over_an_entry_that_a_reader_has_open(monkeypatch):
    for number in range(3):
        cache.cached([number], lambda: b"code")
    real, busy = Path.unlink, cache.digest([0])

    def unlink(path):
        if path.name == busy:
            raise PermissionError
        real(path)

    monkeypatch.setattr(Path, "unlink", unlink)
    cache.clear()
    assert cache.usage()[0] == 1
