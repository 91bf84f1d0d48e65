"""Takes the figures of sizes.md and the start-up times of networks.md: `measure_sizes.py PART`."""

import copy
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

# For each model of the benchmark's suite: its input at a random size, and the axes that change.
INPUTS = {
    "ResNet-50": (lambda rng: (1, 3, rng.randrange(160, 400), rng.randrange(160, 400)), (2, 3)),
    "HiFi-GAN": (lambda rng: (1, rng.randrange(20, 100), 80), (1,)),
}


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def models():
    import torch

    from convplan.torch.benchmark_models import SUITE

    torch.set_grad_enabled(False)
    for name, (shape, axes) in INPUTS.items():
        torch.compiler.reset()
        rng = random.Random(0)
        yield name, SUITE[name][0]().eval(), [torch.randn(shape(rng)) for _ in range(44)], axes


def compiled(model, **keywords):
    import torch

    return torch.compile(model, backend="convplan", options={"freeze": True}, **keywords)


def requests():
    """The first two calls compile. Each way has sizes of its own, since eager PyTorch remembers those that it met."""
    import convplan.torch

    for name, model, inputs, _ in models():
        ways = {"back end": compiled(model), "convert": convplan.torch.convert(copy.deepcopy(model))}
        for number, (way, ours) in enumerate(ways.items()):
            times = [(seconds(model, x), seconds(ours, x)) for x in inputs[number::2]]
            eager, mine = zip(*times[2:], strict=True)
            print(
                f"{name}, {way}: the first two take {times[0][1]:.1f} s and {times[1][1]:.1f} s; the rest are "
                f"{sum(eager) / sum(mine):.2f}x eager, the worst {min(a / b for a, b in times[2:]):.2f}x"
            )


def kernels():
    """A network for a range beside one for a single size, at the typical size and at four others."""
    import torch

    for name, model, inputs, axes in models():
        # Two functions, so that PyTorch keeps their graphs apart.
        general = compiled(lambda x, model=model: model(x))
        special = compiled(lambda x, model=model: model(x), dynamic=False)
        torch._dynamo.maybe_mark_dynamic(inputs[0], axes)
        ratios = []
        for x in inputs[:5]:
            turns = [[min(seconds(each, x) for _ in range(2)) for each in (general, special)] for _ in range(25)]
            ratios.append(f"{statistics.median(a / b for a, b in turns):.2f} at {tuple(x.shape)}")
        print(f"{name}, time over that of fixed sizes: {', '.join(ratios)}")


def start():
    """Each run is a new process."""
    times = []
    for _ in range(7):
        with tempfile.TemporaryDirectory() as os.environ["CONVPLAN_CACHE_DIR"]:
            times.append([float(subprocess.check_output([sys.executable, __file__, "once"])) for _ in range(2)])
    cold, warm = map(statistics.median, zip(*times, strict=True))
    print(f"ResNet-50 from import to first result: {cold:.2f} s with an empty cache, {warm:.2f} s with a full one")


def once():
    import numpy as np

    weights = np.random.default_rng(0).random(512 * 512 * 9, "float32") / 500
    began = time.perf_counter()
    import convplan

    def constant(*shape):
        return weights[: np.prod(shape)].reshape(shape)

    def conv(x, channels, taps, stride=1, post_ops=("relu",), **roles):
        w, geometry = constant(channels, x.shape[1], taps, taps), {"stride": stride, "padding": taps // 2}
        desc = convplan.ConvDescriptor(x.shape, w.shape, bias=True, post_ops=post_ops, **geometry)
        return graph.add(desc, input=x, filter=w, bias=constant(channels), **roles)

    graph = convplan.Graph()
    x = conv(graph.input("image", (1, 3, 224, 224)), 64, 7, 2)
    x = graph.add(convplan.PoolDescriptor(x.shape, 3, stride=2, padding=1), input=x)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else conv(x, 4 * width, 1, stride, post_ops=())
            x = conv(conv(conv(x, width, 1), width, 3, stride), 4 * width, 1, 1, ("add", "relu"), residual=shortcut)
    x = graph.reshape(graph.add(convplan.PoolDescriptor(x.shape, 7, kind="average"), input=x), (1, 2048))
    classifier = convplan.ConvDescriptor(x.shape, (1000, 2048))
    graph.output("scores", graph.add(classifier, input=x, filter=constant(1000, 2048)))
    network = convplan.create_network(graph)
    network.bind(image=np.ones((1, 3, 224, 224), "float32"), scores=np.empty((1, 1000), "float32"))
    network.execute("fwd")
    print(time.perf_counter() - began)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        if sys.argv[1] != "once":
            os.environ["CONVPLAN_CACHE_DIR"] = empty
        {"requests": requests, "kernels": kernels, "start": start, "once": once}[sys.argv[1]]()
