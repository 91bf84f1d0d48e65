"""Casts, post-ops and elementary functions, written once for the CPU and the GPU."""
