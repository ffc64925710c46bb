"""The layout of a deep agent's `params`: the network's weights, beside running statistics."""

from typing import Any

# These keys are also in saved files. No gradient updates their entries.
OBSERVATION_STATISTICS = "observation_statistics"  # a list of `RunningMoments`
RETURN_STATISTICS = "return_statistics"  # a `ReturnStatistics`

type Params = dict[str, Any]


def get_weights(params: Params) -> Params:
    """Return the trainable entries of `params`."""
    statistics_keys = OBSERVATION_STATISTICS, RETURN_STATISTICS
    return {name: value for name, value in params.items() if name not in statistics_keys}
