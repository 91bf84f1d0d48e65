"""Turns a descriptor of fixed sizes into one for a range, and runs a layer at many sizes in it."""

import dataclasses

import numpy as np

import convplan
from convplan.codegen.ir.sizes import Sizes, ranges_in


def with_shape(desc, shape):
    """What was as long as an axis, or twice as long, stays so."""
    changes = {"input_shape": shape}
    old, new = desc.input_shape, shape
    if getattr(desc, "residual_shape", None):
        changes["residual_shape"] = [n if r == o else r for r, o, n in zip(desc.residual_shape, old, new, strict=True)]
    if hasattr(desc, "output_size"):
        axes = zip(desc.output_size, old[2:], new[2:], strict=True)
        changes["output_size"] = [n * (out // o) + out % o if out >= o else out for out, o, n in axes]
    return dataclasses.replace(desc, **changes)


def over_range(desc, rng):
    """Most axes but the channels get a Size, from the least that is valid. The sizes of `desc` are the typical ones."""
    shape = list(desc.input_shape)
    axes = [axis for axis in range(2, len(shape)) if rng.random() < 0.8] + [0] * (rng.random() < 0.3)
    for axis in axes or [len(shape) - 1 if len(shape) > 2 else 0]:
        typical = max(shape[axis], 1)
        most = typical + 2 + (typical if len(shape) < 5 else 0) + 30 * (axis > 0 and len(shape) == 3)
        for least in range(1, typical + 1):
            size = convplan.Size(f"axis{axis}", least, most, typical=typical)
            try:
                with_shape(desc, [*shape[:axis], size, *shape[axis + 1 :]])
            except convplan.DescriptorError:
                continue
            shape[axis] = size
            break
    return with_shape(desc, shape)


def some_sizes(ranges, rng, count=5):
    """The typical ones, the least, the most, and some at random."""
    yield from ({each.name: getattr(each, end) for each in ranges} for end in ("typical", "least", "most"))
    for _ in range(count):
        choices = {each.name: np.arange(each.least, each.most + 1, each.multiple_of) for each in ranges}
        yield {name: int(rng.choice(values[: rng.choice([3, 10**6, 10**6])])) for name, values in choices.items()}


def at_many_sizes(layer, rng, count=5):
    """Resizes the layer, and each time gives the descriptor that it then stands for."""
    for sizes in some_sizes(ranges_in(layer.descriptor), rng, count):
        layer.resize(**sizes)
        yield Sizes(sizes).fixed(layer.descriptor)
