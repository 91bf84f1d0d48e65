"""The solvers for GPUs."""
