"""PQN (Gallici et al., 2024): online Q(lambda), with no replay buffer and no target network."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxql.agents import validation
from jaxql.agents.base import Agent, Clock, Tally
from jaxql.agents.collection import CollectorState, Trajectory, flatten_time
from jaxql.agents.deep import NUM_ENVS_HELP, DeepAgent, LossOutput
from jaxql.agents.parameters import Params
from jaxql.components import heads, targets
from jaxql.envs.task import Task
from jaxql.fields import setting
from jaxql.xla.ops import any_across_batch, apply_if, map_rows


class PQNState(NamedTuple):
    params: Params
    opt_state: optax.OptState
    collector: CollectorState


class Minibatch(NamedTuple):
    """Training examples: steps, `[batch, ...]`, or if recurrent rollouts, `[batch, time, ...]`."""

    observation: chex.ArrayTree
    action: Array
    target: Array  # the lambda return, in the network's units
    done: Array | None = None  # only if recurrent
    memory: Array | None = None  # the recurrent state at the start of each rollout, [batch, size]


class PQN(DeepAgent):
    """Each round collects a rollout, and fits its lambda returns in shuffled minibatches."""

    num_envs: int = setting(32, NUM_ENVS_HELP, high=100_000)
    td_lambda: float = setting(
        0.8, "lambda of the Q(lambda) return; 0 gives the one-step target", low=0, high=1
    )
    epochs: int = setting(2, "training epochs on each rollout", high=1000)
    minibatches: int = setting(8, "minibatches, and so gradient steps, per epoch", high=10**6)
    recurrent: bool = setting(False, "add a GRU after the dense layers, for partial observability")

    def init(self, task: Task, key: Array) -> PQNState:
        params, opt_state, collector = self.init_learner(task, key)
        return PQNState(params, opt_state, collector)

    def step(self, task: Task, state: PQNState, key: Array, clock: Clock) -> tuple[PQNState, Tally]:
        collect_key, shuffle_key = jax.random.split(key)
        params, collector, trajectory, tally = self.collect(
            task, state.params, state.collector, collect_key, clock
        )
        with jax.named_scope("learning"):
            transitions = trajectory.transitions
            lambda_returns = self.compute_targets(task, params, trajectory)
            dataset = Minibatch(transitions.observation, transitions.action, lambda_returns)
            if self.recurrent:  # one example is one environment's whole rollout
                dataset = _swap_leading_axes(dataset._replace(done=transitions.done))
                dataset = dataset._replace(memory=state.collector.memory)
            else:
                dataset = flatten_time(dataset)
            params, opt_state, metrics = self.learn(
                task, params, state.opt_state, dataset, shuffle_key, clock
            )
        tally = tally._replace(updates=self.epochs * self.minibatches, metrics=metrics)
        return PQNState(params, opt_state, collector), tally

    def compute_targets(self, task: Task, params: Params, trajectory: Trajectory) -> Array:
        """Return the lambda return of each step, `[time, num_envs]`, in the network's units."""
        transitions = trajectory.transitions
        return targets.compute_lambda_returns(
            next_value=self._compute_next_values(task, params, trajectory),
            reward=transitions.reward * self.get_adaptive_scale(params),
            discount=transitions.discount(self.gamma),
            is_cut=trajectory.is_cut,
            td_lambda=self.td_lambda,
        )

    def _compute_next_values(self, task: Task, params: Params, trajectory: Trajectory) -> Array:
        """Return the maximum Q-value of each next observation, `[time, num_envs]`.

        The policy computed most of them at the following step. Only those after a truncation or
        after the last step are missing, and need another forward pass.
        """

        def fill_time_step(inputs: tuple[chex.ArrayTree, Array | None, Array, Array]) -> Array:
            next_observation, memory, next_value, is_missing = inputs

            def fill_missing(next_value: Array) -> Array:
                outputs, _ = self.predict(task, params, next_observation, memory)
                next_q = targets.mask_q_values(outputs[..., 0], task.get_mask(next_observation))
                return jnp.where(is_missing, next_q.max(axis=-1), next_value)

            return apply_if(any_across_batch(is_missing), fill_missing, next_value)

        transitions = trajectory.transitions
        next_value = jnp.roll(trajectory.max_q, -1, axis=0)
        is_missing = transitions.truncated.at[-1].set(True)
        inputs = transitions.next_observation, trajectory.memory, next_value, is_missing
        return map_rows(fill_time_step, inputs)

    def learn(
        self,
        task: Task,
        params: Params,
        opt_state: optax.OptState,
        dataset: Minibatch,
        key: Array,
        clock: Clock,
    ) -> tuple[Params, optax.OptState, dict[str, Array]]:
        """Train on `dataset` for `epochs` epochs. Return the new state and the mean metrics."""

        def update(
            carry: tuple[Params, optax.OptState], indices: Array
        ) -> tuple[tuple[Params, optax.OptState], dict[str, Array]]:
            params, opt_state = carry
            batch = jax.tree.map(lambda x: x[indices], dataset)
            params, opt_state, metrics, _ = self.apply_gradients(
                lambda params: self.loss_fn(task, params, batch), params, opt_state, clock
            )
            return (params, opt_state), metrics

        with jax.named_scope("replay"):
            epoch_keys, example_count = jax.random.split(key, self.epochs), len(dataset.action)
            permutations = jax.vmap(lambda k: jax.random.permutation(k, example_count))(epoch_keys)
        minibatch_indices = permutations.reshape(self.epochs * self.minibatches, -1)
        (params, opt_state), metrics = lax.scan(update, (params, opt_state), minibatch_indices)
        return params, opt_state, jax.tree.map(jnp.mean, metrics)

    def loss_fn(self, task: Task, params: Params, batch: Minibatch) -> LossOutput:
        """Compute the loss between the Q-values of the actions taken and `batch.target`.

        Returns:
            loss: the mean over the minibatch.
            (q_values, td_errors): each `[batch]`, or if recurrent `[time * batch]`.
        """
        observation, action, target, done, memory = batch
        chex.assert_rank([action, target], 2 if self.recurrent else 1)
        if self.recurrent:  # the network takes a flattened, time-major rollout
            done = _swap_leading_axes(done)
            observation, action, target = flatten_time(
                _swap_leading_axes((observation, action, target))
            )
        outputs, _ = self.predict(task, params, observation, memory, done=done)
        q_values = targets.select_action_values(outputs[..., 0], action)
        losses = heads.ScalarHead(self.loss).loss(q_values[:, None], heads.make_point_mass(target))
        return losses.mean(), (q_values, target - q_values)

    def blank_memory(self, count: int) -> Array | None:
        return jnp.zeros((count, self.hidden[-1])) if self.recurrent else None

    # Hooks for the runner

    def get_fusion_limit(self, task: Task) -> int:
        if self.recurrent:  # the higher limit is for networks of dense layers alone
            return Agent.get_fusion_limit(self, task)
        return super().get_fusion_limit(task)

    def check_task(self, task: Task, is_episodic: bool) -> None:
        validation.check_pqn(self, is_episodic)
        super().check_task(task, is_episodic)


def _swap_leading_axes[Tree](tree: Tree) -> Tree:
    """Convert each array between `[time, num_envs, ...]` and `[num_envs, time, ...]`."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
