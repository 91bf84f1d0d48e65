"""Takes the figures of onnx.md: `measure_onnx.py PART`. It needs the test extra, and OpenVINO for its column."""

import importlib.util
import itertools
import statistics
import sys
import tempfile
import time
import warnings

import numpy as np
from huggingface_hub import hf_hub_download

from convplan.bench.timing import LONG_REST_SECONDS, race
from convplan.onnx import Session
from convplan.onnx.session.fallback import whole_model

THREADS = 2
RANDOM = np.random.default_rng(0)


def exported(names=None):
    """The name, file and three inputs of each model of the PyTorch benchmark's suite."""
    import torch

    from convplan.torch.benchmark_models import SUITE

    for name in names or SUITE:
        torch.manual_seed(0)
        make, shape = SUITE[name]
        inputs = RANDOM.standard_normal((3, 1, *shape), "float32")
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            file, example = f"{folder}/model.onnx", (torch.from_numpy(inputs[0]),)
            torch.onnx.export(make().eval(), example, file, dynamo=False, input_names=["x"], opset_version=20)
            yield name, file, inputs


def compare(name, file, inputs, wanted):
    """Prints each runtime's time, and its distance from the `wanted` result for the first input."""
    sessions = {"convplan": Session(file, threads=THREADS, fallback=False), "ONNX Runtime": whole_model(file, THREADS)}
    runs = {key: lambda x, each=each: each.run(None, {"x": x})[0] for key, each in sessions.items()}
    if importlib.util.find_spec("openvino"):
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
        request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
        runs["OpenVINO"] = lambda x: request.infer([x], share_inputs=True)[0]
    errors = [np.linalg.norm(run(inputs[0]) - wanted) / np.linalg.norm(wanted) for run in runs.values()]
    endless = itertools.cycle(inputs)
    times = race([lambda run=run: run(next(endless)) for run in runs.values()], LONG_REST_SECONDS)
    cells = [f"{key} {1e3 * each:.2f} ms ({error:.0e})" for key, each, error in zip(runs, times, errors, strict=True)]
    ratio = min(times[1:]) / times[0]
    print(f"{name}: {', '.join(cells)}; {ratio:.2f}x the faster peer", flush=True)
    return ratio


def floats():
    ratios = [
        compare(name, file, xs, whole_model(file, THREADS).run(None, {"x": xs[0]})[0]) for name, file, xs in exported()
    ]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}")


def int8():
    """QDQ with unsigned activations and a scale for each output channel. Errors are from the float model."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self, inputs):
            self.feeds = ({"x": x} for x in inputs)

        def get_next(self):
            return next(self.feeds, None)

    for name, file, inputs in exported(["ResNet-50", "MobileNetV2", "U-Net"]):
        (wanted,) = whole_model(file, THREADS).run(None, {"x": inputs[0]})
        quantization.quant_pre_process(file, file, skip_symbolic_shape=True)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(file, file, Samples(inputs), per_channel=True, activation_type=unsigned)
        compare(name, file, inputs, wanted)


def requests(file, feeds):
    """Every call has a new length. The first is timed apart."""
    sessions, times, difference = [Session(file, threads=THREADS), whole_model(file, THREADS)], [], 0
    for feed in feeds:
        results, turn = [], []
        for session in sessions:
            time.sleep(LONG_REST_SECONDS)
            start = time.perf_counter()
            results.append(session.run(None, feed)[0])
            turn.append(time.perf_counter() - start)
        times.append(turn)
        difference = max(difference, np.abs(results[0] - results[1]).max())
    ours, theirs = np.transpose(times[1:])
    print(sessions[0].explain().partition("\n")[0])
    print(
        f"the first call takes {times[0][0]:.1f} s; the rest are {theirs.sum() / ours.sum():.2f}x ONNX Runtime, "
        f"the worst {min(theirs / ours):.2f}x; results differ by at most {difference:.0e}"
    )


def voice():
    """Its noise is off, so that the audio can be compared."""
    file = hf_hub_download("rhasspy/piper-voices", "en/en_GB/cori/high/en_GB-cori-high.onnx")
    scales, lengths = np.array([0, 1, 0], "float32"), RANDOM.permutation(np.arange(30, 150))[:21]
    feeds = [
        {"input": RANDOM.integers(4, 60, (1, n)), "input_lengths": np.array([n]), "scales": scales} for n in lengths
    ]
    requests(file, feeds)


def text():
    tokens = [RANDOM.integers(1000, 20000, (1, n)) for n in RANDOM.permutation(np.arange(32, 256))[:101]]
    feeds = [{"input_ids": t, "attention_mask": np.ones_like(t), "token_type_ids": np.zeros_like(t)} for t in tokens]
    requests(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds)


if __name__ == "__main__":
    {"floats": floats, "int8": int8, "voice": voice, "text": text}[sys.argv[1]]()
