"""The configuration of a job and its result, as typed data. Nothing here trains or opens a file."""
