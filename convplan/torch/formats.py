"""Predicts the memory format that eager PyTorch gives the results of a convolution. Sizes may be symbolic.

The format depends on the operands' strides, on the kernel that PyTorch would choose, and on the copies that it would
make on the way. A program can tell the difference: `view` works on one format and raises on the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, guard_or_true

from convplan.memory.strides import dense_strides, memory_order
from convplan.torch import private
from convplan.torch.geometry import Geometry

_KERNELS_THAT_FOLLOW = ("Mkldnn", "MkldnnTranspose", "Cudnn")  # their operands' format
_KERNELS_FOR_ONE_GROUP = ("Slow2d", "SlowDilated2d", "SlowTranspose2d")  # these too, group by group


class ChannelsLast(NamedTuple):
    """Whether each result is channels-last."""

    output: bool = False
    grad_input: bool = False
    grad_weight: bool = False


class _Strided(NamedTuple):
    """A tensor's shape and strides. The methods imitate PyTorch's, without any operator that a tracer would see."""

    shape: Sequence[int]
    strides: Sequence[int]

    @staticmethod
    def dense(shape: Sequence[int], channels_last: bool) -> _Strided:
        # The cache of `dense_strides` would hash the shape, which a symbolic size does not allow.
        return _Strided(shape, dense_strides.__wrapped__(tuple(shape), channels_last))

    def looks_channels_last(self) -> bool:
        """Whether the strides never shrink in channels-last order, as `Tensor::suggest_memory_format` decides."""
        least = self.strides[1]
        if len(self.shape) not in (4, 5) or guard_or_false(least == 0):
            return False
        for axis in reversed(memory_order(len(self.shape), channels_last=True)):
            if guard_or_true(self.strides[axis] < least):
                return False
            if axis == 0 and guard_or_true(least == self.strides[1]):
                return False  # one element in each image, which fits both formats
            least = self.strides[axis] * self.shape[axis]
        return True

    def contiguous(self, channels_last: bool) -> _Strided:
        """Imitate `contiguous`. An axis of size 1 may have any stride, which it keeps if no copy is needed."""
        dense = _Strided.dense(self.shape, channels_last)
        for size, stride, wanted in zip(self.shape, self.strides, dense.strides, strict=True):
            if guard_or_true(size != 1) and guard_or_true(stride != wanted):
                return dense
        return self

    def one_group(self, axis: int, groups: int) -> _Strided:
        shape = list(self.shape)
        shape[axis] = shape[axis] // groups
        return _Strided(shape, self.strides).contiguous(self.looks_channels_last())

    def as_image(self) -> _Strided:
        """Turn a 1-D tensor into an image of height 1, as `unsqueeze(2)` does."""
        (first, second, length), strides = self
        return _Strided([first, second, 1, length], [strides[0], strides[1], length * strides[2], strides[2]])


def looks_channels_last(tensor: Any) -> bool:
    return _Strided(tensor.shape, tensor.stride()).looks_channels_last()


def result_formats(x: Any, w: Any, output_shape: Sequence[int], geometry: Geometry) -> ChannelsLast:
    """Say which results of a convolution are channels-last. Its arguments must have been checked."""
    given, weight = _Strided(x.shape, x.stride()), _Strided(w.shape, w.stride())
    padded, padding = _padded(given, geometry)
    if x.dim() == 3:  # PyTorch makes the input contiguous, then runs a 2-D convolution
        image = padded.contiguous(channels_last=False).as_image()
        weight = weight.as_image()
        output_shape = [*output_shape[:2], 1, output_shape[2]]
    else:
        image = padded
    is_asked_for = _either_looks_channels_last(image, weight)
    if not (is_asked_for or _a_group_looks_channels_last(image, geometry.groups)):
        return ChannelsLast()

    kernel = _kernel(x, w, padded.shape, padding, geometry)
    image, weight = (form.contiguous(is_asked_for and kernel != "NnpackSpatial") for form in (image, weight))
    if kernel in _KERNELS_THAT_FOLLOW and x.dtype != torch.float64 and _either_looks_channels_last(image, weight):
        found = ChannelsLast(True, True, True)
    elif kernel in _KERNELS_FOR_ONE_GROUP:
        found = _group_by_group(kernel, image, weight, output_shape, geometry.groups)
    elif kernel == "NnpackSpatial":  # it borrows another kernel's gradients
        found = _group_by_group("SlowDilated2d", image, weight, output_shape, geometry.groups)._replace(output=False)
    else:
        found = ChannelsLast()
    if geometry.padding_mode == "zeros":
        return found
    return found._replace(grad_input=_padding_is_channels_last(given, geometry))


def _either_looks_channels_last(x: _Strided, w: _Strided) -> bool:
    return x.looks_channels_last() or w.looks_channels_last()


def _a_group_looks_channels_last(x: _Strided, groups: int) -> bool:
    """One group of a single pixel can look channels-last, though the whole tensor does not."""
    return groups > 1 and x.contiguous(channels_last=False).one_group(1, groups).looks_channels_last()


def _padded(x: _Strided, geometry: Geometry) -> tuple[_Strided, list[int]]:
    """The input after `F.pad`, and the padding that is left. PyTorch's kernels add only zeros, and evenly."""
    if geometry.padding_mode != "zeros":
        left = [0 for _ in geometry.pads]
    elif geometry.transposed or all(low == high for low, high in geometry.pads):
        return x, [low for low, _ in geometry.pads]
    else:
        left = [min(pads) for pads in geometry.pads]
    shape = list(x.shape)
    for axis, (low, high) in enumerate(geometry.pads):
        shape[2 + axis] += low + high - 2 * left[axis]
    return _Strided.dense(shape, _padding_is_channels_last(x, geometry)), left


def _padding_is_channels_last(x: _Strided, geometry: Geometry) -> bool:
    return geometry.padding_mode != "circular" and x.looks_channels_last()


def _kernel(x: Any, w: Any, padded_shape: Sequence[int], padding: Sequence[int], geometry: Geometry) -> str:
    if x.is_cuda:  # cuDNN takes every channels-last layer, even a depthwise one, and no other kernel keeps that format
        return "Cudnn" if torch.backends.cudnn.enabled and torch.backends.cudnn.is_available() else "Cuda"
    if free_unbacked_symbols((x, w)) or guard_or_false(x.numel() == 0):
        return "Mkldnn"  # there are no sizes to choose by, and this is the usual choice
    if any(isinstance(size, torch.SymInt) for size in x.shape) and _has_one_format_at_any_size(x, geometry):
        return "Mkldnn"  # to ask would make PyTorch trace again wherever the answer changes
    x = x.as_strided(padded_shape, [0 for _ in padded_shape])
    stride, dilation, extra = geometry.stride, geometry.dilation, geometry.output_padding
    if x.dim() == 3:  # given a row, PyTorch would copy it
        x, w = x.unsqueeze(2), w.unsqueeze(2)
        stride, padding, dilation, extra = [1, *stride], [0, *padding], [1, *dilation], [0, *extra]
    return private.conv_backend(x, w, stride, padding, dilation, geometry.transposed, extra, geometry.groups)


def _has_one_format_at_any_size(x: Any, geometry: Geometry) -> bool:
    """Small images get other kernels than oneDNN's, but these give activations the same format."""
    is_usual = x.dtype == torch.float32 and x.dim() == 4 and geometry.groups == 1
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_usual and not geometry.transposed and has_onednn)


def _group_by_group(kernel: str, x: _Strided, w: _Strided, output_shape: Sequence[int], groups: int) -> ChannelsLast:
    """Each group is copied out and convolved alone, and the parts are joined in the format that they look like."""
    if groups > 1:
        x, w = x.one_group(1, groups), w.one_group(0, groups)
    if not _either_looks_channels_last(x, w):
        return ChannelsLast()
    found = ChannelsLast(True, True, grad_weight=kernel == "SlowDilated2d" or w.looks_channels_last())
    if groups == 1:
        return found
    shapes = [output_shape[0], output_shape[1] // groups, *output_shape[2:]], x.shape, w.shape
    parts = map(_Strided.dense, shapes, found)
    return ChannelsLast(*[part.looks_channels_last() for part in parts])
