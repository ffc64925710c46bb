"""The adapter for Gymnasium environments. One host callback steps a whole batch of them."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from jaxql.envs.adapters.pool import (
    NO_SLOT,
    EnvPool,
    ResetBuffers,
    StepBuffers,
    get_action_mask,
    make_env_error,
)
from jaxql.envs.adapters.snapshot import Snapshot, take_snapshot
from jaxql.envs.spaces import ActionSpec, Masked, ObservationSpec, get_path_key
from jaxql.envs.task import Dynamics, StepOutput, Task, find_task_states
from jaxql.errors import JaxqlError
from jaxql.xla.digest import compute_digest

PROBE_STEPS = 200


class _Trial(NamedTuple):
    """The samples of one probe, and snapshots of an environment constructed after it."""

    samples: np.ndarray
    before_reset: Snapshot
    after_reset: Snapshot


def _make_example(space: gymnasium.Space, env_name: str) -> object:
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _make_example(subspace, env_name) for key, subspace in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_make_example(subspace, env_name) for subspace in space)
    if getattr(space, "shape", None) is None:
        raise JaxqlError(
            f"{env_name} has {type(space).__name__} observations; use arrays of fixed shape"
        )
    return np.empty(space.shape, space.dtype)


def _find_time_limit(env: gymnasium.Env) -> int | None:
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)


def _sample_seed(key: Array) -> Array:
    return jax.random.bits(key) >> 1


class GymnasiumDynamics(Dynamics):
    """The `Dynamics` of a Gymnasium environment. Its JAX state is the slot of an episode in `pool`.

    Every episode starts with `reset(seed=...)`, so that a checkpoint can replay it.
    """

    auto_resets = True
    is_on_host = True
    has_default_time_limit = False

    def __init__(
        self, make_env: Callable[[], gymnasium.Env], arguments: Mapping[str, object], name: str
    ) -> None:
        self._run_count = self._width = 1
        with contextlib.closing(make_env()) as env:
            self._read_interface(env, name)
        leaves = jax.tree.leaves_with_path(self.observation_spec.example)
        self.pool = EnvPool(
            make_env,
            name=name,
            observation_paths=[tuple(map(get_path_key, path)) for path, _ in leaves],
            action_spec=self.action_spec,
            includes_mask=self.includes_mask,
        )
        observation = [leaf for _, leaf in leaves]
        if self.includes_mask:
            observation.append(jax.ShapeDtypeStruct((self.action_spec.count,), bool))
        self._step_shapes = StepBuffers(
            slots=jax.ShapeDtypeStruct((), jnp.int32),
            rewards=jax.ShapeDtypeStruct((), jnp.float32),
            terminated=jax.ShapeDtypeStruct((), bool),
            truncated=jax.ShapeDtypeStruct((), bool),
            observation=observation,
            reset_observation=observation,
        )
        with contextlib.closing(self.pool):
            first, second = (self._run_trial(make_env, arguments) for _ in range(2))
        self.probe_samples = first.samples
        self.library_versions = tuple(sorted(first.after_reset.library_versions.items()))
        self.is_deterministic = np.array_equal(first.samples, second.samples, equal_nan=True)
        self.digest, self.is_verifiable = self._compute_digest(first, second)

    def reset(self, key: Array, params: tuple) -> tuple[object, Array]:
        shapes = ResetBuffers(self._step_shapes.slots, self._step_shapes.observation)
        output = self._call_pool(self.pool.reset, shapes, _sample_seed(key))
        return self._unflatten_observation(output.observation), output.slots

    def step(
        self, key: Array, state: Array, action: Array, params: tuple, auto_reset: bool
    ) -> StepOutput:
        step_pool = functools.partial(self.pool.step, auto_reset=auto_reset)
        output = self._call_pool(step_pool, self._step_shapes, state, action, _sample_seed(key))
        return StepOutput(
            observation=self._unflatten_observation(output.observation),
            state=output.slots,
            reward=output.rewards,
            terminated=output.terminated | (output.truncated & self._has_finite_horizon),
            truncated=output.truncated,
            reset_observation=self._unflatten_observation(output.reset_observation),
        )

    def get_mask(self, observation: object, params: tuple) -> None:
        return None

    def get_observation_space(self, params: tuple) -> gymnasium.Space:
        return self._observation_space

    def set_batch_shape(self, run_count: int, width: int) -> None:
        self._run_count, self._width = run_count, width

    def synchronize(self, state: object) -> None:
        slots = [slot for x in find_task_states(state) for slot in np.ravel(x.state).tolist()]
        self.pool.synchronize(slots)

    def save_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        return self.pool.save_episodes()

    def restore_episodes(self, episodes: np.ndarray, actions: np.ndarray) -> None:
        self.pool.capture_errors(self.pool.restore_episodes, episodes, actions)

    def _read_interface(self, env: gymnasium.Env, name: str) -> None:
        self._observation_space = getattr(env, "observation_space", None)
        if self._observation_space is None or not hasattr(env, "action_space"):
            raise JaxqlError(f"{name} must set observation_space and action_space")
        self.action_spec = ActionSpec.from_space(env.action_space, name)
        example = _make_example(self._observation_space, name)
        self.observation_spec = ObservationSpec.from_example(example, self._observation_space)
        self.time_limit = _find_time_limit(env)
        self._has_finite_horizon = bool(getattr(env.unwrapped, "finite_horizon", False))
        match env.reset(seed=0):
            case tuple((_, dict() as info)):
                self.includes_mask = get_action_mask(env, info) is not None
            case _:
                raise JaxqlError(f"{name}.reset must return (observation, info)")

    def _run_probe(self) -> np.ndarray:
        """Return the reward, termination and mean observation at each step of a random policy."""
        buffers: StepBuffers = jax.tree.map(
            lambda x: np.zeros((1, *x.shape), x.dtype), self._step_shapes
        )
        buffers = buffers._replace(rewards=np.zeros(1, np.float64))
        reset_buffers = ResetBuffers(buffers.slots, buffers.reset_observation)
        self.pool.capture_errors(self.pool.reset, reset_buffers, [0])
        step_pool = functools.partial(self.pool.step, auto_reset=True)
        rng, rows = np.random.default_rng(0), []
        for seed in range(1, PROBE_STEPS + 1):
            priorities = rng.random(self.action_spec.count)
            if self.includes_mask:
                priorities = np.where(buffers.reset_observation[-1][0], priorities, priorities - 1)
            action = int(priorities.argmax())
            self.pool.capture_errors(step_pool, buffers, buffers.slots.tolist(), [action], [seed])
            means = [array.mean() for array in buffers.observation]
            rows.append([buffers.rewards[0], buffers.terminated[0], *means])
        self.pool.synchronize()
        return np.array(rows)

    def _run_trial(
        self, make_env: Callable[[], gymnasium.Env], arguments: Mapping[str, object]
    ) -> _Trial:
        samples = self._run_probe()  # first, so that lazily initialized globals have their values
        with contextlib.closing(make_env()) as env:
            before_reset = take_snapshot(env, arguments)
            env.reset(seed=0)
            return _Trial(samples, before_reset, take_snapshot(env, arguments))

    def _compute_digest(self, first: _Trial, second: _Trial) -> tuple[str, bool]:
        """Return the digest and `is_verifiable`.

        A worker process must compute the same digest, so it omits whatever differs between the two
        trials, such as a counter or a timestamp. The environment is then unverifiable.
        """
        if self.is_deterministic:  # a reset erases what earlier episodes left in a copied object
            snapshot, other = first.after_reset, second.after_reset
        else:
            snapshot, other = first.before_reset, second.before_reset
        parts: list[object] = [
            self.observation_spec.to_plain_data(),
            self.action_spec.to_plain_data(),
            sorted(snapshot.definitions & other.definitions),
        ]
        # If one attribute is random, then others may be equal by coincidence.
        if snapshot.attributes == other.attributes:
            parts.append(sorted(snapshot.attributes))
            if self.is_deterministic:
                parts.append(first.samples)
        return compute_digest(*parts), snapshot.is_complete and snapshot == other

    def _call_pool(self, method: Callable[..., None], shapes: object, *inputs: Array) -> Any:
        """Call `method(buffers, *inputs)` on the host, with all batch axes merged into one.

        `shapes` describes the buffers of one environment. The outermost batch axis is the run.
        """
        leaf_shapes, structure = jax.tree.leaves(shapes), jax.tree.structure(shapes)

        def callback(context: object, outputs: object, *arguments: object) -> None:
            run_count, width = self._run_count, self._width
            views = [np.asarray(output).reshape(width, -1) for output in jax.tree.leaves(outputs)]
            for view in views:
                view.fill(0)
            pairs = zip(views, leaf_shapes, strict=True)
            buffers = jax.tree.unflatten(
                structure, [view[:run_count].reshape(-1, *leaf.shape) for view, leaf in pairs]
            )
            # A row that the pool skips, after its episode or after an error, reads as terminated.
            buffers.slots.fill(NO_SLOT)
            if isinstance(buffers, StepBuffers):
                buffers.terminated.fill(True)
            values = [
                np.asarray(argument).reshape(width, -1)[:run_count].ravel().tolist()
                for argument in arguments
            ]
            self.pool.capture_errors(method, buffers, *values)
            if run_count < width:  # pad the batch with copies of the last run
                for view in views:
                    view[run_count:] = view[run_count - 1]

        call = buffer_callback(callback, shapes, has_side_effect=True, vmap_method="broadcast_all")
        return call(*inputs)

    def _unflatten_observation(self, arrays: list[Array]) -> object:
        structure = self.observation_spec.structure
        if self.includes_mask:
            *leaves, mask = arrays
            return Masked(structure.unflatten(leaves), mask)
        return structure.unflatten(arrays)


def make_host_task(
    make_env: Callable[[], gymnasium.Env], arguments: Mapping[str, object], name: str
) -> Task:
    """Return the task of a Gymnasium environment.

    Args:
        make_env: returns a new environment at each call.
        arguments: the constructor's arguments, which are part of the digest.
        name: the environment's name in error messages.
    """
    try:
        dynamics = GymnasiumDynamics(make_env, arguments, name)
    except JaxqlError:
        raise
    except Exception as error:
        raise make_env_error(name, error) from error
    return Task.from_dynamics(dynamics, (), name)
