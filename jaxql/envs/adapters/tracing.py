"""Traces the `reset` and `step` of a gymnax environment, and validates what they return."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxql.envs.base import Environment, overrides_any
from jaxql.envs.spaces import ActionSpec
from jaxql.envs.task import StepOutput
from jaxql.errors import JaxqlError, format_exception_line
from jaxql.xla.jaxpr import TracedFunction, is_prng_key

MAX_DTYPE_PROMOTIONS = 8
_RETURN_VALUES = {
    "reset_env": ("observation", "state"),
    "reset": ("observation", "state"),
    "step_env": ("observation", "state", "reward", "terminated", "info"),
    "step": ("observation", "state", "reward", "terminated", "truncated", "info"),
}


@contextlib.contextmanager
def wrap_env_errors(env_name: str, method: str) -> Iterator[None]:
    """Convert an exception from the user's `method` to a `JaxqlError`."""
    try:
        yield
    except JaxqlError:
        raise
    except Exception as error:
        raise JaxqlError(
            f"{env_name}.{method} failed under jax.jit: {format_exception_line(error)}"
        ) from error


def _get_layout(tree: object) -> tuple:
    """Return what must be equal in all states or observations: structure, shapes and key types."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype if is_prng_key(leaf) else None) for leaf in leaves]


def _promote_dtype(leaf: jax.ShapeDtypeStruct, other: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if is_prng_key(leaf):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, jnp.promote_types(leaf.dtype, other.dtype))


def _cast_flag(flag: Any) -> Any:
    """Convert `flag` to a boolean scalar. A constant False stays a literal in the jaxpr."""
    return flag if flag is False else jnp.asarray(flag, bool).reshape(())


class EnvTracer:
    """Traces `reset_env` and `step_env`, or `reset` and `step` if the environment overrides those.

    `make_params` builds the environment's params from their float values.
    """

    def __init__(
        self,
        env: object,
        name: str,
        action_spec: ActionSpec,
        make_params: Callable[[tuple], object],
    ) -> None:
        self._env, self._name = env, name
        self._action_spec, self._make_params = action_spec, make_params
        self.auto_resets = overrides_any(env, Environment, "step", "reset")
        self._reset_method = "reset" if self.auto_resets else "reset_env"
        self._step_method = "step" if self.auto_resets else "step_env"

    def trace_functions(self, key: object, floats: tuple) -> tuple[TracedFunction, TracedFunction]:
        """Return `reset(key, floats)` and `step(key, state, action, floats)`.

        `step` returns a `StepOutput`, whose `truncated` is False unless `auto_resets`. Its declared
        dtypes hold the values of both functions: a field that starts as 0 may later be a float.
        """
        with wrap_env_errors(self._name, self._reset_method):
            reset = TracedFunction(self._reset, key, floats)
        observation, state = reset.output_shapes
        for _ in range(MAX_DTYPE_PROMOTIONS):
            with wrap_env_errors(self._name, self._step_method):
                step = TracedFunction(self._step, key, state, np.int32(0), floats)
            self._check_layouts(step.output_shapes, observation, state)
            previous_state, state = (
                state,
                jax.tree.map(_promote_dtype, state, step.output_shapes.state),
            )
            if jax.tree.leaves(state) == jax.tree.leaves(previous_state):
                break
        observation = jax.tree.map(_promote_dtype, observation, step.output_shapes.observation)
        step.output_shapes = step.output_shapes._replace(observation=observation, state=state)
        return reset, step

    def _check_layouts(self, output: StepOutput, observation: object, state: object) -> None:
        method = f"{self._name}.{self._step_method}"
        if _get_layout(output.observation) != _get_layout(observation):
            expected, actual = jax.tree.map(lambda x: x.shape, (observation, output.observation))
            raise JaxqlError(
                f"{method} must return observations of shape {expected}, "
                f"as {self._reset_method} does, not {actual}"
            )
        if _get_layout(output.state) != _get_layout(state):
            raise JaxqlError(
                f"{method} must keep the fields and shapes of the state from {self._reset_method}"
            )

    def _call_method(self, method: str, *args: object) -> tuple:
        result = getattr(self._env, method)(*args)
        count = len(result) if isinstance(result, tuple | list) else 1
        if count != len(_RETURN_VALUES[method]):
            expected = ", ".join(_RETURN_VALUES[method])
            message = f"{self._name}.{method} returned {count} values, not ({expected})"
            if method == "step" and count == 5:
                message += "; gymnax before 1.1 merged terminated and truncated"
            raise JaxqlError(message)
        return tuple(result)

    def _reset(self, key: Array, floats: tuple) -> tuple:
        return self._call_method(self._reset_method, key, self._make_params(floats))

    def _step(self, key: Array, state: object, action: Array, floats: tuple) -> StepOutput:
        action, params = self._action_spec.decode(action), self._make_params(floats)
        result = self._call_method(self._step_method, key, state, action, params)
        values = dict(zip(_RETURN_VALUES[self._step_method], result, strict=True))
        for name in ("reward", "terminated", "truncated"):
            if name in values and jnp.size(values[name]) != 1:
                raise JaxqlError(
                    f"{self._name}.{self._step_method} must return a scalar {name}, "
                    f"not an array of shape {jnp.shape(values[name])}"
                )
        output = StepOutput(
            observation=values["observation"],
            state=values["state"],
            reward=jnp.asarray(values["reward"], jnp.float32).reshape(()),
            terminated=_cast_flag(values["terminated"]),
            truncated=_cast_flag(values.get("truncated", False)),
        )
        if not self.auto_resets:
            return output
        if "final_observation" not in (values["info"] or {}):
            raise JaxqlError(
                f"{self._name}.step must put the last observation in info['final_observation']"
            )
        observation = jax.tree.map(
            lambda final, current: jnp.where(output.terminated | output.truncated, final, current),
            values["info"]["final_observation"],
            output.observation,
        )
        return output._replace(observation=observation, reset_observation=output.observation)
