"""A pool of Gymnasium environments. Compiled code refers to each episode by an integer slot."""

import array
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxql.envs.spaces import ActionSpec
from jaxql.errors import EnvError, format_exception_line

NO_SLOT = -1  # the slot of an episode that has ended


class Episode(NamedTuple):
    """An unfinished episode, which its seed and action indices reproduce."""

    env: gymnasium.Env
    seed: int
    actions: array.array


class ResetBuffers[T](NamedTuple):
    """The outputs of `EnvPool.reset`. Each array has one row for each environment."""

    slots: T
    observation: list[T]  # the arrays of the observation, and then any mask


class StepBuffers[T](NamedTuple):
    """The outputs of `EnvPool.step`, in the layout of `ResetBuffers`."""

    slots: T
    rewards: T
    terminated: T
    truncated: T
    observation: list[T]  # before any reset
    reset_observation: list[T]  # after a reset, and otherwise equal to `observation`


def get_action_mask(env: gymnasium.Env, info: Mapping[str, object]) -> Any:
    """Return `info["action_mask"]`, or else `env.action_masks()`, or None if neither exists."""
    if "action_mask" in info:
        return info["action_mask"]
    return env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else None


def make_env_error(env_name: str, error: BaseException) -> EnvError:
    """Wrap an environment's exception, with its traceback below the frame that caught it."""
    inner_frames = error.__traceback__ and error.__traceback__.tb_next
    lines = traceback.format_exception(type(error), error, inner_frames)
    return EnvError(f"{env_name} raised {format_exception_line(error)}", "".join(lines))


class EnvPool:
    """Steps environments one at a time, and writes their results to preallocated arrays."""

    def __init__(
        self,
        make_env: Callable[[], gymnasium.Env],
        *,
        name: str,
        observation_paths: list[tuple],
        action_spec: ActionSpec,
        includes_mask: bool,
    ) -> None:
        """`observation_paths` has the keys that select each array of an observation."""
        self._make_env, self._name = make_env, name
        self._observation_paths = observation_paths
        self._action_spec, self._includes_mask = action_spec, includes_mask
        actions = action_spec.decode(np.arange(action_spec.count))
        self._env_actions = (
            list(actions.astype(np.int64)) if action_spec.shape else actions.tolist()
        )
        self.episodes: dict[int, Episode] = {}  # by slot
        self._idle_envs: list[gymnasium.Env] = []
        self._pending_error: EnvError | None = None

    def reset(self, buffers: ResetBuffers[np.ndarray], seeds: Sequence[int]) -> None:
        """Start an episode in a new slot for each seed."""
        for row, seed in enumerate(seeds):
            buffers.slots[row] = slot = max(self.episodes, default=-1) + 1
            env = self._acquire_env()
            observation, info = self._start_episode(env, slot, seed)
            self._write_observation(env, observation, info, buffers.observation, row)

    def step(
        self,
        buffers: StepBuffers[np.ndarray],
        slots: Sequence[int],
        actions: Sequence[int],
        seeds: Sequence[int],
        *,
        auto_reset: bool,
    ) -> None:
        """Step each slot. One that ends is reset with its seed if `auto_reset`, or released."""
        done_rows = []
        for row, (slot, action) in enumerate(zip(slots, actions, strict=True)):
            if slot == NO_SLOT:
                continue
            env, _, history = self.episodes[slot]
            history.append(action)
            observation, reward, terminated, truncated, info = env.step(self._env_actions[action])
            self._write_observation(env, observation, info, buffers.observation, row)
            buffers.slots[row], buffers.rewards[row] = slot, reward
            buffers.terminated[row], buffers.truncated[row] = terminated, truncated
            if terminated or truncated:
                done_rows.append(row)
        for target, source in zip(buffers.reset_observation, buffers.observation, strict=True):
            target[...] = source
        for row in done_rows:
            if auto_reset:
                env = self.episodes[slots[row]].env
                observation, info = self._start_episode(env, slots[row], seeds[row])
                self._write_observation(env, observation, info, buffers.reset_observation, row)
            else:
                buffers.slots[row] = NO_SLOT
                self._release_slot(slots[row])

    def capture_errors(self, method: Callable[..., None], *args: object) -> None:
        """Call `method(*args)`, unless an error is pending. `synchronize` raises its exception."""
        if self._pending_error is None:
            try:
                method(*args)
            except BaseException as error:
                self._pending_error = make_env_error(self._name, error)

    def synchronize(self, active_slots: Iterable[int] = ()) -> None:
        """Release every slot except `active_slots`, and raise any pending error."""
        for slot in self.episodes.keys() - set(active_slots):
            self._release_slot(slot)
        if error := self._pending_error:
            self._pending_error = None
            raise error

    def save_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the unfinished episodes, as `Dynamics.save_episodes` specifies."""
        rows = [(slot, x.seed, len(x.actions)) for slot, x in self.episodes.items()]
        histories = [episode.actions for episode in self.episodes.values()]
        actions = np.concatenate([np.zeros(0, np.int32), *histories])
        return np.array(rows, np.int64).reshape(-1, 3), actions

    def restore_episodes(self, episodes: np.ndarray, actions: np.ndarray) -> None:
        """Replace the current episodes by replaying the result of `save_episodes`."""
        self.synchronize()
        offset = 0
        for slot, seed, length in episodes.tolist():
            env = self._acquire_env()
            self._start_episode(env, slot, seed)
            for action in actions[offset : offset + length].tolist():
                self.episodes[slot].actions.append(action)
                env.step(self._env_actions[action])
            offset += length

    def close(self) -> None:
        self.synchronize()
        while self._idle_envs:
            self._idle_envs.pop().close()

    def _acquire_env(self) -> gymnasium.Env:
        return self._idle_envs.pop() if self._idle_envs else self._make_env()

    def _release_slot(self, slot: int) -> None:
        self._idle_envs.append(self.episodes.pop(slot).env)

    def _start_episode(self, env: gymnasium.Env, slot: int, seed: int) -> tuple[object, dict]:
        self.episodes[slot] = Episode(env, seed, array.array("i"))
        return env.reset(seed=seed)

    def _write_observation(
        self, env: gymnasium.Env, observation: Any, info: dict, buffers: list[np.ndarray], row: int
    ) -> None:
        for index, path in enumerate(self._observation_paths):
            value = observation
            for key in path:
                value = value[key]
            buffers[index][row] = value
        if self._includes_mask:
            mask = get_action_mask(env, info)
            if mask is None:
                buffers[-1][row] = True
            else:
                buffers[-1][row] = self._action_spec.expand_mask(np.asarray(mask))
