"""`convplan bench study:streams`: audio models in chunks, beside ONNX Runtime on the whole signal."""

# mypy: allow-subclassing-any
from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from convplan.bench import peers
from convplan.bench.harness import Harness
from convplan.onnx import Session
from convplan.streams.stream import Stream
from convplan.tuning import timing

_CHUNKS = 16  # in a signal


def _encodec(part: str) -> Any:
    """Without its LSTM, which convplan lacks."""
    module = getattr(transformers.EncodecModel(transformers.EncodecConfig()), part)
    module.layers = torch.nn.ModuleList(each for each in module.layers if "LSTM" not in type(each).__name__)
    return module


def _wav2vec2() -> Any:
    config = transformers.Wav2Vec2Config(feat_extract_norm="layer", conv_bias=True, num_hidden_layers=1)
    return transformers.Wav2Vec2Model(config).feature_extractor


# How to make each model, the shape of a chunk of about 80 ms, and its axis of time.
MODELS: dict[str, tuple[Callable[[], Any], tuple[int, ...], int]] = {
    "EnCodec's encoder": (functools.partial(_encodec, "encoder"), (1, 1, 1920), 2),
    "EnCodec's decoder": (functools.partial(_encodec, "decoder"), (1, 128, 6), 2),
    "wav2vec2's feature encoder": (_wav2vec2, (1, 1280), 1),
    "HiFi-GAN": (lambda: transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig()), (1, 5, 80), 1),
}


def streams(harness: Harness) -> None:
    for name, (make, shape, axis) in MODELS.items():
        chunks = [np.random.default_rng(seed).standard_normal(shape, "float32") for seed in range(_CHUNKS)]
        signal = np.concatenate(chunks, axis)
        model = _exported(make(), signal, axis)
        stream = Session(model, threads=harness.threads).stream("time", chunk=shape[axis])
        whole = functools.partial(peers.on_onnx_runtime(model, harness.threads), {"x": signal})
        in_chunks = functools.partial(_streamed, stream, chunks)
        (wanted,) = whole()
        difference = np.linalg.norm(in_chunks() - wanted) / (np.linalg.norm(wanted) or 1)
        harness.check(f"the output of {name}", float(difference), 1e-4)
        turns = harness.race({"chunks": in_chunks, "whole": whole}, rounds=9, rest=timing.LONG_REST_SECONDS).turns
        harness.figure(f"{name}: a chunk", np.median(turns["chunks"]) / _CHUNKS * 1e3, "ms")
        harness.figure(f"{name}: over ONNX Runtime's whole run", timing.ratio(turns["whole"], turns["chunks"]))
        harness.figure(f"{name}: the state of a stream", stream.state_size / 1e3, "kB")


def _streamed(stream: Stream, chunks: list[Any]) -> Any:
    return np.concatenate([*(stream.push({"x": each})["y"] for each in chunks), stream.finish()["y"]], -1)


def _exported(module: Any, signal: Any, axis: int) -> bytes:
    file, names = io.BytesIO(), {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {axis: "time"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (torch.from_numpy(signal),), file, dynamo=False, opset_version=18, **names)
    return file.getvalue()
