"""Runs one kind of one-shot call, and decides when its shape deserves machine code of its own.

Compiling costs as much as about 1e10 operations on a CPU. So a new batch size starts on another batch's plan, which
needs no new code, and a new image size starts on a kernel for a range (`families.py`). A shape gets its own layer once
it has done enough work to pay for one. Work is counted, not timed, so a program gives the same bits on every run.
"""

from __future__ import annotations

import copy
import functools
import math
import threading
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from convplan.codegen.compiling.background import BACKGROUND
from convplan.codegen.ir.sizes import Sizes, ranges_in
from convplan.codegen.targets.cpu import host_target
from convplan.execution.binding import checked_addresses
from convplan.execution.compiled_layer import kernel_entry
from convplan.execution.garbage import note_passes_for_ranges
from convplan.execution.zero_points import misfit
from convplan.frontend.ranges import GPU_SPEEDUP, WORK_FOR_A_PLAN
from convplan.layouts.elements import Element
from convplan.layouts.errors import BindError
from convplan.memory.arrays import Array
from convplan.memory.device import open_device
from convplan.memory.strides import has_strides
from convplan.oneshot import cache
from convplan.oneshot.libraries import NUMPY, NumPy
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.conv_roles import roles
from convplan.problem.roles import Role

RESULTS = {"fwd": "output", "bwd": "grad_input", "upd": "grad_filter"}
# Work is counted in arithmetic operations.
_OWN_PLAN_AFTER = 5 * 10**9
_OWN_SIZE_AFTER = WORK_FOR_A_PLAN  # half way there, a helper process starts to compile
_PER_CALL = 5 * 10**6  # what the overhead of a call counts as
_PER_ELEMENT = 20  # what reading or writing an element counts as


class _ThreadScratch(threading.local):
    scratch: Array = np.empty(0, np.uint8)
    address = 0


_thread = _ThreadScratch()


class CheckedCall:
    """One pass of a descriptor with plain layouts, for every call whose arrays have the same shapes, types and strides.

    The arrays of the roles in `copied` must first be copied into the form that the descriptor gives them. The arrays in
    `narrowed` might hold values outside the integer type that is listed there, so each run checks them.
    """

    def __init__(
        self,
        library: NumPy,
        pass_name: str,
        desc: ConvDescriptor,
        options: Mapping[str, Any],
        copied: Collection[str] = (),
        narrowed: Mapping[str, Element] | None = None,
        exact: bool = False,
    ) -> None:
        self.library = library
        self.pass_name = pass_name
        self.desc = desc
        self.result = RESULTS[pass_name]
        self._options = options
        self._copied = copied
        self._narrowed = narrowed or {}
        self._exact = exact
        self._forms = {
            name: (role.shape, role.element.name, is_channels_last(role))
            for name, role in roles(desc, host_target()).items()
            if pass_name in role.read_by or name == self.result
        }
        self._on_cpu = options["device"] == "cpu"
        self._sizes: Sizes | None = None  # set if `desc` is for a range
        self._sized_layers: cache.Layers | None = None
        self._own: CheckedCall | None = None  # the same call at just those sizes
        # Keys are strings, which hash only once.
        others = [value for name, value in vars(desc).items() if name != "input_shape"]
        self._any_batch = repr((pass_name, sorted(options.items()), others, desc.input_shape[1:], ranges_in(desc)))
        self._key = f"{self._any_batch}{desc.input_shape[0]}"
        work = desc.flops + _PER_ELEMENT * (math.prod(desc.input_shape) + math.prod(desc.output_shape))
        self.work = work // (1 if self._on_cpu else GPU_SPEEDUP) + _PER_CALL  # that one call does
        self._done = 0  # the work of all calls so far, the running one included

    def at(self, sizes: Sizes, arrays: Mapping[str, Any]) -> CheckedCall | None:
        """Specialise this call for a range to one size. Return None if `arrays` do not have the forms for that size."""
        forms = {role: (sizes.all_of(shape), dtype, last) for role, (shape, dtype, last) in self._forms.items()}
        for role, array in arrays.items():
            shape, _, channels_last = forms[role]
            if len(shape) > 1 and tuple(array.shape) != shape:
                return None
            is_read_in_place = len(shape) > 1 and role not in self._copied
            if is_read_in_place and not has_strides(shape, self.library.strides(array), channels_last):
                return None
        other = copy.copy(self)
        other._sizes, other._forms, other.work = sizes, forms, sizes.of(self.work)
        return other

    def run(self, arrays: dict[str, Any], on_host: Mapping[str, Array] | None = None) -> Any:
        """Compute the result from these arrays, by role. `on_host` has NumPy copies of any that were plain numbers."""
        like = next(iter(arrays.values()))
        with self.library.at_work(like):
            addresses = {role: self.library.address(array, role) for role, array in arrays.items()}
            if self._narrowed:
                self._check_fit(arrays, on_host or {})
            for role in self._copied:
                self._replace_by_copy(role, arrays, addresses)
            if not self._on_cpu:
                self._align(arrays, addresses)
            self._done += self.work
            return self._execute(arrays, addresses, like)

    def settled_layers(self) -> cache.Layers | None:
        """The layers that will serve all later calls without copying or checking arrays, or None if there are none."""
        if self._copied or self._narrowed:
            return None
        if self._sizes:
            return self._own.settled_layers() if self._own and self._done - self.work >= _OWN_SIZE_AFTER else None
        layers: cache.Layers | None = cache.layers_slot(self._key).value
        return layers if layers and layers.has_own_plan else None

    def _execute(self, arrays: dict[str, Any], addresses: dict[str, int], like: Any) -> Any:
        """Allocate the result and run the kernel, on arrays that already have their roles' forms."""
        library, layers = self.library, self._layers()
        result = arrays[self.result] = library.empty(*self._forms[self.result], like)
        addresses[self.result] = library.address(result, self.result)
        layer, has_run = layers.take()
        # Later arrays differ from the first only in their addresses, or in sizes that `at` has checked.
        if not (has_run or self._sizes):
            self._align(arrays, addresses)
            addresses = checked_addresses(layer, {role: library.bindable(array) for role, array in arrays.items()})
        if self._on_cpu:
            addresses["scratch"] = host_scratch(layers.scratch_size)
        elif layers.scratch_size:
            # The library's allocator knows of streams and CUDA graphs. Memory that we kept would be shared across them.
            scratch = library.empty((layers.scratch_size,), "uint8", False, like)
            addresses["scratch"] = library.address(scratch, "scratch")
        layer.passes[self.pass_name].run_at(addresses, library.stream(like))
        layers.give_back(layer)
        return result

    def _check_fit(self, arrays: Mapping[str, Any], on_host: Mapping[str, Array]) -> None:
        """Refuse integers that do not fit: libraries would wrap them, and a zero point takes its tensor's type."""
        for role, element in self._narrowed.items():
            array, name = arrays[role], argument_name(role)
            if role in on_host:
                values = NUMPY.extremes(on_host[role])
            elif self._on_cpu or not open_device(self._options["device"]).is_capturing(self.library.stream(array)):
                values = self.library.extremes(array)
            elif self.library.dtype(array) == self._forms[role][1]:  # an int32 zero point, which is not converted
                continue
            else:
                raise BindError(
                    f"{name} has type {self.library.dtype(array)}, and while a CUDA graph is captured nothing can "
                    f"check that its values fit {element.name}; convert it to that first"
                )
            if fault := misfit(name, values, element):
                raise BindError(fault)

    def _align(self, arrays: dict[str, Any], addresses: dict[str, int]) -> None:
        """Copy the arrays that are not aligned to their type, such as weights in a mapped file. A CPU can read them."""
        for role, array in arrays.items():
            if addresses[role] % array.itemsize:
                self._replace_by_copy(role, arrays, addresses)

    def _replace_by_copy(self, role: str, arrays: dict[str, Any], addresses: dict[str, int]) -> None:
        shape, dtype, channels_last = self._forms[role]
        copy = self.library.empty(shape, dtype, channels_last, arrays[role])
        copy[...] = arrays[role]
        arrays[role], addresses[role] = copy, self.library.address(copy, role)

    def _layers(self) -> cache.Layers:
        if self._sizes:
            return self._layers_at(self._sizes)
        slot = cache.layers_slot(self._key)
        layers: cache.Layers | None = slot.value
        deserves_plan = self._exact or self._done - self.work >= _OWN_PLAN_AFTER
        if layers is None or (deserves_plan and not layers.has_own_plan):
            borrowed = None if deserves_plan else cache.PLANS.get(self._any_batch)
            layers = slot.value = cache.Layers.compiled(self.desc, self._options, borrowed)
            if layers.has_own_plan and self.desc.input_shape[0]:
                cache.PLANS[self._any_batch] = layers.plan
        return layers

    def _layers_at(self, sizes: Sizes) -> cache.Layers:
        """Return the range's layers until this size has done enough work to pay for its own, and then its own."""
        if self._done - self.work >= _OWN_SIZE_AFTER // 2:
            if self._own is None:
                self._own = CheckedCall(self.library, self.pass_name, sizes.fixed(self.desc), self._options, exact=True)
                if self._on_cpu:
                    BACKGROUND.order(functools.partial(kernel_entry, self._own.desc, self._options))
            if self._done - self.work >= _OWN_SIZE_AFTER:
                return self._own._layers()
        if self._sized_layers is None:
            slot = cache.layers_slot(self._key)
            if slot.value is None:
                slot.value = cache.Layers.compiled(self.desc, self._options)
                note_passes_for_ranges(1)
            self._sized_layers = cache.Layers(slot.value.layer, sizes)
        return self._sized_layers


def argument_name(role: str) -> str:
    return {"input": "x", "filter": "w"}.get(role, role)


def is_channels_last(role: Role) -> bool:
    return role.layout.tag.endswith("C")


def host_scratch(size: int) -> int:
    """The address of this thread's scratch, which all layers share."""
    if size > _thread.scratch.size:
        _thread.scratch = np.empty(size, np.uint8)
        _thread.address = _thread.scratch.ctypes.data
    return _thread.address
