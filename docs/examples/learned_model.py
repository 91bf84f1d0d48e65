"""Times some plans, learns from the exported trials how far each estimate is off, and plans with what it has learnt."""

import itertools
import json
from pathlib import Path

import numpy as np

import convplan
from convplan import workbench


def features(estimate, knobs):
    """`estimate` has the terms of the built-in one. Add whatever you think it misses."""
    terms = np.array([estimate[name] for name in ("arithmetic", "copying", "traffic")])
    return [1, *terms / terms.sum(), 1 / estimate["work_items"], "winograd" in knobs["solver"]]


def learn(file):
    """Ridge regression of the logarithm of seconds per estimated cycle."""
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    rows = [row for row in rows if not row["error"]]
    x = np.array([features(row, row["knobs"]) for row in rows], float)
    y = np.log([row["seconds"] / row["cycles"] for row in rows])
    weights = np.linalg.solve(x.T @ x + 0.1 * np.eye(x.shape[1]), x.T @ (y - y.mean()))

    def learned(decision):
        return min(decision.candidates, key=lambda c: np.log(c.cycles) + weights @ features(vars(c), c))

    return learned


if __name__ == "__main__":
    trials = []
    for shape in ("mb1ic64ih28oc64kh3ph1", "mb1ic128ih14oc256kh1"):  # a real experiment takes hundreds
        desc = convplan.ConvDescriptor.parse(shape)
        trials += workbench.measure(desc, itertools.islice(convplan.candidates(desc, "fwd"), 0, 40, 10), "fwd")
    workbench.write_trials(trials, "trials.jsonl")

    rules = {"learned": learn("trials.jsonl")}
    unseen = workbench.read_layers("mb1ic96ih20oc96kh3ph1")
    for each in workbench.compare_heuristics(unseen, rules, passes="fwd", budget=0.5):
        print(each.layer.name, {name: f"{regret:+.0%}" for name, regret in each.regret.items()})
