"""Decides which axes of a network's inputs start as `Size`s. `regions.py` then narrows those where a node needs it.

A call runs in a network only if its shapes fit, so a poor decision costs another compilation and never a wrong result.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.sizes import SizeRange
from convplan.frontend.size_search import open_range
from convplan.layouts.errors import DescriptorError, shown
from convplan.onnx.session.image import Shapes, TensorAxis
from convplan.onnx.session.ports import ModelInputs, changed_axes

GivenSizes = Mapping[str, tuple[int, int]]
_MOST_ROUNDING = 128  # a made-up size is a multiple of this if it can be, as a deep U-Net may need


class OpenAxes:
    def __init__(
        self,
        inputs: ModelInputs,
        example: Shapes,
        earlier: Sequence[Shapes],
        given: GivenSizes | None,
        holds_lengths: bool = False,
    ) -> None:
        """`example` has the shapes of the call's inputs, and `earlier` those that other arrangements were made for.

        With `holds_lengths`, only the batch and the `given` axes may vary, so that no plan depends on earlier calls.
        """
        self._holds_lengths = holds_lengths and given is None
        self._example, self._earlier, self._given = dict(example), earlier, given
        self._keys = {(name, axis): key for name, port in inputs.ports.items() for axis, key in port.keys.items()}
        self._keys = {axis: key for axis, key in self._keys.items() if axis[0] in example}
        self._inputs = set(inputs.ports)
        self._batch_keys = {key for (_, axis), key in self._keys.items() if axis == 0}
        self._changed_axes = self._changed()
        self._open_keys = self._keys_to_open()
        self.limited_by: dict[TensorAxis, str] = {}  # a node that refuses each axis's larger sizes, or differs there
        self._fixed: set[TensorAxis] = set()
        self._following_batch: set[TensorAxis] = set()
        self._following_lengths: Callable[[], set[TensorAxis]] = set

    @property
    def held(self) -> set[TensorAxis]:
        """The axes of the model's inputs that may change, but start as fixed."""
        return {axis for axis, key in self._keys.items() if key not in self._open_keys}

    def learn(self, shapes: Shapes, fixed: set[TensorAxis], at_double_lengths: Callable[[], Shapes]) -> None:
        """Note the shapes of the model's other tensors in this call, and which of their axes never change.

        `at_double_lengths` runs the model again, so it is called only if a node refuses some of their sizes.
        """
        self._fixed = fixed
        self._following_lengths = functools.cache(lambda: changed_axes(shapes, at_double_lengths()))
        self._example |= shapes
        self._changed_axes = self._changed()

    def batches_to_double(self) -> list[TensorAxis]:
        """The inputs' batch axes, if the sizes in this call cannot tell which other axes follow them."""
        batches = [name for (name, axis), key in self._keys.items() if axis == 0 and key in self._open_keys]
        if not any(self._example[name][0] == 1 or not self._has_open_lengths for name in batches):
            return []
        return [(name, 0) for name in batches]

    @property
    def lengths(self) -> set[TensorAxis]:
        """The open axes of the model's inputs, other than the batch."""
        return {axis for axis, key in self._keys.items() if key in self._open_keys - self._batch_keys}

    def learn_batch(self, doubled: Shapes) -> None:
        self._following_batch = changed_axes(self._example, doubled)

    def shapes(self, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """The shapes of a network's inputs. Axes that have one name in the model share a `Size`, if they are equal."""
        sizes: dict[Any, int] = {}
        found = {}
        for name in names:
            shape = list(self._example[name])
            for axis, value in enumerate(shape):
                if value and (full := self._range((name, axis), f"size{len(sizes)}")):
                    is_batch = value == 1 and (name, axis) in self._following_batch
                    label = "the batch" if is_batch else self._keys.get((name, axis), (name, axis))
                    shape[axis] = sizes.setdefault((label, value), full.size)
            found[name] = tuple(shape)
        return found

    def has_changed(self, axis: TensorAxis) -> bool:
        """Whether an axis has been seen to change: between calls or, within the model, with its inputs' lengths."""
        if axis in self._changed_axes:
            return True
        is_inner = axis[0] not in self._inputs
        return is_inner and self._has_open_lengths and axis in self._following_lengths()

    def is_changing(self, axis: TensorAxis) -> bool:
        """Whether an axis has been seen to change, or will have no second chance if it does."""
        return self.has_changed(axis) or (self._given is not None and axis in self._keys)

    def is_expected_to_change(self, axis: TensorAxis) -> bool:
        key = self._keys.get(axis)
        return key is not None and (key not in self._batch_keys or key in (self._given or ()))

    def is_promised(self, axis: TensorAxis) -> bool:
        """Whether the user has given this axis a range."""
        return self._keys.get(axis) in (self._given or ())

    def settled(self, size: SizeRange, axis: TensorAxis, number: int) -> SizeRange:
        """A size with its final name, and with the typical value that `sizes` gives to an equal inner axis, if any."""
        key, value = self._keys.get(axis, ""), size.typical
        for (name, inner), ends in inner_axes(self._given or {}, self._keys.values()).items():
            if not key and self._example.get(name, ())[inner : inner + 1] == (value,):
                value = min(max(_middle(*ends) // size.multiple_of * size.multiple_of, size.least), size.most)
        is_usable = key.isidentifier() and not key.startswith("size") and self._is_only_one(key)
        return size._replace(name=key if is_usable else f"size{number}", typical=value)

    def _is_only_one(self, key: str) -> bool:
        return len({self._example[name][axis] for (name, axis), each in self._keys.items() if each == key}) == 1

    @property
    def _has_open_lengths(self) -> bool:
        return bool(self._open_keys - self._batch_keys)

    def _changed(self) -> set[TensorAxis]:
        found = set().union(*(changed_axes(self._example, each) for each in self._earlier))
        return {axis for axis in found if not self._holds_lengths or self._keys.get(axis) in self._batch_keys}

    def _keys_to_open(self) -> set[str]:
        """A network with no `Size` at all is faster, so a batch alone stays fixed until it changes."""
        if self._given is not None:
            return {key for key in self._keys.values() if len(set(self._given.get(key, (0, 1)))) > 1}
        changed = {key for axis, key in self._keys.items() if axis in self._changed_axes}
        if self._holds_lengths:
            return changed
        longer = {key for (name, axis), key in self._keys.items() if self._example[name][axis] > 1}
        lengths = (changed | longer) - self._batch_keys
        return changed | lengths | (self._batch_keys if lengths else set())

    def _range(self, axis: TensorAxis, label: str) -> SizeRange | None:
        shape, key = self._example[axis[0]], self._keys.get(axis)
        value = shape[axis[1]]
        if key in self._open_keys and self._given and key in self._given:
            return SizeRange(label, *self._given[key], value, 1)
        if axis[0] in self._inputs:
            is_open = key in self._open_keys
        else:
            is_open = axis in self._following_batch or (
                value > 1 and self._has_open_lengths and axis not in self._fixed
            )
        return open_range(label, value, axis[1], len(shape)) if is_open or axis in self._changed_axes else None


def inner_axes(given: GivenSizes, input_keys: Collection[str]) -> dict[TensorAxis, tuple[int, int]]:
    """The entries of `sizes` that are about a tensor within the model, such as "frames[0]"."""
    matches = {key: re.fullmatch(r"(.+)\[([0-9]{1,2})\]", key) for key in given if key not in input_keys}
    return {(match[1], int(match[2])): given[key] for key, match in matches.items() if match}


def made_up_feeds(inputs: ModelInputs, given: GivenSizes, tensors: Collection[str]) -> Iterator[dict[str, Any]]:
    """Feeds within the given ranges, the likeliest to be valid first. `tensors` are those that the model computes."""
    keys = list(dict.fromkeys(key for port in inputs.ports.values() for key in port.keys.values()))
    inner = {f"{name}[{axis}]" for name, axis in inner_axes(given, keys) if name in tensors}
    if strangers := sorted(given.keys() - {*keys, *inner}):
        raise DescriptorError(f"sizes has {shown(strangers)}; the model's open axes are {keys}")
    choices = [tuple(choose(*ends) for ends in given.values()) for choose in (_middle, _roundest, _multiple_of_least)]
    for values in dict.fromkeys(choices):
        yield _feeds_at(inputs, dict(zip(given, values, strict=True)))


def _feeds_at(inputs: ModelInputs, sizes: Mapping[str, int]) -> dict[str, Any]:
    feeds = inputs.examples(sizes)
    longest = max((feeds[name].shape[axis] for name, port in inputs.ports.items() for axis in port.keys), default=1)
    for name, array in feeds.items():  # if all lengths were 1, so might the sizes be that follow from them
        if "len" in name.lower() and array.dtype.kind == "i" and array.ndim <= 1:
            array[...] = min(longest, np.iinfo(array.dtype).max)
    return feeds


def _middle(least: int, most: int) -> int:
    """A round number within a factor of two of the geometric mean."""
    mean = math.isqrt(least * most)
    return _roundest(max(least, mean // 2 + 1), min(most, 2 * mean - 1), mean)


def _roundest(least: int, most: int, near: int = 0) -> int:
    step = _MOST_ROUNDING
    while most // step * step < least:
        step //= 2
    return _nearest_multiple(step, least, most, near or math.isqrt(least * most))


def _multiple_of_least(least: int, most: int) -> int:
    return _nearest_multiple(least, least, most, math.isqrt(least * most))


def _nearest_multiple(step: int, least: int, most: int, near: int) -> int:
    return min(max((near + step // 2) // step, ceil_div(least, step)), most // step) * step
