"""Lowerings of the layers beside a convolution. Each writes routines, which run on a CPU or on a GPU."""
