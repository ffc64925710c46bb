"""A trained policy as a function, for Python loops, batches and JAX transformations."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxql.agents.base import Choice
from jaxql.envs.spaces import ArraySpec, Masked, get_path_key
from jaxql.errors import JaxqlError
from jaxql.experiment.run import Run
from jaxql.xla.context import create_context, use_context


def _is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _to_array(values: object) -> Array | np.ndarray:
    return jnp.asarray(values) if _is_traced(values) else np.asarray(values)


def _get_at_path(node: Any, path: tuple) -> object:
    for entry in path:
        key = get_path_key(entry)
        is_attribute = hasattr(entry, "name") and not isinstance(node, Mapping)
        node = getattr(node, str(key)) if is_attribute else node[key]
    return node


def _parse_array(spec: ArraySpec, values: object) -> Array | np.ndarray:
    """Validate one array of an observation, which may have leading batch axes."""
    array = _to_array(values)
    batch_shape = array.shape[: array.ndim - len(spec.shape)]
    if array.shape != (*batch_shape, *spec.shape) or array.dtype.kind not in "biuf":
        raise JaxqlError(f"an observation must be numbers of shape {spec.shape}, not {array.shape}")
    if spec.is_index and isinstance(array, np.ndarray):
        digits = array.reshape(*batch_shape, len(spec.sizes)) - spec.starts
        if ((digits < 0) | (digits >= spec.sizes) | (digits % 1 != 0)).any():
            last_state = spec.starts[0] + spec.sizes[0] - 1
            raise JaxqlError(
                f"an observation must be a state from {spec.starts[0]} to {last_state}"
            )
    return array.astype("int32" if spec.is_index else "float32")


class Policy:
    """The greedy policy of one run. Call it with an observation, or with a batch of them.

    One observation gives a Python int, and a batch gives an array. Under `jax.jit` or `jax.vmap`
    the action is a JAX array. `mask` marks the legal actions, if the observation does not
    determine them.

    A recurrent policy keeps its hidden state between calls, so call `reset` at the start of each
    episode. Under JAX transformations, pass the hidden state through `act` instead.
    """

    def __init__(self, run: Run, params: object) -> None:
        self.run, self.params, self._memory = run, params, None
        self._context = create_context()
        self._compiled_choose = jax.jit(self.choose_batch)
        self._compiled_distribution = jax.jit(self._predict_distribution)

    def with_params(self, run: Run, params: object) -> Policy:
        """Return the policy of another run of the same variant, which shares the compiled code."""
        policy = copy.copy(self)
        policy.run, policy._memory = run, None
        with jax.ensure_compile_time_eval():
            policy.params = jax.device_put(params)
        return policy

    def __call__(self, observation: object, mask: object = None) -> Any:
        action, memory = self.act(observation, self._memory, mask)
        if _is_traced(memory):
            raise JaxqlError(
                "under jax.jit, a recurrent policy needs policy.act(observation, memory)"
            )
        self._memory = memory
        return action

    def reset(self) -> None:
        self._memory = None

    def act(self, observation: object, memory: object = None, mask: object = None) -> tuple:
        """Return the action and the next hidden state. A `memory` of None starts an episode."""
        choice = self.choose_action(observation, memory, mask)
        action = self.run.task.action_spec.decode(choice.action)
        return action if _is_traced(action) or np.ndim(action) else int(action), choice.memory

    def choose_action(
        self, observation: object, memory: object = None, mask: object = None
    ) -> Choice:
        """Like `act`, but with the Q-values, and with the action as an index from 0."""
        return self._apply_batched(self._compiled_choose, observation, mask, memory)

    def q_values(self, observation: object, mask: object = None) -> Any:
        """Return `[..., num_actions]` Q-values, with -inf for illegal actions."""
        return self.choose_action(observation, mask=mask).q

    def distribution(self, observation: object) -> tuple[np.ndarray, np.ndarray]:
        """Return the atoms and probabilities of the return, each `[..., num_actions, atoms]`."""
        if not self.run.agent.is_distributional:
            raise JaxqlError(
                "only DQN with a categorical, quantile or implicit head learns a distribution"
            )
        return self._apply_batched(self._compiled_distribution, observation, None, None)

    def choose_batch(
        self, params: object, observations: object, mask: Array | None, memory: object
    ) -> Choice:
        """The pure JAX policy, for validated arguments with one leading batch axis."""
        agent, task = self.run.agent, self.run.task
        batch_size = jax.tree.leaves(observations)[0].shape[0]
        if memory is None:
            memory = agent.blank_memory(batch_size)
        if mask is None:
            mask = jnp.ones((batch_size, task.num_actions), bool)
        if task.includes_mask:
            observations = Masked(observations, mask)
        _, q, memory = agent.act(task, params, observations, memory)
        q = jnp.where(mask & (q != jnp.finfo(q.dtype).min), q, -jnp.inf)
        return Choice(q.argmax(axis=-1), q, memory)

    def _predict_distribution(
        self, params: object, observations: object, mask: None, memory: None
    ) -> tuple[Array, Array]:
        agent: Any = self.run.agent  # `is_distributional` guarantees the method
        if self.run.task.includes_mask:
            observations = Masked(observations, None)
        return agent.distribution(self.run.task, params, observations)

    def _apply_batched[T](
        self, function: Callable[..., T], observation: object, mask: object, memory: object
    ) -> T:
        """Validate the arguments, and call `function` with their batch axes flattened into one."""
        task, spec = self.run.task, self.run.task.observation_spec
        if isinstance(observation, Masked):
            observation, mask = observation
        paths = [path for path, _ in jax.tree.leaves_with_path(spec.example)]
        try:
            arrays = [
                _parse_array(array_spec, _get_at_path(observation, path))
                for array_spec, path in zip(spec.array_specs, paths, strict=True)
            ]
        except (LookupError, TypeError, AttributeError) as error:
            raise JaxqlError(f"an observation must have the structure {spec.example}") from error
        batch_shape = arrays[0].shape[: arrays[0].ndim - len(spec.array_specs[0].shape)]
        rows = [x.reshape(-1, *y.shape) for x, y in zip(arrays, spec.array_specs, strict=True)]
        if mask is not None and batch_shape:
            mask = _to_array(mask).reshape(-1, task.num_actions) != 0
        elif mask is not None:
            mask = task.action_spec.expand_mask(_to_array(mask))[None]
        memory = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(batch_shape) :]), memory)
        with use_context(self._context):
            outputs = function(self.params, spec.structure.unflatten(rows), mask, memory)
        if not _is_traced(outputs):
            outputs = jax.tree.map(np.asarray, outputs)
        return jax.tree.map(lambda x: x.reshape((*batch_shape, *x.shape[1:])), outputs)
