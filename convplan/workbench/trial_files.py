"""Writes trials as rows of a table, for example to train a learned cost model on."""

from __future__ import annotations

import csv
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from convplan.codegen.ir.sizes import typical
from convplan.layouts.errors import DescriptorError, UnsupportedError, shown
from convplan.planning.saved import as_path
from convplan.problem.conv_descriptor import ConvDescriptor
from convplan.tuning.trials import Trial
from convplan.workbench.knob_setter import KNOBS
from convplan.workbench.problems import shapes_text
from convplan.workbench.report import csv_cell

FORMAT_VERSION = 2  # version 1 lacks the columns from `reproducible` on, and a comparison's trials but the tuner's


def write_trials(trials: Iterable[Trial], file: str | os.PathLike[str]) -> None:
    """Write the trials as CSV or as JSON lines, by whether the name ends in .csv or .jsonl. The file is replaced."""
    path = checked_file(file)
    listed: list[Any] = list(trials) if isinstance(trials, Iterable) else [None]
    if not all(isinstance(trial, Trial) and trial.descriptor for trial in listed):
        raise DescriptorError("trials must be a list of Trial, such as measure returns, or a Tuning's trials")
    rows = [trial_row(trial) for trial in listed]
    try:
        with path.open("w", encoding="utf-8", newline="") as stream:
            if path.suffix.lower() == ".jsonl":
                stream.writelines(f"{json.dumps(row)}\n" for row in rows)
            elif rows:
                flat = [_with_a_column_for_each_knob(row) for row in rows]
                csv.writer(stream).writerows([flat[0].keys(), *(map(csv_cell, row.values()) for row in flat)])
    except OSError as error:
        raise UnsupportedError(f"{path} cannot be written: {error.strerror}") from None


def checked_file(file: Any, inputs: Iterable[str] = ()) -> Path:
    """Check that trials can be written to `file`. It must not be one of `inputs`, the files that the command reads."""
    path = as_path(file)
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise DescriptorError(f"{shown(file)} is not a file for trials; give a name that ends in .csv or .jsonl")
    if not path.parent.is_dir():
        raise DescriptorError(f"{path} cannot be written: there is no folder {path.parent}")
    if os.path.realpath(path) in (os.path.realpath(as_path(each)) for each in inputs):
        raise DescriptorError(f"the trials would replace {path}, which this command reads; give them another file")
    return path


def trial_row(trial: Trial) -> dict[str, Any]:
    desc = trial.descriptor
    is_convolution = isinstance(desc, ConvDescriptor)
    return {
        "version": FORMAT_VERSION,
        "descriptor": repr(desc),
        "benchdnn": shapes_text(desc),
        "dtype": desc.dtype,
        "transposed": desc.transposed if is_convolution else None,
        "flops": typical(desc.flops) if is_convolution else None,
        "pass": trial.pass_name,
        "machine": str(trial.target),
        "layer_threads": trial.threads,
        "constant_filter": trial.constant_filter,
        "input_density": trial.input_density,
        "cycles": trial.cycles if math.isfinite(trial.cycles) else None,
        "arithmetic": trial.arithmetic,
        "copying": trial.copying,
        "traffic": trial.traffic,
        "work_items": trial.work_items,
        "seconds": trial.seconds if math.isfinite(trial.seconds) else None,
        "spread": trial.spread,
        "error": trial.error,
        "knobs": trial.plan.knobs(trial.pass_name),
        "disturbed": trial.disturbed,
        "precision": trial.precision,
        "reproducible": trial.reproducible,
        "name": trial.name or shapes_text(desc) or repr(desc),
        "heuristic": trial.heuristic,
        "rematch": trial.rematch,
    }


def _with_a_column_for_each_knob(row: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        flat |= {knob: value.get(knob) for knob in ("solver", *KNOBS)} if name == "knobs" else {name: value}
    return flat
