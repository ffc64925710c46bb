"""Hyperparameter search over many seeds, with the winner evaluated on held-out seeds."""
