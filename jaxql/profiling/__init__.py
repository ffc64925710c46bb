"""Measuring the throughput of training, and where its time goes."""
