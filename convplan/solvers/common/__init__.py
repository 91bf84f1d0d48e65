"""Pieces that several solvers build their programs from."""
