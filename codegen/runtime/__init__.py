"""The threads that run CPU kernels."""
