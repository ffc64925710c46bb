"""The mathematical building blocks of agents. None depends on environments, seeds or files."""
