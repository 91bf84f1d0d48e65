"""Rewrites a graph so that each layer does as much of its neighbours' work as it can."""
