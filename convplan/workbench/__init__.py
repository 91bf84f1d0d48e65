"""Experiments: read lists of layers, measure heuristics against the tuner, profile networks, and plot the outcome."""

from convplan.tuning.measure import measure
from convplan.workbench.baselines import RandomSearch, libxsmm_rules
from convplan.workbench.named_layer import NamedLayer
from convplan.workbench.plots import plot_estimates, plot_profile, plot_regret
from convplan.workbench.profiles import Profile, profile
from convplan.workbench.regret import Comparison, compare_heuristics
from convplan.workbench.sources import read_layers
from convplan.workbench.trial_files import write_trials

__all__ = [
    "Comparison",
    "NamedLayer",
    "Profile",
    "RandomSearch",
    "compare_heuristics",
    "libxsmm_rules",
    "measure",
    "plot_estimates",
    "plot_profile",
    "plot_regret",
    "profile",
    "read_layers",
    "write_trials",
]
