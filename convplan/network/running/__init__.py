"""A compiled network, and the handle that runs it."""
