"""Small graphs on small integers, so that results are exact."""

import numpy as np
import reference
from laying_out import contents, filled

from convplan import ConvDescriptor, ElementwiseDescriptor, Graph, Tensor


def arrays_for(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.integers(-2, 3, shape).astype("float32") for name, shape in shapes.items()}


def conv(graph, x, channels, taps=1, **keywords):
    """The value, and a function that computes its bare convolution."""
    rank = len(x.shape) - 2
    w = arrays_for(w=(channels, x.shape[1], *[taps] * rank))["w"]
    keywords.setdefault("padding", taps // 2)
    desc = ConvDescriptor(x.shape, w.shape, **keywords)
    return graph.add(desc, input=x, filter=w, algorithm="direct"), lambda array: reference.contract(
        desc, "fwd", array, w
    )


def each(graph, x, post_op, residual=None):
    if residual is None:
        return graph.add(ElementwiseDescriptor(x.shape, [post_op]), input=x)
    desc = ElementwiseDescriptor(x.shape, [post_op], residual_shape=residual.shape)
    return graph.add(desc, input=x, residual=residual)


def residual_block(shape, layout="channels_first"):
    graph = Graph()
    x = graph.input("x", shape, layout=layout)
    y, first = conv(graph, x, 16, 3)
    y, second = conv(graph, each(graph, y, "relu"), shape[1])
    graph.output("y", each(graph, each(graph, x, "add", y), "relu"), layout=layout)
    return graph, lambda x: np.maximum(x + second(np.maximum(first(x), 0)), 0)


def run(network, data):
    """Every role after every pass, in logical order."""
    tensors = {role: network.tensor(role) for role in network.roles}
    in_numpy = {role for role, tensor in tensors.items() if network.device == "cpu" and not tensor.layout.within}
    for role in tensors.keys() & data.keys():
        (filled if role in in_numpy else Tensor.copy_from)(tensors[role], np.asarray(data[role]))
    network.bind(**tensors)
    for name in network.passes:
        network.execute(name)
    return {role: contents(tensor) if role in in_numpy else tensor.numpy() for role, tensor in tensors.items()}
