"""A `History` and `Scores` as the arrays of an .npz file, and back."""

from jaxql.experiment.history import History, Log, Scores
from jaxql.storage import schema
from jaxql.storage.schema import Arrays


def encode_history(history: History, log_prefix: str | None = None) -> Arrays:
    """A checkpoint stores the log under `log_prefix`; other files store it at the top level."""
    log = schema.encode_keys(schema.LOG_KEYS, history.log._asdict())
    return (
        (schema.add_prefix(log_prefix, log) if log_prefix else log)
        | schema.encode_keys(schema.EVALUATION_KEYS, history._asdict())
        | schema.add_prefix(schema.METRICS_PREFIX, history.metrics)
    )


def decode_history(arrays: Arrays, log_prefix: str | None = None) -> History:
    log_arrays = schema.select_prefix(log_prefix, arrays) if log_prefix else arrays
    return History(
        log=Log(**schema.decode_keys(schema.LOG_KEYS, log_arrays)),
        metrics=schema.select_prefix(schema.METRICS_PREFIX, arrays),
        **schema.decode_keys(schema.EVALUATION_KEYS, arrays),
    )


def encode_scores(scores: Scores) -> Arrays:
    return schema.encode_keys(schema.SCORE_KEYS, scores._asdict())


def decode_scores(arrays: Arrays) -> Scores:
    return Scores(**schema.decode_keys(schema.SCORE_KEYS, arrays))
