"""Adapters that implement `Dynamics` for each environment API."""
