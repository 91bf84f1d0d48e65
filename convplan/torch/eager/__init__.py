"""Modules, functions and `convert`, which run one convolution at a time."""
