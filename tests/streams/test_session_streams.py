"""Streams of ONNX models, in Python and in C. The reference is ONNX Runtime on the whole signal."""

import subprocess

import c_objects
import numpy as np
import onnx
import pytest
from manual import ROOT
from onnx_models import Model, normal, on_onnx_runtime
from random_streams import streamed

import convplan
from convplan import DescriptorError, UnsupportedError
from convplan.cli import main
from convplan.onnx import Session


def codec():
    """Down, through a channels-last block, and up again."""
    m = Model(saved=("batch", 2, "samples"))
    x = m.Conv(m.Pad("saved", [0, 0, 3, 0, 0, 0], mode="reflect"), normal(16, 2, 4) / 3, strides=[2])
    x = m.AveragePool(m.Elu(x), kernel_shape=[3], pads=[1, 1])
    rows = m.LayerNormalization(m.Transpose(x, perm=[0, 2, 1]), np.ones(16))
    x = m.Add(x, m.Transpose(m.MatMul(rows, normal(16, 16) / 4), perm=[0, 2, 1]))
    x = m.Slice(m.ConvTranspose(x, normal(16, 1, 4) / 4, strides=[2]), [1], [-1], [2])
    return m.proto(m.Resize(x, "", [1.0, 1, 3]))


def test_a_session_gives_streams_for_any_batch():
    session = Session(codec(), threads=2)
    stream, other = session.stream("samples"), session.stream("samples")
    assert stream is not other and stream._code is other._code
    for shape in (1, 2, 101), (2, 2, 30):
        feeds = {"saved": normal(*shape)}
        (found,) = streamed(stream, feeds, [0, 1, 2, 9, 9, 22]).values()
        np.testing.assert_allclose(found, *on_onnx_runtime(codec(), feeds), atol=1e-4, strict=True)


def test_what_cannot_be_streamed_is_named():
    m = Model(x=(1, 2, "time"))
    pooled = m.GlobalAveragePool(m.Conv("x", normal(2, 2, 3)))
    m.nodes[-1].name = "squeeze"
    session = Session(m.proto(m.Mul("x", pooled)))
    with pytest.raises(UnsupportedError, match=r"squeeze .* whole signal"):
        session.stream("time")
    with pytest.raises(DescriptorError, match=r"no open axis 'length'; its open axes are \['time'\]"):
        session.stream("length")
    with pytest.raises(UnsupportedError, match=r"a stream cannot hand them .*\n- CumSum"):
        Session(m.proto(m.CumSum("x", 2))).stream("time")


def test_inputs_whose_axes_have_other_names_are_streamed_together():
    m = Model(frames=(1, 2, "time"), samples=(1, 2, None))
    proto = m.proto(m.Add("frames", m.Conv("samples", normal(2, 2, 4), pads=[3, 0])))
    stream, feeds = Session(proto).stream("time"), {"frames": normal(1, 2, 5), "samples": normal(1, 2, 5)}
    np.testing.assert_allclose(*stream.push(feeds).values(), *on_onnx_runtime(proto, feeds), atol=1e-5)


def test_a_model_that_decides_by_the_length_gives_no_wrong_results():
    def stream_for(threshold):
        m = Model(x=(1, 2, "time"))
        is_long = m.Cast(m.Greater(m.Slice(m.Shape("x"), [2], [3]), [threshold]), to=1)
        return Session(m.proto(m.Mul(m.Conv("x", normal(2, 2, 3)), is_long))).stream("time")

    with pytest.raises(UnsupportedError, match=r"Mul .* depends on the whole signal's length"):
        stream_for(100_000)
    stream = stream_for(100)
    stream.push({"x": normal(1, 2, 100)})
    with pytest.raises(convplan.BindError, match="time=100, which is too short"):
        stream.finish()


def test_the_command_writes_a_stream_for_python_and_for_c(tmp_path):
    m = Model(x=(1, 1, "time"))
    x = m.Concat(np.zeros((1, 1, 9)), "x", axis=2)
    x = m.Conv(m.Relu(m.Conv(x, normal(8, 1, 5), pads=[0, 7], dilations=[4])), normal(1, 8, 2), strides=[2])
    onnx.save(proto := m.proto(x), model := tmp_path / "model.onnx")
    feeds = {"x": normal(1, 1, 1001)}
    (wanted,) = on_onnx_runtime(proto, feeds)
    for result in ("--output", tmp_path / "stream.cvp"), ("--c", tmp_path):
        assert main(["compile", str(model), "--stream", "time", "--chunk", "160", *map(str, result)]) == 0
    (found,) = streamed(convplan.load(tmp_path / "stream.cvp"), feeds, [160]).values()
    np.testing.assert_allclose(found, wanted, atol=1e-4)

    program = c_objects.build(tmp_path / "program", ROOT / "docs/examples/filter_audio.c", tmp_path / "net.o")
    for chunk in ("1", "160"):
        done = subprocess.run(
            [program, tmp_path / "net.weights", chunk], input=feeds["x"].tobytes(), capture_output=True, check=True
        )
        np.testing.assert_allclose(np.frombuffer(done.stdout, "float32"), wanted.ravel(), atol=1e-4)
