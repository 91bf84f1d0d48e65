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
    if isinstance(desc, convplan.ProductDescriptor | convplan.AttentionDescriptor):
        return _matrices_over_range(desc, rng)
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


def _matrices_over_range(desc, rng):
    def size(name, typical, share=0.7):
        return convplan.Size(name, 1, 2 * typical + 30, typical=typical) if rng.random() < share else typical

    if isinstance(desc, convplan.ProductDescriptor):
        (*first, rows, terms), (*second, _, columns) = desc.input_shape, desc.other_shape
        if first and first[0] == second[0] and rng.random() < 0.5:
            first[0] = second[0] = convplan.Size("batch", 1, 3, typical=first[0])
        is_plain = (
            not isinstance(desc.input_layout, convplan.Layout) and desc.output_layout == "auto" == desc.other_layout
        )
        share = 1 if len(first) > 1 or is_plain else 0  # else they may be channels, which a blocked layout fixes
        rows, terms, columns = (
            size("rows", rows, share or bool(not first)),
            size("terms", terms, share),
            size("columns", columns, share or bool(first)),
        )
        return dataclasses.replace(desc, input_shape=(*first, rows, terms), other_shape=(*second, terms, columns))
    batch, queries, keys = desc.input_shape[0], size("queries", desc.input_shape[2]), size("keys", desc.key_shape[2], 1)
    batch = convplan.Size("batch", 1, 3, typical=batch) if rng.random() < 0.3 else batch
    lengths = {"input_shape": queries, "key_shape": keys, "value_shape": keys}
    shapes = {name: (batch, getattr(desc, name)[1], length) for name, length in lengths.items()}
    if desc.mask_shape:
        pairs = zip(desc.mask_shape, (batch, desc.heads, queries, keys), strict=True)
        shapes["mask_shape"] = [1 if old == 1 else new for old, new in pairs]
    return dataclasses.replace(desc, **shapes)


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
