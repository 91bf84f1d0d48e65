"""Other ways to choose a plan, as baselines to compare a heuristic with."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from convplan.codegen.ir.sizes import typical
from convplan.codegen.targets.cpu import CpuTarget, host_target
from convplan.layouts.checks import whole_number
from convplan.layouts.errors import DescriptorError
from convplan.layouts.stored import stored
from convplan.planning import calibrated
from convplan.planning.decisions import Decision, Heuristic
from convplan.planning.planner import PassPlanner
from convplan.planning.tuning_file import calibration_path
from convplan.tuning.measure import measure
from convplan.tuning.trials import Trial

_MOST_PIXELS = 28  # in a register tile


def libxsmm_rules(decision: Decision) -> dict[str, Any] | None:
    """Fixed rules in the manner of LIBXSMM's direct convolutions, which use no cost estimate.

    The register tile is one block of 16 channels, by pixels of an output row or, in upd, by input channels. A work item
    is one such column of a few rows of one image. Layers that the direct solvers decline go to the heuristics.
    """
    updates = decision.pass_name == "upd"
    direct = [each for each in decision.candidates if each["solver"] == ("correlate" if updates else "gather")]
    if not direct:
        return None
    knobs = dict(direct[0])  # keeps this candidate's lanes, and the copies that it needs

    def wish(name: str, value: Any) -> None:
        try:
            decision.check(knobs | {name: value})
        except DescriptorError:
            return
        knobs[name] = value

    target, descriptor = decision.target, decision.descriptor
    width = typical((descriptor.input_shape if decision.pass_name == "bwd" else descriptor.output_shape)[-1])
    wish("tile_width", 64 // target.vector_bytes)
    most_rows = min((target.registers - 1) // knobs["tile_width"] - 1, _MOST_PIXELS)
    wish("tile_height", min(most_rows, 16) if updates else _even_part(width, most_rows))
    wish("columns", 1)
    # Short rows are taken several at a time.
    rows, axes = max(most_rows // width, 1), len(knobs["block"])
    wish("block", (*[1] * (axes - 1), width))
    if axes > 2:
        wish("block", (*[1] * (axes - 2), 4 * rows if updates else rows, width))
    wish("threads", decision.threads)
    if updates:
        wish("chunk", 1)
        # Each thread has its own copy of the gradient if there are enough images.
        wish("parts", decision.threads if typical(descriptor.input_shape[0]) >= decision.threads else 1)
    else:
        wish("chunk", max(decision.values("chunk", knobs)))
        wish("pack_filter", "in place" if decision.pass_name == "fwd" else "shared")
        for name in ("filter_outside", "prefetch", "bypass_cache"):
            wish(name, False)
    return knobs


def _even_part(width: int, most: int) -> int:
    """The largest divisor of `width` between `most` / 2 and `most`. If there is none, the smaller of the two."""
    return next((part for part in range(most, most // 2, -1) if width % part == 0), min(width, most))


@stored("workbench.RandomSearch")
@dataclass(frozen=True)
class RandomSearch:
    """A heuristic that times `trials` of the solvers' candidates, drawn at random, and takes the fastest."""

    trials: int = 10
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number(self.trials, "trials", 1)
        whole_number(self.seed, "seed", 0)

    def __call__(self, decision: Decision) -> dict[str, Any]:
        return fastest(timed_draw(self, decision))


def fastest(trials: Iterable[Trial]) -> dict[str, Any]:
    best = min(trials, key=lambda trial: trial.seconds)
    return best.plan.knobs(best.pass_name)


def timed_draw(search: RandomSearch, decision: Decision, **keywords: Any) -> list[Trial]:
    """`keywords` are those of `create_layer`. They say what a decision does not, such as which card to run on."""
    proposals = sorted(decision.candidates, key=repr)  # so that the estimates play no part
    drawn = random.Random(search.seed).sample(proposals, min(search.trials, len(proposals)))
    names = ("threads", "constant_filter", "input_density", "precision", "reproducible")
    known = {name: getattr(decision, name) for name in names}
    known |= {"device": "cpu" if isinstance(decision.target, CpuTarget) else "cuda", "isa": decision.target.isa}
    return measure(decision.descriptor, drawn, decision.pass_name, **known | keywords)


def uncalibrated(decision: Decision) -> Mapping[str, Any]:
    """What the heuristics would choose without the numbers that `convplan calibrate` has saved."""
    planner, target = decision._planner, decision.target
    if isinstance(target, CpuTarget) and target.numbers_from == str(calibration_path()):
        target = calibrated.built_in(host_target(target.isa))
    return PassPlanner(planner.operation, planner.pass_name, planner.options._replace(target=target)).best()


# The baselines, by their names on the command line.
BASELINES: dict[str, Heuristic] = {"libxsmm": libxsmm_rules, "random": RandomSearch(), "uncalibrated": uncalibrated}
