"""As much of Windows as Linux can try: its machine code, and Python without POSIX's calls."""

import ctypes
import dataclasses
import mmap
import ntpath
import os
import platform
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import system_packages
from harness import check_exact
from test_assembly import best_ir, undefined_symbols

from convplan import ConvDescriptor, UnsupportedError
from convplan.codegen.compiling import cache
from convplan.codegen.cpu import jit
from convplan.codegen.runtime.pool import turns_function
from convplan.codegen.runtime.workers import runtime_module
from convplan.codegen.targets import system, topology, windows_cpus
from convplan.codegen.targets.cpu import described_cpu, host_target, host_targets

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


def relocation_types(code, folder):
    system_packages.require("aarch64-linux-gnu-readelf")
    (folder / "code.o").write_bytes(code)
    listing = subprocess.check_output(["aarch64-linux-gnu-readelf", "-rW", folder / "code.o"], text=True)
    return set(re.findall(r"R_X86_64_\w+", listing))


@pytest.mark.parametrize("isa", ["avx512", "avx2", "generic"])
def test_kernels_reach_any_distance_and_need_nothing_from_a_c_compiler(isa, tmp_path):
    target = described_cpu(isa, WINDOWS)
    desc = ConvDescriptor.parse(LAYER, post_ops=["sin"])
    code = jit.object_code(best_ir(desc, "fwd", target, "winograd") + "\n" + large_frame(100_000), target)
    assert b"__chkstk" in code
    assert undefined_symbols(code) - {"memset", "memcpy"} == {"sinf"}
    assert relocation_types(code, tmp_path) == {"R_X86_64_64"}


def test_the_thread_runtime_reaches_any_distance_and_needs_only_kernel32(tmp_path):
    target = described_cpu("generic", WINDOWS)
    code = jit.object_code(str(runtime_module(target)), target)
    assert undefined_symbols(code) == {
        *("CreateThread", "SwitchToThread", "InitializeSRWLock", "AcquireSRWLockExclusive", "ReleaseSRWLockExclusive"),
        *("InitializeConditionVariable", "SleepConditionVariableSRW", "WakeConditionVariable"),
    }
    assert relocation_types(code, tmp_path) == {"R_X86_64_64"}


FAR_APART = """
import ctypes, mmap
from convplan.codegen.cpu import jit
from convplan.codegen.targets.cpu import described_cpu

target = described_cpu("generic", "x86_64-pc-windows-msvc")
code = jit.object_code('''
    @number = private constant i64 11
    define x86_64_sysvcc ptr @find() nounwind {
      ret ptr @number
    }''', target)

# Fill every gap among the mappings, put 3 GB beyond them, and open single pages on this side of it.
pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(30000)]
data_set = mmap.mmap(-1, 3 << 30, prot=0)
libraries, distances = [], []
for page in pages[-200::20]:
    page.close()
    libraries.append(jit.Library(code, target, ["find"]))
    function = libraries[-1].addresses["find"]
    number = ctypes.CFUNCTYPE(ctypes.c_void_p)(function)()
    assert ctypes.c_int64.from_address(number).value == 11
    distances.append(abs(number - function))
assert max(distances) > 2 << 30

def mapped_code():
    return [line for line in open("/proc/self/maps") if line.split()[1] == "r-xp" and len(line.split()) == 5]

assert mapped_code()
libraries.clear()
assert not mapped_code()
"""


def test_code_finds_constants_beyond_a_large_array_and_is_unmapped_when_dropped():
    subprocess.run([sys.executable, "-c", FAR_APART], check=True)


def test_windows_on_arm_is_told_what_to_use(monkeypatch):
    monkeypatch.setattr(system, "triple", lambda: "aarch64-pc-windows-msvc")
    with pytest.raises(UnsupportedError, match="x86-64 Python"):
        host_targets.__wrapped__()


def test_cores_and_caches_come_from_the_processor_information(tmp_path, monkeypatch):
    """CPUs 0 and 1 are one fast core. CPUs 2 and 3 are slow cores that share an L2."""
    unified, instructions, data = range(3)
    caches = [(0b0011, 1, 48, data), (0b0011, 1, 16, instructions), (0b0011, 2, 2048, unified)]
    caches += [(0b0100, 1, 32, data), (0b1000, 1, 32, data), (0b1100, 2, 1024, unified), (0b1111, 3, 8192, unified)]
    records = [struct.pack("<QQ16x", mask, 0) for mask in (0b0011, 0b0100, 0b1000)]
    records += [struct.pack("<QQBBHIQ", mask, 2, level, 8, 64, kib << 10, kind) for mask, level, kib, kind in caches]
    monkeypatch.setattr(windows_cpus, "_processor_information", lambda: b"".join(records))
    monkeypatch.setattr(windows_cpus, "_records", windows_cpus._records.__wrapped__)
    assert topology.one_for_each_core(range(4), tmp_path) == [0, 2, 3]
    assert system.cache_sizes(tmp_path, [0, 1]) == {"l1": 48 << 10, "l2": 2 << 20, "l3": 8 << 20}
    assert system.cache_sizes(tmp_path, range(4)) == {"l1": 32 << 10, "l2": 512 << 10, "l3": 8 << 20}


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
    real, library, entries = jit.object_code, jit.Library, []

    def as_on_windows(source, target, symbols):
        return library(source, on_windows(target) if set(symbols) <= set(entries) else target, symbols)

    def for_windows(ir, target):
        """Each stage is compiled for Windows, and entered through a function that Linux can call."""
        for name, arguments in re.findall(r"define void @(\w+)\((ptr %\w+(?:, i64 %\w+){4})\)", ir):
            entries.append(name)
            ir = ir.replace(f"@{name}(", f"@{name}.windows(")
            ir += f"\ndefine x86_64_sysvcc void @{name}({arguments}) nounwind {{"
            ir += f"\n  call void @{name}.windows({arguments})\n  ret void\n}}"
        return real(MEMORY_FUNCTIONS + ir, on_windows(target)) if ".windows" in ir else real(ir, target)

    turns_function()  # loads the thread runtime for Linux: one of its functions looks like a stage
    monkeypatch.setattr(jit, "object_code", for_windows)
    monkeypatch.setattr(jit, "Library", as_on_windows)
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
import convplan
from convplan.codegen.compiling import cache

assert (convplan.conv(np.ones((4, 32, 30, 30), "f"), np.ones((32, 32, 1, 1), "f"), threads=2) == 32).all()
assert cache.cached(["key"], lambda: b"a\\r\\n\\x1a") == b"a\\r\\n\\x1a"
for path in cache.folder().glob("kernels/*/*"):
    path.chmod(0o666)  # as Windows reports any writable file
assert cache.cached(["key"], lambda: b"made again") == b"a\\r\\n\\x1a"
assert convplan.export_tuning(cache.folder() / "exported.json") == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_name_that_starts_with_a_tilde_is_no_home(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", ntpath.expanduser)
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "me"))
    monkeypatch.setenv("USERNAME", "me")
    assert cache.with_home("~old.json") == Path("~old.json")
    assert cache.with_home("~/old.json") == tmp_path / "me/old.json"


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
