"""Products of two activations, and attention."""
