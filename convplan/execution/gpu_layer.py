"""The `Layer` handle on a GPU, where a pass is enqueued and nothing waits for it."""

from __future__ import annotations

from typing import Any

from convplan.codegen.cuda.gpu import Gpu
from convplan.execution.binding import Binding
from convplan.execution.gpu_pass import GpuPass
from convplan.execution.layer import Layer
from convplan.layouts.checks import whole_number


class GpuLayer(Layer):
    _gpu: Gpu
    _used_scratch: Binding | None = None  # the layer's own, kept until `close` because a stream or a graph may need it

    def bind(self, /, **memory: Any) -> None:
        super().bind(**memory)
        self._provide_scratch()

    def execute(self, pass_name: str, *, thread: int | None = None, stream: Any = None) -> None:
        if thread is not None:
            whole_number(thread, "thread", 0, 0)
        with self._lock, self._gpu.current(stream) as handle:
            for compiled in self._pointed(pass_name):
                assert isinstance(compiled, GpuPass)
                self._used_scratch = self._used_scratch or self._memory.own_scratch
                compiled.enqueue(handle)

    def release(self, *roles: str) -> None:
        super().release(*roles)
        self._provide_scratch()

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def close(self) -> None:
        if self._passes:
            self.synchronize()
        super().close()
        self._used_scratch = None

    def _provide_scratch(self) -> None:
        """So that `execute` need not allocate. With nothing bound, another `bind` has to come first."""
        with self._lock:
            if self._memory.bindings and "scratch" not in self._memory.bindings:
                self._memory.own_scratch = self._memory.own_scratch or self._used_scratch
                self._memory.scratch()
