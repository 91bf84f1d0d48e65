"""The layers that are timed: drawn at random from the kinds that networks have, and the same ones in every run."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from convplan.problem.conv_descriptor import LAYOUTS, ConvDescriptor
from convplan.problem.passes import PASSES

_LEAST_FLOPS, _MOST_FLOPS = 4e6, 2.5e9
_MOST_BYTES = 64 << 20
_CHANNELS = (32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_UNEVEN_CHANNELS = (54, 72, 120, 216, 336)
_LENGTHS = (200, 700, 1500, 5000, 12000)
_DEPTHS = (4, 8, 12, 20)
_SIDES = (6, 8, 12, 16, 20, 24, 30, 40, 48, 60, 80, 120)
_PLAIN: dict[str, Any] = dict.fromkeys(LAYOUTS, "channels_first")


class SampledPass(NamedTuple):
    descriptor: ConvDescriptor
    pass_name: str
    input_density: float | None = None
    precision: str = "highest"


def cases() -> Iterator[SampledPass]:
    """An endless sequence of cases. Any prefix of it has all kinds of layer and all passes in about equal parts."""
    rng = random.Random(0)
    for turn in itertools.count():
        for number, kind in enumerate(_KINDS):
            desc, pass_name = _of_usual_size(kind, rng), PASSES[(turn + number) % len(PASSES)]
            is_sparse = kind is _after_relu and pass_name != "bwd"
            density = rng.choice((0.2, 0.35, 0.5)) if is_sparse else None
            yield SampledPass(desc, pass_name, density, "high" if kind is _on_integers else "highest")


def _of_usual_size(kind: Callable[[random.Random], ConvDescriptor], rng: random.Random) -> ConvDescriptor:
    while True:
        desc = kind(rng)
        size = 4 * sum(map(math.prod, (desc.input_shape, desc.filter_shape, desc.output_shape)))
        if _LEAST_FLOPS <= desc.flops <= _MOST_FLOPS and size <= _MOST_BYTES:
            return desc


def _layer(
    rng: random.Random, sizes: tuple[int, ...], taps: int, inputs: int = 0, outputs: int = 0, **keywords: Any
) -> ConvDescriptor:
    """A layer with a random batch size. Numbers of channels that are not given are random too."""
    inputs, outputs = inputs or rng.choice(_CHANNELS), outputs or rng.choice(_CHANNELS)
    channels = (inputs, outputs) if keywords.get("transposed") else (outputs, inputs // keywords.get("groups", 1))
    padding = (taps - 1) // 2 * keywords.get("dilation", 1)
    batch = rng.choice((1, 1, 2, 4, 8, 16))
    return ConvDescriptor((batch, inputs, *sizes), (*channels, *[taps] * len(sizes)), padding=padding, **keywords)


def _image(rng: random.Random, scale: int = 1) -> tuple[int, int]:
    side = scale * rng.choice(_SIDES)
    return side, side


def _pointwise(rng: random.Random) -> ConvDescriptor:
    return _layer(rng, _image(rng), 1, stride=rng.choice((1, 1, 1, 2)))


def _three_by_three(rng: random.Random) -> ConvDescriptor:
    return _layer(rng, _image(rng), 3)


def _other_windows(rng: random.Random) -> ConvDescriptor:
    taps, stride, dilation = rng.choice([(3, 2, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (3, 1, 2)])
    return _layer(rng, _image(rng), taps, stride=stride, dilation=dilation)


def _depthwise(rng: random.Random) -> ConvDescriptor:
    channels, taps = rng.choice((*_CHANNELS, *_UNEVEN_CHANNELS)), rng.choice((3, 3, 5, 7, 13))
    return _layer(rng, _image(rng), taps, channels, channels, groups=channels, stride=rng.choice((1, 1, 2)))


def _other_depthwise(rng: random.Random) -> ConvDescriptor:
    """A 1-D or 3-D depthwise layer, as in audio and video models."""
    channels = rng.choice((*_CHANNELS, *_UNEVEN_CHANNELS))
    if rng.random() < 0.5:
        return _layer(rng, (rng.choice(_LENGTHS),), rng.choice((5, 9, 17, 33, 51)), channels, channels, groups=channels)
    return _layer(rng, (rng.choice(_DEPTHS), *_image(rng)), 3, channels, channels, groups=channels)


def _grouped(rng: random.Random) -> ConvDescriptor:
    groups, per_group = rng.choice((4, 16, 32, 64)), rng.choice((4, 8, 16, 32, 40, 56))
    return _layer(rng, _image(rng), 3, groups * per_group, groups * per_group, groups=groups)


def _stem_or_head(rng: random.Random) -> ConvDescriptor:
    few, many, taps = rng.choice((1, 3, 4)), rng.choice(_CHANNELS[:4]), rng.choice((3, 5, 7))
    if rng.random() < 0.3:
        return _layer(rng, _image(rng, 2), taps, many, few)
    return _layer(rng, _image(rng, 4), taps, few, many, stride=rng.choice((1, 2)))


def _audio(rng: random.Random) -> ConvDescriptor:
    taps, stride, dilation = rng.choice([(1, 1, 1), (3, 1, 1), (3, 2, 1), (3, 1, 9), (5, 1, 1), (7, 1, 3), (11, 1, 1)])
    return _layer(rng, (rng.choice(_LENGTHS),), taps, stride=stride, dilation=dilation)


def _volume(rng: random.Random) -> ConvDescriptor:
    inputs = rng.choice((1, 16, *_CHANNELS[:5]))
    return _layer(rng, (rng.choice(_DEPTHS), *_image(rng)), 3, inputs, stride=rng.choice((1, 1, 2)))


def _transposed(rng: random.Random) -> ConvDescriptor:
    if rng.random() < 0.5:
        return _layer(rng, _image(rng), rng.choice((2, 3, 4)), stride=2, transposed=True)
    stride = rng.choice((2, 4, 5))
    return _layer(rng, (rng.choice((100, 400, 2500)),), 2 * stride, stride=stride, transposed=True)


def _after_relu(rng: random.Random) -> ConvDescriptor:
    return _layer(rng, _image(rng), rng.choice((1, 1, 3)))


def _on_integers(rng: random.Random) -> ConvDescriptor:
    """A dense layer, which is timed with `precision="high"`."""
    return rng.choice((_pointwise, _pointwise, _three_by_three, _other_windows))(rng)


def _channels_first(rng: random.Random) -> ConvDescriptor:
    """A channels-first layer. Its filter is small, since the cost model assumes that a large one comes from memory."""
    channels = rng.choice(_CHANNELS[:5])
    if rng.random() < 0.5:
        return _layer(rng, _image(rng), rng.choice((3, 5)), channels, channels, groups=channels, **_PLAIN)
    return _layer(rng, _image(rng), 1, channels, rng.choice(_CHANNELS[:5]), **_PLAIN)


def _channels_last(rng: random.Random) -> ConvDescriptor:
    """A layer whose pixels lie far apart, as a framework's do."""
    desc = rng.choice((_pointwise, _pointwise, _three_by_three, _other_windows, _depthwise))(rng)
    return dataclasses.replace(desc, input_layout="channels_last", output_layout="channels_last")


_KINDS = (
    _three_by_three,
    _pointwise,
    _depthwise,
    _other_windows,
    _audio,
    _volume,
    _on_integers,
    _three_by_three,
    _pointwise,
    _stem_or_head,
    _transposed,
    _grouped,
    _other_depthwise,
    _after_relu,
    _channels_first,
    _channels_last,
    _on_integers,
)
