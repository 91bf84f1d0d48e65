"""Compiles LLVM IR and loads it into this process."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from convplan.codegen.compiling.cache import cached
from convplan.codegen.compiling.headroom import has_room_to_unload, require_headroom
from convplan.codegen.cpu import windows
from convplan.codegen.targets.cpu import CpuTarget

COMPILER = (llvmlite.__version__, llvm.llvm_version_info)

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# llvmlite holds this lock in every call, its finalisers' too. A fork waits for the lock. Otherwise a child could
# inherit it locked, with LLVM's state half changed.
_compiling = llvm.ffi.lib._lock._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling._at_fork_reinit
    )

# LLVM's objects for each library. They are held here so that only `_unload` decides when they go.
_loaded: dict[int, tuple[_Linker, Any]] = {}
_LIBRARIES_PER_LINKER = 16


class _Loading(NamedTuple):
    """A linker, and the kind of code that it can load wherever the system has room."""

    use_jit_link: bool
    code_model: str
    relocations: str


# JITLink maps code and constants as one block, so the code may reach them by 32-bit offsets.
_IN_ONE_BLOCK = _Loading(True, "small", "pic")
# llvmlite has only RuntimeDyld on Windows. That maps them apart, perhaps with a large array between them, and aborts
# if an offset does not fit. So this code holds whole 64-bit addresses.
_IN_PIECES = _Loading(False, "large", "static")


def _loading(target: CpuTarget) -> _Loading:
    return _IN_PIECES if target.is_windows else _IN_ONE_BLOCK


@functools.cache
def _machine(target: CpuTarget) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Features alone say what may be emitted: a CPU's name can promise more than a virtual machine gives.
    features = sorted(target.features)
    if target.is_x86:
        features.append("fast-dpwssd")  # or LLVM splits that instruction in two
    loading = _loading(target)
    return llvm.Target.from_triple(windows.object_triple(target)).create_target_machine(
        features=",".join("+" + feature for feature in features),
        opt=2,
        reloc=loading.relocations,
        codemodel=loading.code_model,
    )


def _translate(ir: str, target: CpuTarget, emitter: str) -> Any:
    with _compiling:
        require_headroom("compile a kernel", len(ir))
        machine = _machine(target)
        ir = windows.with_stack_probe(ir, target)
        # The emitters write final vector code, so no IR pass is run. A context of its own frees a module's constants.
        with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
            module.triple = windows.object_triple(target)
            module.data_layout = str(machine.target_data)
            module.verify()
            return getattr(machine, emitter)(module)


def object_code(ir: str, target: CpuTarget) -> bytes:
    return bytes(_translate(ir, target, "emit_object"))


def assembly(ir: str, target: CpuTarget) -> str:
    return str(_translate(ir, target, "emit_assembly"))


class _Linker:
    """An LLJIT instance. Making one is slow, and it leaks a little for each library, so a few libraries share one."""

    latest: ClassVar[dict[_Loading, _Linker]] = {}

    def __init__(self, loading: _Loading) -> None:
        self.instance = llvm.create_lljit_compiler(use_jit_link=loading.use_jit_link)
        self.linked = self.alive = 0  # libraries

    @classmethod
    def with_room(cls, loading: _Loading) -> _Linker:
        old = cls.latest.get(loading)
        if old and old.linked < _LIBRARIES_PER_LINKER:
            return old
        cls.latest[loading] = cls(loading)
        if old and not old.alive:
            old.instance.close()
        return cls.latest[loading]


class Library:
    """Loaded machine code. It is unmapped when the last reference to this object is dropped."""

    def __init__(self, source: str | bytes, target: CpuTarget, symbols: Sequence[str]) -> None:
        """`source` is IR, or the object code made from it."""
        if isinstance(source, str):
            source = cached(("object", COMPILER, target, source), functools.partial(object_code, source, target))
        builder = llvm.JITLibraryBuilder().add_object_img(source).add_current_process()
        for name, address in windows.c_functions().items():
            builder.import_symbol(name, address)
        for symbol in symbols:
            builder.export_symbol(symbol)
        with _compiling:
            require_headroom("load a kernel", len(source))
            linker = _Linker.with_room(_loading(target))
            linker.linked += 1
            linker.alive += 1  # before linking, during which the collector may unload its other libraries
            tracker = builder.link(linker.instance, f"convplan{linker.linked}")
            _loaded[id(tracker)] = linker, tracker
        weakref.finalize(self, _unload, id(tracker)).atexit = False  # other threads may still run it at exit
        self.addresses: dict[str, int] = {symbol: tracker[symbol] for symbol in symbols}


def _unload(key: int) -> None:
    with _compiling:
        if has_room_to_unload():  # or else the code stays, which is better than an abort
            linker, tracker = _loaded.pop(key)
            tracker.close()
            linker.alive -= 1
            if not linker.alive and linker not in _Linker.latest.values():
                linker.instance.close()
