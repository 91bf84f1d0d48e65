"""Solvers that use Winograd's algorithm."""
