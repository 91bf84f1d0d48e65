"""Single convolutions: their descriptors, from a node or from a whole model."""
