"""Tabular teaching examples: the coin change problem, and a trace of every Q-learning update."""
