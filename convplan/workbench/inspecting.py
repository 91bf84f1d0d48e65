"""The commands that run no layer: `info`, `explain` and `cache`."""

from __future__ import annotations

import importlib.metadata
import platform
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from convplan.codegen.compiling import cache
from convplan.codegen.runtime.cores import default_threads
from convplan.codegen.targets.cpu import host_target, host_targets
from convplan.layouts.errors import ConvPlanError, DescriptorError, UnsupportedError
from convplan.memory.device import open_device
from convplan.planning import calibrated, saved, tuning_file
from convplan.planning.decisions import Decided, Decision, knobs_in_words
from convplan.planning.explore import decided_for, describe_target
from convplan.planning.tuning_file import calibration_path
from convplan.solvers.registry import SOLVERS
from convplan.workbench import options as given
from convplan.workbench import whole_models
from convplan.workbench.report import Column, Report

_PACKAGES = ("convplan", "numpy", "llvmlite", "torch", "onnx", "matplotlib")


def info(options: Namespace) -> int:
    try:
        gpu = str(open_device("cuda").target())
    except UnsupportedError as error:
        gpu = f"none ({error})"
    target = host_target()
    facts = {
        "python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
        "cpu": str(target),
        "features": " ".join(sorted(target.features)),
        "isas": " ".join(host_targets()),
        "threads": default_threads(),
        "solvers": " ".join(solver.name for solver in SOLVERS if solver.runs_on(target)),
        "gpu": gpu,
        "cache_folder": str(cache.folder()),
        "cost_model": calibrated.calibrated(target).numbers_from,
    }
    return _show_facts(facts, options.style)


def explain(options: Namespace) -> int:
    sources = [given.work(source, options) for source in options.layers]
    keywords = given.choosing_keywords(options)
    sizes = _sizes(options)
    if sizes and not options.target:
        raise DescriptorError(f"--{next(iter(sizes))} changes a described machine; add --target {host_target().isa}")
    keywords["target"] = describe_target(options.target, **sizes) if options.target else None
    with Report(options.style) as report:
        for source, work in zip(options.layers, sources, strict=True):
            whole_models.add_to(report, source, options, partial(_explain_model, report))
            for layer in dict.fromkeys(layer for layer, _ in work):
                decided = decided_for(layer.descriptor, passes=[p for each, p in work if each == layer], **keywords)
                report.facts["machine"] = given.machine(decided.planner.options.target, options)
                report.say(f"{given.label(layer)}: {decided.explain(verbose=options.verbose)}")
                for name in decided.plan.passes:
                    for row in _plan_rows(decided, name, options.candidates):
                        report.add(given.identity(layer, name) | row)
                        if options.candidates > 0:
                            report.say(f"{name} {row['cycles']:9.3g} cycles: {knobs_in_words(row['knobs'])}")
                report.say("")
    return 0


def _explain_model(report: Report, source: str, session: Any, feeds: dict[str, Any]) -> dict[str, Any]:
    text = session._explain_for(feeds)
    report.say(f"{source}: {text}\n")
    return {"pieces": text.splitlines()}


def _plan_rows(decided: Decided, pass_name: str, rivals: int) -> Iterator[dict[str, Any]]:
    """The chosen plan, then the best of the others."""
    planner = decided.planner.passes[pass_name]
    decision = Decision(planner)
    chosen = decision.check(decided.plan.knobs(pass_name))
    others = [each for each in decision.candidates if each != chosen][:rivals] if rivals > 0 else []
    for each in (chosen, *others):
        yield {
            "chosen_by": decided.origins[pass_name] if each is chosen else None,
            "cycles": each.cycles,
            "solver": each["solver"],
            "knobs": each,
            "reasons": [line.strip() for line in planner.explain(each, verbose=True)[1:]] if each is chosen else [],
        }


def manage_cache(options: Namespace) -> int:
    facts: dict[str, Any] = {}
    if options.action == "list":
        return _list_tuning(options.style)
    if options.action == "export":
        facts["exported"] = saved.export_tuning(options.file)
    elif options.action == "import":
        facts["imported"] = saved.import_tuning(*options.files)
    elif options.action == "clear":
        try:
            cache.clear()
            if options.tuning:
                tuning_file.path().unlink(missing_ok=True)
            if options.calibration:
                calibration_path().unlink(missing_ok=True)
        except OSError as error:
            raise UnsupportedError(f"{error.filename} cannot be removed: {error.strerror}") from None
    try:
        tuned: int | str = len(saved.entries())
    except ConvPlanError as error:
        tuned = str(error)
    entries, size = cache.usage()
    facts |= {"folder": str(cache.folder()), "cached_files": entries, "cached_mb": round(size / 2**20, 1)}
    return _show_facts(facts | {"limit_mb": cache.limit() >> 20, "tuned_passes": tuned}, options.style)


def _list_tuning(style: str) -> int:
    columns = [Column("pass", "pass", 4), Column("isa", "isa", 7), Column("threads", "threads", 7, "d")]
    columns += [Column("ms", "ms", 9, ".3f"), Column("speedup", "speed-up", 8, ".2f"), Column("words", "problem", 0)]
    with Report(style) as report:
        entries = saved.entries()
        report.begin(columns)
        for key, knobs, seconds, speedup in entries:
            words = " ".join(f"{name}={value}".replace(" ", "") for name, value in key["problem"].items())
            row = {**key, "ms": seconds * 1e3, "speedup": speedup, "knobs": knobs}
            report.add(row, isa=key["target"].get("isa"), words=words)
    return 0


def _show_facts(facts: Mapping[str, Any], style: str) -> int:
    with Report(style) as report:
        report.add(facts)
        for name, value in facts.items():
            heading = name.replace("_mb", " MiB").replace("_", " ")
            report.say(f"{heading:14}{'not installed' if value is None else value}")
    return 0


def _sizes(options: Namespace) -> dict[str, Any]:
    sizes = {}
    for name in ("registers", "l1", "l2", "l3", "multiprocessors"):
        text = getattr(options, name)
        if text is None:
            continue
        match = re.fullmatch(r"(\d{1,15}) ?([kmg]?)i?b?", text.lower())
        if not match:
            raise DescriptorError(f"--{name} {text}: write a whole number, or a size such as 48K or 2M")
        sizes[name] = int(match[1]) << {"": 0, "k": 10, "m": 20, "g": 30}[match[2]]
    return sizes


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
