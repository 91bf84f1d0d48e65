"""Opens an ONNX file as a session, so that `explain` and `bench` can report on the whole model before its layers."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from convplan.layouts.errors import ConvPlanError
from convplan.planning import tuning_file
from convplan.workbench import options as given
from convplan.workbench.report import Report, Row

# These options select some of the layers, or ask for plans that a session would not use.
_ABOUT_LAYERS = ("match", "dtype", "layout", "isa", "target", "heuristic", "set", "input_density")


def add_to(report: Report, source: str, options: Namespace, examine: Callable[[str, Any, dict[str, Any]], Row]) -> None:
    """If `source` is an ONNX model, list what `examine(source, session, inputs)` returns in the report's "models"."""
    is_about_layers = options.device != "cpu" or any(getattr(options, name, None) for name in _ABOUT_LAYERS)
    is_about_layers |= options.untuned and tuning_file.path().exists()  # a session always uses the saved tuning
    if Path(source).suffix.lower() != ".onnx" or options.style == "csv" or is_about_layers:
        return
    from convplan.onnx import Session

    try:
        session = Session(source, threads=options.threads, algorithm=options.algorithm, **given.arithmetic(options))
        found = examine(source, session, session._main.inputs.examples(given.sizes(options), options.batch or 1))
        report.facts.setdefault("models", []).append({"name": source, **found})
    except ConvPlanError as error:  # the model's layers may be of use all the same
        warnings.warn(f"{source} does not run as a whole: {error}", stacklevel=2)
