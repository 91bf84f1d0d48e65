"""Compiled models for other processes and machines: saved files, and objects for C programs."""
