"""Training and evaluation of one run, as pure functions of a PRNG key.

The runner compiles these same functions, and adds batching, checkpoints and progress reports.
"""

import dataclasses
import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxql.agents.base import Agent, Clock, Tally
from jaxql.components.exploration import sample_epsilon_greedy
from jaxql.components.summation import kahan_add
from jaxql.envs.task import DEFAULT_HORIZON, Task, TaskState
from jaxql.errors import JaxqlError
from jaxql.parsing import MAX_COUNT, MAX_EPISODES, parse_int
from jaxql.xla.context import use_context
from jaxql.xla.jaxpr import is_prng_key
from jaxql.xla.ops import any_across_batch, apply_if

# JAX's default, Threefry, compiles to a loop on a CPU and doubles the compile time.
PRNG_IMPL = "philox4x32"
# The metrics of every agent. One of an agent's own with such a name gets `AGENT_PREFIX`.
COMMON_METRICS = frozenset(
    {"env_steps", "episode_count", "update_count", "return_sum", "length_sum"}
    | {"mean_return", "min_reward", "max_reward"}
)
AGENT_PREFIX = "agent/"

type Metrics = dict[str, Array]


class KeyStream(enum.IntEnum):
    """Every key derives from a run's root key, one of these streams and a counter.

    So no random number depends on chunk lengths, restarts, evaluations or other runs in a batch.
    """

    INIT = 0
    TRAIN = 1
    FINAL_EVALUATION = 2
    REEVALUATION = 3
    RANDOM_POLICY = 4
    INTERIM_EVALUATION = 5  # plus the evaluation's number, from 1


def make_root_key(seed: int | Array) -> Array:
    """Return the root key of the run with this seed."""
    return jax.random.key(seed, impl=PRNG_IMPL)


def derive_key(root_key: Array, stream: int | Array, counter: int | Array | None = None) -> Array:
    """Return the key for one `KeyStream` and, if it is given, one `counter` in that stream."""
    key = jax.random.fold_in(root_key, int(stream) if isinstance(stream, KeyStream) else stream)
    return key if counter is None else jax.random.fold_in(key, counter)


def _convert_key(key: Array) -> Array:
    """Convert any JAX key to a root key, such that `jax.random.key(k)` becomes that of seed k."""
    if not is_prng_key(key):
        if jnp.ndim(key) == 0 or getattr(key, "dtype", None) != jnp.uint32:
            raise JaxqlError(f"key must be a JAX PRNG key, such as jax.random.key(0), not {key!r}")
        key = jax.random.wrap_key_data(key)
    if key.shape:
        raise JaxqlError(f"key has shape {key.shape}; use jax.vmap for a batch of keys")
    if str(jax.random.key_impl(key)) == PRNG_IMPL:
        return key
    is_threefry = str(jax.random.key_impl(key)) == "threefry2x32"
    high, low = jax.random.key_data(key) if is_threefry else jax.random.bits(key, (2,), jnp.uint32)
    return jax.random.wrap_key_data(jax.random.key_data(make_root_key(low)) ^ high, impl=PRNG_IMPL)


class TrainState(NamedTuple):
    """Everything that `train.step` needs to continue a run."""

    agent_state: Any  # as `agent.init` returns it
    key: Array  # the run's root key, which never changes
    round: Array  # the number of completed rounds

    @property
    def params(self) -> Any:
        """The parameters of the policy, for `evaluate_policy` or `agent.q_values`."""
        return self.agent_state.params


@dataclasses.dataclass(frozen=True, eq=False)
class TrainFunction:
    """What `make_train` returns. Call it with a key for a whole run, or use `init` and `step`."""

    agent: Agent
    task: Task
    round_count: int | Array  # the budget; `init` and `step` also accept a traced one
    is_episodic: bool  # whether a round is one episode
    round_offset: Array | None = None  # in a warm start: the rounds of the previous run

    def __call__(self, key: Array) -> tuple[TrainState, Metrics]:
        """Train one run. Each metric has shape `[round_count]`."""
        with use_context():
            state, length = self.init(key), int(self.round_count)
            return jax.lax.scan(lambda state, _: self.step(state), state, length=length)

    def init(self, key: Array, params: Any = None) -> TrainState:
        """Return the state before the first round, with `params` in place of new parameters."""
        with use_context():
            root_key = _convert_key(key)
            agent_state = self.agent.init(self.task, derive_key(root_key, KeyStream.INIT))
            if not hasattr(agent_state, "params"):
                agent_name = type(self.agent).__qualname__
                raise JaxqlError(f"the state from {agent_name}.init needs an attribute params")
            if params is not None:
                agent_state = self.agent.warm_start(agent_state, params)
            return TrainState(jax.tree.map(jnp.asarray, agent_state), root_key, jnp.int32(0))

    def step(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Run one round: a rollout and its updates. Each metric is a scalar."""
        with use_context():
            clock = self.make_clock(state)
            key = derive_key(state.key, KeyStream.TRAIN, clock.round)
            agent_state, tally = self.agent.step(self.task, state.agent_state, key, clock)
            agent_state = jax.tree.map(_cast_like, agent_state, state.agent_state)
            return TrainState(agent_state, state.key, state.round + 1), _make_metrics(Tally(*tally))

    def make_clock(self, state: TrainState) -> Clock:
        """Return the clock of the next round, from which the agent reads its schedules."""
        offset = 0 if self.round_offset is None else self.round_offset
        return Clock(
            round=offset + state.round,
            rounds=offset + jnp.int32(self.round_count),
            unit=1 if self.is_episodic else self.agent.steps_per_round,
            episodic=self.is_episodic,
            first=self.round_offset,
        )


def _cast_like(array: Array, template: Array) -> Array:
    return array if is_prng_key(array) else jnp.asarray(array, template.dtype)


def _make_metrics(tally: Tally) -> Metrics:
    min_reward, max_reward = tally.rewards or (jnp.nan, jnp.nan)
    metrics = {
        "env_steps": jnp.int32(tally.steps),
        "episode_count": jnp.int32(tally.episodes),
        "update_count": jnp.int32(tally.updates),
        "length_sum": jnp.int32(tally.steps if tally.lengths is None else tally.lengths),
        "return_sum": jnp.float32(tally.returns),
        "min_reward": jnp.float32(min_reward),
        "max_reward": jnp.float32(max_reward),
    }
    mean_return = metrics["return_sum"] / metrics["episode_count"]
    metrics["mean_return"] = jnp.where(metrics["episode_count"] > 0, mean_return, jnp.nan)
    for name, value in (tally.metrics or {}).items():
        if not isinstance(tally.updates, int):  # a mean over zero updates is undefined
            value = jnp.where(tally.updates > 0, value, jnp.nan)
        metrics[AGENT_PREFIX + name if name in COMMON_METRICS else name] = jnp.float32(value)
    return metrics


def parse_budget(steps: object, episodes: object) -> tuple[int | None, int | None]:
    """Validate a training budget, of which at most one part may be given."""
    if steps is not None and episodes is not None:
        raise JaxqlError(f"give steps ({steps}) or episodes ({episodes}), not both")
    return (
        None if steps is None else parse_int("steps", steps),
        None if episodes is None else parse_int("episodes", episodes, 1, MAX_EPISODES),
    )


def count_rounds(agent: Agent, steps: int | None, episodes: int | None) -> int:
    """Return the number of rounds in a budget. Steps are rounded up to whole rounds."""
    if episodes is not None:
        return episodes
    if steps is None:
        raise JaxqlError("give the training budget as steps= or episodes=")
    round_count = math.ceil(steps / agent.steps_per_round)
    if round_count * agent.steps_per_round >= 2**31:
        raise JaxqlError(f"steps ({steps:,}), rounded up to whole rounds, exceeds {MAX_COUNT:,}")
    return round_count


def prepare_run(agent: Agent, task: Task, steps: int | None) -> tuple[Agent, Task]:
    """Adapt `agent` and `task` to each other, and validate them. `steps` is None for episodes."""
    with use_context():
        task = agent.adapt_task(task)
        agent.check_task(task, is_episodic=steps is None)
    return agent if steps is None else agent.fit_budget(steps), task


def _check_arguments(agent: Agent, task: Task) -> None:
    if not isinstance(agent, Agent):
        raise JaxqlError(f"agent must be a jaxql.Agent, as make_agent returns, not {agent!r}")
    if not isinstance(task, Task):
        raise JaxqlError(f"task must be a Task, as make_task returns, not {task!r}")


def make_train(
    agent: Agent, task: Task, *, steps: int | None = None, episodes: int | None = None
) -> TrainFunction:
    """Return a pure function that trains one run, for use under `jit`, `vmap` and `scan`.

    Args:
        agent: from `make_agent` or a constructor. Its float hyperparameters may be traced.
        task: from `make_task`.
        steps: the budget in environment steps, rounded up to whole rounds.
        episodes: a budget in episodes instead. Each round is then one episode.

    Returns:
        train: `train(key)` returns the final `TrainState` and a dict of metrics, each of shape
            `[rounds]`. `train.init(key)` and `train.step(state)` run it one round at a time.
            `jax.random.key(k)` and `jax.random.PRNGKey(k)` both give seed k of `jaxql.train`.
    """
    _check_arguments(agent, task)
    steps, episodes = parse_budget(steps, episodes)
    round_count = count_rounds(agent, steps, episodes)
    agent, task = prepare_run(agent, task, steps)
    agent.check_budget(steps)
    return TrainFunction(agent, task, round_count, is_episodic=steps is None)


class Evaluation(NamedTuple):
    """Evaluation episodes, while they run and after they end. Arrays have shape `[episodes]`."""

    returns: Array
    is_cut: Array  # truncated by jaxql's default limit, and not by the environment
    diverged: Array  # a Q-value was NaN or infinite
    task_state: TaskState  # after the end, only its `error_flags`


class _EvaluationCarry(NamedTuple):
    time: Array
    memory: Any
    is_active: Array
    compensation: Array  # of the Kahan sum in `evaluation.returns`
    evaluation: Evaluation


def run_episodes(
    agent: Agent, task: Task, params: Any, key: Array, episodes: int, is_random: Array | bool
) -> Evaluation:
    """Run `episodes` episodes in parallel, with greedy actions or uniformly random legal ones."""

    def make_keys(time: Array | int) -> Array:
        return jax.random.split(jax.random.fold_in(key, time), episodes)

    def should_continue(carry: _EvaluationCarry) -> Array:
        is_within_limit = carry.time <= max(task.horizon, DEFAULT_HORIZON)
        return is_within_limit & any_across_batch(carry.is_active)

    def step(carry: _EvaluationCarry) -> _EvaluationCarry:
        returns, is_cut, diverged, task_state = carry.evaluation
        is_active, keys = carry.is_active, make_keys(carry.time)
        action, q, memory = agent.act(task, params, task_state.observation, carry.memory)

        def sample_random_action(greedy_action: Array) -> Array:
            uniform = (jax.random.key_data(keys)[:, 0] >> 8) / 2**24  # a key's bits are random
            mask = task.get_mask(task_state.observation)
            return sample_epsilon_greedy(uniform, jnp.zeros_like(q), 1.0, mask)[0]

        action = jnp.int32(action)
        if is_random is not False:
            action = apply_if(is_random, sample_random_action, action)
        next_state, transition = jax.vmap(task.step)(keys, task_state, action, None)
        error_flags = jnp.where(is_active, next_state.error_flags, task_state.error_flags)
        reward = jnp.where(is_active, transition.reward, 0)
        returns, compensation = kahan_add(returns, carry.compensation, reward)
        if task.dynamics.has_default_time_limit:
            is_cut |= is_active & transition.truncated & ~transition.terminated
        diverged |= is_active & ~jnp.isfinite(q).all(axis=-1)
        next_state = next_state._replace(error_flags=error_flags)
        return _EvaluationCarry(
            time=carry.time + 1,
            memory=memory,
            is_active=is_active & ~transition.done,
            compensation=compensation,
            evaluation=Evaluation(returns, is_cut, diverged, next_state),
        )

    zeros, all_false = jnp.zeros(episodes), jnp.zeros(episodes, bool)
    initial_carry = _EvaluationCarry(
        time=jnp.int32(1),
        memory=agent.blank_memory(episodes),
        is_active=~all_false,
        compensation=zeros,
        evaluation=Evaluation(zeros, all_false, all_false, jax.vmap(task.reset)(make_keys(0))),
    )
    carry = jax.lax.while_loop(should_continue, step, initial_carry)
    evaluation = carry.evaluation
    return evaluation._replace(
        is_cut=evaluation.is_cut | carry.is_active,
        task_state=TaskState((), (), evaluation.task_state.error_flags),
    )


def evaluate_policy(agent: Agent, task: Task, params: Any, key: Array, episodes: int = 32) -> Array:
    """Run the greedy policy, as a pure function for use under `jit`, `vmap` and `scan`.

    Args:
        agent: the agent that `params` belongs to.
        task: from `make_task`. Its parameters may differ from those of training.
        params: `state.params` of one run.
        key: a JAX PRNG key of any kind.
        episodes: the number of episodes. It is static.

    Returns:
        returns: the undiscounted return of each episode, with shape `[episodes]`. It is NaN for an
            episode in which the environment set an error flag; see `task.check_errors`.
    """
    _check_arguments(agent, task)
    episodes = parse_int("episodes", episodes, 1, MAX_EPISODES)
    with use_context():
        task, params = agent.adapt_task(task), jax.tree.map(jnp.asarray, params)
        evaluation = run_episodes(agent, task, params, _convert_key(key), episodes, is_random=False)
        return jnp.where(evaluation.task_state.error_flags == 0, evaluation.returns, jnp.nan)
