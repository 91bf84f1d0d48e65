"""`convplan.load`, which opens what a `Session`, a `Network` or a `Stream` has saved."""

from __future__ import annotations

import contextlib
import importlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convplan.execution.sections import checked_path, read_sections

if TYPE_CHECKING:
    from convplan.execution.saved_file import Saved
    from convplan.network.building.graph import Graph
    from convplan.network.running.image import NetworkImage
    from convplan.network.running.saving import NetworkModel


def load(path: Any, *, threads: int | None = None) -> Any:
    """Open a saved `Session`, `Network` or `Stream`. The file is a program, so load only one that you trust.

    If its machine code does not suit this processor, release or number of threads, it compiles again, with a warning.
    """
    file = checked_path(path)
    saved = _read(file)
    return {"session": _session, "network": _network, "stream": _stream}[saved.kind](file, saved, threads)


def _read(file: Path) -> Saved:
    """Reading and checking a large file takes about as long as importing what runs it, so the two go on at once."""
    with ThreadPoolExecutor(1, "convplan") as executor:
        reading = None
        with contextlib.suppress(RuntimeError):  # no thread can start now
            reading = executor.submit(read_sections, file)
        importlib.import_module("convplan.network.running.compiled")
        from convplan.execution.saved_file import Saved

        return Saved.of(reading.result() if reading else read_sections(file))


# Each imports only what it needs, so that a program starts sooner.


def _session(file: Path, saved: Saved, threads: int | None) -> Any:
    from convplan.onnx.session.fallback import is_installed
    from convplan.onnx.session.saving import SessionCode, SessionModel
    from convplan.onnx.session.session import Session
    from convplan.onnx.session.store import SOURCE

    model = SessionModel.in_file(saved, saved.threads(threads), is_installed())
    is_usable = saved.accepts_code(file, SOURCE, model.settings.threads)
    model = model._replace(has_default_threads=model.has_default_threads and threads is None)
    return Session._of(model, SessionCode.in_file(saved) if is_usable else None)


def _network(file: Path, saved: Saved, threads: int | None) -> Any:
    from convplan.memory.device import HOST
    from convplan.network.compiling.cached import compile_network
    from convplan.network.compiling.request import SOURCE, constant_arrays
    from convplan.network.running.compiled import CompiledNetwork
    from convplan.network.running.handle import Network

    graph, model, image = _graph(saved, threads, saved.accepts_code(file, SOURCE, saved.threads(threads)))
    if image:
        compiled = CompiledNetwork(image, constant_arrays(graph), HOST, model.options["flush_subnormals"])
    else:
        compiled = compile_network(graph, **model.options)
    return Network(compiled, model, graph)


def _stream(file: Path, saved: Saved, threads: int | None) -> Any:
    from convplan.network.compiling.request import SOURCE
    from convplan.streams.compiled import StreamModel
    from convplan.streams.stream import Stream

    graph, model, image = _graph(saved, threads, saved.accepts_code(file, SOURCE, saved.threads(threads)))
    return Stream(StreamModel(graph, model, image=image))


def _graph(saved: Saved, threads: int | None, has_usable_code: bool) -> tuple[Graph, NetworkModel, NetworkImage | None]:
    from convplan.codegen.targets.cpu import host_targets
    from convplan.execution.encoding import decoded
    from convplan.network.running.saving import NetworkModel, set_aside

    options: dict[str, Any] = dict(saved.options) | ({} if threads is None else {"threads": saved.threads(threads)})
    if saved.build and not has_usable_code and options["isa"] not in host_targets():
        options["isa"] = None
    image = decoded(saved.code[0]) if has_usable_code else None
    return decoded(saved.model[0]), NetworkModel(set_aside(saved.model[0]), options), image
