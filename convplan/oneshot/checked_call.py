"""Runs one kind of one-shot call, and decides when it deserves machine code of its own.

Compiling costs as much as about 1e10 operations on a CPU. So a new batch size starts on another batch's plan, which
needs no new code, and an image size that keeps changing starts in a bucket (`buckets.py`). Either gets its own layer
once it has done enough work to pay for one. Work is counted, not timed, so a program gives the same bits on every run.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from convplan.codegen.cpu.target import host_target
from convplan.execution.binding import checked_addresses
from convplan.layouts.elements import ELEMENTS
from convplan.layouts.memo import cached_property
from convplan.memory.arrays import Array
from convplan.oneshot import buckets, cache
from convplan.oneshot.libraries import NumPy
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.problem.conv_roles import roles
from convplan.problem.roles import Role

RESULTS = {"fwd": "output", "bwd": "grad_input", "upd": "grad_filter"}
# Work is counted in arithmetic operations.
_OWN_PLAN_AFTER = 5e9
_OWN_SIZE_AFTER = 5e10
_PER_CALL = 5e6  # what the overhead of a call counts as
_PER_ELEMENT = 20  # what reading or writing an element counts as
_GPU_SPEEDUP = 100
_EXACT_SIZES = 3  # a filter meets this many image sizes before they count as ever-changing


class _ThreadScratch(threading.local):
    scratch: Array = np.empty(0, np.uint8)
    address = 0


_thread = _ThreadScratch()


class CheckedCall:
    """One pass of a descriptor with plain layouts. It serves every call whose arrays have the same forms.

    The arrays of the roles in `copied` must first be copied into the form that the descriptor gives them.
    """

    def __init__(
        self,
        library: NumPy,
        pass_name: str,
        desc: ConvDescriptor,
        options: Mapping[str, Any],
        copied: Collection[str] = (),
        exact: bool = False,
    ) -> None:
        self.library = library
        self.pass_name = pass_name
        self.desc = desc
        self.result = RESULTS[pass_name]
        self._options = options
        self._copied = copied
        self._exact = exact
        self._forms = {
            name: (role.shape, role.element.name, is_channels_last(role))
            for name, role in roles(desc, host_target()).items()
            if pass_name in role.read_by or name == self.result
        }
        self._on_cpu = options["device"] == "cpu"
        # Keys are strings, which hash only once. The first leaves out the padding, since "same" depends on the size.
        others = [value for name, value in vars(desc).items() if name not in ("input_shape", "padding")]
        self._any_size = repr((pass_name, sorted(options.items()), others))
        self._any_batch = f"{self._any_size}{desc.padding}{desc.input_shape[1:]}"
        self._key = f"{self._any_batch}{desc.input_shape[0]}"
        work: float = desc.flops + _PER_ELEMENT * (math.prod(desc.input_shape) + math.prod(desc.output_shape))
        if not self._on_cpu:
            work /= _GPU_SPEEDUP
        self._work = work + _PER_CALL  # of one call
        self._done = 0.0  # of all calls, the running one included

    def run(self, arrays: dict[str, Any]) -> Any:
        """The result for these arrays, by role."""
        like = next(iter(arrays.values()))
        with self.library.at_work(like):
            for role, array in arrays.items():
                self.library.address(array, role)  # raises if there is no memory to read
                if role in self._copied:
                    arrays[role] = self._copy(role, array)
            self._done += self._work
            if self._bucket and self._done - self._work < _OWN_SIZE_AFTER:
                result = self._run_in_bucket(self._bucket, arrays)
                if result is not None:
                    return result
            return self._execute(arrays)

    def settled_layers(self) -> cache.Layers | None:
        """Those that will serve all later calls, on the arrays as they are. None if that is not so yet."""
        if self._copied or (self._bucket and self._done < _OWN_SIZE_AFTER):
            return None
        layers: cache.Layers | None = cache.layers_slot(self._key).value
        return layers if layers and layers.has_own_plan else None

    def _run_in_bucket(self, bucket: CheckedCall, arrays: Mapping[str, Any]) -> Any:
        """The result, or None if an added zero may have met an infinity or a NaN."""
        like = next(iter(arrays.values()))
        larger = dict(arrays)
        for role in arrays.keys() & {"input", "grad_output", "residual"}:
            larger[role] = bucket._empty(role, like)
            buckets.extend(self.desc, role, arrays[role], larger[role], zero=arrays.get(f"{role}_zero_point", 0))
        bucket._done += bucket._work
        whole = bucket._execute(larger)
        # Added zeros multiply the filter or, in a filter gradient, the other activation, which then spoils the result.
        suspect = arrays.get("filter", whole)
        if ELEMENTS[self.desc.dtype].is_float and not self.library.module.isfinite(suspect).all():
            return None
        if self.pass_name == "upd":
            return whole
        result = self._empty(self.result, like)
        buckets.crop(self.desc, self.result, whole, result)
        return result

    def _execute(self, arrays: Mapping[str, Any]) -> Any:
        """Like `run`, for arrays that have their roles' forms, and never in a bucket."""
        like = next(iter(arrays.values()))
        layers = self._layers()
        result = self._empty(self.result, like)
        arrays = {**arrays, self.result: result}
        layer, has_run = layers.take()
        addresses = {role: self.library.address(array, role) for role, array in arrays.items()}
        # Later arrays differ from the first only in their addresses, and a CPU's kernels read at any. Weights that are
        # mapped from a file are often not aligned.
        if not (has_run and self._on_cpu):
            misaligned = [role for role, array in arrays.items() if addresses[role] % array.itemsize]
            arrays = {**arrays, **{role: self._copy(role, arrays[role]) for role in misaligned}}
            addresses = checked_addresses(layer, {role: self.library.bindable(array) for role, array in arrays.items()})
        stream = self.library.stream(like)
        size = layers.scratch_size
        addresses["scratch"] = host_scratch(size) if self._on_cpu else self._gpu_scratch(size, stream, like)
        layer.passes[self.pass_name].run_at(addresses, stream)
        layers.give_back(layer)
        return result

    def _empty(self, role: str, like: Any) -> Any:
        shape, dtype, channels_last = self._forms[role]
        return self.library.empty(shape, dtype, channels_last, like)

    def _copy(self, role: str, array: Any) -> Any:
        copy = self._empty(role, array)
        copy[...] = array
        return copy

    def _gpu_scratch(self, size: int, stream: Any, like: Any) -> int:
        """The address of memory that is shared by the layers that this thread runs one after another on one stream."""
        key = threading.get_ident(), self.library, self._options["device"], stream.__cuda_stream__()
        slot = cache.gpu_scratch_slot(key)
        if slot.value is None or slot.value.shape[0] < size:
            slot.value = self.library.empty((size,), "uint8", False, like)
        return self.library.address(slot.value, "scratch") if size else 0

    def _layers(self) -> cache.Layers:
        slot = cache.layers_slot(self._key)
        layers: cache.Layers | None = slot.value
        deserves_plan = self._exact or self._done - self._work >= _OWN_PLAN_AFTER
        if layers is None or (deserves_plan and not layers.has_own_plan):
            borrowed = None if deserves_plan else cache.PLANS.get(self._any_batch)
            layers = slot.value = cache.Layers(self.desc, self._options, borrowed)
            if layers.has_own_plan and self.desc.input_shape[0]:
                cache.PLANS[self._any_batch] = layers.plan
        return layers

    @cached_property
    def _bucket(self) -> CheckedCall | None:
        """A call on larger images to run this one in, unless it is better compiled as it is."""
        if self._exact or self._any_batch in cache.PLANS:
            return None
        size = self.desc.input_shape[2:]
        first = cache.first_sizes(self._any_size)
        if len(first) < _EXACT_SIZES:
            first.append(size)
            return None
        changing = [len(set(axis)) > 1 for axis in zip(size, *first, strict=True)]
        larger = buckets.enlarged(self.desc, self.pass_name, changing)
        if larger is None:
            return None
        options = dict(self._options)
        if options.get("algorithm", "auto") == "auto" and buckets.loses_one_sided_padding(self.desc):
            options["algorithm"] = "local"
        bucket = CheckedCall(self.library, self.pass_name, larger, options)
        slot = cache.call_slot((self.library, bucket._key))  # all the sizes in a bucket count its work together
        slot.value = bucket = slot.value or bucket
        return bucket


def is_channels_last(role: Role) -> bool:
    return role.layout.tag.endswith("C")


def host_scratch(size: int) -> int:
    """The address of this thread's scratch, which all layers share."""
    if size > _thread.scratch.size:
        _thread.scratch = np.empty(size, np.uint8)
        _thread.address = _thread.scratch.ctypes.data
    return _thread.address
