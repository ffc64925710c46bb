"""Exact solutions of finite MDPs, in float64 with NumPy and SciPy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxql.envs import registry
from jaxql.envs.model import Model
from jaxql.errors import JaxqlError
from jaxql.parsing import parse_float

if TYPE_CHECKING:  # SciPy is slow to import
    from scipy.sparse import csr_array

MAX_SWEEPS = 100_000
MAX_POLICY_ITERATIONS = 1000
# Both tolerances are relative.
TIE_TOLERANCE = 1e-9
CONVERGENCE_TOLERANCE = 1e-13


class _MarkovChain(NamedTuple):
    """The Markov reward process that a policy induces."""

    transitions: csr_array  # [states, states], without the transitions that terminate
    reward: np.ndarray  # [states]: the expected reward
    is_recurrent: np.ndarray  # [states]: in a closed class, from which no episode terminates


def _make_backup(model: Model, gamma: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return the Bellman backup from state values to Q-values. Illegal actions get -inf."""
    reward = np.where(model.mask, (model.probability * model.reward).sum(axis=-1), -np.inf)
    weight = np.where(model.terminated, 0.0, gamma * model.probability)
    return lambda value: reward + (weight * value[model.next_state]).sum(axis=-1)


def _compute_state_values(model: Model, q: np.ndarray) -> np.ndarray:
    return np.where(model.mask.any(axis=1), q.max(axis=1), 0)


def _compute_magnitudes(model: Model, value: np.ndarray) -> np.ndarray:
    """Return the sum of the absolute terms of each Q-value, which scales its rounding error."""
    next_magnitude = np.where(model.terminated, 0.0, abs(value)[model.next_state])
    return (model.probability * (abs(model.reward) + next_magnitude)).sum(axis=-1)


def _build_chain(model: Model, policy: np.ndarray) -> _MarkovChain:
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    state_count = len(policy)
    pairs = np.arange(state_count), policy
    probability = model.probability[pairs]
    has_action = model.mask.any(axis=1, keepdims=True)
    is_final = model.terminated[pairs] | ~has_action
    state, outcome = np.nonzero((probability > 0) & ~is_final)
    next_state = model.next_state[pairs][state, outcome]
    transitions = sparse.csr_array(
        (probability[state, outcome], (state, next_state)), shape=(state_count, state_count)
    )
    _, component = connected_components(transitions, connection="strong")
    exits_component = ((probability > 0) & is_final).any(axis=1)
    exits_component[state[component[state] != component[next_state]]] = True
    return _MarkovChain(
        transitions=transitions,
        reward=np.where(has_action, probability * model.reward[pairs], 0.0).sum(axis=1),
        is_recurrent=~np.isin(component, component[exits_component]),
    )


def _solve_policy_value(model: Model, policy: np.ndarray, gamma: float) -> np.ndarray:
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    transitions, reward, is_recurrent = _build_chain(model, policy)
    if gamma == 1:
        if reward[is_recurrent].any():
            raise JaxqlError("with gamma 1, some returns have no limit; lower gamma")
        transitions = sparse.diags_array(np.where(is_recurrent, 0.0, 1.0)) @ transitions
    matrix = sparse.eye_array(len(policy)) - gamma * transitions
    return np.atleast_1d(spsolve(matrix.tocsc(), reward))


def _run_policy_iteration(model: Model, max_iterations: int) -> np.ndarray:
    """Return the undiscounted Q-values of the policy that is optimal for a gamma just below 1."""
    gamma, states = 1 - 1e-8, np.arange(len(model.start))
    backup, policy = _make_backup(model, gamma), model.mask.argmax(axis=1)
    for _ in range(max_iterations):
        value = _solve_policy_value(model, policy, gamma)
        q = backup(value)
        tolerance = CONVERGENCE_TOLERANCE * _compute_magnitudes(model, value).max(axis=1)
        can_improve = q.max(axis=1) > q[states, policy] + tolerance
        if not can_improve.any():
            break
        policy = np.where(can_improve, q.argmax(axis=1), policy)
    return _make_backup(model, 1.0)(_solve_policy_value(model, policy, 1.0))


def solve_model(model: Model, gamma: float, max_sweeps: int = MAX_SWEEPS) -> np.ndarray:
    """Return the optimal Q-table, with shape `[states, actions]`. Illegal actions are -inf."""
    is_possible = (model.probability > 0) & model.mask[..., None]
    rewards = model.reward[is_possible]
    has_mixed_signs = rewards.min(initial=0) < 0 < rewards.max(initial=0)
    has_costless_step = (model.reward[is_possible & ~model.terminated] >= 0).any()
    if gamma == 1 and has_mixed_signs and has_costless_step:
        # Value iteration would overestimate: its finite-horizon policy can wait in a costless loop,
        # then collect a reward whose later penalty falls beyond the horizon.
        return _run_policy_iteration(model, min(max_sweeps, MAX_POLICY_ITERATIONS))
    backup, value = _make_backup(model, gamma), np.zeros(len(model.start))
    min_scale = 0.01 * abs(rewards).max() if has_mixed_signs else 0  # as a value can cancel to 0
    for _ in range(max_sweeps):
        q = backup(value)
        previous_value, value = value, _compute_state_values(model, q)
        tolerance = CONVERGENCE_TOLERANCE * np.maximum(abs(value), min_scale)
        if (abs(value - previous_value) <= tolerance).all():
            return q
    raise JaxqlError(
        f"value iteration did not converge in {max_sweeps:,} sweeps with gamma {gamma:g}; "
        "lower gamma"
    )


def value_iteration(env: object, gamma: float = 0.99) -> np.ndarray:
    """Return the optimal Q-table of a finite environment, with shape `[states, actions]`.

    Illegal actions are -inf. Time limits are ignored, as they are in the agents' targets.

    Args:
        env: an environment with transition tables, or its name.
        gamma: the discount factor, from 0 to 1.
    """
    gamma = parse_float("gamma", gamma, 0, 1)
    factory, overrides = registry.find_env(env)
    if (model := factory.make_model(overrides)) is None:
        raise JaxqlError(
            f"value iteration needs a table of transitions, and {factory.name} has none"
        )
    return solve_model(model, gamma)


def find_reachable_states(model: Model, action_mask: np.ndarray) -> np.ndarray:
    """Return `[states]` booleans: where an agent can act if it keeps to `action_mask`.

    `action_mask` has shape `[states, actions]`.
    """
    continues = action_mask[..., None] & (model.probability > 0) & ~model.terminated
    is_reachable = model.start > 0
    frontier = np.flatnonzero(is_reachable)
    while frontier.size:
        successors = np.unique(model.next_state[frontier][continues[frontier]])
        frontier = successors[~is_reachable[successors]]
        is_reachable[frontier] = True
    return is_reachable


def are_policies_optimal(
    model: Model, optimal_q: np.ndarray, gamma: float, policies: np.ndarray
) -> np.ndarray:
    """Return whether each policy has the optimal value in every state that it can reach.

    Such a policy is greedy in `optimal_q`. With gamma 1, the optimal value must also be zero in its
    recurrent states, since a greedy policy can otherwise loop forever without collecting it.

    Args:
        model: the MDP.
        optimal_q: from `solve_model`, with shape `[states, actions]`.
        gamma: the discount factor of `optimal_q`.
        policies: the action in each state, with shape `[policies, states]`.
    """
    value = _compute_state_values(model, optimal_q)
    tolerance = TIE_TOLERANCE * _compute_magnitudes(model, value)
    is_greedy = optimal_q >= value[:, None] - tolerance
    has_zero_value = abs(value) <= tolerance.max(axis=1)

    def is_optimal(policy: np.ndarray) -> bool:
        is_selected = policy[:, None] == np.arange(optimal_q.shape[1])
        is_reachable = find_reachable_states(model, is_selected) & model.mask.any(axis=1)
        if not is_greedy[is_selected][is_reachable].all():
            return False
        if gamma < 1:
            return True
        return bool(has_zero_value[is_reachable & _build_chain(model, policy).is_recurrent].all())

    unique_policies, inverse = np.unique(policies, axis=0, return_inverse=True)
    return np.array([is_optimal(policy) for policy in unique_policies])[inverse]
