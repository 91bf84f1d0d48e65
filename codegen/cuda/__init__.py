"""CUDA C in, cubins out."""
