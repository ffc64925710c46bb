"""Determines how the episodes of a gymnax environment are truncated."""

from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from jaxql.envs.base import Environment, EnvParams, gymnax, overrides_any
from jaxql.envs.task import StepOutput
from jaxql.errors import JaxqlError
from jaxql.xla.jaxpr import TracedFunction

TIME_LIMIT_FIELD = "max_steps_in_episode"
_FINITE_HORIZON_CLASSES = (
    gymnax.environments.BernoulliBandit,
    gymnax.environments.DiscountingChain,
    gymnax.environments.GaussianBandit,
    gymnax.environments.MetaMaze,
)


class TimeLimit(NamedTuple):
    max_steps: int | None
    is_default: bool  # jaxql chose `max_steps`, as the environment has no limit
    is_terminal: bool  # the task has a finite horizon, so targets do not bootstrap at the limit
    needs_counter: bool  # the environment's state does not count steps, so the adapter must
    uses_is_truncated: bool  # the adapter must call the environment's `is_truncated`


def _get_output_atoms(step: TracedFunction) -> StepOutput:
    """Return the output of `step`, with the jaxpr's variables and literals as its leaves."""
    return jax.tree.unflatten(jax.tree.structure(step.output_shapes), step.jaxpr.jaxpr.outvars)


def _can_terminate(step: TracedFunction) -> bool:
    terminated: object = _get_output_atoms(step).terminated
    return not isinstance(terminated, Literal) or bool(terminated.val)


def _updates_time(step: TracedFunction) -> bool:
    """Whether the state has a field `time` that `step` computes."""
    time = getattr(_get_output_atoms(step).state, "time", None)
    return not (time is None or isinstance(time, Literal) or time in step.jaxpr.jaxpr.invars)


def _has_inherited_limit(params: object) -> bool:
    """Whether `params` has the limit of 1 that gymnax's base class declares."""
    subclasses = [cls for cls in type(params).__mro__ if cls is not EnvParams]
    is_redeclared = any(TIME_LIMIT_FIELD in vars(cls) for cls in subclasses)
    return isinstance(params, EnvParams) and params.max_steps_in_episode == 1 and not is_redeclared


def find_time_limit(
    env: Any, params: object, step: TracedFunction, *, name: str, has_explicit_limit: bool
) -> TimeLimit:
    """Return the time limit of `env`.

    Args:
        env: a gymnax environment, or a wrapper of one.
        params: its params.
        step: from `EnvTracer.trace_functions`.
        name: the environment's name in error messages.
        has_explicit_limit: whether the user set `max_steps_in_episode` as an environment parameter.
    """
    unwrapped = env
    while hasattr(unwrapped, "_env"):
        unwrapped = unwrapped._env
    auto_resets = overrides_any(env, Environment, "step", "reset")
    has_custom_truncation = overrides_any(unwrapped, Environment, "is_truncated", "step")

    if isinstance(params, dict):
        max_steps = params.get(TIME_LIMIT_FIELD)
    else:
        max_steps = getattr(params, TIME_LIMIT_FIELD, None)
    if _has_inherited_limit(params) and not has_explicit_limit:
        # The inherited 1 is ignored, unless a wrapper applies it or nothing else ends an episode.
        if has_custom_truncation or (not auto_resets and _can_terminate(step)):
            max_steps = None
        elif not (
            # A bandit's `default_params = EnvParams(max_steps_in_episode=1)` is deliberate.
            type(params) is EnvParams and overrides_any(unwrapped, Environment, "default_params")
        ):
            raise JaxqlError(
                f"{name} inherits gymnax's {TIME_LIMIT_FIELD} of 1; declare that field, with the "
                "intended limit, in its params class"
            )
    max_steps = int(max_steps) if max_steps is not None and 0 < max_steps < 2**31 else None

    needs_counter = max_steps is not None and not (
        has_custom_truncation or auto_resets or _updates_time(step)
    )
    has_state_limit = bool(max_steps) and not needs_counter
    is_terminal = getattr(env, "finite_horizon", isinstance(unwrapped, _FINITE_HORIZON_CLASSES))
    return TimeLimit(
        max_steps=max_steps,
        is_default=not getattr(unwrapped, "has_limit", True) and params == unwrapped.default_params,
        is_terminal=bool(is_terminal),
        needs_counter=needs_counter,
        uses_is_truncated=not auto_resets and (has_custom_truncation or has_state_limit),
    )
