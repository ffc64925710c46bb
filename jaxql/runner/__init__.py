"""Many runs of any agent: compiled in batches, dispatched to workers, and checkpointed."""
