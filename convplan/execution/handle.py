"""What a layer and a network share: compiled passes, and the checked memory that is bound to them."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

from convplan.codegen.ir.sizes import SizeRange, Sizes
from convplan.execution.bound_memory import BoundMemory
from convplan.execution.caller_threads import CallerThreads
from convplan.execution.compiled_pass import Addresses, CompiledPass, Launch
from convplan.execution.entry_point import EntryPoint
from convplan.execution.forks import mend_after_fork
from convplan.execution.zero_points import ZeroPoints
from convplan.layouts.checks import whole_number
from convplan.layouts.errors import BindError, ConvPlanError, UnsupportedError, shown
from convplan.layouts.layout import Layout
from convplan.memory.device import HOST, Device
from convplan.memory.gpu_arrays import as_gpu_array
from convplan.memory.tensor import Tensor, new_tensor
from convplan.problem.passes import PARTS, PASSES
from convplan.problem.roles import Role

P = TypeVar("P", bound=CompiledPass)


class Handle(Generic[P]):
    _kind: ClassVar[str]  # for messages: "layer" or "network"
    _for_more_passes: ClassVar[str]  # what to tell the user who asks for one that it lacks

    def __init__(
        self,
        passes: Mapping[str, P],
        roles: Mapping[str, Role],
        ranges: Sequence[SizeRange],
        device: Device,
        threads: int,
        zero_points: Mapping[str, Sequence[ZeroPoints]],
    ) -> None:
        self._passes = passes
        self._ranges = ranges
        self._sizes = Sizes({each.name: each.typical for each in ranges})
        self._pass_names = tuple(name for name in PASSES if name in passes)
        self._roles = tuple(name for name, role in roles.items() if any(map(role.is_used_by, self.passes)))
        self._device = device
        self._threads = threads
        scratch_sizes = [each.scratch_size for each in passes.values()]
        self._memory = BoundMemory(roles, device, scratch_sizes, self._kind, zero_points)
        self._launches: dict[str, Launch] = {}  # by the name that `execute` was given
        self._ready: dict[str, Launch] = {}  # those whose bindings have been checked since they last changed
        self._entry_points: dict[str, EntryPoint] = {}  # for the present bindings
        self._unprepared: set[str] = set()  # roles that were bound after the last complete preparation
        self._new_locks()
        mend_after_fork(self, Handle._new_locks)

    @property
    def passes(self) -> tuple[str, ...]:
        return self._pass_names

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles that the compiled passes use."""
        return self._roles

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def sizes(self) -> dict[str, int]:
        """The present value of each `Size`, by its name."""
        return dict(self._sizes.given)

    def resize(self, /, **sizes: int) -> None:
        """Run at these sizes from now on, and release the roles whose shapes vary. Nothing is compiled."""
        with self._lock:
            self._check_open()
            new = Sizes.checked(self._ranges, {**self._sizes.given, **sizes})
            if new.given == self._sizes.given:
                return
            passes = {name: each.at(new) for name, each in self._passes.items()}
            self._ready, self._launches, self._entry_points = {}, {}, {}
            try:
                self._memory.resize(new, [each.scratch_size for each in passes.values()])
            finally:  # even if it is interrupted, the kernels and the checks of memory must agree on the sizes
                if self._memory.sizes is new:
                    self._passes, self._sizes = passes, new

    def shape(self, role: str) -> tuple[int, ...]:
        """The logical shape of `role`, at the present sizes."""
        return self._memory.role(role).shape

    def layout(self, role: str) -> Layout:
        return self._memory.role(role).layout

    def tensor(self, role: str, data: Any = None) -> Tensor:
        """A new tensor for `role`: zeros, or `data` converted."""
        spec = self._memory.role(role)
        return new_tensor(spec.shape, spec.element, spec.layout, self._device, data, f"data for {role}", self._threads)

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
            self._ready.clear()
            before = self._unprepared
            self._unprepared = before | memory.keys()
            try:
                self._memory.bind(memory)
            except ConvPlanError:
                self._unprepared = before
                raise
            self._entry_points.clear()
            self._prepare()

    def bound(self, role: str) -> Any:
        """The object that was bound to `role`, or None."""
        return self._memory.given(role)

    def release(self, *roles: str) -> None:
        """Release the memory bound to these roles, or to all roles if none is named."""
        with self._lock:
            self._ready.clear()
            self._memory.release(roles)
            self._entry_points.clear()

    def scratch_size(self, pass_name: str | None = None) -> int:
        """Bytes of scratch for one pass, or enough for every pass."""
        self._check_open()
        names = self._passes if pass_name is None else self._parts(pass_name)
        return max(self._passes[name].scratch_size for name in names)

    def execute(self, pass_name: str, *, thread: int | None = None, stream: Any = None) -> None:
        """Run a pass on the thread pool or, given `thread`, as one of `threads` concurrent callers.

        On a GPU the pass is enqueued on `stream`, or on the current one.
        """
        if stream is not None:
            self._device.check_stream(stream)
        if thread is not None:
            thread = whole_number(thread, "thread", 0, self._threads - 1)
        if thread is None or self._threads == 1:
            with self._lock:
                self._launch(pass_name).run(stream)
        else:
            self._callers.execute(pass_name, thread, lambda: self._launch(pass_name).job_for_callers)

    def entry_point(self, pass_name: str) -> EntryPoint:
        """The pass as a native function on the memory that is bound now, for the caller's own threads."""
        with self._lock:
            passes = [self._passes[name] for name in self._parts(pass_name)]
            if self._device is not HOST:
                raise UnsupportedError("entry_point is for work on the CPU; on a GPU, execute only enqueues the work")
            addresses = self._addresses(pass_name)
            if pass_name not in self._entry_points:
                memory = self._memory.bindings, self._memory.own_scratch
                self._entry_points[pass_name] = EntryPoint(passes, addresses, memory)
            return self._entry_points[pass_name]

    def synchronize(self) -> None:
        """Wait until every pass that has been enqueued is complete. On a CPU, `execute` has already waited."""
        self._device.synchronize()

    def close(self) -> None:
        """Free the code and the scratch, and release all bound memory. Waits for a pass that is running."""
        with self._lock:
            if self._passes:
                self.synchronize()
            self._ready, self._launches, self._entry_points, self._passes = {}, {}, {}, {}
            self._memory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _launch(self, pass_name: str) -> Launch:
        """The launch for `pass_name`, pointed at memory that has been checked."""
        if type(pass_name) is str and pass_name in self._ready:
            self._memory.check_changes()
            return self._ready[pass_name]
        passes = [self._passes[name] for name in self._parts(pass_name)]
        addresses = self._addresses(pass_name)
        for compiled in passes:
            compiled.point(addresses)
        if pass_name not in self._launches:
            self._launches[pass_name] = passes[0].chain(passes)
        self._ready[pass_name] = self._launches[pass_name]
        return self._ready[pass_name]

    def _addresses(self, pass_name: str) -> Addresses:
        """The addresses that a pass uses, after checking the memory and preparing the filters."""
        self._memory.check_changes()
        self._prepare()  # in case a bind was interrupted
        return self._memory.for_pass(pass_name, PARTS[pass_name], self.scratch_size(pass_name))

    def _prepare(self) -> None:
        if self._unprepared:
            # Moved memory counts as unbound. `execute` refuses until it is bound again, which prepares anew.
            addresses = self._memory.in_place()
            for compiled in self._passes.values():
                compiled.prepare(addresses, self._unprepared)
            self._unprepared = set()

    def _new_locks(self) -> None:
        self._lock = threading.Lock()
        self._callers = CallerThreads(self._threads, self._lock)

    def _parts(self, pass_name: str) -> tuple[str, ...]:
        """The compiled passes that `pass_name` runs."""
        self._check_open()
        available = [name for name, parts in PARTS.items() if set(parts) <= self._passes.keys()]
        if not isinstance(pass_name, str) or pass_name not in available:
            raise BindError(
                f"pass {shown(pass_name)} is not among this {self._kind}'s ({', '.join(available)}); "
                f"{self._for_more_passes}"
            )
        return (pass_name,) if pass_name in self._passes else PARTS[pass_name]

    def _check_open(self) -> None:
        if not self._passes:
            raise BindError(f"this {self._kind} is closed; make another with create_{self._kind}")
