"""Trains a small residual network, in float32 and then with bfloat16. Each step is one native call.

NumPy only makes the data. The task is to tell which of four directions a noisy pattern of stripes has.
"""

import numpy as np

import convplan
from convplan import ConvDescriptor, NormDescriptor, PoolDescriptor, training

BATCH, SIZE, WIDTH, CLASSES = 32, 16, 16, 4
rng = np.random.default_rng(0)


def training_step(dtype):
    """A network that takes one step of Adam in each run. Its weights are float32, whatever the activations are."""
    graph, weights = convplan.Graph(), []

    def weight(initial):
        weights.append(graph.state(f"weight{len(weights)}", initial))
        return weights[-1]

    def conv(x, shape, **keywords):
        w = weight(rng.normal(0, np.prod(shape[1:]) ** -0.5, shape))
        return graph.add(ConvDescriptor(x.shape, shape, dtype=dtype, **keywords), input=x, filter=w.astype(dtype))

    def conv_and_norm(x):
        y = conv(x, (WIDTH, x.shape[1], 3, 3), padding=1)
        scale, bias = weight(np.ones(WIDTH)), weight(np.zeros(WIDTH))
        return graph.add(NormDescriptor(y.shape, dtype=dtype), input=y, scale=scale, bias=bias)

    x = conv_and_norm(graph.input("images", (BATCH, 1, SIZE, SIZE)).astype(dtype)).apply("relu")
    x = graph.add(PoolDescriptor(x.shape, 2, dtype=dtype), input=x)
    for _ in range(2):
        x = (conv_and_norm(conv_and_norm(x).apply("relu")) + x).apply("relu")
    x = graph.add(PoolDescriptor(x.shape, x.shape[2:], kind="average", dtype=dtype), input=x)
    scores = conv(training.dropout(graph.reshape(x, (BATCH, WIDTH)), 0.05), (CLASSES, WIDTH))

    loss = training.cross_entropy(scores, graph.input("labels", (BATCH,), "int32"))
    training.adam(loss, weights, 0.01)
    graph.output("loss", loss)
    graph.output("scores", scores.astype("float32"))
    return convplan.create_network(graph)


def fill_batch(images, labels):
    labels[:] = rng.integers(CLASSES, size=BATCH)
    angle, phase = labels[:, None, None] * np.pi / CLASSES, rng.uniform(0, 2 * np.pi, (BATCH, 1, 1))
    rows, columns = np.indices((SIZE, SIZE))
    stripes = np.sin(rows * np.sin(angle) + columns * np.cos(angle) + phase)
    images[:, 0] = stripes + rng.normal(0, 1, stripes.shape)


images, labels = np.empty((BATCH, 1, SIZE, SIZE), "float32"), np.empty(BATCH, "int32")
loss, scores = np.empty(1, "float32"), np.empty((BATCH, CLASSES), "float32")
for dtype in ("float32", "bfloat16"):
    step, history = training_step(dtype), []
    step.bind(images=images, labels=labels, loss=loss, scores=scores)
    for _ in range(200):
        fill_batch(images, labels)
        step.execute("fwd")
        history.append((loss.item(), np.mean(scores.argmax(1) == labels)))
    last_loss, accuracy = np.mean(history[-20:], 0)
    print(f"{dtype}: loss {history[0][0]:.2f} -> {last_loss:.3f}, and {accuracy:.1%} right on new images")
    assert last_loss < 0.05 and accuracy > 0.98
