"""Single convolutions: a descriptor or a layer from one node, or the descriptors of a whole model."""
