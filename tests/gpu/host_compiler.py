"""Builds generated CUDA C for the emulator in emulation/, in NVRTC's place."""

import ctypes
import functools
import itertools
import shutil
import subprocess
from pathlib import Path

import system_packages

import convplan.codegen.cuda

EMULATION = Path(__file__).parent / "emulation"
_FLAGS = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
# Undefined behaviour that NVRTC may exploit where g++ does not. Like a stray access, it ends the process.
_TRAPS = ["-fsanitize=signed-integer-overflow,integer-divide-by-zero,bounds", "-fsanitize-undefined-trap-on-error"]


class Compiler:
    """Builds generated sources, with convplan's own headers, as host libraries."""

    def __init__(self, folder):
        system_packages.require("g++")
        self.folder, self._numbers, self.runtime = folder, itertools.count(), folder / "blocks.so"
        for header in [*Path(convplan.codegen.cuda.__file__).parent.glob("*.cuh"), *EMULATION.iterdir()]:
            shutil.copy(header, folder)
        subprocess.run([*_FLAGS, "-O2", folder / "blocks.cpp", "-o", self.runtime], check=True)
        self.launch = ctypes.CDLL(str(self.runtime)).launch
        self.launch.restype = ctypes.c_char_p
        self.launch.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p]

    @functools.cache  # noqa: B019  (there is one compiler)
    def build(self, source):
        """In place of a cubin, the path of the library."""
        path = self.folder / f"kernel{next(self._numbers)}.so"
        command = [*_FLAGS, *_TRAPS, "-I", self.folder, "-x", "c++", "-", "-x", "none", self.runtime, "-o", path]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        assert result.returncode == 0, result.stderr + source
        return bytes(path)
