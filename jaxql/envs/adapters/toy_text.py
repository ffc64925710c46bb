"""Converts the transition tables of Gymnasium's toy-text environments to a `FiniteMDP`."""

import gymnasium
import numpy as np

from jaxql.envs.builtin.finite import FiniteMDP
from jaxql.envs.model import Board, build_model
from jaxql.errors import JaxqlError, format_exception_line
from jaxql.parsing import parse_bool, parse_choice

_CLIFF_BOARD = Board(("............", "............", "............", "SCCCCCCCCCCG"))


def list_ids() -> list[str]:
    """Return the ids that `from_gymnasium` accepts. Blackjack has no transition table."""
    return [
        env_id
        for env_id, spec in gymnasium.registry.items()
        if ".toy_text." in str(spec.entry_point) and "Blackjack" not in env_id
    ]


def _make_board(env_id: str, env: gymnasium.Env) -> Board | None:
    if "Lake" in env_id and hasattr(env, "desc"):
        rows = tuple(b"".join(row).decode().replace("F", ".") for row in env.desc)
        return Board(rows, moves="<v>^")
    return _CLIFF_BOARD if "Cliff" in env_id else None


def from_gymnasium(name: str, *, action_mask: bool = False, **options: object) -> FiniteMDP:
    """Return a toy-text environment as a `FiniteMDP`, with its start distribution and time limit.

    Where Gymnasium sets no time limit, episodes are truncated at 1,000 steps.

    Args:
        name: the Gymnasium id, such as "Taxi-v4".
        action_mask: for Taxi, whether to mask the actions that do not change the state.
        **options: passed to `gymnasium.make`.
    """
    name = parse_choice("Gymnasium toy-text environment", name, list_ids())
    if options.get("fickle_passenger"):
        raise JaxqlError("fickle_passenger is not part of Taxi's transition table")
    try:
        wrapped_env = gymnasium.make(name, **options)
    except (TypeError, KeyError, ValueError, AssertionError) as error:
        raise JaxqlError(
            f"Gymnasium could not make {name}: {format_exception_line(error)}"
        ) from error
    env = wrapped_env.unwrapped
    states = range(env.observation_space.n)
    entries = [list(env.P[state].values()) for state in states]
    model = build_model(entries, np.asarray(env.initial_state_distrib, float))
    if parse_bool("action_mask", action_mask):
        if not hasattr(env, "action_mask"):
            raise JaxqlError(f"{name} has no action mask; omit action_mask")
        model = model._replace(mask=np.array([env.action_mask(state) for state in states], bool))
    return FiniteMDP.from_model(model, wrapped_env.spec.max_episode_steps, _make_board(name, env))
