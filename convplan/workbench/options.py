"""Turns the command line's options into layers, heuristics and `create_layer`'s keywords."""

from __future__ import annotations

import runpy
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convplan.codegen.ir.sizes import typical
from convplan.codegen.targets import Target
from convplan.codegen.targets.gpu import GpuTarget
from convplan.layouts.checks import some_of
from convplan.layouts.errors import DescriptorError, shown
from convplan.planning.decisions import Heuristic
from convplan.planning.layer_planner import checked_threads
from convplan.problem.passes import PASSES
from convplan.workbench import drawing
from convplan.workbench.baselines import BASELINES
from convplan.workbench.knob_setter import knob_setter
from convplan.workbench.named_layer import NamedLayer, count
from convplan.workbench.problems import problem_text
from convplan.workbench.regret import layer_passes
from convplan.workbench.report import Column
from convplan.workbench.sources import read_layers
from convplan.workbench.suites import SUITES


def work(source: str, options: Namespace) -> list[tuple[NamedLayer, str]]:
    changes = {name: getattr(options, name) for name in ("batch", "dtype", "layout", "transposed")}
    changes["sizes"] = sizes(options)
    layers = [layer for layer in read_layers(source, **changes) if options.match.lower() in layer.name.lower()]
    if not (found := layer_passes(layers, passes(options))):
        raise DescriptorError(f"--match {options.match!r} and --passes leave no layer of {source} to run")
    return found


def passes(options: Namespace) -> tuple[str, ...]:
    return some_of("fwd" if options.inference else options.passes.lower().replace(",", " ").split(), "passes", PASSES)


def sizes(options: Namespace) -> dict[str, int]:
    return {name: count(size, f"--size {name}") for name, size in _assignments("--size", options.size)}


def arithmetic(options: Namespace) -> dict[str, Any]:
    """The keywords about results that every interface takes."""
    return {"precision": options.precision, "reproducible": options.reproducible}


def keywords(options: Namespace) -> dict[str, Any]:
    names = ("device", "threads", "isa", "algorithm", "input_density")
    return (
        {name: getattr(options, name) for name in names} | arithmetic(options) | {"constant_filter": options.inference}
    )


def choosing_keywords(options: Namespace) -> dict[str, Any]:
    """`keywords`, plus the ones that say who chooses the plan: a heuristic, or saved tuning."""
    rules = list(heuristics(options).values())
    if len(rules) > 1:
        raise DescriptorError("this command takes one --heuristic, or --set; compare several with convplan tune")
    return keywords(options) | {"heuristic": next(iter(rules), None), "plan": "heuristic" if options.untuned else None}


def heuristics(options: Namespace) -> dict[str, Heuristic]:
    found: dict[str, Heuristic] = {}
    for text in options.heuristic:
        if text.lower() in BASELINES:
            found[text.lower()] = BASELINES[text.lower()]
            continue
        file, _, name = text.rpartition(":")
        if not file or not Path(file).is_file():
            raise DescriptorError(
                f"--heuristic {text}: give a Python file and a function in it, as in rules.py:wide, "
                f"or one of {', '.join(BASELINES)}"
            )
        if not callable(rule := runpy.run_path(file).get(name)):
            raise DescriptorError(f"--heuristic {text}: {file} has no function {shown(name)}")
        found[text if name in found else name] = rule
    if options.set:
        found[" ".join(options.set)] = knob_setter(dict(_assignments("--set", options.set)))
    return found


def machine(target: Target, options: Namespace) -> str:
    threads = checked_threads(options.threads, target)
    if isinstance(target, GpuTarget):
        return str(target)
    return f"1 thread on {target}" if threads == 1 else f"{threads} threads on {target}"


def title(source: str, work: Sequence[tuple[NamedLayer, str]], machine: str) -> str:
    batches = sorted({typical(layer.descriptor.input_shape[0]) for layer, _ in work})
    types = sorted({layer.descriptor.dtype for layer, _ in work})
    about = SUITES[source].about if source in SUITES else source
    return f"{about}, batch {'/'.join(map(str, batches))}, {'/'.join(types)}, {machine}"


def plot_folder(options: Namespace) -> Path | None:
    """The folder of --plot. It is created before anything is measured, so that a bad one fails early."""
    if options.plot is None:
        return None
    drawing.require_matplotlib()
    folder = Path(options.plot)
    if folder.suffix.lower() in (".png", ".svg", ".pdf"):
        raise DescriptorError(f"--plot {folder} names a picture, and there may be several; give a folder for them")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DescriptorError(f"--plot {folder} cannot be made a folder: {error.strerror}") from None
    return folder


def identity(layer: NamedLayer, pass_name: str) -> dict[str, Any]:
    """The first cells of a row, from which `read_layers` can read the layer back."""
    desc = layer.descriptor
    return {
        "name": layer.name,
        "problem": problem_text(desc),
        "transposed": getattr(desc, "transposed", False),
        "dtype": desc.dtype,
        "repeats": layer.repeats,
        "pass": pass_name,
    }


def label(layer: NamedLayer) -> str:
    return f"{layer.name} x{layer.repeats}" if layer.repeats > 1 else layer.name


def first_columns(found: list[tuple[NamedLayer, str]]) -> list[Column]:
    width = min(max(5, *(len(label(layer)) for layer, _ in found)), 32)
    step = Column("step", "", 2 * len(str(len(found))) + 1)
    return [step, Column("label", "layer", width), Column("pass", "pass", 4)]


def _assignments(option: str, texts: list[str]) -> list[tuple[str, str]]:
    pairs = []
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise DescriptorError(f"{option} {text}: write a name, = and a value")
        pairs.append((name.strip(), value.strip()))
    return pairs
