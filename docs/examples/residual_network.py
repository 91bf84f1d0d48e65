"""Trains a small residual network on handles. NumPy only makes the data and applies the update.

The task is to tell which of four directions a noisy pattern of stripes has.
"""

import numpy as np

import convplan
from convplan import ConvDescriptor, ElementwiseDescriptor, NormDescriptor, PoolDescriptor, SoftmaxDescriptor

BATCH, SIZE, WIDTH, CLASSES = 32, 16, 16, 4
rng = np.random.default_rng(0)
layers, parameters = [], []


def add(desc, x, grad_x, residual=None, grad_residual=None):
    """A layer that reads `x`. Returns its output, and the tensor in which it expects that output's gradient."""
    layer = convplan.create_layer(desc, passes=None if grad_x else ("fwd", "upd"))
    given = {"input": x, "grad_input": grad_x, "residual": residual, "grad_residual": grad_residual}
    tensors = {role: given.get(role) or layer.tensor(role) for role in layer.roles}
    layer.bind(**tensors)
    layers.append(layer)
    if "filter" in tensors:
        tensors["filter"].copy_from(rng.normal(0, np.prod(desc.filter_shape[1:]) ** -0.5, desc.filter_shape))
    if "scale" in tensors:
        tensors["scale"].data += 1
    parameters.extend(
        (tensors[role], tensors[f"grad_{role}"]) for role in ("filter", "scale", "bias") if role in tensors
    )
    return tensors["output"], tensors["grad_output"]


def conv_and_norm(x, grad_x, post_ops, *residual, accumulate=False):
    """The convolution sums its output as it writes it, so the norm reads that only once."""
    shapes = x.shape, (WIDTH, x.shape[1], 3, 3)
    y, grad_y = add(ConvDescriptor(*shapes, padding=1, stats="batch", accumulate=accumulate), x, grad_x)
    result = add(NormDescriptor(y.shape, post_ops=post_ops, statistics="batch_stats"), y, grad_y, *residual)
    layers[-1].bind(batch_stats=layers[-2].bound("batch_stats"))
    return result


def block(x, grad_x):
    """On the way back, the second norm writes the shortcut's gradient and the first convolution adds its own."""
    inner = conv_and_norm(x, grad_x, ["relu"], accumulate="bwd")
    return conv_and_norm(*inner, ["add", "relu"], x, grad_x)


images = convplan.convert(np.zeros((BATCH, 1, SIZE, SIZE), "float32"), "NCHWc")
x, grad_x = conv_and_norm(images, None, ["relu"])
x, grad_x = block(*add(PoolDescriptor(x.shape, 2), x, grad_x))
x, grad_x = block(x, grad_x)
x, grad_x = add(PoolDescriptor(x.shape, x.shape[2:], kind="average"), x, grad_x)
flat = (BATCH, WIDTH)
x, grad_x = add(ConvDescriptor(flat, (CLASSES, WIDTH), bias=True), x.reshape(flat), grad_x.reshape(flat))
log_chances, grad_log_chances = add(SoftmaxDescriptor(x.shape, log=True), x, grad_x)
# Times these weights, which are zero but at each label, the logarithms sum to the cross-entropy.
losses, grad_losses = add(ElementwiseDescriptor(x.shape, ["mul"]), log_chances, grad_log_chances)
weights = layers[-1].bound("residual")
grad_losses.data += 1


def new_batch():
    labels = rng.integers(CLASSES, size=BATCH)
    angle, phase = labels[:, None, None] * np.pi / CLASSES, rng.uniform(0, 2 * np.pi, (BATCH, 1, 1))
    rows, columns = np.indices((SIZE, SIZE))
    stripes = np.sin(rows * np.sin(angle) + columns * np.cos(angle) + phase)
    images.copy_from((stripes + rng.normal(0, 1, stripes.shape))[:, None])
    weights.copy_from(np.eye(CLASSES)[labels] / -BATCH)
    return labels


history = []
for _ in range(200):
    labels = new_batch()
    for layer in layers:
        layer.execute("fwd")
    history.append((losses.data.sum(), np.mean(log_chances.numpy().argmax(1) == labels)))
    for layer in reversed(layers):
        layer.execute("".join(layer.passes[1:]))  # bwd, upd or bwdupd
    for value, gradient in parameters:
        value.data -= 0.1 * gradient.data

loss, accuracy = np.mean(history[-20:], 0)
print(f"loss {history[0][0]:.2f} -> {loss:.3f}, and {accuracy:.1%} right on images that it has not seen")
assert loss < 0.05 and accuracy > 0.98
