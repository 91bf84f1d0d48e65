"""Derives from an ordinary graph the steps that take a signal chunk by chunk, and compute nothing twice."""
