"""The environments that ship with jaxql."""
