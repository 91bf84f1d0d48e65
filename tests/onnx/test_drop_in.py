"""A session takes the calls that `onnxruntime.InferenceSession` takes, and gives the same answers."""

import os
import queue
import subprocess
import sys
import wave

import numpy as np
import onnx
import onnxruntime
import pytest
from manual import ROOT
from onnx_models import Model, normal
from onnxruntime import InferenceSession, OrtValue, RunOptions, SessionOptions

from convplan import BindError, DescriptorError, UnsupportedError
from convplan.onnx import Session

X, W = np.rint(normal(1, 2, 4) * 3), np.full((3, 2, 1), 2, "f")


def model():
    m = Model(x=X.shape, constant0=W.shape)
    proto = m.proto(m.Identity(m.Conv("x", W)))
    proto.graph.node[-1].output[0] = proto.graph.output[0].name = "y"
    proto.producer_name, proto.doc_string = "a test", "one layer"
    onnx.helper.set_model_props(proto, {"stride": "32"})
    return proto.SerializeToString()


def described(ports):
    return [(each.name, each.type, each.shape) for each in ports]


def metadata(session):
    names = ("producer_name", "graph_name", "domain", "description", "graph_description", "version")
    return [getattr(session.get_modelmeta(), name) for name in (*names, "custom_metadata_map")]


def asynchronously(session):
    answers = queue.SimpleQueue()
    session.run_async(["y"], {"x": X}, lambda *arguments: answers.put(arguments), "mine")
    (y,), user_data, error = answers.get(timeout=60)
    return y.tolist(), user_data, error


def bound_to_arrays(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0].tolist(), binding.get_outputs()[0].numpy().tolist()


def bound_to_values(session):
    binding, x, y = session.io_binding(), OrtValue.ortvalue_from_numpy(X.copy()), np.zeros((1, 3, 4), "f")
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(y))
    x.update_inplace(X + 1)
    session.run_with_iobinding(binding)
    return y.tolist()


def bound_to_pointers(session):
    binding, y = session.io_binding(), np.zeros((1, 3, 4), "f")
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    return y.tolist()


CALLS = {
    "inputs": lambda s: described(s.get_inputs()),
    "inferred outputs": lambda s: described(s.get_outputs()),
    "initializers": lambda s: described(s.get_overridable_initializers()),
    "metadata": metadata,
    "providers": lambda s: (s.get_providers(), s.get_provider_options()),
    "options": lambda s: s.get_session_options().intra_op_num_threads,
    "keywords": lambda s: s.run(output_names=[], input_feed={"x": X}, run_options=RunOptions())[0].tolist(),
    "a value": lambda s: s.run(None, {"x": OrtValue.ortvalue_from_numpy(X)})[0].tolist(),
    "values": lambda s: s.run_with_ort_values(["y"], {"x": OrtValue.ortvalue_from_numpy(X)})[0].numpy().tolist(),
    "an initializer": lambda s: [s.run(None, {"x": X} | more)[0].tolist() for more in ({"constant0": -W}, {})],
    "run_async": asynchronously,
    "arrays bound": bound_to_arrays,
    "values bound": bound_to_values,
    "pointers bound": bound_to_pointers,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_both_classes_answer_alike(call):
    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    ours, theirs = (
        kind(model(), sess_options=options, providers=["CPUExecutionProvider"]) for kind in (Session, InferenceSession)
    )
    assert call(ours) == call(theirs)


def test_another_provider_is_passed_over_with_a_warning():
    with pytest.warns(UserWarning, match="does not use CUDAExecutionProvider"):
        session = Session(model(), providers=[("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda o: setattr(o, "enable_profiling", True), "enable_profiling"),
        (lambda o: setattr(o, "optimized_model_filepath", "out.onnx"), "optimized_model_filepath"),
        (lambda o: o.add_session_config_entry("optimization.enable_gelu_approximation", "1"), "gelu_approximation"),
        (lambda o, w=OrtValue.ortvalue_from_numpy(W): o.add_initializer("constant0", w), "add_initializer"),  # noqa: B008
    ],
)
def test_an_option_that_would_change_results_is_refused_by_name(change, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    change(options := SessionOptions())
    with pytest.raises(UnsupportedError, match=words):
        Session(model(), options)


def test_subnormals_are_flushed_on_request():
    options = SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    script = (
        "import sys, numpy, onnxruntime, convplan.onnx; o = onnxruntime.SessionOptions();"
        "s = lambda: convplan.onnx.Session(data, o).run(None, {'x': x})[0].view('i').any();"
        "data, x = sys.stdin.buffer.read(), numpy.full((1, 2, 4), 1e-40, 'f'); print(s());"
        "o.add_session_config_entry('session.set_denormal_as_zero', '1'); print(s())"
    )  # ONNX Runtime changes the mode of the thread that opens a session, so this needs a process of its own
    assert subprocess.check_output([sys.executable, "-c", script], input=model()).split() == [b"True", b"False"]


def test_terminate_stops_a_run():
    session, options = Session(model()), RunOptions()
    options.terminate = True
    with pytest.raises(BindError, match="terminate"):
        session.run(None, {"x": X}, options)


@pytest.mark.parametrize(
    "mistake, kind, words",
    [
        (lambda s: Session(model(), {"threads": 2}), DescriptorError, "SessionOptions"),
        (lambda s: Session(model(), providers="CPUExecutionProvider"), DescriptorError, "list of names"),
        (lambda s: s.run(None, {"x": X}, 3), BindError, "RunOptions"),
        (lambda s: s.run(None, {"x": X, "constant0": W[:1]}), BindError, "'constant0' has shape"),
        (lambda s: s.run_async(None, {"x": X}, None, None), BindError, "callback"),
        (lambda s: s.run_async(None, {}, print, None), BindError, "missing"),
        (lambda s: s.run_with_iobinding(s.io_binding()), BindError, "no output is bound"),
        (lambda s: s.io_binding().bind_output("z"), BindError, "no output 'z'"),
        (lambda s: s.io_binding().bind_output("y", "cuda"), UnsupportedError, "runs on 'cpu'"),
    ],
)
def test_mistakes_are_named(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake(Session(model()))


@pytest.mark.parametrize("address, shape, words", [(8, (1, 3, 4), "cannot be used"), (None, (1, 3, 5), "bind other")])
def test_memory_that_cannot_hold_a_result_is_refused(address, shape, words):
    session, y = Session(model()), np.zeros(shape, "f")
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, shape, address or y.ctypes.data)
    with pytest.raises(BindError, match=words):
        session.run_with_iobinding(binding)
    assert not y.any()


def test_the_class_may_be_replaced_in_onnx_runtime_itself(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    m = Model(x=[2])
    session = onnxruntime.InferenceSession(m.proto(m.Floor("x")).SerializeToString())
    assert session.run(None, {"x": [1.5, 2.5]})[0].tolist() == [1, 2]


def run_example(*arguments):
    command = [sys.executable, ROOT / "docs/examples/drop_in.py", *arguments]
    return subprocess.check_output(command, text=True, env={**os.environ, "MPLBACKEND": "agg"})


def test_the_example_speaks_through_piper(tmp_path):
    from huggingface_hub import hf_hub_download

    voice, _ = (
        hf_hub_download("rhasspy/piper-voices", f"en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx{ending}")
        for ending in ("", ".json")
    )
    printed = run_example("speak", voice, "Hello there, and welcome.", tmp_path / "speech.wav")
    with wave.open(str(tmp_path / "speech.wav")) as speech:
        assert 1 < speech.getnframes() / speech.getframerate() < 4
    assert " networks and " in printed


def test_the_example_reads_through_rapidocr(tmp_path):
    import cv2

    page = np.full((640, 640, 3), 255, np.uint8)  # the detector enlarges the shorter side to 736
    cv2.putText(page, "Planned layers", (20, 100), cv2.FONT_HERSHEY_SIMPLEX, 2, (0, 0, 0), 4)
    cv2.imwrite(str(tmp_path / "page.png"), page)
    assert run_example("read", tmp_path / "page.png").splitlines()[0] == "Planned layers"


def test_the_other_keywords_and_end_profiling():
    session = Session(model(), enable_fallback=False, read_config_from_model=False)
    assert session.end_profiling() == InferenceSession(model()).end_profiling()
    with pytest.raises(UnsupportedError, match="read_config_from_model"):
        Session(model(), read_config_from_model=True)
