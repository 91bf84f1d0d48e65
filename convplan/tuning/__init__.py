"""Finds the fastest plan by measuring."""
