"""Emits the test of whether the processor and the system allow a target's instructions. It uses none of them itself."""

from __future__ import annotations

import functools

from convplan.codegen.cpu.builder import LlvmFunction, LlvmValue
from convplan.codegen.targets import system
from convplan.codegen.targets.cpu import CpuTarget

_EAX, _EBX, _ECX, _EDX = range(4)
# Where CPUID reports each feature: the leaf, the subleaf, the register and the bit.
_X86_FLAGS = {
    "sse2": (1, 0, _EDX, 26),
    "fma": (1, 0, _ECX, 12),
    "avx": (1, 0, _ECX, 28),
    "f16c": (1, 0, _ECX, 29),
    "bmi": (7, 0, _EBX, 3),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "amx-bf16": (7, 0, _EDX, 22),
    "amx-tile": (7, 0, _EDX, 24),
    "amx-int8": (7, 0, _EDX, 25),
    "avxvnni": (7, 1, _EAX, 4),
    "avx512bf16": (7, 1, _EAX, 5),
}
_HAS_XGETBV = (1, 0, _ECX, 27)
_SAVED_REGISTERS = {"avx": 0x6, "avx512f": 0xE0, "amx-tile": 0x60000}  # the bits of XCR0 that the system must have set
# llvmlite has an assembler only for its host, so these two functions are given as machine code.
_MACHINE_CODE = {
    # (leaf, subleaf, results): push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; four stores; pop rbx; ret
    "cpuid": ("i32, i32, ptr", "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3"),
    # (result): xor ecx, ecx; xgetbv; mov [rdi], eax; ret
    "xgetbv": ("ptr", "31c9 0f01d0 8907 c3"),
}


def can_run(fn: LlvmFunction, target: CpuTarget) -> LlvmValue:
    if target.is_x86:
        return _can_run_x86(fn, target)
    found = fn.constant("i1", 1)
    for name, flag in system.ARM_FLAGS.items():
        if name in target.features:
            entry, bit = flag.linux
            found &= (fn.call("getauxval", "i64", 0, fn.constant("i64", entry)) >> bit & 1).ne(0)
    return found


def _can_run_x86(fn: LlvmFunction, target: CpuTarget) -> LlvmValue:
    for name, (parameters, code) in _MACHINE_CODE.items():
        text = "".join(f"\\{byte:02X}" for byte in bytes.fromhex(code))
        prologue = f'prologue [{len(text) // 3} x i8] c"{text}"'
        fn.module.declarations[name] = f"define void @{name}({parameters}) naked nounwind {prologue} {{ unreachable }}"
    results = fn.stack(16)

    def cpuid(leaf: int, subleaf: int, register: int) -> LlvmValue:
        fn.call("cpuid", "void", 0, fn.constant("i32", leaf), fn.constant("i32", subleaf), results)
        return results.at(register, "i32").load("i32")

    asked = functools.cache(cpuid)  # in a virtual machine each question takes long

    def has(leaf: int, subleaf: int, register: int, bit: int) -> LlvmValue:
        return (asked(0, 0, _EAX) >= leaf) & (asked(leaf, subleaf, register) >> bit & 1).ne(0)

    def system_allows() -> list[LlvmValue]:
        fn.call("xgetbv", "void", 0, results)
        allows = (results.load("i32") & saved).eq(saved)
        if "amx-tile" in target.features:
            allows &= fn.call("syscall", "i64", 0, *(fn.constant("i64", each) for each in system.TILE_REQUEST)).eq(0)
        return [allows]

    found = functools.reduce(LlvmValue.__and__, (has(*_X86_FLAGS[name]) for name in sorted(target.features)))
    if saved := sum(bits for name, bits in _SAVED_REGISTERS.items() if name in target.features):
        (found,) = fn.either(found & has(*_HAS_XGETBV), system_allows, lambda: [fn.constant("i1", 0)])
    return found
