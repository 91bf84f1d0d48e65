"""`convplan bench study:NAME` on single layers: the figures of performance.md that the table of layers lacks."""

from __future__ import annotations

import itertools
import statistics
import timeit
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from convplan.bench.harness import Harness
from convplan.codegen.targets.cpu import host_target
from convplan.execution.create import create_layer
from convplan.execution.layer import Layer
from convplan.problem.conv_descriptor import ConvDescriptor, geometry_of
from convplan.problem.kinds import operation_of
from convplan.problem.passes import PASSES
from convplan.tuning.trial_tensors import TrialTensors
from convplan.workbench.named_layer import NamedLayer
from convplan.workbench.regret import layer_passes
from convplan.workbench.sources import read_layers

# Layers without their batch and image size, and the side of the smallest image.
_GROWN = {"ic64oc64kh3ph1": 56, "ic256oc256kh3ph1": 14, "ic256oc64kh1": 56, "ic3oc64kh7sh2ph3": 224}
_FUSED = {"scaled": True, "bias": True, "post_ops": ["add", "relu"]}


def overheads(harness: Harness) -> None:
    work = itertools.product(_resnet(), PASSES)
    times = [timeit.timeit(partial(create_layer, layer.descriptor, passes=name), number=1) for layer, name in work]
    harness.figure("create_layer for one pass, median", 1e3 * statistics.median(times), "ms")
    harness.figure("create_layer for one pass, worst", 1e3 * max(times), "ms")
    tiny = partial(_bound(ConvDescriptor((1, 4, 4, 4), (4, 4, 3, 3)), "fwd").execute, "fwd")
    harness.figure("execute on a tiny layer", 100 * statistics.median(timeit.repeat(tiny, number=10_000)), "us")


def threads(harness: Harness) -> None:
    for batch in (16, 1):
        variants = {count: {"threads": count, "algorithm": "direct"} for count in (1, 2)}
        seconds = _totals(harness, _resnet(batch), PASSES, variants)
        harness.figure(f"speed of two threads over one, batch {batch}", seconds[1] / seconds[2])


def types(harness: Harness) -> None:
    narrow = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
    variants = {name: {"changes": {"dtype": name}, "algorithm": "direct"} for name in ("float32", *narrow)}
    seconds = _totals(harness, _resnet(), PASSES, variants)
    for name in narrow:
        harness.figure(f"speed of {name} over float32, direct", seconds["float32"] / seconds[name])


def density(harness: Harness) -> None:
    """Each plan runs on data of each density, so its `input_density` is right for some and wrong for others."""
    pointwise = [layer for layer in _resnet() if layer.descriptor.filter_shape[2:] == (1, 1)]
    for name, share in itertools.product(("fwd", "upd"), (0.1, 0.3, 0.5, 1)):
        hints = {"dense": None, "told the density": share, "told 0.3": 0.3}
        variants = {words: {"nonzero": share, "input_density": hint} for words, hint in hints.items()}
        seconds = _totals(harness, pointwise, [name], variants)
        for words in ("told the density", "told 0.3"):
            what = f"{name} at density {share}, {words}: time over the dense plan's"
            harness.figure(what, seconds[words] / seconds["dense"])


def screening(harness: Harness) -> None:
    """What the accuracy guarantee costs. A pixel that is NaN sends its Winograd tiles to the direct kernel."""
    layers = [layer for layer in _resnet() if layer.descriptor.filter_shape[2:] == (3, 3)]
    shares = (0.001, 0.01, 0.1, 1)
    variants: dict[Any, Any] = {name: {"algorithm": name} for name in ("auto", "winograd", "direct")}
    variants |= {share: {"nan_share": share} for share in shares}
    for name in PASSES:
        seconds = _totals(harness, layers, [name], variants)
        harness.figure(f"{name}: time over unscreened Winograd's", seconds["auto"] / seconds["winograd"])
        for share in shares:
            what = f"{name} with {share:.1%} of the pixels NaN: time over the direct plan's"
            harness.figure(what, seconds[share] / seconds["direct"])


def fusion(harness: Harness) -> None:
    import torch

    def unfused(bare: Layer, y: Any, per_channel: Any, residual: Any) -> None:
        bare.execute("fwd")
        y.mul_(per_channel).add_(per_channel).add_(residual).relu_()

    totals: Counter[str] = Counter()
    for layer in _resnet():
        bare, fused = _bound(layer.descriptor, "fwd"), _bound(layer.descriptor, "fwd", _FUSED)
        y = torch.from_numpy(bare.bound("output").data)
        separate = partial(unfused, bare, y, torch.rand(y.shape[1], 1, 1, y.shape[-1]), torch.rand_like(y))
        runs = {"bare": partial(bare.execute, "fwd"), "fused": partial(fused.execute, "fwd"), "unfused": separate}
        seconds = harness.race(runs).seconds
        harness.figure(f"{layer.name}: speed over the same steps in PyTorch", seconds["unfused"] / seconds["fused"])
        if "3x3" in layer.name:
            harness.figure(f"{layer.name}: cost of fusing", 100 * (seconds["fused"] / seconds["bare"] - 1), "%")
            totals.update({name: layer.repeats * each for name, each in seconds.items()})
    harness.figure("all 3x3 layers: cost of fusing", 100 * (totals["fused"] / totals["bare"] - 1), "%")


def growth(harness: Harness) -> None:
    for (text, side), name in itertools.product(_GROWN.items(), PASSES):
        sizes = {"base": f"mb8ih{side}", "batch": f"mb80ih{side}", "area": f"mb8ih{round(side * 10**0.5)}"}
        descs = {key: ConvDescriptor.parse(size + text) for key, size in sizes.items()}
        layers = {key: _bound(desc, name) for key, desc in descs.items()}
        seconds = harness.race({key: partial(layer.execute, name) for key, layer in layers.items()}).seconds
        per_flop = {key: seconds[key] / desc.flops for key, desc in descs.items()}
        for key in ("batch", "area"):
            harness.figure(f"{text} {name}: time per FLOP at ten times the {key}", per_flop[key] / per_flop["base"])
        harness.figure(f"{text} {name}: scratch", max(each.scratch_size() for each in layers.values()) / 2**20, "MiB")


def _resnet(batch: int = 16) -> list[NamedLayer]:
    return read_layers("resnet50", batch=batch)


def _bound(
    desc: ConvDescriptor,
    pass_name: str,
    changes: Any = None,
    nonzero: float | None = None,
    nan_share: float = 0,
    **options: Any,
) -> Layer:
    """A layer bound to random data.

    `changes` go to its descriptor, `nonzero` is the density of its input, and `nan_share` is the share of the pixels
    that are NaN in the image that the pass convolves.
    """
    desc = ConvDescriptor(**geometry_of(desc), **changes or {})
    layer = create_layer(desc, passes=pass_name, **options)
    layer.bind(**TrialTensors(layer, pass_name, operation_of(desc).roles(host_target()), nonzero).tensors)
    if nan_share:
        image = layer.bound("grad_output" if pass_name == "bwd" else "input")
        values = image.numpy()
        is_nan = np.random.default_rng(0).random(values[:, :1].shape) < nan_share
        image.copy_from(np.where(is_nan, np.nan, values))
    return layer


def _totals(
    harness: Harness, layers: Sequence[NamedLayer], passes: Sequence[str], variants: Mapping[Any, Mapping[str, Any]]
) -> Counter[Any]:
    """The seconds for all the layers under each variant of `_bound`'s keywords. The variants race on each layer."""
    totals: Counter[Any] = Counter()
    for layer, name in layer_passes(layers, passes):
        runs = {key: partial(_bound(layer.descriptor, name, **each).execute, name) for key, each in variants.items()}
        totals.update({key: layer.repeats * seconds for key, seconds in harness.race(runs).seconds.items()})
    return totals
