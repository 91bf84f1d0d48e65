"""Streams: a network that takes its signal in chunks."""
