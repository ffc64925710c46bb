"""The adapter for gymnax environments. It traces their code once, and then runs the jaxprs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxql.envs.adapters.byte_images import narrow_images_to_uint8
from jaxql.envs.adapters.time_limit import find_time_limit
from jaxql.envs.adapters.tracing import EnvTracer, wrap_env_errors
from jaxql.envs.spaces import ActionSpec, Masked, ObservationSpec
from jaxql.envs.task import Dynamics, StepOutput, Task
from jaxql.errors import JaxqlError
from jaxql.xla.context import create_context, use_context
from jaxql.xla.digest import compute_digest
from jaxql.xla.jaxpr import TracedFunction, is_prng_key
from jaxql.xla.rewriting import rewrite_for_cpu
from jaxql.xla.trees import StaticTree, partition_tree

DEFAULT_KEY_IMPL = "threefry2x32"
# Fastest first. JAX's default compiles to a loop on a CPU, but some samplers accept no other. None
# stands for raw uint32 keys, which older code indexes.
KEY_IMPLS = ("philox4x32", DEFAULT_KEY_IMPL, None)


def _convert_key(key: Array, key_impl: str | None) -> Array:
    if is_prng_key(key) and str(jax.random.key_impl(key)) == key_impl:
        return key
    bits = jax.random.bits(key, (2,), jnp.uint32)
    return bits if key_impl is None else jax.random.wrap_key_data(bits, impl=key_impl)


class GymnaxDynamics(Dynamics):
    """The `Dynamics` of one gymnax environment, for any values of its float parameters."""

    def __init__(
        self,
        env: Any,
        static_params: StaticTree,
        floats: tuple,
        *,
        name: str,
        key_impl: str | None,
        has_explicit_limit: bool,
    ) -> None:
        self._env, self.static_params, self._key_impl = env, static_params, key_impl
        params = static_params.combine_tree(floats)
        with wrap_env_errors(name, "action_space"):
            self.action_spec = ActionSpec.from_space(env.action_space(params), name)

        tracer = EnvTracer(env, name, self.action_spec, static_params.combine_tree)
        key = jax.eval_shape(lambda: _convert_key(jax.random.key(0), key_impl))
        self._reset, self._step = tracer.trace_functions(key, floats)
        self.auto_resets = tracer.auto_resets

        observation = self._step.output_shapes.observation
        self.includes_mask = isinstance(observation, Masked)
        if self.includes_mask:
            observation = observation.observation
        with wrap_env_errors(name, "observation_space"):
            space = self.get_observation_space(floats)
        spec = ObservationSpec.from_example(observation, space)
        self.observation_spec = narrow_images_to_uint8(spec, self._reset, self._step)

        self._action_mask = None
        if hasattr(env, "action_mask") and not self.includes_mask:
            with wrap_env_errors(name, "action_mask"):
                example = self.observation_spec.example
                self._action_mask = TracedFunction(self._call_action_mask, example, floats)

        limit = find_time_limit(
            env, params, self._step, name=name, has_explicit_limit=has_explicit_limit
        )
        self.time_limit, self.has_default_time_limit = limit.max_steps, limit.is_default
        self.counts_steps = limit.needs_counter  # the state is then `(env_state, step_count)`
        self._has_finite_horizon = limit.is_terminal
        self._is_truncated = None
        if limit.uses_is_truncated:
            with wrap_env_errors(name, "is_truncated"):
                state = self._step.output_shapes.state
                self._is_truncated = TracedFunction(self._call_is_truncated, state, floats)

        functions = [
            *filter(None, (self._reset, self._step, self._action_mask, self._is_truncated))
        ]
        self.is_verifiable = not any(function.opaque_primitives for function in functions)
        self.digest = compute_digest(
            [function.digest for function in functions],
            self.observation_spec.to_plain_data(),
            self.action_spec.to_plain_data(),
            (self.time_limit, self.counts_steps, self._has_finite_horizon),
        )

    def reset(self, key: Array, params: tuple) -> tuple[object, object]:
        observation, state = rewrite_for_cpu(self._reset)(_convert_key(key, self._key_impl), params)
        state = self._cast_state(state)
        if self.counts_steps:
            state = state, jnp.int32(0)
        return observation, state

    def step(
        self, key: Array, state: Any, action: Array, params: tuple, auto_reset: bool
    ) -> StepOutput:
        if self.counts_steps:
            state, step_count = state
        key = _convert_key(key, self._key_impl)
        output = rewrite_for_cpu(self._step)(key, state, action, params)
        state, truncated = self._cast_state(output.state), output.truncated
        if self.counts_steps:
            state, truncated = (state, step_count + 1), step_count + 1 >= self.time_limit
        elif self._is_truncated:
            truncated = self._is_truncated(state, params)
        terminated, truncated = output.terminated, jnp.asarray(truncated, bool).reshape(())
        if self._has_finite_horizon:
            terminated = terminated | truncated
        return output._replace(state=state, terminated=jnp.asarray(terminated), truncated=truncated)

    def get_mask(self, observation: object, params: tuple) -> Array | None:
        if self._action_mask is None:
            return None
        observation = self.observation_spec.cast_to_spec(observation)
        return rewrite_for_cpu(self._action_mask)(observation, params)

    def get_observation_space(self, params: tuple) -> object:
        try:
            return self._env.observation_space(self.static_params.combine_tree(params))
        except NotImplementedError:
            return None

    def _cast_state(self, state: object) -> object:
        def cast_leaf(leaf: Array, template: jax.ShapeDtypeStruct) -> Array:
            return leaf if is_prng_key(leaf) else jnp.asarray(leaf, template.dtype)

        return jax.tree.map(cast_leaf, state, self._step.output_shapes.state)

    def _call_action_mask(self, observation: object, floats: tuple) -> Array:
        mask = self._env.action_mask(observation, self.static_params.combine_tree(floats))
        return self.action_spec.expand_mask(jnp.asarray(mask))

    def _call_is_truncated(self, state: object, floats: tuple) -> Array:
        return self._env.is_truncated(state, self.static_params.combine_tree(floats))


@dataclasses.dataclass
class GymnaxAdapter:
    """Makes the tasks of one environment. Tasks that differ only in floats share one trace."""

    env: object
    name: str
    _cache: dict[tuple[StaticTree, bool], GymnaxDynamics] = dataclasses.field(default_factory=dict)

    def make_task(self, params: object, has_explicit_limit: bool) -> Task:
        """Trace the environment with the fastest keys that it accepts.

        Float parameters are traced, or else static if the environment branches on them in Python.

        Raises:
            JaxqlError: the environment cannot be traced, or violates gymnax's interface.
        """
        for method in ("reset", "step", "action_space", "observation_space"):
            if not callable(getattr(self.env, method, None)):
                raise JaxqlError(f"{self.name} is not a gymnax environment: it has no {method}")
        partitions = [partition_tree(params, trace_floats) for trace_floats in (True, False)]
        for static_params, floats in partitions:
            if dynamics := self._cache.get((static_params, has_explicit_limit)):
                return Task.from_dynamics(dynamics, floats, self.name)
        errors = {}
        for static_params, floats in partitions:
            for key_impl in KEY_IMPLS:
                try:
                    with use_context(create_context("cpu")):
                        dynamics = GymnaxDynamics(
                            self.env,
                            static_params,
                            floats,
                            name=self.name,
                            key_impl=key_impl,
                            has_explicit_limit=has_explicit_limit,
                        )
                except JaxqlError as error:
                    errors[key_impl] = error
                else:
                    self._cache[static_params, has_explicit_limit] = dynamics
                    return Task.from_dynamics(dynamics, floats, self.name)
        raise errors[DEFAULT_KEY_IMPL]  # the one that the user can reproduce with jax.jit
