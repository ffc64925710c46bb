"""Run directories. Only `schema` contains the name of a file, or of a key in one."""
