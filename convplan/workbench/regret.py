"""How much slower a heuristic's choice is than the tuner's."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from convplan.execution.create import create_layer
from convplan.layouts.checks import some_of
from convplan.layouts.errors import DescriptorError
from convplan.planning.decide import Heuristic
from convplan.planning.explore import make_plan, target_of
from convplan.planning.plan import Plan
from convplan.problem.kinds import operation_of
from convplan.problem.passes import PASSES
from convplan.tuning import timing
from convplan.tuning.trial_tensors import TrialTensors
from convplan.tuning.tuner import Trial, tune
from convplan.workbench.named_layer import NamedLayer

OURS = "convplan"
_ROUNDS = 9


class Comparison(NamedTuple):
    layer: NamedLayer
    pass_name: str
    plan: Plan  # the tuner's
    seconds: float
    regret: Mapping[str, float]  # by heuristic, its time over the tuned time, less one
    trials: tuple[Trial, ...]


def compare_heuristics(
    layers: Iterable[NamedLayer],
    heuristics: Mapping[str, Heuristic] | None = None,
    *,
    budget: float = 3.0,
    save: bool = False,
    progress: bool | Callable[[str], object] = False,
    passes: Any = PASSES,
    **keywords: Any,
) -> Iterator[Comparison]:
    """Tune each pass for `budget` seconds, then time the tuned plan and every heuristic's afresh, in turns.

    Our own heuristics always take part, as "convplan". `keywords` are those of `create_layer`.
    """
    if not isinstance(heuristics or {}, Mapping) or OURS in (heuristics or {}):
        raise DescriptorError(f"heuristics must map names other than {OURS!r} to functions")
    rules: dict[str, Heuristic | None] = {OURS: None, **(heuristics or {})}
    for layer, name in layer_passes(layers, passes):
        desc, options = layer.descriptor, {**keywords, "passes": name}
        plans = {who: make_plan(desc, plan="heuristic", heuristic=rule, **options) for who, rule in rules.items()}
        tuned = tune(desc, budget, save, progress=progress, **options)
        turns = _race(layer, name, dict.fromkeys([tuned.plan, *plans.values()]), options)
        regret = {who: timing.ratio(turns[plan], turns[tuned.plan]) - 1 for who, plan in plans.items()}
        yield Comparison(layer, name, tuned.plan, statistics.median(turns[tuned.plan]), regret, tuned.trials)


def layer_passes(layers: Iterable[NamedLayer], passes: Any) -> list[tuple[NamedLayer, str]]:
    """Those of `passes` that each layer has work for."""
    layers = list(layers) if isinstance(layers, Iterable) else [layers]
    if not all(isinstance(layer, NamedLayer) for layer in layers):
        raise DescriptorError("layers must be a list of NamedLayer(name, descriptor), such as read_layers returns")
    found = []
    for name in some_of(passes, "passes", PASSES):
        for layer in layers:
            if (
                name in layer.passes
                and name in operation_of(layer.descriptor).passes
                and layer.descriptor.input_shape[0]
            ):
                found.append((layer, name))
    return found


def mean_regret(comparisons: Iterable[Comparison], heuristic: str) -> float:
    """The geometric mean."""
    return statistics.geometric_mean(1 + each.regret[heuristic] for each in comparisons) - 1


def _race(named: NamedLayer, name: str, plans: Iterable[Plan], options: Mapping[str, Any]) -> dict[Plan, list[float]]:
    target = target_of(options.get("device", "cpu"), options.get("isa"))
    with contextlib.ExitStack() as stack:
        layers = {plan: stack.enter_context(create_layer(named.descriptor, plan=plan, **options)) for plan in plans}
        first = next(iter(layers.values()))
        trial = TrialTensors(first, name, operation_of(named.descriptor).roles(target), options.get("input_density"))
        turns = timing.race([trial.contender(layer) for layer in layers.values()], _ROUNDS if len(layers) > 1 else 3)
    return dict(zip(layers, turns, strict=True))
