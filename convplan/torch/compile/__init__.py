"""The `torch.compile` back end, which runs whole graphs as networks."""
