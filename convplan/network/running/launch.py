"""Runs compiled steps in one native call or, for a profile, times them one by one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from convplan.execution.compiled_pass import CompiledPass, Launch
from convplan.layouts.memo import cached_property
from convplan.memory.device import Device

Timings: TypeAlias = list[tuple[CompiledPass, float]]  # seconds, in the order of running
_timings: ContextVar[Timings | None] = ContextVar("timings", default=None)


@contextlib.contextmanager
def timing_steps() -> Iterator[Timings]:
    """Time the steps of every network that this thread runs inside the context, and collect them in a list."""
    found: Timings = []
    token = _timings.set(found)
    try:
        yield found
    finally:
        _timings.reset(token)


def is_timing() -> bool:
    return _timings.get() is not None


class NetworkLaunch:
    def __init__(self, steps: Sequence[CompiledPass], device: Device) -> None:
        self._steps, self._device = steps, device
        self._whole = steps[0].chain(steps)

    def run(self, stream: Any = None) -> None:
        timings = _timings.get()
        if timings is None:
            self._whole.run(stream)
            return
        self._device.synchronize()
        for step, launch in zip(self._steps, self._apart, strict=True):
            start = time.perf_counter()
            launch.run(stream)
            self._device.synchronize()
            timings.append((step, time.perf_counter() - start))

    @property
    def job_for_callers(self) -> Any:
        return self._whole.job_for_callers

    @cached_property
    def _apart(self) -> list[Launch]:
        return [each.chain([each]) for each in self._steps]
