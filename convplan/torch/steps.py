"""The two ways to run a fused step: as a one-shot call, or on a layer that was prepared for its shapes.

Either reads the filter on every call, unless it is frozen. Comparing it with a kept copy would move more bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from convplan.execution.binding import checked_addresses
from convplan.execution.compiled_layer import CompiledLayer, compile_layer
from convplan.execution.layer import Layer
from convplan.layouts.elements import element
from convplan.memory.arrays import Array, address, allocate
from convplan.memory.strides import dense_strides, memory_order
from convplan.memory.tensor import Tensor
from convplan.oneshot import conv
from convplan.oneshot.arguments import has_strides, runs_along_channels
from convplan.oneshot.checked_call import host_scratch
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.torch.algorithm import resolve
from convplan.torch.fusion import Fusion
from convplan.torch.geometry import layout_word
from convplan.torch.ops import TENSORS
from convplan.torch.weights import VectorWatch, scale_and_bias


class OneShotStep:
    """Serves any sizes, and any number of threads at once."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._frozen_algorithm: str | None = None
        self._frozen_vectors: dict[str, Any] | None = None

    def __call__(self, x: Any, w: Any, residual: Any, *vectors: Any) -> Any:
        fusion = self._fusion
        algorithm = self._frozen_algorithm or resolve(fusion.geometry, w.shape[2:], w)
        merged = self._frozen_vectors or scale_and_bias(fusion, vectors, x.dtype)
        if fusion.frozen_filter:
            self._frozen_algorithm = algorithm
        if fusion.frozen_vectors:
            self._frozen_vectors = merged
        return conv(
            x,
            w,
            **merged,
            residual=residual,
            post_ops=fusion.post_ops,
            output_layout=layout_word(fusion.channels_last),
            algorithm=algorithm,
            **fusion.geometry.keywords(),
        )


class Memory:
    """Holds the private results of one graph. Its steps always run in one order, so each keeps what it first took."""

    def __init__(self) -> None:
        self._free: dict[object, list[Array]] = {}  # blocks, by what they may hold
        self._taken: dict[Tensor, tuple[object, Array]] = {}

    def take(self, layer: Layer) -> Tensor:
        desc = layer.descriptor
        physical = layer.layout("output").physical_shape(desc.output_shape)
        dtype = element(desc.output_dtype).dtype
        size = math.prod(physical) * dtype.itemsize
        # Unused lanes must stay zero, so their memory serves one shape only.
        kind = (desc.output_shape, dtype) if math.prod(physical) > math.prod(desc.output_shape) else None
        block = self._smallest_free(kind, size)
        tensor = layer.wrap("output", block[:size].view(dtype).reshape(physical))
        self._taken[tensor] = kind, block
        return tensor

    def give_back(self, tensor: Tensor) -> None:
        kind, block = self._taken.pop(tensor)
        self._free[kind].append(block)

    def _smallest_free(self, kind: object, size: int) -> Array:
        free = self._free.setdefault(kind, [])
        free.sort(key=len)
        for place, block in enumerate(free):
            if len(block) >= size:
                return free.pop(place)
        return allocate((size,), np.dtype("uint8"), zeroed=True)


class _Form(NamedTuple):
    """What a layer expects of a PyTorch tensor."""

    shape: tuple[int, ...]
    dtype: Any
    channels_last: bool

    def empty(self) -> Any:
        strides = dense_strides(self.shape, self.channels_last)
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device="cpu")

    def fitted(self, tensor: Any, role: str) -> Any:
        """`tensor`, or a copy of it, such that the layer can read it without a check."""
        fits = (
            TENSORS.address(tensor, role) % tensor.itemsize == 0
            and tensor.shape == self.shape
            and tensor.dtype == self.dtype
            and has_strides(self.shape, tensor.stride(), self.channels_last)
            and not tensor.is_neg()
        )
        return tensor if fits else self.empty().copy_(tensor)


class PreparedStep:
    """Its first call sets it up. A private operand is always the same `Tensor`; the others are PyTorch's."""

    def __init__(self, fusion: Fusion, memory: Memory) -> None:
        self._fusion, self._memory = fusion, memory
        self._layers: dict[str, CompiledLayer] = {}  # by algorithm, which follows the filter's values
        self._has_run: set[str] = set()
        self._algorithm = ""  # of the last call
        self._watch = VectorWatch()

    def __call__(self, x: Any, w: Any, residual: Any, *vectors: Any) -> Any:
        fusion, is_first = self._fusion, not self._layers
        if is_first or not fusion.frozen_filter:
            self._algorithm = resolve(fusion.geometry, w.shape[2:], w)
        if is_first:
            self._set_up(x, w, residual, vectors)
        if (not fusion.frozen_vectors and self._watch.has_changed(vectors)) or is_first:
            for role, values in scale_and_bias(fusion, vectors, self._dtype).items():
                self._own[role].copy_from(TENSORS.bindable(values))
        given = {"input": x, "filter": w, "residual": residual}
        foreign = {role: form.fitted(given[role], role) for role, form in self._forms.items()}
        if fusion.is_private:
            output = self._own["output"]
        else:
            output = foreign["output"] = self._output_form.empty()
        if self._moves_residual:
            self._move_residual(residual, output, foreign)
        self._execute(foreign)
        return output

    def _execute(self, foreign: dict[str, Any]) -> None:
        if self._algorithm not in self._layers:
            self._new_layer()
        compiled = self._layers[self._algorithm]
        forward = compiled.passes["fwd"]
        if self._algorithm in self._has_run:
            addresses = self._own_addresses | {role: tensor.data_ptr() for role, tensor in foreign.items()}
        else:
            arrays = {role: TENSORS.bindable(tensor) for role, tensor in foreign.items()}
            addresses = checked_addresses(compiled, self._own | arrays)
            forward.prepare(addresses, addresses)
            self._has_run.add(self._algorithm)
        addresses["scratch"] = host_scratch(self._scratch_size)
        forward.run_at(addresses)

    def _set_up(self, x: Any, w: Any, residual: Any, vectors: Sequence[Any]) -> None:
        fusion = self._fusion
        self._dtype = w.dtype
        self._moves_residual = residual is not None and isinstance(residual, Tensor) != fusion.is_private
        last = self._foreign_formats(x, w)
        merged = scale_and_bias(fusion, vectors, self._dtype)
        keywords: dict[str, Any] = fusion.geometry.keywords()
        keywords |= {f"{role}_layout": layout_word(each) for role, each in last.items()}
        keywords |= {"bias": "bias" in merged, "scaled": "scale" in merged, "post_ops": fusion.post_ops}
        self._desc = ConvDescriptor(x.shape, w.shape, dtype=self._dtype, **keywords)
        layer = self._tensor_maker = Layer(self._new_layer())  # it is never bound

        shapes = {"input": self._desc.input_shape, "filter": self._desc.filter_shape}
        self._forms = {role: _Form(shape, self._dtype, last[role]) for role, shape in shapes.items() if role in last}
        self._output_form = _Form(self._desc.output_shape, self._dtype, fusion.channels_last)
        if residual is not None and not fusion.is_private and not self._moves_residual:
            self._forms["residual"] = self._output_form

        self._own = self._private_tensors(layer, x, residual)
        for role in merged:
            self._own[role] = layer.tensor(role)
        if fusion.frozen_filter:
            self._own["filter"] = layer.tensor("filter", TENSORS.bindable(w.resolve_neg()))
        self._own_addresses = {role: address(tensor.data) for role, tensor in self._own.items()}

    def _foreign_formats(self, x: Any, w: Any) -> dict[str, bool]:
        """Whether each role that lies in a PyTorch tensor is channels-last. The layer chooses for the others."""
        last = {}
        if not isinstance(x, Tensor):
            last["input"] = runs_along_channels(x.shape, x.stride())
        if not self._fusion.frozen_filter:
            last["filter"] = runs_along_channels(w.shape, w.stride())
        if not self._fusion.is_private:
            last["output"] = self._fusion.channels_last
        return last

    def _new_layer(self) -> CompiledLayer:
        """For the current algorithm. Layouts never depend on it, so all of a step's layers share their tensors."""
        layer = self._layers[self._algorithm] = compile_layer(
            self._desc,
            passes="fwd",
            threads=torch.get_num_threads(),
            algorithm=self._algorithm,
            constant_filter=self._fusion.frozen_filter,
        )
        self._scratch_size = max(each.scratch_size for each in self._layers.values())
        return layer

    def _private_tensors(self, layer: Layer, x: Any, residual: Any) -> dict[str, Tensor]:
        """By role. The memory of those that no later step reads is given back."""
        found = {"input": x} if isinstance(x, Tensor) else {}
        ending = {x if role == "input" else residual for role in self._fusion.last_use_of}
        if self._fusion.is_private:
            if "residual" in self._fusion.last_use_of and residual is not x:
                found["output"] = residual
                ending.remove(residual)
            else:
                found["output"] = self._memory.take(layer)
            if residual is not None:
                found["residual"] = found["output"] if self._moves_residual else residual
        for tensor in ending:
            self._memory.give_back(tensor)
        return found

    def _move_residual(self, residual: Any, output: Any, foreign: dict[str, Any]) -> None:
        """A residual in another layout than the result is copied to where the result will replace it."""
        if isinstance(output, Tensor):
            output.copy_from(TENSORS.bindable(residual))
        else:
            physical = output.permute(memory_order(output.dim(), self._fusion.channels_last))
            self._tensor_maker.wrap("output", TENSORS.bindable(physical)).copy_from(residual)
            foreign["residual"] = output
