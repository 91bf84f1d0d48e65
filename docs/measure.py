"""Measures the figures in performance.md that `convplan bench` does not give. Name some, or none for all."""

import itertools
import statistics
import sys
import time
import timeit
from functools import partial

import numpy as np

import convplan
from convplan.bench.suites import SUITES
from convplan.bench.timing import race

PASSES = {
    "fwd": ("input", "filter", "output"),
    "bwd": ("grad_output", "filter", "grad_input"),
    "upd": ("input", "grad_output", "grad_filter"),
}


def resnet(batch, **keywords):
    return [
        (e, convplan.ConvDescriptor.parse(f"mb{batch}{e.geometry}", **keywords)) for e in SUITES["resnet50"].entries()
    ]


def runner(desc, pass_name, extra=(), share=1, **options):
    """`share` of the input is not zero."""
    layer, rng = convplan.create_layer(desc, passes=pass_name, **options), np.random.default_rng(0)
    tensors = {role: layer.tensor(role) for role in (*PASSES[pass_name], *extra)}
    for tensor in tensors.values():
        tensor.copy_from(rng.standard_normal(tensor.shape, np.float32))
    if share < 1:
        tensors["input"].copy_from(rng.random(desc.input_shape, np.float32) < share)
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


def density():
    """Each plan runs on data of each density, so the hint is right for some and wrong for others."""
    print("time over the dense plan's, for ResNet-50's pointwise layers at batch 16")
    for name, share in itertools.product(("fwd", "upd"), (0.1, 0.3, 0.5, 1)):
        seconds = np.zeros(3)
        for entry, desc in resnet(16):
            if desc.filter_shape[2:] == (1, 1):
                runs = [runner(desc, name, share=share, input_density=hint) for hint in (None, share, 0.3)]
                seconds += entry.repeats * np.array(race(runs))
        told, wrong = seconds[1:] / seconds[0]
        print(f"{name} at density {share}: {told:.2f} if told so, {wrong:.2f} if told 0.3")


if __name__ == "__main__":
    for measure in (overheads, conversion, threads, types, fusion, growth, density):
        if measure.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            measure()
