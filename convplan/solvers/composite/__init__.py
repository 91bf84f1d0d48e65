"""Solvers that turn a problem into a simpler one, and leave that to a child plan."""
