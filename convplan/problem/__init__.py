"""What to compute: descriptors, their roles, and each pass as a problem for the solvers."""
