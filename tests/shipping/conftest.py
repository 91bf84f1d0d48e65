import onnx
import pytest
from onnx_models import Model


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    """A model with open axes, a Winograd layer, copies, a norm and two outputs. Its sides must be even."""
    m = Model(x=("n", 3, "h", "w"))
    top = m.Relu(m.conv(m.Relu(m.conv("x", 3, 32)), 32, 32))
    low = m.Sin(m.conv(m.MaxPool(top, kernel_shape=[2, 2], strides=[2, 2]), 32, 32))
    joined = m.Concat(top, m.Resize(low, "", [1.0, 1, 2, 2]), axis=1)
    normed = m.InstanceNormalization(m.conv(joined, 64, 5, 1), [1.0] * 5, [0.5] * 5)
    file = tmp_path_factory.mktemp("models") / "detector.onnx"
    onnx.save(m.proto(m.Softmax(normed, axis=1), m.Greater(low, 0.0)), file)
    return file
