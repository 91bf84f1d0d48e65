"""Solvers that multiply float32 tensors as 16-bit integers, at up to twice the rate, for `precision="high"`."""
