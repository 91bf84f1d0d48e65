"""A compiled network as tables, which native code evaluates for each run. C objects and streams run this way."""
