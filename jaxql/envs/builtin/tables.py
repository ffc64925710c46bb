"""Parses the tables of a `FiniteMDP`, which may be dense or sparse and in either axis order."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxql.envs.model import Model
from jaxql.errors import JaxqlError
from jaxql.parsing import parse_choice, parse_int, parse_ints

if TYPE_CHECKING:  # SciPy is slow to import
    from scipy.sparse import csr_array

MAX_ENTRIES = 100_000_000  # states * actions * the largest number of outcomes of one pair
PROBABILITY_TOLERANCE = 1e-5
STATE_FIRST, ACTION_FIRST = "state_first", "action_first"


def _is_sparse(table: object) -> bool:
    return hasattr(table, "tocsr")


def _is_sparse_list(table: Any) -> bool:
    is_object_array = getattr(table, "dtype", None) == np.dtype(object)
    return (isinstance(table, list | tuple) or is_object_array) and any(map(_is_sparse, table))


def _parse_array(name: str, table: Any, *valid_shapes: tuple[int, ...]) -> np.ndarray:
    """Convert `table` to a dense numeric array, which must have one of any `valid_shapes`."""
    try:
        array = np.asarray(table.toarray() if _is_sparse(table) else table)
        if array.dtype.kind not in "biuf":
            array = array.astype(float)
    except TypeError, ValueError:
        raise JaxqlError(f"{name} must be a rectangular table of numbers") from None
    if valid_shapes and array.shape not in valid_shapes:
        expected = " or ".join(map(str, valid_shapes))
        raise JaxqlError(f"{name} has shape {array.shape}, not {expected}")
    return array


def _parse_pair_matrix(name: str, table: Any, layout: str | None) -> tuple[csr_array, str]:
    """Return `table` with shape `[states * actions, states]`, and the layout that it had.

    The row of a pair is `state * actions + action`.
    """
    from scipy import sparse

    if _is_sparse_list(table):
        if len({matrix.shape for matrix in table}) > 1:
            raise JaxqlError(f"the matrices of {name} differ in shape")
        shape = len(table), *table[0].shape
        matrix = sparse.vstack(list(map(sparse.csr_array, table)))
        layout = layout or (ACTION_FIRST if shape[1] == shape[2] else STATE_FIRST)
    else:
        if not _is_sparse(table):
            table = _parse_array(name, table)
        shape = table.shape
        if len(shape) == 2 and shape[1] and shape[0] % shape[1] == 0:
            state_count, action_count = shape[1], shape[0] // shape[1]
            if layout == ACTION_FIRST:
                shape = action_count, state_count, state_count
            else:
                shape = state_count, action_count, state_count
        if len(shape) != 3 or not all(shape):
            raise JaxqlError(f"{name} has shape {table.shape}, not (states, actions, states)")
        layout = layout or (ACTION_FIRST if shape[0] != shape[1] == shape[2] else STATE_FIRST)
        matrix = table.reshape(-1, shape[2])

    state_axis = 1 if layout == ACTION_FIRST else 0
    if shape[state_axis] != shape[2]:
        expected = "actions, states" if layout == ACTION_FIRST else "states, actions"
        raise JaxqlError(f"{name} has shape {shape}, not ({expected}, states)")
    matrix = sparse.csr_array(matrix).astype(float)
    if layout == ACTION_FIRST:
        matrix = matrix[np.arange(matrix.shape[0]).reshape(shape[0], shape[1]).T.ravel()]
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix, layout


def _normalize_probabilities(name: str, table: np.ndarray) -> np.ndarray:
    """Validate the distributions on the last axis, and remove their rounding error."""
    total = table.sum(axis=-1)
    is_invalid = ~(abs(total - 1) <= PROBABILITY_TOLERANCE) | (table < 0).any(axis=-1)
    if is_invalid.any():
        index = np.argwhere(is_invalid)[0].tolist() or ""
        raise JaxqlError(f"{name}{index} must be probabilities that sum to 1")
    return table / total[..., None]


def _extract_outcomes(matrix: csr_array, is_unused: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities and next states, each with shape `[states, actions, outcomes]`.

    Pairs that are True in `is_unused`, with shape `[states, actions]`, become self-loops.
    """
    pair_count, is_unused_row = is_unused.size, is_unused.ravel()
    outcome_counts = np.diff(matrix.indptr)
    max_outcomes = int(outcome_counts[~is_unused_row].max(initial=1))
    if pair_count * max_outcomes > MAX_ENTRIES:
        raise JaxqlError(
            f"transitions has {pair_count:,} state-action pairs, with up to {max_outcomes:,} "
            f"outcomes each; their product must be at most {MAX_ENTRIES:,}"
        )
    # The pair and the outcome index of each stored element of `matrix`.
    rows = np.repeat(np.arange(pair_count), outcome_counts)
    columns = np.arange(len(rows)) - matrix.indptr[rows]
    is_used = ~is_unused_row[rows]
    probability = np.zeros((pair_count, max_outcomes))
    next_state = np.zeros((pair_count, max_outcomes), np.int32)
    probability[rows[is_used], columns[is_used]] = matrix.data[is_used]
    next_state[rows[is_used], columns[is_used]] = matrix.indices[is_used]
    unused_states, _ = np.nonzero(is_unused)
    probability[is_unused_row, 0], next_state[is_unused_row, 0] = 1, unused_states
    shape = *is_unused.shape, max_outcomes
    probability = _normalize_probabilities("transitions", probability.reshape(shape))
    return probability, next_state.reshape(shape)


def _parse_rewards(table: object, next_state: np.ndarray, layout: str) -> tuple[np.ndarray, int]:
    """Return the reward of each outcome, and the rank of `table`.

    The rank is 1 for R(s), 2 for R(s, a) and 3 for R(s, a, s').
    """
    state_count, action_count, outcome_count = next_state.shape
    pair_matrix_shape = state_count * action_count, state_count
    if not (_is_sparse_list(table) or _is_sparse(table)):
        table = _parse_array("rewards", table)
    shape = getattr(table, "shape", ())
    is_pair_matrix = shape == pair_matrix_shape and shape != (state_count, action_count)
    if _is_sparse_list(table) or len(shape) == 3 or is_pair_matrix:
        matrix, _ = _parse_pair_matrix("rewards", table, layout)
        if matrix.shape != pair_matrix_shape:
            raise JaxqlError(
                f"rewards must have the {state_count} states and {action_count} actions of "
                "transitions"
            )
        rows = np.arange(state_count * action_count).repeat(outcome_count)
        return np.asarray(matrix[rows, next_state.ravel()]).reshape(next_state.shape), 3
    valid_shapes = (state_count,), (state_count, action_count), (action_count, state_count)
    array = _parse_array("rewards", table, *valid_shapes)
    if len(array) != state_count:
        array = array.T
    reward = np.broadcast_to(array.reshape(state_count, -1, 1), next_state.shape)
    return reward.astype(float), array.ndim


def _parse_terminal(terminal: object, state_count: int) -> np.ndarray:
    """Return one boolean for each state."""
    if np.asarray(terminal).dtype == bool:
        return _parse_array("terminal", terminal, (state_count,)) > 0
    indices = parse_ints("a terminal state", terminal, 0, state_count - 1)
    return np.isin(np.arange(state_count), indices)


def _parse_start(start: object, is_terminal: np.ndarray) -> np.ndarray:
    """Return the initial state distribution."""
    state_count = len(is_terminal)
    if np.asarray(start).ndim == 0:
        start = np.arange(state_count) == parse_int("start", start, 0, state_count - 1)
    array = _parse_array("start", start, (state_count,)).astype(float)
    distribution = _normalize_probabilities("start", array)
    if invalid_states := np.flatnonzero(is_terminal & (distribution > 0)).tolist():
        raise JaxqlError(
            f"an episode cannot start in a terminal state, but start includes {invalid_states[0]}"
        )
    return distribution


def _parse_mask(table: object, is_terminal: np.ndarray, action_count: int) -> np.ndarray:
    """Return the `[states, actions]` legal actions. In a terminal state, all are legal."""
    shape = len(is_terminal), action_count
    mask = np.ones(shape, bool) if table is None else _parse_array("mask", table, shape) != 0
    mask[is_terminal] = True
    if invalid_states := np.flatnonzero(~mask.any(axis=1)).tolist():
        raise JaxqlError(f"state {invalid_states[0]} has no legal action, and is not terminal")
    return mask


def parse_tables(
    transitions: object,
    rewards: object,
    *,
    terminal: object,
    start: object,
    mask: object,
    layout: str | None,
    terminal_rewards: str | None,
) -> Model:
    """Validate the arguments of `FiniteMDP`, and convert them to a `Model`."""
    if layout:
        layout = parse_choice("layout", layout, (STATE_FIRST, ACTION_FIRST))
    matrix, layout = _parse_pair_matrix("transitions", transitions, layout)
    pair_count, state_count = matrix.shape
    is_terminal = _parse_terminal(terminal, state_count)
    start_distribution = _parse_start(start, is_terminal)
    is_legal = _parse_mask(mask, is_terminal, pair_count // state_count)
    probability, next_state = _extract_outcomes(matrix, is_terminal[:, None] | ~is_legal)

    reward, reward_rank = _parse_rewards(rewards, next_state, layout)
    reward[~is_legal] = 0
    if not np.isfinite(reward).all():
        raise JaxqlError("rewards contains a number that is not finite")
    is_ambiguous = reward_rank == 2 and reward[is_terminal].any() and np.ptp(reward[is_legal]) > 0
    if terminal_rewards is None and is_ambiguous:
        raise JaxqlError(
            'rewards is not zero in a terminal state; give terminal_rewards="pay" if the agent '
            'receives it there, or "ignore" if nothing follows the step into that state'
        )
    terminal_rewards = terminal_rewards or ("pay" if reward_rank == 1 else "ignore")
    if parse_choice("terminal_rewards", terminal_rewards, ("pay", "ignore")) == "ignore":
        reward[is_terminal] = 0

    # A terminal state with a reward ends the episode one step later, so that the agent receives it.
    terminates_on_entry = is_terminal & ~reward[..., 0].any(axis=1)
    return Model(
        probability=probability,
        next_state=next_state,
        reward=reward,
        terminated=terminates_on_entry[next_state] | is_terminal[:, None, None],
        start=start_distribution,
        mask=is_legal,
    )
