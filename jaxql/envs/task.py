"""`Task`, the interface that agents use, and `Dynamics`, the interface that adapters implement."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxql.envs.spaces import ActionSpec, Masked, ObservationSpec
from jaxql.errors import JaxqlError
from jaxql.xla.ops import insert_barrier

MAX_HORIZON = 1_000_000
DEFAULT_HORIZON = 10_000  # for an environment with no time limit, or one above `MAX_HORIZON`
# Entry k describes bit k of `TaskState.error_flags`.
CONTRACT_VIOLATIONS = (
    "an observation outside its discrete space; a Discrete(n) runs from 0 to n - 1",
    "a mask with no legal action; a state without one must terminate the episode",
    "an observation that is NaN or infinite; observations must be finite",
    "a reward that is NaN or infinite; rewards must be finite",
)


class Transition(NamedTuple):
    """One environment step. `next_observation` is the step's result, before any reset."""

    observation: Any
    action: Array
    reward: Array
    next_observation: Any
    terminated: Array
    truncated: Array

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated

    def discount(self, gamma: Array | float) -> Array:
        """Return `gamma`, or 0 after a termination. Targets bootstrap through a truncation."""
        return jnp.where(self.terminated, 0.0, gamma)


class TaskState(NamedTuple):
    """The state of one environment between two steps."""

    observation: Any
    state: Any  # as `Dynamics.reset` returns it
    error_flags: Any  # the `CONTRACT_VIOLATIONS` so far, as bits: compiled code cannot raise


def find_task_states(tree: object) -> list[TaskState]:
    """Return every `TaskState` in the pytree `tree`."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, TaskState))
    return [leaf for leaf in leaves if isinstance(leaf, TaskState)]


class StepOutput(NamedTuple):
    """The result of `Dynamics.step`. The reward and the two booleans are scalars."""

    observation: Any  # before any reset
    state: Any
    reward: Array
    terminated: Array
    truncated: Array
    reset_observation: Any = None  # with `auto_resets`: the observation that belongs to `state`


class Dynamics(abc.ABC):
    """The static part of a `Task`: one subclass for each environment API.

    The abstract methods handle one environment and are traced, so callers batch them with `vmap`.
    Their `params` are the environment's float parameters, which may be tracers.

    A host environment keeps its episodes outside the JAX state. It overrides four hooks, which do
    nothing by default. The runner calls `set_batch_shape` before a batch, `synchronize` after each
    compiled call, `save_episodes` for a checkpoint and `restore_episodes` to resume from one.

    Attributes:
        observation_spec: the arrays of an observation, without any mask.
        action_spec: the mapping from action indices to the environment's actions.
        time_limit: the maximum number of steps in an episode, or None.
        has_default_time_limit: whether jaxql chose `time_limit`, as the environment has none.
        includes_mask: whether observations are `Masked`.
        auto_resets: whether `step` starts the next episode itself.
        digest: a hash of the environment's code and data, other than `params`.
        is_verifiable: whether `digest` covers everything that the environment computes.
        is_on_host: whether the environment runs in Python, outside compiled code.
        is_deterministic: whether a seed and a sequence of actions reproduce an episode.
        probe_samples: for a host environment, statistics of a seeded random policy, with shape
            `[steps, statistics]`. They compare environments whose digests are not comparable.
        library_versions: the name and version of each package whose upgrade changes `digest`.
    """

    observation_spec: ObservationSpec
    action_spec: ActionSpec
    time_limit: int | None
    has_default_time_limit: bool
    includes_mask: bool
    auto_resets: bool
    digest: str
    is_verifiable: bool
    is_on_host = False
    is_deterministic = True
    probe_samples: np.ndarray | None = None
    library_versions: tuple[tuple[str, str], ...] = ()

    @abc.abstractmethod
    def reset(self, key: Array, params: tuple) -> tuple[Any, Any]:
        """Return the first observation of an episode, and the environment's state."""

    @abc.abstractmethod
    def step(
        self, key: Array, state: Any, action: Array, params: tuple, auto_reset: bool
    ) -> StepOutput:
        """Apply the action with index `action`.

        If `auto_reset` is False, the caller does not continue after the end of the episode.
        """

    @abc.abstractmethod
    def get_mask(self, observation: object, params: tuple) -> Array | None:
        """Return the `[num_actions]` legal actions if they depend only on `observation`."""

    @abc.abstractmethod
    def get_observation_space(self, params: tuple) -> object:
        """Return the declared observation space, or None."""

    def set_batch_shape(self, run_count: int, width: int) -> None:
        """Declare that the next calls batch `width` runs: `run_count` real ones, then padding."""
        return None

    def synchronize(self, state: object) -> None:
        """Release the episodes that no `TaskState` in the pytree `state` refers to.

        Raises:
            EnvError: the environment raised an exception during the last compiled call.
        """
        return None

    def save_episodes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the unfinished episodes, or None if the JAX state contains them.

        Returns:
            episodes: shape `[episodes, 3]`, with the slot, seed and length of each.
            actions: the action indices of all those episodes, concatenated.
        """
        return None

    def restore_episodes(self, episodes: np.ndarray, actions: np.ndarray) -> None:
        """Replay the result of `save_episodes`. The next `synchronize` raises any error."""
        return None


class Task(struct.PyTreeNode):
    """An environment with its parameters.

    It is a pytree whose leaves are the float parameters, so it is a valid argument of `jit` and
    `vmap`. `reset` and `step` are pure functions of one environment; batch them with `vmap`.
    """

    params: tuple
    dynamics: Dynamics = struct.field(pytree_node=False)
    name: str = struct.field(pytree_node=False)
    # An agent may replace this one, to read bounded integers as indices.
    observation_spec: ObservationSpec = struct.field(pytree_node=False)
    computes_mask: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def from_dynamics(cls, dynamics: Dynamics, params: tuple, name: str) -> Task:
        return cls(params, dynamics, name, dynamics.observation_spec)

    @property
    def action_spec(self) -> ActionSpec:
        return self.dynamics.action_spec

    @property
    def includes_mask(self) -> bool:
        return self.dynamics.includes_mask

    @property
    def num_actions(self) -> int:
        """The number of actions. Agents index them from 0."""
        return self.action_spec.count

    @property
    def num_states(self) -> int | None:
        """The number of distinct observations if they are discrete, and otherwise None."""
        return self.observation_spec.count

    @property
    def horizon(self) -> int:
        """The maximum length of a training episode when the budget is in episodes."""
        time_limit = self.dynamics.time_limit
        return time_limit if time_limit and time_limit <= MAX_HORIZON else DEFAULT_HORIZON

    @property
    def example(self) -> Any:
        """An observation as a pytree of `jax.ShapeDtypeStruct`, with any mask."""
        example = self.observation_spec.example
        if self.includes_mask:
            return Masked(example, jax.ShapeDtypeStruct((self.num_actions,), bool))
        return example

    def reset(self, key: Array) -> TaskState:
        """Start an episode. The result's `observation` is the first observation."""
        observation, state = self.dynamics.reset(key, self.params)
        return TaskState(self._cast_observation(observation), state, jnp.int32(0))

    def step(
        self, key: Array, state: TaskState, action: ArrayLike, reset_state: TaskState | None
    ) -> tuple[TaskState, Transition]:
        """Take one step.

        Args:
            key: a JAX PRNG key.
            state: from `reset` or the previous `step`.
            action: a scalar index, from 0 to `num_actions - 1`.
            reset_state: from `reset`: the state to continue from if the episode ends, or None not
                to continue. As an argument, it can be sampled in a batch outside the loop.
                Gymnasium environments and gymnax wrappers use their own reset instead.

        Returns:
            next_state: the argument of the next `step`.
            transition: `observation`, `action`, `reward`, `next_observation` (before any reset),
                `terminated`, `truncated` and `done`.
        """
        with jax.named_scope("environment"):
            action = jnp.asarray(action, jnp.int32)
            output = insert_barrier(
                self.dynamics.step(
                    key, state.state, action, self.params, auto_reset=reset_state is not None
                )
            )
            transition = Transition(
                observation=state.observation,
                action=action,
                reward=output.reward,
                next_observation=self._cast_observation(output.observation),
                terminated=output.terminated,
                truncated=output.truncated,
            )
            error_flags = state.error_flags | self._compute_error_flags(transition)
            observation, env_state = transition.next_observation, output.state
            if reset_state is not None and self.dynamics.auto_resets:
                observation = self._cast_observation(output.reset_observation)
            elif reset_state is not None:
                observation, env_state = jax.tree.map(
                    lambda initial, current: jnp.where(transition.done, initial, current),
                    (reset_state.observation, reset_state.state),
                    (observation, env_state),
                )
            return TaskState(observation, env_state, error_flags), transition

    def check_errors(self, state: object) -> None:
        """Raise if the environment has returned an invalid observation, mask or reward.

        Compiled code cannot raise, so `step` records such errors in the state. Call this on the
        result of training, outside `jit` and `vmap`.

        Args:
            state: any pytree that contains `TaskState`s, such as the state that `make_train`
                returns, with any batch axes.

        Raises:
            JaxqlError: an error flag is set in any element of the batch, or `state` is traced.
        """
        error_flags = 0
        for task_state in find_task_states(state):
            if isinstance(task_state.error_flags, jax.core.Tracer):
                raise JaxqlError(
                    "check_errors got a traced state; call it on the result of jit, vmap or scan"
                )
            error_flags |= int(np.bitwise_or.reduce(np.asarray(task_state.error_flags), axis=None))
        for bit, violation in enumerate(CONTRACT_VIOLATIONS):
            if error_flags & (1 << bit):
                raise JaxqlError(f"{self.name} returned {violation}")

    def strip_mask(self, observation: Any) -> Any:
        """Return the environment's observation without the `Masked` container."""
        return observation.observation if self.includes_mask else observation

    def get_index(self, observation: object) -> Array:
        """Return the Q-table row of a discrete observation, which may have batch axes."""
        return self.observation_spec.to_index(self.strip_mask(observation))

    def get_mask(self, observation: Any) -> Array | None:
        """Return the legal actions, with shape `[..., num_actions]`, or None if all are legal."""
        if self.includes_mask:
            return observation.mask
        if not self.computes_mask:
            return None
        spec, array = self.observation_spec.zip_arrays(observation)[0]
        if jnp.ndim(array) > len(spec.shape):
            return jax.vmap(self.get_mask)(observation)
        return self.dynamics.get_mask(observation, self.params)

    def get_bounds(self) -> list[tuple[Any, Any]]:
        """Return the declared `(low, high)` of each array of an observation."""
        return self.observation_spec.get_bounds(self.dynamics.get_observation_space(self.params))

    def get_features(self, observations: object) -> Any:
        """Return `observations` as float32 arrays, with indices one-hot encoded and no mask."""
        return self.observation_spec.to_features(self.strip_mask(observations))

    def _cast_observation(self, observation: Any) -> object:
        arrays = self.observation_spec.cast_to_spec(self.strip_mask(observation))
        if self.includes_mask:
            return Masked(arrays, self.action_spec.expand_mask(observation.mask))
        return arrays

    def _compute_error_flags(self, transition: Transition) -> Array:
        is_out_of_range = has_empty_mask = is_non_finite = jnp.array(False)
        # Targets multiply a terminal observation's value by 0, so only a NaN there matters.
        for observation, is_used in (
            (transition.observation, True),
            (transition.next_observation, ~transition.terminated),
        ):
            for spec, array in self.observation_spec.zip_arrays(self.strip_mask(observation)):
                if spec.is_index:
                    digits = spec.to_digits(array).astype(jnp.uint32)  # negative ones become large
                    is_out_of_range |= is_used & (digits >= np.array(spec.sizes, np.uint32)).any()
                elif spec.dtype == "float32":
                    is_non_finite |= ~jnp.isfinite(array).all()
            if (mask := self.get_mask(observation)) is not None:
                has_empty_mask |= is_used & ~mask.any()
        flags = is_out_of_range, has_empty_mask, is_non_finite, ~jnp.isfinite(transition.reward)
        return sum((jnp.int32(flag) << bit for bit, flag in enumerate(flags)), jnp.int32(0))
