"""`convplan bench study:training-step`: a whole step in one native call, beside the same step in eager PyTorch."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import nn

from convplan import training
from convplan.bench.harness import Harness
from convplan.network.building.graph import Graph, Value
from convplan.network.running.handle import Network, create_network
from convplan.problem.companions.norm import NormDescriptor
from convplan.problem.companions.pool import PoolDescriptor
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.tuning import timing

_BATCH, _SIDE, _CLASSES = 32, 32, 10
WIDTHS = {"small": (16, 32), "VGG-like": (64, 128, 256, 512)}  # each has two convolutions, and then halves the image


def training_step(harness: Harness) -> None:
    torch.set_num_threads(harness.threads)
    images = np.random.default_rng(0).standard_normal((_BATCH, 3, _SIDE, _SIDE), "float32")
    labels = np.arange(len(images), dtype="int32") % _CLASSES
    for name, widths in WIDTHS.items():
        model = _classifier(widths)
        network = _as_network(model, len(images), harness.threads)
        network.bind(images=images, labels=labels, loss=(loss := np.empty(1, "float32")))
        optimiser = torch.optim.Adam(model.to(memory_format=torch.channels_last).parameters(), fused=True)
        x = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
        theirs = functools.partial(_step, model, optimiser, x, torch.from_numpy(labels).long())
        ours = functools.partial(network.execute, "fwd")
        ours()
        harness.check(f"the loss of {name}", abs(loss.item() / theirs() - 1), 1e-4)
        turns = harness.race({"ours": ours, "theirs": theirs}, rounds=9).turns
        harness.figure(f"{name}: a step with Adam", np.median(turns["ours"]) * 1e3, "ms")
        harness.figure(f"{name}: over PyTorch, channels-last", timing.ratio(turns["theirs"], turns["ours"]))


def _classifier(widths: tuple[int, ...]) -> Any:
    layers, channels = list[Any](), 3
    for width in widths:
        for inputs in (channels, width):
            layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        layers, channels = [*layers, nn.MaxPool2d(2)], width
    return nn.Sequential(*layers, nn.Conv2d(channels, _CLASSES, _SIDE >> len(widths), bias=False), nn.Flatten())


def _step(model: Any, optimiser: Any, images: Any, labels: Any) -> float:
    optimiser.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimiser.step()
    return float(loss.item())


def _as_network(model: Any, batch: int, threads: int) -> Network:
    graph = Graph()
    tensors = {name: each.numpy() for name, each in model.state_dict().items() if each.is_floating_point()}
    states = {name: graph.state(name, each) for name, each in tensors.items()}
    x = graph.input("images", (batch, 3, _SIDE, _SIDE))
    for number, module in enumerate(model):
        own = {name: states[f"{number}.{name}"] for name in module.state_dict() if f"{number}.{name}" in states}
        x = _layer(graph, x, module, own)
    loss = training.cross_entropy(x, graph.input("labels", (batch,), "int32"))
    training.adam(loss, [states[name] for name, _ in model.named_parameters()])
    graph.output("loss", loss)
    return create_network(graph, threads=threads)


def _layer(graph: Graph, x: Value, module: Any, own: dict[str, Value]) -> Value:
    if isinstance(module, nn.Conv2d):
        return graph.add(
            ConvDescriptor(x.shape, own["weight"].shape, padding=module.padding), input=x, filter=own["weight"]
        )
    if isinstance(module, nn.BatchNorm2d):
        roles = {"scale": "weight", "bias": "bias", "running_mean": "running_mean", "running_variance": "running_var"}
        operands: dict[str, Any] = {role: own[name] for role, name in roles.items()}
        return graph.add(NormDescriptor(x.shape, momentum=module.momentum), input=x, **operands)
    if isinstance(module, nn.MaxPool2d):
        return graph.add(PoolDescriptor(x.shape, 2), input=x)
    return x.apply("relu") if isinstance(module, nn.ReLU) else graph.reshape(x, x.shape[:2])
