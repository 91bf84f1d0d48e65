"""A family is the calls that differ only in batch and spatial sizes. After its first size, they share kernels."""

from __future__ import annotations

from collections.abc import Callable

from convplan.frontend.ranges import RangeCache
from convplan.frontend.size_search import open_range, widest_sizes
from convplan.layouts.errors import DescriptorError
from convplan.oneshot.checked_call import CheckedCall
from convplan.problem.conv_descriptor import ConvDescriptor


class Family:
    def __init__(self, first: tuple[int, ...]) -> None:
        """`first` is the input's shape in the first call."""
        self._first = first
        self.ranges = RangeCache[CheckedCall]()  # keyed by the input's axes. A one-shot call has no fallback

    def is_first_size(self, shape: tuple[int, ...]) -> bool:
        """A new batch needs no new code, unless the layer is fully connected: its images are then its pixels."""
        return shape[2:] == self._first[2:] if len(shape) > 2 else shape == self._first

    def widened(self, shape: tuple[int, ...], describe: Callable[[tuple[int, ...]], ConvDescriptor]) -> ConvDescriptor:
        """Describe the layer for its widest range. The batch, and axes of length 1, vary only once changed."""
        changing = [axis for axis, size in enumerate(shape) if size != self._first[axis] or (axis > 1 and size > 1)]
        names = {axis: f"axis{axis}" for axis in changing}

        def described(sizes: dict[str, int]) -> ConvDescriptor:
            return describe(tuple(sizes[names[axis]] if axis in names else size for axis, size in enumerate(shape)))

        def is_valid(sizes: dict[str, int]) -> bool:
            try:
                described(sizes)
            except DescriptorError:
                return False
            return True

        full = [open_range(name, shape[axis], axis, len(shape)) for axis, name in names.items()]
        return described(widest_sizes(full, is_valid))
