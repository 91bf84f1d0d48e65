"""Plugs in another rule for the register tile, and plots its regret beside ours in regret.png."""

import convplan
from convplan import workbench


def single_column(decision):
    """As many rows as the registers can hold, by one vector: every load of the filter serves the most pixels."""
    ours = decision.candidates[0]
    height = min(decision.target.registers - 2, 28)
    return ours | {"tile_height": height, "tile_width": 1}


if __name__ == "__main__":
    shapes = ["mb2ic64ih28oc64kh3ph1", "mb2ic256ih14oc128kh1", "mb2ic32ih56oc64kh3sh2ph1"]
    layers = [layer for shape in shapes for layer in workbench.read_layers(shape)]
    print(convplan.explain(layers[0].descriptor, passes="fwd", heuristic=single_column))

    rules = {"single column": single_column}
    comparisons = list(workbench.compare_heuristics(layers, rules, passes="fwd", budget=1.0))
    for each in comparisons:
        print(each.layer.name, {name: f"{regret:+.0%}" for name, regret in each.regret.items()})
    workbench.plot_regret(comparisons, "regret.png")
