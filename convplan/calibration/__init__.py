"""Measures this machine, and fits the cost model's factors to it."""
