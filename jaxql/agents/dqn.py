"""DQN (Mnih et al., 2015), with the extensions of Rainbow (Hessel et al., 2018) as options."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxql.agents import validation
from jaxql.agents.base import Clock, Tally
from jaxql.agents.collection import CollectorState, Trajectory, flatten_time
from jaxql.agents.deep import METRIC_NAMES, DeepAgent, LossOutput
from jaxql.agents.parameters import RETURN_STATISTICS, Params, get_weights
from jaxql.components import heads, replay, targets
from jaxql.components.networks import QNetwork
from jaxql.envs.task import Task
from jaxql.errors import JaxqlError
from jaxql.fields import setting
from jaxql.xla.ops import apply_if

HEADS = ("scalar", "categorical", "quantile", "implicit")
MIN_FITTED_BUFFER_SIZE = 2**16  # all smaller budgets share one size, and so one compiled program

# The forward passes of one update. Each has its own network noise and quantile fractions.
TARGET_PASS, SELECTION_PASS, ONLINE_PASS = 1, 2, 3

# (params, observations, pass index) -> what `DQN.outputs` returns
type Predict[P] = Callable[[P, chex.ArrayTree, int], tuple[Array, heads.Head]]
type ActionMasks = tuple[Array | None, Array | None]  # of the observation and the next observation
type TargetFunction = Callable[[Array, Array, Array], Array]


class DQNState(NamedTuple):
    params: Params
    target_params: Params  # only the weights; both networks use the statistics in `params`
    opt_state: optax.OptState
    buffer: replay.ReplayBuffer
    collector: CollectorState


class DQN(DeepAgent):
    """Each round adds a rollout to the replay buffer, and trains on batches sampled from it."""

    warm_start_fields = (*DeepAgent.warm_start_fields, "head")

    n_step: int = setting(5, "number of rewards in an n-step return", high=64)
    buffer_size: int = setting(51_200, "capacity of the replay buffer, in transitions", high=10**9)
    batch_size: int = setting(128, "transitions sampled for each gradient step", high=10**6)
    updates_per_round: int = setting(16, "gradient steps after each rollout", high=10**6)
    learning_starts: int = setting(0, "transitions collected before the first gradient step", low=0)
    target_period: int = setting(1, "rounds between updates of the target network")
    tau: float = setting(
        1.0, "Polyak averaging rate of the target network; 1 copies", positive=True, high=1
    )
    double: bool = setting(False, "Double DQN: the online network selects the target's action")
    prioritized: bool = setting(False, "prioritized experience replay, by TD error")
    priority_alpha: float = setting(
        0.6, "exponent of the absolute TD error in a replay priority", low=0, high=1
    )
    priority_beta: float = setting(
        0.4, "initial exponent of the importance sampling weights, annealed to 1", low=0, high=1
    )
    head: str = setting(
        "scalar", "value head, for the expected return or as in C51, QR-DQN or IQN", choices=HEADS
    )
    atoms: int = setting(
        32, "number of atoms or quantiles of a distributional head", low=2, high=1000
    )
    noisy: bool = setting(False, "NoisyNet exploration, in addition to epsilon-greedy")
    munchausen: bool = setting(
        False, "Munchausen DQN: soft targets, with the scaled log-policy added to the reward"
    )
    munchausen_alpha: float = setting(
        0.9, "coefficient of the Munchausen log-policy term", low=0, high=1
    )
    munchausen_tau: float = setting(
        0.03, "softmax temperature of Munchausen DQN, in scaled reward units", positive=True
    )
    target: TargetFunction | None = setting(
        None, "a function of (reward, discount, next_q) that replaces the TD target", code=True
    )

    def init(self, task: Task, key: Array) -> DQNState:
        params, opt_state, collector = self.init_learner(task, key)
        buffer = replay.init(self.buffer_size, task.example, self.prioritized)
        return DQNState(params, get_weights(params), opt_state, buffer, collector)

    def step(self, task: Task, state: DQNState, key: Array, clock: Clock) -> tuple[DQNState, Tally]:
        collect_key, learn_key = jax.random.split(key)
        params, collector, trajectory, tally = self.collect(
            task, state.params, state.collector, collect_key, clock
        )
        with jax.named_scope("replay"):
            buffer = replay.add(state.buffer, self.make_n_step_batch(trajectory), tally.steps)
        state = state._replace(params=params, collector=collector, buffer=buffer)
        with jax.named_scope("learning"):
            state, update_count, metrics = self.learn(task, state, learn_key, clock)
            state = self.update_target_network(state, clock)
        return state, tally._replace(updates=update_count, metrics=metrics)

    def make_n_step_batch(self, trajectory: Trajectory) -> replay.Batch:
        """Convert `trajectory` to n-step transitions, with shape `[time * num_envs, ...]`."""
        transitions = trajectory.transitions
        returns = targets.compute_n_step_returns(
            transitions.reward, transitions.discount(self.gamma), trajectory.is_cut, self.n_step
        )
        last_step = returns.last_time, jnp.arange(returns.last_time.shape[1])
        batch = replay.Batch(
            observation=transitions.observation,
            action=transitions.action,
            reward=returns.reward,
            discount=returns.discount,
            next_observation=jax.tree.map(lambda x: x[last_step], transitions.next_observation),
        )
        return flatten_time(batch)

    def learn(
        self, task: Task, state: DQNState, key: Array, clock: Clock
    ) -> tuple[DQNState, Array | int, dict[str, Array]]:
        """Take a round's gradient steps. Return the state, their number and their mean metrics."""
        beta = clock.anneal(self.priority_beta, 1.0)

        def update(
            index: Array, carry: tuple[DQNState, dict[str, Array]]
        ) -> tuple[DQNState, dict[str, Array]]:
            state, means = carry
            update_key = jax.random.fold_in(key, index)
            state, metrics = self._train_on_sample(task, state, update_key, clock, beta)
            return state, {
                name: means[name] + value / self.updates_per_round
                for name, value in metrics.items()
            }

        update_count = self._count_updates(state, clock)
        zeros = dict.fromkeys(METRIC_NAMES, jnp.zeros(()))
        state, mean_metrics = lax.fori_loop(0, update_count, update, (state, zeros))
        return state, update_count, mean_metrics

    def _count_updates(self, state: DQNState, clock: Clock) -> Array | int:
        """Return `updates_per_round`, or 0 until `learning_starts` transitions are collected."""
        if self.learning_starts <= (0 if clock.episodic else self.steps_per_round):
            return self.updates_per_round
        if clock.episodic:
            transition_count = state.buffer.size
        else:  # unlike the buffer's size, the clock is not batched, so `vmap` can skip the loop
            first_round = 0 if clock.first is None else clock.first
            transition_count = (clock.round + 1 - first_round) * self.steps_per_round
        return jnp.where(transition_count >= self.learning_starts, self.updates_per_round, 0)

    def _train_on_sample(
        self, task: Task, state: DQNState, key: Array, clock: Clock, beta: Array
    ) -> tuple[DQNState, dict[str, Array]]:
        """Sample a batch from the replay buffer, and take one gradient step on it."""
        with jax.named_scope("replay"):
            batch, indices, weights = replay.sample(state.buffer, key, self.batch_size, beta)
        batch = batch._replace(reward=batch.reward * self.get_adaptive_scale(state.params))
        masks = task.get_mask(batch.observation), task.get_mask(batch.next_observation)
        target_params = state.params | state.target_params

        def predict(
            params: Params, observations: chex.ArrayTree, pass_index: int
        ) -> tuple[Array, heads.Head]:
            return self.outputs(task, params, observations, jax.random.fold_in(key, pass_index))

        def compute_loss(params: Params) -> LossOutput:
            return self.loss_fn(predict, params, target_params, batch, masks, weights)

        params, opt_state, metrics, td_errors = self.apply_gradients(
            compute_loss, state.params, state.opt_state, clock
        )
        with jax.named_scope("replay"):
            buffer = replay.update_priorities(state.buffer, indices, td_errors, self.priority_alpha)
        return state._replace(params=params, opt_state=opt_state, buffer=buffer), metrics

    def loss_fn[P](
        self,
        predict: Predict[P],
        params: P,
        target_params: P,
        batch: replay.Batch,
        masks: ActionMasks,
        weights: Array | float,
    ) -> LossOutput:
        """Compute the loss between the online network's outputs and the TD target.

        Args:
            predict: `predict(params, observations, pass_index)` returns the outputs, with shape
                `[batch, num_actions, head.size]`, and their head.
            params: the parameters of the online network.
            target_params: the parameters of the target network.
            batch: transitions with shape `[batch, ...]`, and rewards in the network's units.
            masks: the legal actions of the observations and of the next observations, each
                `[batch, num_actions]` or None.
            weights: importance sampling weights, `[batch]` or a scalar.

        Returns:
            loss: the weighted mean over the batch.
            (q_values, td_errors): those of the actions taken, each `[batch]`.
        """
        chex.assert_rank([batch.action, batch.reward, batch.discount], 1)
        target = self.compute_target(predict, params, target_params, batch, masks)
        target = lax.stop_gradient(target)
        outputs, head = predict(params, batch.observation, ONLINE_PASS)
        chex.assert_rank(outputs, 3)
        action_outputs = targets.select_action_values(outputs.swapaxes(1, 2), batch.action[:, None])
        q_values = head.distribution(action_outputs).mean
        loss = (weights * head.loss(action_outputs, target)).mean()
        return loss, (q_values, target.mean - q_values)

    def compute_target[P](
        self,
        predict: Predict[P],
        params: P,
        target_params: P,
        batch: replay.Batch,
        masks: ActionMasks,
    ) -> heads.Distribution:
        """Return `reward + discount * next return`, `[batch, num_atoms]`. See `loss_fn`."""

        def predict_returns(
            params: P, observations: chex.ArrayTree, pass_index: int
        ) -> heads.Distribution:
            outputs, head = predict(params, observations, pass_index)
            return head.distribution(outputs)

        reward, discount = batch.reward, batch.discount
        action_mask, next_mask = masks
        next_returns = predict_returns(target_params, batch.next_observation, TARGET_PASS)
        if self.double:  # van Hasselt et al., 2016
            next_q = predict_returns(params, batch.next_observation, SELECTION_PASS).mean
        else:
            next_q = next_returns.mean
        next_q = targets.mask_q_values(next_q, next_mask)

        if self.head == "scalar" and not self.double and not self.munchausen:  # standard DQN
            target_fn = targets.compute_td_target if self.target is None else self.target
            return heads.make_point_mass(target_fn(reward, discount, next_q))

        if self.munchausen:  # Vieillard et al., 2020
            temperature = self.munchausen_tau
            next_policy, next_log_policy = targets.compute_softmax_policy(next_q, temperature)
            q_values = predict_returns(target_params, batch.observation, TARGET_PASS).mean
            q_values = targets.mask_q_values(q_values, action_mask)
            _, log_policy = targets.compute_softmax_policy(q_values, temperature)
            bonus = targets.select_action_values(log_policy, batch.action).clip(-1, 0)
            entropy = -(next_policy * next_log_policy).sum(axis=-1)
            reward = reward + (self.munchausen_alpha * bonus + discount * entropy)
        else:
            next_policy = jax.nn.one_hot(next_q.argmax(axis=-1), next_q.shape[-1])
        atoms, probabilities = next_returns.average_over_actions(next_policy)
        return heads.Distribution(reward[:, None] + discount[:, None] * atoms, probabilities)

    def update_target_network(self, state: DQNState, clock: Clock) -> DQNState:
        """Move the target network toward the online one by `tau`, every `target_period` rounds."""
        should_update = self.target_period == 1 or (clock.round + 1) % self.target_period == 0
        polyak_update = functools.partial(
            optax.incremental_update, get_weights(state.params), step_size=self.tau
        )
        target_params = apply_if(should_update, polyak_update, state.target_params)
        return state._replace(target_params=target_params)

    # The network and its head

    def make_network(self, task: Task) -> QNetwork:
        head_size = self.atoms if self.is_distributional else 1
        return super().make_network(task).clone(noisy=self.noisy, outputs_per_action=head_size)

    def make_fractions(self, key: Array | None = None) -> Array | None:
        return heads.make_quantile_fractions(self.atoms, key) if self.head == "implicit" else None

    def outputs(
        self,
        task: Task,
        params: Params,
        observations: chex.ArrayTree,
        key: Array | None = None,
        acting: bool = False,
    ) -> tuple[Array, heads.Head]:
        """Return the network's outputs, `[batch, num_actions, head.size]`, and their head.

        `key` samples the noise of a noisy network and, unless `acting`, IQN's quantile fractions.
        """
        fractions = self.make_fractions(None if acting else key)
        noise_key = key if self.noisy else None
        outputs, _ = self.predict(task, params, observations, None, fractions, noise_key)
        if self.head == "scalar":
            return outputs, heads.ScalarHead(self.loss)
        if self.head == "categorical":
            min_return, max_return = params[RETURN_STATISTICS].support_bounds
            return outputs, heads.CategoricalHead(self.atoms, min_return, max_return)
        if fractions is None:  # QR-DQN
            fractions = heads.make_quantile_fractions(self.atoms)
        return outputs, heads.QuantileHead(fractions)

    def observe(
        self,
        task: Task,
        params: Params,
        observations: chex.ArrayTree,
        memory: Array | None,
        key: Array | None = None,
    ) -> tuple[Array, Array | None]:
        outputs, head = self.outputs(task, params, observations, key, acting=True)
        return head.distribution(outputs).mean * self.get_output_scale(params), memory

    def distribution(
        self, task: Task, params: Params, observations: chex.ArrayTree
    ) -> heads.Distribution:
        """Return the distribution of returns, `[batch, num_actions, atoms]`, in reward units."""
        outputs, head = self.outputs(task, params, observations)
        atoms, probabilities = head.distribution(outputs)
        return heads.Distribution(atoms * self.get_output_scale(params), probabilities)

    @property
    def is_distributional(self) -> bool:
        return self.head != "scalar"

    @property
    def tracks_returns(self) -> bool:
        return super().tracks_returns or self.head == "categorical"  # which needs their range

    # Hooks for the runner

    def warm_start(self, state: DQNState, params: Params) -> DQNState:
        return state._replace(params=params, target_params=get_weights(params))

    def fit_budget(self, steps: int) -> Self:
        row_count = max(steps + self.steps_per_round, self.batch_size, MIN_FITTED_BUFFER_SIZE)
        capacity = 2 ** row_count.bit_length()  # similar budgets round up to the same size
        return self.replace(buffer_size=min(self.buffer_size, capacity))

    def check_task(self, task: Task, is_episodic: bool) -> None:
        validation.check_dqn(self, is_episodic)
        super().check_task(task, is_episodic)

    def check_budget(self, steps: int | None) -> None:
        validation.check_learning_starts(self, steps)

    def get_unused_fields(self, task: Task, steps: int | None) -> dict[str, str]:
        unused = super().get_unused_fields(task, steps)
        return unused | validation.find_unused_dqn_fields(self, steps)


def dqn_loss[P](
    params: P,
    target_params: P,
    predict: Callable[[P, Any], Array],
    batch: replay.Batch,
    *,
    next_mask: Array | None = None,
    weights: Array | float = 1.0,
    **settings: Any,
) -> tuple[Array, Array]:
    """Compute the loss of `DQN(**settings)` for any Q-function.

    Args:
        params: the parameters of the online network.
        target_params: the parameters of the target network. No gradient flows to them.
        predict: `predict(params, observations)` returns Q-values, `[batch, num_actions]`.
        batch: a `jaxql.Batch` of transitions, with shape `[batch, ...]`.
        next_mask: True for the legal actions of each next observation, `[batch, num_actions]`.
        weights: importance sampling weights, `[batch]` or a scalar.
        **settings: hyperparameters of `DQN`, such as `double` or `loss`. Floats may be traced.

    Returns:
        loss: the weighted mean over the batch.
        td_errors: the target minus the Q-value of each transition, `[batch]`.
    """
    agent = DQN(**settings)
    if agent.is_distributional:
        raise JaxqlError(f"dqn_loss takes scalar Q-values, so head cannot be {agent.head!r}")

    def predict_outputs(
        params: P, observations: chex.ArrayTree, pass_index: int
    ) -> tuple[Array, heads.Head]:
        return predict(params, observations)[..., None], heads.ScalarHead(agent.loss)

    loss, (_, td_errors) = agent.loss_fn(
        predict_outputs, params, target_params, batch, (None, next_mask), weights
    )
    return loss, td_errors
