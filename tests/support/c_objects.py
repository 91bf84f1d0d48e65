"""Builds C programs and shared libraries from what `write_c` and `convplan compile --c` write, and calls them."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import system_packages

from convplan.layouts.elements import element

EXAMPLE = Path(__file__).parents[2] / "docs/examples/run_model.c"
STRICT = ["-O1", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-Wl,--fatal-warnings"]


def build(result, *sources, compiler="gcc", flags=()):
    system_packages.require(compiler)
    folders = {f"-I{Path(each).parent}" for each in sources}
    command = [compiler, *STRICT, *flags, *folders, *map(str, sources), "-lpthread", "-lm", "-o", str(result)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode and not done.stderr, done.stderr
    return result


def example_results(folder, sizes, inputs, like, prefix=(), **keywords):
    """Runs the manual's program on the files of "net" in `folder`. Its outputs have the shapes and types of `like`."""
    if not (folder / "program").exists():
        build(folder / "program", EXAMPLE, folder / "net.o", **keywords)
    files = [folder / f"tensor{number}" for number in range(len(inputs) + len(like))]
    for file, array in zip(files, inputs, strict=False):
        array.tofile(file)
    subprocess.run([*prefix, folder / "program", folder / "net.weights", *map(str, sizes), *files], check=True)
    pairs = zip(files[len(inputs) :], like, strict=True)
    return [np.fromfile(file, each.dtype).reshape(each.shape) for file, each in pairs]


class CTensor(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_int),
        *((name, ctypes.c_char_p) for name in ("name", "type", "layout")),
        ("rank", ctypes.c_int),
    )


class Library:
    """The files of "net" in a folder, as a shared library that also gives out the header's lists."""

    def __init__(self, folder, passes=("fwd",)):
        self.weights = bytes(folder / "net.weights")
        lists = [f"{self._prefix(name)}_{side}" for name in passes for side in ("inputs", "outputs")]
        lines = [f"const net_tensor *get_{each}(void) {{ return {each}(); }}" for each in lists]
        (folder / "lists.c").write_text("\n".join(['#include "net.h"', *lines, ""]))
        library = build(
            folder / "net.so", folder / "lists.c", folder / "net.o", flags=["-shared", "-fPIC", "-Wl,-z,text"]
        )
        self.c = ctypes.CDLL(str(library))
        self.c.net_error.restype = ctypes.c_char_p

    def _prefix(self, pass_name):
        return "net" if pass_name == "fwd" else f"net_{pass_name}"

    def tensors(self, side, pass_name="fwd"):
        function = getattr(self.c, f"get_{self._prefix(pass_name)}_{side}")
        function.restype = ctypes.POINTER(CTensor)
        rows, found = function(), {}
        while rows[len(found)].name is not None:
            found[rows[len(found)].name.decode()] = rows[len(found)]
        return found

    def open(self, threads=0, weights=None):
        """The code and the handle."""
        handle = ctypes.c_void_p(1)
        return self.c.net_open(weights or self.weights, threads, ctypes.byref(handle)), handle

    def measure(self, tensor, sizes):
        shape, size = (ctypes.c_int64 * 8)(), ctypes.c_int64()
        assert self.c.net_shape(words(sizes), ctypes.byref(tensor), shape, ctypes.byref(size)) == 0
        return tuple(shape[: tensor.rank]), size.value

    def run(self, handle, arrays, sizes=(), pass_name="fwd"):
        """`arrays` has the inputs by name. Outputs that it lacks are added, as flat arrays."""
        for name, tensor in self.tensors("outputs", pass_name).items():
            dtype = np.dtype(bool) if tensor.type == b"bool" else element(tensor.type.decode()).dtype
            arrays.setdefault(name, np.zeros(self.measure(tensor, sizes)[1], np.uint8).view(dtype))
        lists = []
        for side in ("inputs", "outputs"):
            tensors = self.tensors(side, pass_name)
            assert all(self.measure(each, sizes)[1] == arrays[name].nbytes for name, each in tensors.items())
            lists.append(words([arrays[name].ctypes.data for name in tensors]))
        function = self.c.net_run if pass_name == "fwd" else getattr(self.c, f"net_{pass_name}")
        assert function(handle, words(sizes), *lists) == 0
        return arrays


def words(numbers):
    return (ctypes.c_int64 * len(numbers))(*numbers) if numbers else None
