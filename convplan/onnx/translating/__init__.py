"""Translates a model's nodes into a `Graph`."""
