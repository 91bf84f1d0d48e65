"""Measures the figures in performance.md that `convplan bench` does not give. Name some, or none for all."""

import itertools
import math
import statistics
import sys
import time
import timeit
from functools import partial

import numpy as np

import convplan
from convplan.bench.suites import SUITES
from convplan.bench.timing import race
from convplan.tuning import timing

PASSES = {
    "fwd": ("input", "filter", "output"),
    "bwd": ("grad_output", "filter", "grad_input"),
    "upd": ("input", "grad_output", "grad_filter"),
}


def resnet(batch, **keywords):
    return [
        (e, convplan.ConvDescriptor.parse(f"mb{batch}{e.geometry}", **keywords)) for e in SUITES["resnet50"].entries()
    ]


def runner(desc, pass_name, extra=(), **options):
    layer, rng = convplan.create_layer(desc, passes=pass_name, **options), np.random.default_rng(0)
    tensors = {role: layer.tensor(role) for role in (*PASSES[pass_name], *extra)}
    for tensor in tensors.values():
        tensor.copy_from(rng.standard_normal(tensor.shape, np.float32))
    layer.bind(**tensors)
    return partial(layer.execute, pass_name)


def totals(batch, passes, variants):
    """Seconds for all of ResNet-50 under each (descriptor keywords, options), timed in turns layer by layer."""
    seconds = np.zeros(len(variants))
    for layers in zip(*(resnet(batch, **keywords) for keywords, _ in variants), strict=True):
        for name in passes:
            if name != "bwd" or layers[0][1].input_shape[1] > 3:
                runs = [runner(desc, name, **options) for (_, desc), (_, options) in zip(layers, variants, strict=True)]
                seconds += layers[0][0].repeats * np.array(race(runs))
    return seconds


def overheads():
    times = []
    for _, desc in resnet(16):
        for name in PASSES:
            start = time.perf_counter()
            convplan.create_layer(desc, passes=name)
            times.append(time.perf_counter() - start)
    print(f"create_layer, one pass: median {statistics.median(times) * 1e3:.0f} ms, worst {max(times) * 1e3:.0f} ms")
    tiny = runner(convplan.ConvDescriptor((1, 4, 4, 4), (4, 4, 3, 3)), "fwd")
    print(f"execute on a tiny layer: {statistics.median(timeit.repeat(tiny, number=10000)) * 100:.2f} us")


def conversion():
    for shape in [
        (16, 3, 224, 224),
        (1, 256, 56, 56),
        (16, 64, 56, 56),
        (16, 256, 56, 56),
        (16, 1024, 14, 14),
        (16, 2048, 7, 7),
    ]:
        x = np.ones(shape, np.float32)
        blocked, plain = convplan.convert(x, "NCHWc"), convplan.convert(x, "NCHW")
        new = race([x.copy, partial(convplan.convert, x, "NCHWc"), blocked.numpy])
        old = race(
            [partial(np.copyto, plain.data, x), partial(blocked.copy_from, x), partial(plain.copy_from, blocked)]
        )
        ratios = [f"{times[0] / times[1]:.2f} and {times[0] / times[2]:.2f}" for times in (new, old)]
        print(f"{shape} to NCHWc and back, over NumPy's copy: {ratios[0]} into new memory, {ratios[1]} into old")


def threads():
    for batch in (16, 1):
        one, two = totals(batch, PASSES, [({}, {"threads": n, "algorithm": "direct"}) for n in (1, 2)])
        print(f"two threads over one, batch {batch}: {one / two:.2f}")


def types():
    names = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
    seconds = totals(16, PASSES, [({"dtype": name}, {"algorithm": "direct"}) for name in names])
    print(
        "direct, over float32:",
        ", ".join(f"{n} {seconds[0] / s:.2f}" for n, s in zip(names[1:], seconds[1:], strict=True)),
    )


def fusion():
    import torch

    def unfused(bare, y, scale, bias, residual):
        bare()
        y.mul_(scale).add_(bias).add_(residual).relu_()

    costs, gains = [], []
    fused_layers = resnet(16, scaled=True, bias=True, post_ops=["add", "relu"])
    for (entry, desc), (_, fused) in zip(resnet(16), fused_layers, strict=True):
        bare = runner(desc, "fwd")
        y = torch.from_numpy(bare.func.__self__.bound("output").data)
        channels = torch.rand(y.shape[1], 1, 1, y.shape[-1])
        separate = partial(unfused, bare, y, channels, channels, torch.rand_like(y))
        seconds = race([bare, runner(fused, "fwd", ("scale", "bias", "residual")), separate])
        gains.append(seconds[2] / seconds[1])
        costs += [(entry.name, entry.repeats * np.array(seconds))] * ("3x3" in entry.name)
    bare, fused, _ = sum(seconds for _, seconds in costs)
    print(
        f"fusion on 3x3 layers: {fused / bare - 1:+.1%} ("
        + ", ".join(f"{s[1] / s[0] - 1:+.0%}" for _, s in costs)
        + ")"
    )
    print(f"over the same steps in PyTorch, by layer: {min(gains):.2f} to {max(gains):.2f}")


def growth():
    for text, size in [
        ("ic64oc64kh3ph1", 56),
        ("ic256oc256kh3ph1", 14),
        ("ic256oc64kh1", 56),
        ("ic3oc64kh7sh2ph3", 224),
    ]:
        for name in PASSES:
            descs = [
                convplan.ConvDescriptor.parse(f"mb{n}ih{h}{text}")
                for n, h in ((8, size), (80, size), (8, round(size * 10**0.5)))
            ]
            runs = [runner(desc, name) for desc in descs]
            base, *larger = (s / desc.flops for s, desc in zip(race(runs), descs, strict=True))
            scratch = "/".join(f"{run.func.__self__.scratch_size() / 2**20:.1f}" for run in runs)
            batch, area = (each / base for each in larger)
            print(f"{text} {name}: time per FLOP at 10x batch {batch:.2f}, 10x area {area:.2f}; scratch {scratch} MiB")


# Layers that differ in one number, and the values of it.
NEIGHBOURS = {
    "mb4ic{0}oc{0}ih28kh3ph1": (63, 64, 65),
    "mb4ic{0}oc{0}ih14kh1": (255, 256, 257),
    "mb4ic{0}oc64ih56kh3ph1": (1, 2, 3, 4, 5, 8, 9, 15, 16, 17),
    "mb4ic64oc{0}ih56kh3ph1": (1, 2, 3, 4, 5, 8, 9, 15, 16, 17),
    "mb4g{0}ic{0}oc{0}ih56kh3ph1": (63, 64, 65),
    "mb4ic32oc32ih28kh7ph{0}": (2, 3, 4),
    "mb1ic64oc64ih{0}kh3ph1": (127, 128, 129),
    "mb1ic64oc64ih{0}kh1": (255, 256, 257),
    "mb1ic64oc64iw{0}kw3pw1": (16383, 16384, 16385),
    "mb{0}ic128oc128ih14kh3ph1": (1, 2, 3),
    "mb2ic32oc32ih32kh{0}": (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17),
    "mb2g64ic64oc64ih64kh{0}": (7, 8, 9, 30, 31, 32),
    "mb2ic32oc64ih128kh4sh{0}": (1, 2, 3, 4, 5, 8, 9),
    "mb4ic3oc128ih224kh{0}sh{0}": (14, 15, 16, 31, 32, 33),
    "mb2ic1oc128iw65536kw{0}sw128": (511, 512, 513),
    "mb2ic64oc64ih64kh3dh{0}": (0, 1, 2, 3, 7, 8),
}


def cliffs():
    """A jump is how much more time a layer takes than its neighbour, both for each FLOP and for each byte."""
    jumps = []
    for (text, values), name, layout in itertools.product(NEIGHBOURS.items(), PASSES, ("auto", "channels_last")):
        descs = [
            convplan.ConvDescriptor.parse(text.format(v), input_layout=layout, output_layout=layout) for v in values
        ]
        seconds = np.min(timing.race([timing.Contender(runner(desc, name)) for desc in descs], 3), axis=1)
        sizes = [(d.flops, sum(map(math.prod, (d.input_shape, d.filter_shape, d.output_shape)))) for d in descs]
        costs = seconds[:, None] / np.array(sizes, float)
        for i in range(len(values) - 1):
            for slow, fast in [(i, i + 1), (i + 1, i)] * (values[i + 1] - values[i] == 1):
                jumps.append(
                    ((costs[slow] / costs[fast]).min(), f"{text.format(values[slow])} {name} {layout}", values[fast])
                )
    print(f"{len(jumps) // 2} pairs of neighbours; the largest jumps:")
    for jump, layer, neighbour in sorted(jumps, reverse=True)[:20]:
        print(f"  {jump:.2f}  {layer}, beside {neighbour}")


if __name__ == "__main__":
    for measure in (overheads, conversion, threads, types, fusion, growth, cliffs):
        if measure.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            measure()
