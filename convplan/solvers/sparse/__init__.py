"""Solvers that skip the zeros of a layer's input."""
