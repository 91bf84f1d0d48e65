"""Takes the figures of oneshot.md and pytorch.md that the model benchmark does not: `measure_models.py PART`."""

import itertools
import os
import statistics
import sys
import time

os.environ["CONVPLAN_CACHE_MB"] = "0"  # so that compiling is not hidden

import numpy as np

import convplan


def seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def ones(*shape):
    return np.ones(shape, "float32")


def shapes():
    x, w = ones(1, 1, 4), ones(1, 1, 2)
    print(f"a tiny call: {1e6 * min(seconds(convplan.conv, x, w) for _ in range(3000)):.0f} µs")
    w = ones(64, 64, 3, 3)
    first, *others = [seconds(convplan.conv, ones(batch, 64, 8, 8), w, padding=1) for batch in range(1, 17)]
    print(f"first batch size: {1e3 * first:.0f} ms; each of the next 15: {1e3 * statistics.median(others):.1f} ms")
    w, times = ones(128, 128, 7), []
    for length in np.random.default_rng(0).permutation(np.arange(1000, 8000))[:300]:
        times.append(seconds(convplan.conv, ones(1, 128, length), w, padding=3, padding_mode="reflect") / length)
    x = ones(1, 128, 4500)
    fixed = [seconds(convplan.conv, x, w, padding=3, padding_mode="reflect", plan="heuristic") for _ in range(50)]
    slower = [each * 4500 / statistics.median(fixed) for each in times]
    print(f"300 lengths, over a fixed one: median {statistics.median(slower):.2f}, mean {statistics.mean(slower):.2f}")


def memory():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6

    for count, (inputs, outputs) in enumerate(itertools.product(range(1, 41), range(1, 51)), 1):
        convplan.conv(ones(1, inputs, 8), ones(outputs, inputs, 1))
        if count % 500 == 0:
            print(f"after {count} filter shapes: {resident():.1f} MB resident")


def threads():
    import torch
    import transformers

    import convplan.torch
    from convplan.torch.ops import TENSORS

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    model = convplan.torch.convert(model.to(memory_format=torch.channels_last)).requires_grad_(False)
    x, team = torch.randn(1, 3, 224, 224).to(memory_format=torch.channels_last), TENSORS._openmp
    turns = {"PyTorch's team": [], "our own pool": []}
    for _, (name, openmp) in itertools.product(range(15), zip(turns, (team, None), strict=True)):
        TENSORS._openmp = openmp
        time.sleep(0.05)
        turns[name].append(min(seconds(model, x) for _ in range(3)))
    for name, times in turns.items():
        print(f"converted ResNet-50 on {name}: {1e3 * statistics.median(times):.0f} ms")


if __name__ == "__main__":
    {"shapes": shapes, "memory": memory, "threads": threads}[sys.argv[1]]()
