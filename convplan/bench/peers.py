"""The other libraries that convplan is timed beside. Each is optional, and is imported only when it is used."""

from __future__ import annotations

import contextlib
import importlib.util
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from convplan.bench import onednn
from convplan.layouts.errors import DescriptorError, UnsupportedError

Runtime: TypeAlias = Callable[[Mapping[str, Any]], Sequence[Any]]  # from an ONNX model's inputs to its outputs


class Peer(NamedTuple):
    title: str
    modules: tuple[str, ...]
    install: str


PEERS = {
    "pytorch": Peer("PyTorch", ("torch",), "pip install 'convplan[torch]'"),
    "onednn": Peer("oneDNN", (), onednn.INSTALL),
    "onnxruntime": Peer("ONNX Runtime", ("onnx", "onnxruntime"), "pip install onnx onnxruntime"),
    "openvino": Peer("OpenVINO", ("onnx", "openvino"), "pip install onnx openvino"),
}


def is_installed(name: str) -> bool:
    return bool(onednn.version()) if name == "onednn" else all(map(importlib.util.find_spec, PEERS[name].modules))


@contextlib.contextmanager
def importing_for(benchmark: str) -> Iterator[None]:
    """Turn the lack of a library into advice."""
    try:
        yield
    except ImportError as error:  # convplan.torch and convplan.onnx raise it without a name, and with their own advice
        advice = f"; pip install {error.name.partition('.')[0]}" if error.name else ""
        raise UnsupportedError(f"{benchmark} cannot run: {error}{advice}") from None


def chosen(options: Namespace, able: Collection[str]) -> list[str]:
    """The peers to time, out of those `able` to run the benchmark: the ones in --against, or else all installed."""
    for name in options.against:
        if name not in able:
            raise DescriptorError(f"--against {name} does not apply here; use {', '.join(able) or 'no --against'}")
        if not is_installed(name):
            raise UnsupportedError(f"{PEERS[name].title} is not installed; {PEERS[name].install}")
    wanted = [] if options.alone else options.against or able
    return [name for name in able if name in wanted and is_installed(name)]


def onnx_runtimes(names: Collection[str], model: Any, threads: int, precision: str) -> dict[str, Runtime]:
    """An ONNX model, given as a path or as bytes, opened by each peer in `names` that runs ONNX."""
    openers: dict[str, Callable[[Any, int], Runtime]] = {
        "onnxruntime": on_onnx_runtime,
        "openvino": partial(_on_openvino, may_round("openvino", precision)),
    }
    return {name: openers[name](model, threads) for name in names if name in openers}


def may_round(name: str, precision: str) -> bool:
    """Beside a lower precision OpenVINO keeps its default, which is bfloat16 where the processor has that."""
    return name == "openvino" and precision != "highest"


def on_onnx_runtime(model: Any, threads: int) -> Runtime:
    from convplan.onnx.session.fallback import whole_model

    return partial(whole_model(model, threads).run, None)


def _on_openvino(rounds: bool, model: Any, threads: int) -> Runtime:
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": threads} | ({} if rounds else {"INFERENCE_PRECISION_HINT": "f32"})
    try:
        request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    except RuntimeError as error:
        raise UnsupportedError(f"OpenVINO cannot open the model ({error}); leave it out with --against") from None
    return lambda feeds: request.infer(feeds, share_inputs=True).to_tuple()
