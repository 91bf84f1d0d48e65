"""What `explain` and `bench` say of an ONNX model as a whole, before they turn to its layers."""

from __future__ import annotations

import contextlib
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convplan.bench.timing import LONG_REST_SECONDS, race
from convplan.codegen.targets.cpu import host_target
from convplan.layouts.errors import ConvPlanError
from convplan.planning import saved
from convplan.planning.layer_planner import checked_threads
from convplan.tuning.other_programs import BUSY, Watch
from convplan.workbench import options as given
from convplan.workbench.profiles import profile
from convplan.workbench.report import Report

_SLOWEST_SHOWN = 12  # steps
# Of the difference from ONNX Runtime's results, in the L2 norm. In 8 bits, another rounding is a whole step.
_TOLERANCE, _TOLERANCE_IN_BYTES = 1e-3, 0.1
# These ask about some layers, or about other plans than a session's.
_ABOUT_LAYERS = ("match", "dtype", "layout", "isa", "target", "heuristic", "set", "input_density")


def explain(source: str, options: Namespace, report: Report) -> None:
    if _is_wanted(source, options):
        with _warning_of_errors(source):
            session, feeds = _opened(source, options)
            text = session._explain_for(feeds)
            report.say(f"{source}: {text}\n")
            report.facts.setdefault("models", []).append({"name": source, "pieces": text.splitlines()})


def bench(source: str, options: Namespace, report: Report) -> bool:
    """False if a result is wrong."""
    found: dict[str, Any] = {"name": source, "correct": None}
    if _is_wanted(source, options):
        with _warning_of_errors(source):
            found |= _measured(source, options)
            report.say(_in_words(found))
            if found["disturbed"]:
                warnings.warn(f"{BUSY} as {source} was timed; repeat that when the machine is idle", stacklevel=2)
            report.facts.setdefault("models", []).append(found)
    return found["correct"] is not False


def _is_wanted(source: str, options: Namespace) -> bool:
    is_about_layers = options.device != "cpu" or any(getattr(options, name, None) for name in _ABOUT_LAYERS)
    is_about_layers |= options.untuned and saved.path().exists()  # a session always uses the saved tuning
    return Path(source).suffix.lower() == ".onnx" and options.style != "csv" and not is_about_layers


@contextlib.contextmanager
def _warning_of_errors(source: str) -> Iterator[None]:
    """Its layers may be of use all the same."""
    try:
        yield
    except ConvPlanError as error:
        warnings.warn(f"{source} does not run as a whole: {error}", stacklevel=3)


def _opened(source: str, options: Namespace) -> tuple[Any, dict[str, Any]]:
    from convplan.onnx import Session

    session = Session(source, threads=options.threads, algorithm=options.algorithm)
    return session, session._inputs.examples(given.sizes(options), options.batch or 1)


def _measured(source: str, options: Namespace) -> dict[str, Any]:
    from convplan.onnx.reading.dataflow import DEQUANTISING
    from convplan.onnx.session import fallback

    session, feeds = _opened(source, options)
    ours, runs = session.run(None, feeds), [lambda: session.run(None, feeds)]
    found: dict[str, Any] = {"shapes": {name: list(each.shape) for name, each in feeds.items()}, "difference": None}
    threads = checked_threads(options.threads, host_target())
    if fallback.is_installed() and not options.alone:
        peer = fallback.whole_model(source, threads)
        runs.append(lambda: peer.run(None, feeds))
        if _difference(theirs := runs[1](), runs[1]()) == 0:  # else it draws random numbers, or gives no floats
            has_bytes = any(op.kind in DEQUANTISING or "QLinear" in op.kind for op in session._model.ops)
            found["difference"] = _difference(ours, theirs)
            found["correct"] = found["difference"] <= (_TOLERANCE_IN_BYTES if has_bytes else _TOLERANCE)
    watch = Watch(threads)
    ms, peers_ms, *_ = [1e3 * seconds for seconds in race(runs, LONG_REST_SECONDS)] + [None]
    found |= {"ms": ms, "onnxruntime_ms": peers_ms, "pieces": session.explain().partition("\n")[0], "steps": []}
    found["disturbed"] = watch.is_disturbed()
    with contextlib.suppress(ConvPlanError):  # no network runs, or not the same ones each time
        steps = profile(runs[0], repeats=5)
        found |= {"steps": steps.rows, "disturbed": found["disturbed"] or steps.disturbed}
    return found


def _difference(ours: Sequence[Any], theirs: Sequence[Any]) -> float | None:
    """The largest over the outputs that are floats, relative to each one's size. None if no number was compared."""
    found = []
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(b, np.ndarray) and b.dtype.kind == "f":
            if a.shape != b.shape or (np.isfinite(a) != np.isfinite(b)).any():
                return 1.0
            a, b = (each[np.isfinite(each)].astype(float) for each in (a, b))
            if b.size:
                found.append(float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)))
    return max(found, default=None)


def _in_words(found: dict[str, Any]) -> str:
    shapes = ", ".join(f"{name} of shape {shape}" for name, shape in found["shapes"].items())
    speed = f"convplan {found['ms']:.3f} ms"
    if found["onnxruntime_ms"]:
        speed += f", ONNX Runtime {found['onnxruntime_ms']:.3f} ms, ratio {found['onnxruntime_ms'] / found['ms']:.2f}"
    if found["disturbed"]:
        speed += "  DISTURBED"
    verdict = "not checked"
    if found["correct"] is not None:
        verdict = f"{'checked' if found['correct'] else 'WRONG'}: the results differ by {found['difference']:.1e}"
    steps = sorted(found["steps"], key=lambda row: -row["ms"])
    lines = [f"{found['name']} as a whole, on {shapes}: {found['pieces']}", f"{speed}; {verdict}"]
    lines += [f"{row['ms']:9.3f} ms  {row['solver']:18}{row['work']}" for row in steps[:_SLOWEST_SHOWN]]
    in_steps = sum(row["ms"] for row in steps)
    if steps[_SLOWEST_SHOWN:]:
        lines.append(
            f"{sum(row['ms'] for row in steps[_SLOWEST_SHOWN:]):9.3f} ms  in {len(steps) - _SLOWEST_SHOWN} more steps"
        )
    return "\n".join([*lines, f"{max(found['ms'] - in_steps, 0):9.3f} ms  in ONNX Runtime's pieces and in Python", ""])
