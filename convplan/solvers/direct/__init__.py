"""Solvers that add plain products."""
