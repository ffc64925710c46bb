"""Tabular Q-learning, SARSA and their variants (Sutton and Barto, chapters 6 to 8 and 12)."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxql.agents import rollout, schedules, validation
from jaxql.agents.base import Clock, Tally
from jaxql.components.exploration import (
    compute_action_probabilities,
    is_greedy,
    sample_epsilon_greedy,
)
from jaxql.components.tables import DynaModel, ModelTransition, NStepBuffer
from jaxql.components.targets import mask_q_values, select_action_values
from jaxql.envs.task import Task, Transition
from jaxql.fields import setting
from jaxql.xla.ops import set_cell

RULES = ("q_learning", "sarsa", "expected_sarsa", "double_q")
NO_ACTION = -1

type StateIndex = Array | int | tuple[Array | int, ...]


@jax.jit
def q_update(
    q: Array,
    state: StateIndex,
    action: Array | int,
    reward: Array | float,
    next_state: StateIndex | None,
    terminated: Array | bool,
    alpha: Array | float,
    gamma: Array | float,
    next_mask: Array | None = None,
    next_value: Array | float | None = None,
) -> tuple[Array, Array]:
    """Apply one temporal-difference update to a Q-table.

    Args:
        q: the table, with shape `[num_states, num_actions]`, or a stack of such tables.
        state: the row to update. In a stack, it is a pair of a table and a row.
        action: the column to update.
        reward: the reward of the step.
        next_state: the row to bootstrap from, in the same form as `state`.
        terminated: whether the episode terminated, so that the target is `reward` alone.
        alpha: the learning rate.
        gamma: the discount factor.
        next_mask: True for the legal actions in `next_state`, with shape `[num_actions]`.
        next_value: the value to bootstrap from, in place of Q-learning's maximum over `next_state`.

    Returns:
        q: the updated table.
        target: the TD target.
    """
    q = q.astype(jnp.result_type(q, 1.0))  # an integer table would round the update away
    cell = (*jax.tree.leaves(state), action)
    if next_value is None:
        next_value = mask_q_values(q[next_state], next_mask).max()
    target = reward + jnp.where(terminated, 0.0, gamma * next_value)
    return set_cell(q, cell, q[cell] + alpha * (target - q[cell])), target


class TabularCarry(NamedTuple):
    """What `Tabular.learn` passes from step to step. A field that is not in use is None."""

    q: Any  # [table_count, num_states, num_actions]; only Double Q-learning has two tables
    next_action: Array | None  # already selected for the last target, or `NO_ACTION`
    n_step_buffer: NStepBuffer | None
    traces: Array | None  # the eligibility of each cell of `q`
    model: DynaModel | None


class TabularState(NamedTuple):
    params: Array  # the Q-tables
    carry: TabularCarry  # with None for `q`, which is `params` between rounds
    actor: rollout.Actor


class UpdateRecord(NamedTuple):
    """The terms of one step's update, for metrics and for `jaxql.trace_updates`."""

    transition: Transition
    explored: Array | bool  # whether the action was a random one
    table: Array  # the index of the updated table
    next_q: Array  # the masked Q-values of the next state, [num_actions]
    target: Array  # the one-step TD target
    old_q: Array  # the Q-value before the update
    new_q: Array  # the Q-value after the update


class Bootstrap(NamedTuple):
    """An update rule's estimate of the next state's value."""

    value: Array
    table: Array  # the index of the table to update
    next_q: Array  # the masked Q-values of the next state, [num_actions]
    next_action: Array | None  # the next step's action, if the rule depends on it
    is_cut: Array  # whether multi-step returns end here


class Tabular(schedules.EpsilonGreedyAgent):
    """A table of Q-values, updated after every environment step."""

    is_tabular = True

    rule: str = setting("q_learning", "temporal-difference update rule", choices=RULES)
    learning_rate: float = setting(0.5, schedules.LEARNING_RATE_HELP, positive=True, high=1)
    epsilon: float = setting(0.1, schedules.EPSILON_HELP, low=0, high=1)
    epsilon_decay: float = setting(0.0, schedules.EPSILON_DECAY_HELP, low=0)
    initial_value: float = setting(0.0, "initial Q-value of every state and action")
    rollout_steps: int = setting(
        100, "environment steps per round; schedules advance once per round", high=100_000
    )
    n_step: int = setting(1, "number of rewards in an n-step return", high=64)
    trace_decay: float | None = setting(
        None, "decay rate lambda of eligibility traces", low=0, high=1, none="none"
    )
    planning_steps: int = setting(
        0, "Dyna-Q planning updates per environment step", low=0, high=1000
    )

    @property
    def steps_per_round(self) -> int:
        return self.rollout_steps

    def init(self, task: Task, key: Array) -> TabularState:
        table_count = 2 if self.rule == "double_q" else 1
        shape = table_count, task.num_states, task.num_actions
        q = jnp.full(shape, self.initial_value, jnp.float32)
        model = None
        if self.planning_steps:
            has_mask = jax.eval_shape(task.get_mask, task.example) is not None
            model = DynaModel.init(q.shape[1], task.num_actions, has_mask)
        carry = self._start_episode(q, model)
        return TabularState(q, carry._replace(q=None), rollout.start(task, key))

    def q_values(self, task: Task, params: Array, observations: chex.ArrayTree) -> Array:
        return params[:, task.get_index(observations)].mean(axis=0)

    def step(
        self, task: Task, state: TabularState, key: Array, clock: Clock
    ) -> tuple[TabularState, Tally]:
        state, tally, _ = self.play_round(task, state, key, clock, record=False)
        return state, tally

    def play_round(
        self, task: Task, state: TabularState, key: Array, clock: Clock, record: bool
    ) -> tuple[TabularState, Tally, UpdateRecord | None]:
        """Run one round. If `record` is set, also return every step's `UpdateRecord`, stacked."""
        epsilon, learning_rate = self.get_epsilon(clock), self.get_learning_rate(clock)

        def step_fn(
            actor: rollout.Actor,
            loop_carry: tuple[TabularCarry, dict[str, Array]],
            randomness: rollout.StepRandomness,
            is_active: Array | bool,
        ) -> tuple[rollout.Actor, tuple[TabularCarry, dict[str, Array]], UpdateRecord | None]:
            carry, metric_sums = loop_carry
            action_uniform, rule_uniform = randomness.uniform[0], randomness.uniform[1:]
            with jax.named_scope("acting"):
                action, explored = self._select_action(
                    task, carry, actor.observation, epsilon, action_uniform
                )
            actor, transition = rollout.act(task, actor, action, randomness)
            with jax.named_scope("learning"):
                alpha = jnp.where(is_active, learning_rate, 0)
                carry, update = self.learn(task, carry, transition, alpha, epsilon, rule_uniform)
            metric_sums = _accumulate_metrics(metric_sums, update, is_active)
            output = update._replace(explored=explored) if record else None
            return actor, (carry, metric_sums), output

        carry = state.carry._replace(q=state.params)
        if clock.episodic:
            carry = self._start_episode(carry.q, carry.model)
        metric_sums = dict.fromkeys(("loss", "td_error", "q"), jnp.zeros(()))
        actor, (carry, metric_sums), records, tally = rollout.play(
            step_fn,
            task,
            state.actor,
            (carry, metric_sums),
            key,
            clock,
            step_count=self.rollout_steps,
            uniform_count=1 + self._rule_uniform_count,
        )
        tally = tally._replace(
            updates=tally.steps * (1 + self.planning_steps),
            metrics={name: total / tally.steps for name, total in metric_sums.items()},
        )
        return TabularState(carry.q, carry._replace(q=None), actor), tally, records

    def learn(
        self,
        task: Task,
        carry: TabularCarry,
        transition: Transition,
        alpha: Array,
        epsilon: Array,
        uniform: Array,
    ) -> tuple[TabularCarry, UpdateRecord]:
        """Update the Q-table from one transition.

        Args:
            task: the task, which maps observations to rows and action masks.
            carry: the Q-tables, and the state of multi-step returns and planning.
            transition: one environment step, with no batch axis.
            alpha: the learning rate. It is 0 at steps that only pad an episode.
            epsilon: the exploration rate, on which the on-policy rules depend.
            uniform: a vector of random numbers in [0, 1) for the rule, and then for planning.
        """
        q, next_action, n_step_buffer, traces, model = carry
        state, action = task.get_index(transition.observation), transition.action
        step = ModelTransition(
            state=state,
            action=action,
            reward=transition.reward,
            next_state=task.get_index(transition.next_observation),
            terminated=transition.terminated,
            next_mask=task.get_mask(transition.next_observation),
        )
        bootstrap = self._compute_bootstrap(q, step, transition.done, epsilon, uniform)
        cell = bootstrap.table, state, action
        update_q = functools.partial(
            q_update, next_state=None, terminated=step.terminated, next_value=bootstrap.value
        )
        new_q, target = update_q(
            q, (bootstrap.table, state), action, step.reward, alpha=alpha, gamma=self.gamma
        )

        if n_step_buffer is not None:  # instead, update the steps whose n-step return is complete
            n_step_buffer = n_step_buffer.append_step(state, action, step.reward, self.gamma)
            is_ready, n_step_buffer = n_step_buffer.pop_ready(bootstrap.is_cut)

            def update_entry(q: Array, inputs: tuple[NStepBuffer, Array]) -> tuple[Array, Array]:
                entry, alpha = inputs
                row = bootstrap.table, entry.state
                return update_q(
                    q, row, entry.action, entry.reward, alpha=alpha, gamma=entry.discount
                )

            new_q, _ = lax.scan(update_entry, q, (n_step_buffer, jnp.where(is_ready, alpha, 0)))

        if traces is not None and self.trace_decay is not None:  # instead, update eligible cells
            traces = set_cell(traces, cell, 1.0)  # replacing traces
            new_q = q + alpha * (target - q[cell]) * traces
            traces = jnp.where(bootstrap.is_cut, 0, self.gamma * self.trace_decay * traces)

        record = UpdateRecord(
            transition=transition,
            explored=False,
            table=bootstrap.table,
            next_q=bootstrap.next_q,
            target=target,
            old_q=q[cell],
            new_q=new_q[cell],
        )
        if model is not None:  # Dyna-Q
            model = model.record_transition(step, is_active=alpha > 0)
            new_q = self._apply_planning_updates(new_q, model, alpha, uniform)
        if bootstrap.next_action is not None:
            next_action = jnp.where(transition.done, NO_ACTION, bootstrap.next_action)
        return TabularCarry(new_q, next_action, n_step_buffer, traces, model), record

    def _compute_bootstrap(
        self, q: Array, step: ModelTransition, done: Array, epsilon: Array, uniform: Array
    ) -> Bootstrap:
        """Estimate the value of `step.next_state`. The four rules differ only in this."""
        chex.assert_rank([q, step.next_state, uniform], [3, 0, 1])
        next_state, next_mask = step.next_state, step.next_mask
        next_q = mask_q_values(q[0, next_state], next_mask)
        table, next_action, is_cut = jnp.int32(0), None, done

        if self.rule == "q_learning":
            value = next_q.max()
            if self._needs_next_action:  # Watkins: cut the return before a non-greedy action
                next_action, _ = sample_epsilon_greedy(uniform[0], next_q, epsilon, next_mask)
                is_cut |= ~is_greedy(next_q, next_action)
        elif self.rule == "sarsa":
            next_action, _ = sample_epsilon_greedy(uniform[0], next_q, epsilon, next_mask)
            value = select_action_values(next_q, next_action)
        elif self.rule == "expected_sarsa":
            value = (compute_action_probabilities(next_q, epsilon, next_mask) * next_q).sum()
        else:  # double_q: a random table selects the action, and the other one evaluates it
            table = (uniform[1] < 0.5).astype(jnp.int32)
            best_action, _ = sample_epsilon_greedy(uniform[0], q[table, next_state], 0.0, next_mask)
            value = q[1 - table, next_state, best_action]
        return Bootstrap(value, table, next_q, next_action, is_cut)

    def _apply_planning_updates(
        self, q: Array, model: DynaModel, alpha: Array, uniform: Array
    ) -> Array:
        """Apply `planning_steps` Q-learning updates, on transitions sampled from `model`."""

        def update(q: Array, uniform: Array) -> tuple[Array, Array]:
            step = model.sample_transition(uniform)
            return q_update(
                q,
                state=(0, step.state),
                action=step.action,
                reward=step.reward,
                next_state=(0, step.next_state),
                terminated=step.terminated,
                alpha=alpha,
                gamma=self.gamma,
                next_mask=step.next_mask,
            )

        q, _ = lax.scan(update, q, uniform[-self.planning_steps :])
        return q

    def _select_action(
        self,
        task: Task,
        carry: TabularCarry,
        observation: chex.ArrayTree,
        epsilon: Array,
        uniform: Array,
    ) -> tuple[Array, Array]:
        """Return an epsilon-greedy action, or the one that the last target already assumed."""
        q_values = self.q_values(task, carry.q, observation)
        action_mask = task.get_mask(observation)
        action, explored = sample_epsilon_greedy(uniform, q_values, epsilon, action_mask)
        if carry.next_action is not None:
            action = jnp.where(carry.next_action == NO_ACTION, action, carry.next_action)
        return action, explored

    def _start_episode(self, q: Array, model: DynaModel | None) -> TabularCarry:
        return TabularCarry(
            q=q,
            next_action=jnp.int32(NO_ACTION) if self._needs_next_action else None,
            n_step_buffer=NStepBuffer.init(self.n_step) if self.n_step > 1 else None,
            traces=None if self.trace_decay is None else jnp.zeros_like(q),
            model=model,
        )

    @property
    def _needs_next_action(self) -> bool:
        """Whether an update depends on the next action, which is then selected one step early."""
        is_multi_step = self.n_step > 1 or self.trace_decay is not None
        return self.rule == "sarsa" or (self.rule == "q_learning" and is_multi_step)

    @property
    def _rule_uniform_count(self) -> int:
        """The length of `uniform` in `learn`."""
        count = self.planning_steps
        if self._needs_next_action:
            count += 1
        if self.rule == "double_q":
            count += 2  # one breaks ties, and one selects the table
        return count

    def adapt_task(self, task: Task) -> Task:
        return task.replace(observation_spec=task.observation_spec.as_indices())

    def check_task(self, task: Task, is_episodic: bool) -> None:
        validation.check_tabular(self, task)

    def get_unused_fields(self, task: Task, steps: int | None) -> dict[str, str]:
        return validation.find_unused_schedule_fields(self, steps)


def _accumulate_metrics(
    sums: dict[str, Array], update: UpdateRecord, is_active: Array | bool
) -> dict[str, Array]:
    td_error = update.target - update.old_q
    metrics = {"loss": td_error**2, "td_error": abs(td_error), "q": update.old_q}
    return {name: sums[name] + jnp.where(is_active, value, 0) for name, value in metrics.items()}
