"""The `Layer` handle."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from convplan.codegen.cpu.pool import Job
from convplan.execution.bound_memory import BoundMemory
from convplan.execution.caller_threads import Team
from convplan.execution.cpu_pass import CompiledPass
from convplan.layouts.checks import whole_number
from convplan.layouts.errors import BindError, ConvPlanError, UnsupportedError, shown
from convplan.layouts.layout import Layout
from convplan.memory.devices import Device
from convplan.memory.gpu_arrays import as_gpu_array
from convplan.memory.tensor import Tensor, new_tensor
from convplan.planning.plan import Plan
from convplan.problem.conv_descriptor import PARTS, ConvDescriptor
from convplan.problem.roles import roles

if TYPE_CHECKING:
    from convplan.execution.gpu_pass import GpuPass


class Layer:
    """Compiled passes and the memory bound to them. `create_layer` makes one."""

    def __init__(
        self,
        desc: ConvDescriptor,
        device: Device,
        threads: int,
        flushes: bool,
        plan: Plan,
        passes: Mapping[str, CompiledPass | GpuPass],
        explain: Callable[[Mapping[str, int]], str],
    ) -> None:
        """`explain` is given the bytes of scratch of each pass."""
        self._desc, self._threads, self._flushes = desc, threads, flushes
        self._plan, self._passes, self._explain = plan, passes, explain
        self._device, self._gpu = device.name, device.gpu
        self._memory = BoundMemory(roles(desc, device.target), device.gpu, [p.scratch_size for p in passes.values()])
        if not self._gpu:  # which allocates at `bind`, if none is given by then
            self._memory.scratch()
        self._jobs: dict[tuple[str, bool], Job] = {}  # by pass, and whether the caller's threads run it
        self._ready: dict[tuple[str, bool], Job] = {}  # those of the checked passes
        self._checked: set[str] = set()  # passes whose bindings have been checked since they changed
        self._unprepared: set[str] = set()  # roles that were bound after the last complete preparation
        self._new_locks()
        _LAYERS.add(self)

    @property
    def descriptor(self) -> ConvDescriptor:
        return self._desc

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def passes(self) -> tuple[str, ...]:
        return self._plan.passes

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def device(self) -> str:
        return self._device

    def layout(self, role: str) -> Layout:
        return self._memory.role(role).layout

    def tensor(self, role: str, data: Any = None) -> Tensor:
        """A new tensor for `role`: zeros, or `data` converted."""
        spec = self._memory.role(role)
        return new_tensor(spec.shape, spec.element, spec.layout, self._gpu, data, f"data for {role}", self._threads)

    def wrap(self, role: str, array: Any) -> Tensor:
        """A tensor over memory that already has the role's physical shape. Its halos and unused lanes must be zero."""
        spec = self._memory.role(role)
        try:
            on_gpu = as_gpu_array(array, "data")
            tensor = Tensor(on_gpu.holding(spec.element.dtype) if on_gpu else array, spec.layout, spec.shape)
        except BindError as error:
            raise BindError(f"cannot wrap {role}: {error}") from None
        if tensor.dtype != spec.element.dtype:
            raise BindError(f"cannot wrap {role}: the array has type {tensor.dtype}; it must be {spec.element.name}")
        tensor._threads = self._threads
        return tensor

    def bind(self, /, **memory: Any) -> None:
        """Use this memory for these roles, or as `scratch`. Nothing is copied; on an error nothing changes."""
        with self._lock:
            self._check_open()
            self._forget_checks()
            before, self._unprepared = self._unprepared, self._unprepared | memory.keys()
            try:
                self._memory.bind(memory)
            except ConvPlanError:
                self._unprepared = before
                raise
            self._prepare()

    def bound(self, role: str) -> Any:
        """What was bound to `role`, or None."""
        return self._memory.given(role)

    def release(self, *roles: str) -> None:
        """Let go of what is bound to these roles, or with none given, to all."""
        with self._lock:
            self._forget_checks()
            self._memory.release(roles)

    def scratch_size(self, pass_name: str | None = None) -> int:
        """Bytes of scratch for one pass, or enough for every pass."""
        self._check_open()
        names = self._passes if pass_name is None else self._parts(pass_name)
        return max(self._passes[name].scratch_size for name in names)

    def execute(self, pass_name: str, *, thread: int | None = None, stream: Any = None) -> None:
        """Run a pass on the pool or, given `thread`, as that one of `threads` concurrent callers.

        On a GPU the pass is enqueued on `stream`, or on the current one.
        """
        if stream is not None:
            raise BindError("stream is for layers on a GPU, and this one is on the CPU; leave it out")
        if thread is None:
            with self._lock:
                self._job(pass_name, False).run()
        else:
            index = whole_number(thread, "thread", 0, self._threads - 1)
            self._team.execute(pass_name, index, lambda: self._job(pass_name, True))

    def synchronize(self) -> None:
        """Wait until every pass that has been enqueued is complete. On a CPU, `execute` has already waited."""

    def explain(self) -> str:
        """The plan in words, with its reasons."""
        self._check_open()
        return self._explain({name: compiled.scratch_size for name, compiled in self._passes.items()})

    def source(self, pass_name: str) -> str:
        return "\n".join(self._passes[name].source() for name in self._parts(pass_name))

    def assembly(self, pass_name: str) -> str:
        return "\n".join(self._passes[name].assembly() for name in self._parts(pass_name))

    def close(self) -> None:
        """Free the code and the scratch, and let go of all bound memory. Waits for a pass that is running."""
        with self._lock:
            self._forget_checks()
            self._memory.release(())
            self._jobs, self._passes, self._memory.own_scratch = {}, {}, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise UnsupportedError("a Layer holds machine code and cannot be copied; keep its descriptor and plan instead")

    def __repr__(self) -> str:
        return f"<{'Layer' if self._passes else 'closed Layer'} {'/'.join(self.passes)} of {self._desc!r}>"

    def _execute_at(self, pass_name: str, addresses: Mapping[str, int]) -> None:
        """Repeat an earlier `execute` on a CPU with other memory for every role and `scratch`, without any check.

        For `convplan.oneshot`, which knows that the memory has the very form that `bind` accepted before.
        """
        with self._lock:
            self._forget_checks()
            self._passes[pass_name].point(addresses, addresses["scratch"])
            self._jobs[pass_name, False].run()

    def _job(self, pass_name: str, own_threads: bool) -> Job:
        key = pass_name, own_threads
        if type(pass_name) is str and key in self._ready:
            self._memory.check_in_place()
            return self._ready[key]
        passes = [compiled for compiled in self._pointed(pass_name) if isinstance(compiled, CompiledPass)]
        if key not in self._jobs:
            steps = []
            for compiled in passes:
                steps += compiled.call.steps(self._desc.input_shape[0])
            threads = self._threads if own_threads else max(compiled.threads for compiled in passes)
            self._jobs[key] = Job(steps, threads, self._flushes)
        return self._ready.setdefault(key, self._jobs[key])

    def _pointed(self, pass_name: str) -> list[CompiledPass | GpuPass]:
        parts = self._parts(pass_name)
        self._memory.check_in_place()
        if pass_name not in self._checked:
            self._prepare()  # in case a bind was interrupted
            addresses = self._memory.for_pass(pass_name, parts, self.scratch_size(pass_name))
            for name in parts:
                self._passes[name].point(addresses, addresses["scratch"])
            self._checked.add(pass_name)
        return [self._passes[name] for name in parts]

    def _forget_checks(self) -> None:
        self._ready.clear()
        self._checked.clear()

    def _prepare(self) -> None:
        if self._unprepared:
            # Moved memory counts as unbound. `execute` refuses until it is bound again, which prepares anew.
            addresses = self._memory.in_place()
            for compiled in self._passes.values():
                compiled.prepare(addresses, self._unprepared, self._flushes)
            self._unprepared = set()

    def _new_locks(self) -> None:
        self._lock = threading.Lock()
        self._team = Team(self._threads, self._lock)

    def _parts(self, pass_name: str) -> tuple[str, ...]:
        self._check_open()
        available = [name for name, parts in PARTS.items() if all(part in self._passes for part in parts)]
        if not isinstance(pass_name, str) or pass_name not in available:
            raise BindError(
                f"pass {shown(pass_name)} is not among this layer's ({', '.join(available)}); see create_layer's passes"
            )
        return PARTS[pass_name]

    def _check_open(self) -> None:
        if not self._passes:
            raise BindError("this layer is closed; make another with create_layer")


def _after_fork() -> None:
    """The threads that were using a layer do not exist in the child."""
    for layer in _LAYERS:
        layer._new_locks()


_LAYERS: weakref.WeakSet[Layer] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
