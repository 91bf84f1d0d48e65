"""Runs a job on one thread and times each work item. Python between the items would evict their data."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Sequence

import numpy as np

from convplan.codegen.cpu import jit
from convplan.codegen.cpu.builder import LlvmModule
from convplan.codegen.runtime.atomics import word_at
from convplan.codegen.runtime.pool import JobStep
from convplan.codegen.runtime.workers import STEP_WORDS
from convplan.codegen.targets.cpu import host_target
from convplan.layouts.errors import UnsupportedError

_RUN = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


def item_seconds(steps: Sequence[JobStep]) -> list[np.ndarray]:
    """The time of each item of each step. All run as thread 0, whose scratch stays in cache as each core's would."""
    words, ends = np.array(steps, np.int64), np.cumsum([0, *(step.items for step in steps)])
    marks = np.full((ends[-1] + 1, 2), 0, np.int64)  # seconds and nanoseconds. Filling it maps its pages
    _RUN(_library().addresses["timed"])(words.ctypes.data, len(steps), marks.ctypes.data)
    seconds = np.maximum(np.diff(marks, axis=0) @ [1, 1e-9], 1e-9)
    return np.split(seconds, ends[1:])[:-1]


@functools.cache
def _library() -> jit.Library:
    """timed(steps, count, marks): read the clock into `marks` at the start, and after each item."""
    if host_target().is_windows:
        raise UnsupportedError("timing work items needs a POSIX clock; give one number of threads")
    module = LlvmModule()
    fn = module.function("timed", "ptr", "i64", "ptr")
    steps, count, marks = fn.arguments
    clock, thread = fn.constant("i32", time.CLOCK_MONOTONIC), count.constant(0)
    fn.call("clock_gettime", "i32", 0, clock, marks)
    with fn.loop(count, [count.constant(1)]) as each:
        step = steps.at(each.index * STEP_WORDS, "i64")
        function, arguments = (word_at(step, i).load("ptr") for i in (0, 1))
        items, first, images = (word_at(step, i).load("i64") for i in (2, 3, 4))
        with fn.loop(items) as item:
            fn.do(f"call void {function.name}({arguments}, {item.index}, {thread}, {first}, {images})")
            fn.call("clock_gettime", "i32", 0, clock, marks.at((each.values[0] + item.index) * 2, "i64"))
        each.values = [each.values[0] + items]
    return jit.Library(str(module), host_target("generic"), ["timed"])
