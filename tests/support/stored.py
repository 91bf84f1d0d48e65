"""What some of the pickles in tests/released/ were made from. They name this module, so it keeps its name."""

import numpy as np
import torch

import convplan
from convplan import ConvDescriptor, ElementwiseDescriptor, training


class Doubled(torch.nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def graph_of_every_kind():
    """Has each kind of layer and of rearrangement, and a range of widths. Returns its last value too."""
    graph, weights = convplan.Graph(), np.linspace(-1, 1, 8 * 4 * 9).reshape(8, 4, 3, 3)
    x = graph.input("x", (2, 4, 6, convplan.Size("width", 4, 40, multiple_of=2)), layout="NHWC")
    y = graph.pad(x, 1, mode="reflect", name="edge")
    y = graph.add(ConvDescriptor(y.shape, weights.shape), input=y, filter=weights, name="stem", algorithm="direct")
    y = graph.concat([graph.channels(y, 2, 6), x])
    y = graph.add(convplan.NormDescriptor(y.shape, kind="group", groups=2), input=y, scale=np.ones(8), bias=np.ones(8))
    y = graph.add(ElementwiseDescriptor(y.shape, ["relu"]), input=y)
    y = graph.add(convplan.PoolDescriptor(y.shape, 2), input=y)
    y = graph.add(convplan.ResizeDescriptor(y.shape, (4, 5)), input=y)
    y = graph.reshape(graph.permute(y, (0, 2, 1, 3)), (2, 16, 10))
    y = graph.add(convplan.SoftmaxDescriptor(y.shape), input=y)
    graph.output("y", y)
    return graph, y


def descriptors_with_later_keywords():
    bytes_in = {"dtype": "uint8", "filter_dtype": "int8", "output_dtype": "uint8", "residual_dtype": "int8"}
    scaled = {"tensor_scales": ("residual", "output"), "scaled": True, "post_ops": ["add"]}
    every = ("input", "residual", "output")
    return [
        ConvDescriptor.parse("mb1ic8ih8oc8kh1", relu_mask=True),
        ConvDescriptor.parse("mb1ic8ih8oc8kh1", **bytes_in, **scaled),
        ElementwiseDescriptor((1, 8, 4, 4), ["add"], dtype="uint8", tensor_scales=every, zero_points=every),
    ]


def signal_graph():
    """Goes down to half the rate and up again, beside a path with history of its own."""
    graph, weights = convplan.Graph(), np.linspace(-1, 1, 4 * 4 * 4).reshape(4, 4, 4)
    x = graph.input("x", (1, 4, convplan.Size("time", 4, 4000, multiple_of=2)))
    y = graph.add(ConvDescriptor(x.shape, weights.shape, stride=2, padding=1), input=x, filter=weights).apply("tanh")
    y = graph.add(ConvDescriptor(y.shape, weights.shape, stride=2, padding=1, transposed=True), input=y, filter=weights)
    graph.output("y", y + graph.add(convplan.PoolDescriptor(x.shape, 3, stride=1, padding=1), input=x))
    return graph


def training_graph():
    """A step with states, dropout, a loss and Adam."""
    graph = convplan.Graph()
    x, labels = graph.input("x", (6, 8)), graph.input("labels", (6,), "int32")
    w, bias = graph.state("w", np.linspace(-1, 1, 24).reshape(3, 8)), graph.state("bias", np.zeros(3))
    scores = graph.add(ConvDescriptor(x.shape, w.shape), input=training.dropout(x, 0.25, seed=7), filter=w) + bias
    loss = training.cross_entropy(scores, labels)
    training.adam(loss, [w, bias], 0.05)
    graph.output("loss", loss)
    return graph


def losses_of(step):
    loss = np.empty(1, "float32")
    step.bind(
        x=np.linspace(-2, 2, 48, dtype="float32").reshape(6, 8), labels=np.arange(6, dtype="int32") % 3, loss=loss
    )
    return [step.execute("fwd") or float(loss[0]) for _ in range(4)]
