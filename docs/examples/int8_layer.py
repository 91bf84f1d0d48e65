"""A quantised layer: uint8 activations with zero points, int8 filters scaled per channel, and a fused ReLU."""

import numpy as np

import convplan

rng = np.random.default_rng(0)
x = rng.uniform(-1, 3, (1, 32, 16, 16)).astype(np.float32)
w = rng.standard_normal((48, 32, 3, 3), np.float32) / 17
bias = rng.standard_normal(48, np.float32)


def forward(desc, **values):
    with convplan.create_layer(desc, passes="fwd", constant_filter=True) as layer:
        y = layer.tensor("output")
        layer.bind(output=y, **{role: layer.tensor(role, value) for role, value in values.items()})
        layer.execute("fwd")
        return y.numpy()


common = {"padding": 1, "bias": True, "post_ops": ["relu"]}
real = forward(convplan.ConvDescriptor(x.shape, w.shape, **common), input=x, filter=w, bias=bias)

# A real value is step * (stored - zero point). layer.tensor rounds and saturates to each role's type.
x_step, x_zero = 4 / 255, 64
w_step = np.abs(w).max(axis=(1, 2, 3)) / 127
y_step, y_zero = real.max() / 245, 10
types = {"dtype": "uint8", "output_dtype": "uint8", "bias_dtype": "int32"}
quantised = forward(
    convplan.ConvDescriptor(x.shape, w.shape, scaled=True, zero_points=("input", "output"), **types, **common),
    input=x / x_step + x_zero,
    filter=w / w_step[:, None, None, None],
    bias=bias / (x_step * w_step),  # an int32 bias joins the integer sum
    scale=x_step * w_step / y_step,
    input_zero_point=[x_zero],
    output_zero_point=[y_zero],
)

error = np.abs(quantised.astype(int) - y_zero - real / y_step).max()
print(f"within {error:.1f} quantisation steps of float32")
assert error < 3
