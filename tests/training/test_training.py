"""Whole training steps, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from convplan import (
    ConvDescriptor,
    DescriptorError,
    Graph,
    NormDescriptor,
    Size,
    UnsupportedError,
    create_network,
    training,
)

RNG = np.random.default_rng(0)


def one_run(graph, sizes=None, threads=None, **data):
    network = create_network(graph, threads=threads)
    network.resize(**sizes or {})
    unbound = [role for role in network.roles if network.bound(role) is None]
    network.bind(**{role: network.tensor(role, data.get(role)) for role in unbound})
    network.execute("fwd")
    return network


def value_of(network, role):
    return network.bound(role).numpy()


OPTIMISERS = [
    (training.sgd, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, torch.optim.SGD, None),
    (training.adam, {"epsilon": 1e-3, "weight_decay": 0.1}, torch.optim.AdamW, {"eps": 1e-3, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("ours", "keywords", "theirs", "their_keywords"), OPTIMISERS)
def test_steps_follow_pytorch(ours, keywords, theirs, their_keywords):
    shapes = {"w": (16, 3, 3), "scale": (16,), "bias": (16,), "head": (5, 16, 6)}
    first = {name: RNG.normal(0, 0.3, shape) for name, shape in shapes.items()}
    graph = Graph()
    x, labels, rate = graph.input("x", (4, 3, 8)), graph.input("labels", (4, 1), "int32"), graph.input("rate", (1,))
    w, scale, bias, head = weights = [graph.state(name, each) for name, each in first.items()]
    running = {"running_mean": graph.state("mean", np.zeros(16)), "running_variance": graph.state("var", np.ones(16))}
    y = graph.add(ConvDescriptor(x.shape, w.shape), input=x, filter=w)
    y = graph.add(NormDescriptor(y.shape, momentum=0.1), input=y, scale=scale, bias=bias, **running).apply("relu")
    loss = training.cross_entropy(graph.add(ConvDescriptor(y.shape, head.shape), input=y, filter=head), labels)
    ours(loss, weights, rate, **keywords)
    graph.output("loss", loss)
    network = create_network(graph)
    assert network.passes == ("fwd",)
    assert "copy 16x3x3" not in network.explain()  # the filter and its moments are updated where they lie

    w, scale, bias, head = tensors = [torch.tensor(each, requires_grad=True) for each in first.values()]
    mean, variance = torch.zeros(16).double(), torch.ones(16).double()
    optimiser = theirs(tensors, lr=0.05, **(keywords if their_keywords is None else their_keywords))
    network.bind(rate=np.array([0.05], "float32"), loss=(found := np.empty(1, "float32")))
    for _ in range(4):
        x, labels = RNG.standard_normal((4, 3, 8), "float32"), RNG.integers(5, size=(4, 1), dtype="int32")
        network.bind(x=x, labels=labels)
        network.execute("fwd")
        y = functional.batch_norm(functional.conv1d(torch.tensor(x).double(), w), mean, variance, scale, bias, True)
        loss = functional.cross_entropy(functional.conv1d(y.relu(), head), torch.tensor(labels).long())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        assert found.item() == pytest.approx(loss.item(), rel=1e-5)
    for name, wanted in zip([*first, "mean", "var"], [*tensors, mean, variance], strict=True):
        np.testing.assert_allclose(value_of(network, name), wanted.detach(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("kind", ["labels", "probabilities", "squares"])
def test_losses_and_their_gradients_follow_pytorch_at_any_batch(kind):
    graph, batch, data = Graph(), Size("batch", 1, 8), RNG.normal(size=(3, 5, 2))
    scores = graph.input("scores", (batch, 5, 2))
    if kind == "labels":
        data[0, 4] = -np.inf  # a class that is ruled out
        target, value = np.array([[0, 1], [-100, 4], [2, 2]]), graph.input("target", (batch, 2), "int32")
    else:
        target, value = RNG.dirichlet(np.ones(5), (3, 2)).transpose(0, 2, 1), graph.input("target", scores.shape)
    ours, theirs = training.cross_entropy, functional.cross_entropy
    if kind == "squares":
        ours, theirs = training.squared_error, functional.mse_loss
    loss = ours(scores, value)
    graph.output("loss", loss)
    graph.output("slope", *graph.gradients(loss, [scores]))
    network, tensor = one_run(graph, {"batch": 3}, scores=data, target=target), torch.tensor(data, requires_grad=True)
    wanted = theirs(tensor, torch.tensor(target))
    wanted.backward()
    assert value_of(network, "loss").item() == pytest.approx(wanted.item(), rel=1e-6)
    np.testing.assert_allclose(value_of(network, "slope"), tensor.grad, atol=1e-6)
    if kind == "labels":
        network.bound("target").copy_from(np.full((3, 2), 5))
        network.execute("fwd")
        assert np.isnan(value_of(network, "loss")).all()
        assert not value_of(network, "slope").any()


def test_gradients_stop_where_they_are_told_to_and_each_loss_has_its_own():
    graph = Graph()
    x, unused = graph.state("x", [1, 2, 3]), graph.state("unused", [1])
    graph.output("half", *graph.gradients((x * graph.stop_gradient(x)).sum(), [x]))
    for name, gradient in zip(["whole", "none"], graph.gradients((x * x).sum(), [x, unused]), strict=True):
        graph.output(name, gradient)
    training.sgd(x.mean() + unused, [unused], 0.5)
    network = one_run(graph)
    assert value_of(network, "unused") == 0.5
    assert [value_of(network, name).tolist() for name in ("half", "whole", "none")] == [[1, 2, 3], [2, 4, 6], [0]]


def dropped(layout, threads, seed=0):
    graph = Graph()
    x = graph.input("x", (4, 20, 25, 20), layout=layout)
    y = training.dropout(x, 0.25, seed=seed)
    graph.output("y", y, layout=layout)
    graph.output("other", training.dropout(x, 0.25, seed=seed))
    graph.output("slope", *graph.gradients(y.sum(), [x]))
    return one_run(graph, threads=threads, x=np.full(x.shape, 3))


def test_dropout_draws_independently_for_each_element_layer_run_and_seed():
    network = dropped("channels_first", 1)
    first, other = value_of(network, "y").copy(), value_of(network, "other").copy()
    assert set(first.flat) == {0, 4}
    np.testing.assert_allclose(value_of(network, "slope"), first / 3, rtol=1e-6)
    assert (value_of(dropped("channels_last", 2), "y") == first).all()
    network.execute("fwd")
    shifted = [np.roll(first, 1, axis) for axis in range(4)]
    for second in (other, value_of(network, "y"), value_of(dropped("channels_first", 1, seed=1), "y"), *shifted):
        assert np.mean(second == 0) == pytest.approx(1 / 4, abs=0.01)
        assert np.mean((first == 0) & (second == 0)) == pytest.approx(1 / 16, abs=0.006)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda g, w: training.dropout(w, 1), "from 0 to below 1"),
        (lambda g, w: training.dropout(np.ones(3), 0.5), "what a method of a Graph returned"),
        (lambda g, w: training.sgd(w.sum(), [w], -1), "not negative"),
        (lambda g, w: training.sgd(w.sum(), [w], w), r"shape \(1,\)"),
        (lambda g, w: training.sgd(w.sum(), [w], 1, nesterov=True), "needs a momentum"),
        (lambda g, w: training.adam(w.sum(), [w, w]), r"weights\[1\] is updated already"),
        (lambda g, w: training.adam(w, [w]), "give a single float"),
        (lambda g, w: training.adam(w.sum(), [w], betas=0.9), "give two numbers"),
        (lambda g, w: training.squared_error(w, w.sum()), "give them one shape"),
        (lambda g, w: training.cross_entropy(w, g.constant([0, 1])), r"integer labels of shape \(2,\)"),
    ],
)
def test_mistakes_are_named_and_add_no_state(mistake, words):
    graph = Graph()
    with pytest.raises(DescriptorError, match=words):
        mistake(graph, graph.state("w", np.ones((2, 3))))
    assert list(graph._inputs) == ["w"]
    assert not graph._updates


@pytest.mark.parametrize(
    ("shape", "dtype", "words"), [((2,), "bfloat16", "rounded away"), ((Size("n", 1, 4),), "float32", "has a Size")]
)
def test_weights_that_an_optimiser_cannot_follow(shape, dtype, words):
    weight = Graph().input("w", shape, dtype)
    with pytest.raises(DescriptorError, match=words):
        training.adam(weight.sum(), [weight])


def test_a_gradient_of_a_gradient_is_refused():
    graph = Graph()
    w = graph.state("w", [1, 2])
    (first,) = graph.gradients((w * w).sum(), [w])
    graph.output("second", *graph.gradients(first.sum(), [w]))
    with pytest.raises(UnsupportedError, match="cannot be differentiated again"):
        create_network(graph)
