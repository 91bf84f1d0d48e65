"""Runs one pass of a convolution on oneDNN's C interface, at its fastest: with its own layouts and packed weights."""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convplan.layouts.elements import element
from convplan.layouts.errors import UnsupportedError
from convplan.memory.arrays import allocate
from convplan.problem.conv_descriptor import ConvDescriptor

INSTALL = "pip install 'convplan[onednn]'"

# Constants from oneDNN 3's dnnl_types.h.
_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_CPU = _ANY_LAYOUT = _IN_ORDER = 1
_TRAINING, _INFERENCE = 64, 96
_ALGORITHMS = {"convolution": 3, "deconvolution": 10}  # "auto", and deconvolution's only algorithm
_MEMORY_OF_ARGUMENT = 255  # a query
_MOST_AXES = 12
# oneDNN's argument numbers for each pass's input, filter and output, or for their gradients.
_ARGUMENTS = {"fwd": (1, 33, 17), "bwd": (129, 33, 145), "upd": (1, 161, 145)}


class _Operand(ctypes.Structure):
    _fields_ = (("number", c_int), ("memory", c_void_p))


class _Refused(Exception):
    """oneDNN has no kernel for the layer."""


class OneDnnPass(NamedTuple):
    library: Any
    threads: int
    primitive: c_void_p
    stream: c_void_p
    arguments: Any

    def run(self) -> None:
        self.library.omp_set_num_threads(self.threads)
        self.library.dnnl_primitive_execute(self.primitive, self.stream, len(self.arguments), self.arguments)
        self.library.dnnl_stream_wait(self.stream)


def version() -> str | None:
    """oneDNN's version, or None if it is not installed."""
    library = _library()
    return library and ".".join(map(str, library.dnnl_version()[:3]))


@functools.cache
def _library() -> Any:
    """Load the library that CONVPLAN_ONEDNN names, or else this Python environment's, or else the system's."""
    own = Path(sys.prefix, "lib", "libdnnl.so.3")
    file = os.environ.get("CONVPLAN_ONEDNN") or (str(own) if own.exists() else ctypes.util.find_library("dnnl"))
    if not file:
        return None
    try:
        library = ctypes.CDLL(file)
        library.dnnl_version.restype = ctypes.POINTER(c_int)
        library.dnnl_primitive_desc_query_md.restype = c_void_p
        library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
        library.omp_set_num_threads  # noqa: B018  (other builds cannot be told how many threads to use)
    except (OSError, AttributeError) as error:
        raise UnsupportedError(f"{file} is not oneDNN 3 with OpenMP ({error}); {INSTALL}, or pass --alone") from None
    if (major := library.dnnl_version()[0]) != 3:
        raise UnsupportedError(f"{file} is oneDNN {major}, and convplan calls version 3; {INSTALL}, or pass --alone")
    return library


@contextlib.contextmanager
def prepared(desc: ConvDescriptor, pass_name: str, threads: int) -> Iterator[OneDnnPass | None]:
    """The pass, ready to run on random data. None if oneDNN is not installed, or does not support the layer."""
    types = desc.dtype, desc.filter_dtype, desc.output_dtype
    with contextlib.ExitStack() as objects:
        found = None
        if _library() and 1 <= len(desc.stride) <= 3 and _TYPES.keys() >= set(types):
            with contextlib.suppress(_Refused):
                found = _PassBuilder(objects, desc, threads).build(pass_name)
        yield found


class _PassBuilder:
    def __init__(self, objects: contextlib.ExitStack, desc: ConvDescriptor, threads: int) -> None:
        self._objects, self._desc, self._threads = objects, desc, threads
        self._library = _library()
        self._library.omp_set_num_threads(threads)  # oneDNN plans for this number
        self._engine = self._make("engine", "engine_create", _CPU, ctypes.c_size_t(0))

    def build(self, pass_name: str) -> OneDnnPass:
        desc, plan = self._desc, self._plan(pass_name)
        types = desc.dtype, desc.filter_dtype, desc.output_dtype
        numbers = _ARGUMENTS[pass_name]
        arguments = [_Operand(number, self._memory(plan, number, t)) for number, t in zip(numbers, types, strict=True)]
        primitive = self._make("primitive", "primitive_create", plan)
        stream = self._make("stream", "stream_create", self._engine, _IN_ORDER)
        ready = OneDnnPass(self._library, self._threads, primitive, stream, (_Operand * 3)(*arguments))
        if self._library.dnnl_primitive_execute(primitive, stream, 3, ready.arguments):
            raise _Refused
        return ready

    def _plan(self, pass_name: str) -> c_void_p:
        """Create what oneDNN calls the pass's "primitive descriptor"."""
        desc = self._desc
        inputs, outputs, groups = desc.input_shape[1], desc.output_shape[1], desc.groups
        channels = (groups, outputs // groups, inputs // groups) if groups > 1 else (outputs, inputs)
        x, y = self._shape(desc.input_shape, desc.dtype), self._shape(desc.output_shape, desc.output_dtype)
        w = self._shape((*channels, *desc.filter_shape[2:]), desc.filter_dtype)
        low = [before for before, _ in desc.padding]
        high = [after - extra for (_, after), extra in zip(desc.padding, desc.output_padding, strict=True)]
        geometry = [*map(_sizes, (desc.stride, [step - 1 for step in desc.dilation], low, high))]
        kind = "deconvolution" if desc.transposed else "convolution"

        def make(direction: str, *arguments: Any) -> c_void_p:
            function = f"{kind}_{direction}_primitive_desc_create"
            return self._make("primitive_desc", function, self._engine, *arguments, None)  # no attributes

        algorithm, no_bias = _ALGORITHMS[kind], None
        purpose = _INFERENCE if pass_name == "fwd" else _TRAINING
        forward = make("forward", purpose, algorithm, x, w, no_bias, y, *geometry)
        if pass_name == "bwd":
            return make("backward_data", algorithm, x, w, y, *geometry, forward)
        if pass_name == "upd":
            return make("backward_weights", algorithm, x, w, no_bias, y, *geometry, forward)
        return forward

    def _shape(self, shape: Sequence[int], dtype: str) -> c_void_p:
        arguments = len(shape), _sizes(shape), _TYPES[dtype], _ANY_LAYOUT
        return self._make("memory_desc", "memory_desc_create_with_tag", *arguments)

    def _memory(self, plan: c_void_p, argument: int, dtype: str) -> c_void_p:
        layout = c_void_p(self._library.dnnl_primitive_desc_query_md(plan, _MEMORY_OF_ARGUMENT, argument))
        kind = element(dtype)
        count = self._library.dnnl_memory_desc_get_size(layout) // kind.size
        # Allocated as our own tensors are, since oneDNN's allocator would go without huge pages.
        values = allocate((count,), kind.dtype, zeroed=False)
        # Zeros could run faster than real data.
        values[:] = np.resize(np.random.default_rng(argument).uniform(1, 4, 4099).astype(kind.dtype), count)
        self._objects.callback(lambda: values)  # keeps the array alive as long as oneDNN's objects
        return self._make("memory", "memory_create", layout, self._engine, c_void_p(values.ctypes.data))

    def _make(self, kind: str, function: str, *arguments: Any) -> c_void_p:
        """Create a oneDNN object, which is destroyed when the exit stack closes."""
        made = c_void_p()
        if getattr(self._library, f"dnnl_{function}")(ctypes.byref(made), *arguments):
            raise _Refused
        self._objects.callback(getattr(self._library, f"dnnl_{kind}_destroy"), made)
        return made


def _sizes(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * _MOST_AXES)(*values)
