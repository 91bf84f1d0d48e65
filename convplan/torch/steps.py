"""The two ways to run a fused step: as a one-shot call, or on a layer that was prepared for its shapes and weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from convplan.arrays import Array, address, allocate
from convplan.create import create_layer
from convplan.descriptor import ConvDescriptor
from convplan.layer import Layer
from convplan.layouts.elements import element
from convplan.oneshot import conv
from convplan.oneshot.arguments import has_strides, runs_along_channels
from convplan.oneshot.libraries import dense_strides, memory_order
from convplan.oneshot.request import host_scratch
from convplan.tensor import Tensor
from convplan.torch.fusion import Fusion
from convplan.torch.geometry import layout_word
from convplan.torch.ops import TENSORS
from convplan.torch.weights import FilterWatch, VectorWatch, fold


def run_once(fusion: Fusion, x: Any, w: Any, residual: Any, *vectors: Any) -> Any:
    return conv(
        x,
        w.to(x.dtype),
        **fold(fusion, vectors, x.dtype),
        residual=residual,
        post_ops=fusion.post_ops,
        output_layout=layout_word(fusion.channels_last),
        **fusion.geometry.keywords(),
    )


class Memory:
    """Holds the private results of one graph. Its steps always run in one order, so each keeps what it first took."""

    def __init__(self) -> None:
        self._free: list[tuple[object, Array]] = []
        self._taken: dict[Tensor, tuple[object, Array]] = {}

    def take(self, layer: Layer) -> Tensor:
        desc = layer.descriptor
        physical, dtype = layer.layout("output").physical_shape(desc.output_shape), element(desc.output_dtype).dtype
        size = math.prod(physical) * dtype.itemsize
        # Unused lanes must stay zero, so their memory serves one shape only.
        kind = (desc.output_shape, dtype) if math.prod(physical) > math.prod(desc.output_shape) else None
        fitting = [(block.size, i) for i, (each, block) in enumerate(self._free) if each == kind and block.size >= size]
        block = self._free.pop(min(fitting)[1])[1] if fitting else allocate((size,), np.dtype("uint8"), zeroed=True)
        tensor = layer.wrap("output", block[:size].view(dtype).reshape(physical))
        self._taken[tensor] = kind, block
        return tensor

    def give_back(self, tensor: Tensor) -> None:
        self._free.append(self._taken.pop(tensor))


class PreparedStep:
    """Its first call makes the layer. A private operand is always the same `Tensor`; the others are PyTorch's."""

    def __init__(self, fusion: Fusion, memory: Memory) -> None:
        self._fusion, self._memory = fusion, memory
        self._layer: Any = None
        self._addresses: dict[str, int] = {}  # of every role, once the layer has run
        self._filter, self._vectors = FilterWatch(), VectorWatch()

    def __call__(self, x: Any, w: Any, residual: Any, *vectors: Any) -> Any:
        operands = {"input": x, "filter": w, "residual": residual}
        layer = self._layer or self._make(operands, vectors)
        if self._fusion.constant_filter and self._filter.has_changed(w):
            layer.bound("filter").copy_from(TENSORS.bindable(w.to(self._dtype)))
            layer.bind(filter=layer.bound("filter"))
        if self._vectors.has_changed(vectors):
            for role, values in fold(self._fusion, vectors, self._dtype).items():
                layer.bound(role).copy_from(TENSORS.bindable(values))
        foreign = {role: _in_form(operands[role], role, *form) for role, form in self._forms.items()}
        output = self._output or foreign.setdefault("output", _empty(*self._output_form))
        if self._moves_residual:
            self._move_residual(residual, output, foreign)
        scratch, scratch_address = host_scratch(self._scratch_size)
        if self._addresses:
            self._addresses |= {role: tensor.data_ptr() for role, tensor in foreign.items()}
            self._addresses["scratch"] = scratch_address
            layer._execute_at("fwd", self._addresses)
        else:
            layer.bind(scratch=scratch, **{role: TENSORS.bindable(tensor) for role, tensor in foreign.items()})
            layer.execute("fwd")
            layer.release("scratch", *foreign)
            self._addresses = {role: address(layer.bound(role).data) for role in self._own_roles}
        return output

    def _make(self, operands: dict[str, Any], vectors: Sequence[Any]) -> Layer:
        fusion, (x, w, residual) = self._fusion, operands.values()
        self._dtype = getattr(torch, x.dtype.name) if isinstance(x, Tensor) else x.dtype
        self._moves_residual = residual is not None and isinstance(residual, Tensor) != fusion.is_private
        # Whether each role that lies in a PyTorch tensor is channels-last. The layer chooses for the others.
        last = {} if isinstance(x, Tensor) else {"input": runs_along_channels(x.shape, x.stride())}
        last |= {} if fusion.constant_filter else {"filter": runs_along_channels(w.shape, w.stride())}
        last |= {} if fusion.is_private else {"output": fusion.channels_last}
        folded = fold(fusion, vectors, self._dtype)
        keywords: dict[str, Any] = {f"{role}_layout": layout_word(each) for role, each in last.items()}
        keywords |= fusion.geometry.keywords()
        keywords |= {"bias": "bias" in folded, "scaled": "scale" in folded, "post_ops": fusion.post_ops}
        desc, threads = ConvDescriptor(x.shape, w.shape, dtype=self._dtype, **keywords), torch.get_num_threads()
        layer = create_layer(desc, passes="fwd", threads=threads, constant_filter=fusion.constant_filter)

        self._forms = {role: (getattr(desc, f"{role}_shape"), self._dtype, each) for role, each in last.items()}
        self._output_form: Any = self._forms.pop("output", None)
        if self._output_form and residual is not None and not self._moves_residual:
            self._forms["residual"] = self._output_form
        own = self._private_tensors(layer, x, residual)
        own |= {role: layer.tensor(role) for role in (*folded, *["filter"] * fusion.constant_filter)}
        layer.bind(**own)
        self._output, self._own_roles = own.get("output"), list(own)
        self._layer, self._scratch_size = layer, layer.scratch_size()
        return layer

    def _private_tensors(self, layer: Layer, x: Any, residual: Any) -> dict[str, Tensor]:
        """By role. The memory of those that no later step reads is given back."""
        found, ending = {"input": x} if isinstance(x, Tensor) else {}, self._fusion.last_use_of
        if self._fusion.is_private:
            found["output"] = residual if "residual" in ending and residual is not x else self._memory.take(layer)
            if residual is not None:
                found["residual"] = found["output"] if self._moves_residual else residual
        for tensor in {x if role == "input" else residual for role in ending} - {found.get("output")}:
            self._memory.give_back(tensor)
        return found

    def _move_residual(self, residual: Any, output: Any, foreign: dict[str, Any]) -> None:
        """A residual in another layout than the result is copied to where the result will replace it."""
        if isinstance(output, Tensor):
            output.copy_from(TENSORS.bindable(residual))
        else:
            physical = output.permute(memory_order(output.dim(), self._fusion.channels_last))
            self._layer.wrap("output", TENSORS.bindable(physical)).copy_from(residual)
            foreign["residual"] = output


def _in_form(tensor: Any, role: str, shape: tuple[int, ...], dtype: Any, channels_last: bool) -> Any:
    """`tensor`, or a copy of it, such that the layer can read it without a check."""
    misaligned = TENSORS.address(tensor, role) % tensor.itemsize
    fits = tensor.shape == shape and tensor.dtype == dtype and has_strides(shape, tensor.stride(), channels_last)
    return (
        tensor if fits and not misaligned and not tensor.is_neg() else _empty(shape, dtype, channels_last).copy_(tensor)
    )


def _empty(shape: tuple[int, ...], dtype: Any, channels_last: bool) -> Any:
    return torch.empty_strided(shape, dense_strides(shape, channels_last), dtype=dtype, device="cpu")
