"""The `Layer` handle on a GPU, where a pass is enqueued and nothing waits for it."""

from __future__ import annotations

from typing import Any

from convplan.codegen.cuda.gpu import Gpu
from convplan.gpu_pass import GpuPass
from convplan.layer import Layer
from convplan.layouts.layout import whole_number


class GpuLayer(Layer):
    _gpu: Gpu

    def execute(self, pass_name: str, *, thread: int | None = None, stream: Any = None) -> None:
        if thread is not None:
            whole_number(thread, "thread", 0, 0)
        with self._lock, self._gpu.current(stream) as handle:
            for compiled in self._pointed(pass_name):
                assert isinstance(compiled, GpuPass)
                compiled.enqueue(handle)

    def release(self, *roles: str) -> None:
        super().release(*roles)
        with self._lock:
            if self._passes:
                self._scratch()  # or `execute` would have to allocate it

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def close(self) -> None:
        if self._passes:
            self.synchronize()
        super().close()
