"""Losses, dropout and optimisers, made of a graph's own layers and state, so that one run is a whole training step."""

from convplan.training.dropout import dropout
from convplan.training.losses import cross_entropy, squared_error
from convplan.training.optimisers import adam, sgd

__all__ = ["adam", "cross_entropy", "dropout", "sgd", "squared_error"]
