"""Experiments on lists of layers: read them, measure heuristics against the tuner, and plot the outcome."""

from convplan.workbench.named_layer import NamedLayer
from convplan.workbench.plots import plot_estimates, plot_regret
from convplan.workbench.regret import Comparison, compare_heuristics
from convplan.workbench.sources import read_layers

__all__ = ["Comparison", "NamedLayer", "compare_heuristics", "plot_estimates", "plot_regret", "read_layers"]
