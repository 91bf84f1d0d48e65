"""A script for `study:startup`: prints the seconds from `import convplan` to ResNet-50's first result."""

import time
from typing import Any

import numpy as np


def main() -> None:
    weights = np.random.default_rng(0).random(512 * 512 * 9, "float32") / 500
    began = time.perf_counter()
    import convplan

    def constant(*shape: int) -> Any:
        return weights[: np.prod(shape)].reshape(shape)

    def conv(x: Any, channels: int, taps: int, stride: int = 1, post_ops: Any = ("relu",), **roles: Any) -> Any:
        w = constant(channels, x.shape[1], taps, taps)
        desc = convplan.ConvDescriptor(x.shape, w.shape, stride=stride, padding=taps // 2, bias=True, post_ops=post_ops)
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
    main()
