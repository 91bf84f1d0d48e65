"""Divides a model into pieces and compiles them. A session imports this only if the cache lacks the result."""
