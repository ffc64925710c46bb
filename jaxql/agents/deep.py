"""`DeepAgent`: the Q-network and the optimizer that DQN and PQN have in common.

The network learns in scaled units. Rewards are multiplied by a fixed `reward_scale`, or by an
adaptive one from running statistics, and `get_output_scale` converts its outputs back.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxql.agents import collection, preprocessing, validation
from jaxql.agents.base import Clock, Tally
from jaxql.agents.collection import CollectorState, Trajectory
from jaxql.agents.parameters import OBSERVATION_STATISTICS, RETURN_STATISTICS, Params, get_weights
from jaxql.agents.schedules import EpsilonGreedyAgent
from jaxql.components.heads import LOSSES, ElementwiseLoss
from jaxql.components.networks import MAX_IMAGE_SIDE, NetworkInputs, QNetwork
from jaxql.components.normalization import ReturnStatistics
from jaxql.envs.task import Task
from jaxql.fields import setting
from jaxql.xla import ops
from jaxql.xla.fusion import fuse_after_vmap
from jaxql.xla.jaxpr import get_shapes

NUM_ENVS_HELP = "number of parallel environments in each run"
METRIC_NAMES = ("loss", "td_error", "grad_norm", "q")  # of a `GradientStep`

type LossOutput = tuple[Array, tuple[Array, Array]]  # loss, (Q-values, TD errors)
type OptimizerFactory = Callable[[Array | float], optax.GradientTransformation]


class GradientStep(NamedTuple):
    """The result of one optimizer step."""

    params: Params
    opt_state: optax.OptState
    metrics: dict[str, Array]
    td_errors: Array  # in the network's units, [batch]


class DeepAgent(EpsilonGreedyAgent):
    """An agent whose Q-values come from a neural network."""

    warm_start_fields: ClassVar[tuple[str, ...]] = (
        "reward_scale",
        "rescale_inputs",
        "normalize_observations",
        "norm",
        "downsample",
    )

    num_envs: int = setting(16, NUM_ENVS_HELP, high=100_000)
    cut_returns: bool = setting(
        True, "cut multi-step returns before a non-greedy action, as in Watkins's Q(lambda)"
    )
    reward_scale: float | None = setting(
        None,
        "multiplier of rewards in training; auto adapts it to the range of returns",
        positive=True,
        none="auto",
    )
    normalize_observations: bool = setting(
        True, "standardize each feature by its running mean and standard deviation"
    )
    rescale_inputs: bool = setting(
        False, "map each feature that has declared bounds to [-1, 1] instead of standardizing it"
    )
    loss: str | ElementwiseLoss = setting(
        "squared", "loss function of the TD error", choices=tuple(LOSSES), code=True
    )
    max_grad_norm: float | None = setting(
        10.0, "global norm at which gradients are clipped, or none", positive=True, none="none"
    )
    hidden: tuple[int, ...] = setting((64, 64), "sizes of the hidden dense layers", high=65_536)
    filters: int = setting(16, "number of filters in each convolutional layer", high=4096)
    downsample: bool = setting(
        True, f"apply strided convolutions to images with a side over {MAX_IMAGE_SIDE} pixels"
    )
    norm: str = setting(
        "rms", "normalization layer before each ReLU", choices=("rms", "layer", "none")
    )
    initializer: str = setting(
        "small_output", "weight initialization scheme", choices=("small_output", "uniform")
    )
    dueling: bool = setting(False, "dueling network: separate state value and advantage outputs")
    network: nn.Module | None = setting(
        None, "a flax linen module that replaces the built-in Q-network", code=True
    )
    optimizer: optax.GradientTransformation | OptimizerFactory | None = setting(
        None, "an optax optimizer to replace Adam, or a function of the learning rate", code=True
    )

    @property
    def steps_per_round(self) -> int:
        return self.num_envs * self.rollout_steps

    def init_learner(self, task: Task, key: Array) -> tuple[Params, optax.OptState, CollectorState]:
        """Return the initial parameters, optimizer state and environments."""
        network_key, env_key = jax.random.split(key)
        statistics: Params = {}
        if self.normalize_observations and task.num_states is None:
            statistics[OBSERVATION_STATISTICS] = preprocessing.init_moments(task, self.downsample)
        if self.tracks_returns:
            statistics[RETURN_STATISTICS] = ReturnStatistics.init()

        observations = jax.tree.map(jnp.zeros_like, get_shapes(task.example, 1))
        inputs = self._preprocess_observations(task, statistics, observations)
        if self.network is None:
            memory, fractions = self.blank_memory(1), self.make_fractions()
            variables = self.make_network(task).init(network_key, inputs, memory, fractions)
        else:
            variables = self.network.init(network_key, inputs)
        weights = dict(variables["params"])
        opt_state = self.make_optimizer(self.learning_rate).init(weights)
        return weights | statistics, opt_state, collection.init_collector(self, task, env_key)

    @fuse_after_vmap
    def collect(
        self, task: Task, params: Params, collector: CollectorState, key: Array, clock: Clock
    ) -> tuple[Params, CollectorState, Trajectory, Tally]:
        """Run the epsilon-greedy policy for one round.

        Returns:
            params: the same weights, with updated observation and return statistics.
            collector: the environments after the round.
            trajectory: the experience, with shape `[time, num_envs, ...]`.
            tally: the round's steps, episodes and returns.
        """
        return collection.collect_trajectory(self, task, params, collector, key, clock)

    # The network

    def make_network(self, task: Task) -> QNetwork:
        """Return the built-in network, which is used unless the field `network` is set."""
        return QNetwork(
            num_actions=task.num_actions,
            hidden=self.hidden,
            filters=self.filters,
            norm=self.norm,
            dueling=self.dueling,
            initializer=self.initializer,
            downsample=self.downsample,
        )

    def make_fractions(self, key: Array | None = None) -> Array | None:
        """Return the quantile fractions that the network takes as an input, if it takes any."""
        return None

    def predict(
        self,
        task: Task,
        params: Params,
        observations: chex.ArrayTree,
        memory: Array | None = None,
        fractions: Array | None = None,
        noise_key: Array | None = None,
        done: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """Apply the network. `QNetwork.__call__` documents `memory`, `fractions` and `done`.

        Returns:
            outputs: `[batch, num_actions, outputs_per_action]`, in the network's units.
            memory: the recurrent state after each observation, or None.
        """
        variables = {"params": get_weights(params)}
        inputs = self._preprocess_observations(task, params, observations)
        results: Any  # flax's return type also covers mutable variables, which are not used here
        if self.network is not None:
            results = self.network.apply(variables, inputs)
            return results[..., None], None
        network = self.make_network(task)
        rngs = None if noise_key is None else {"noise": noise_key}
        results = network.apply(variables, inputs, memory, fractions, done, rngs=rngs)
        return results

    def observe(
        self,
        task: Task,
        params: Params,
        observations: chex.ArrayTree,
        memory: Array | None,
        key: Array | None = None,
    ) -> tuple[Array, Array | None]:
        outputs, memory = self.predict(task, params, observations, memory)
        return outputs[..., 0] * self.get_output_scale(params), memory

    def q_values(self, task: Task, params: Params, observations: chex.ArrayTree) -> Array:
        batch_size = jax.tree.leaves(observations)[0].shape[0]
        q_values, _ = self.observe(task, params, observations, self.blank_memory(batch_size))
        return q_values

    def _preprocess_observations(
        self, task: Task, params: Params, observations: chex.ArrayTree
    ) -> NetworkInputs | chex.ArrayTree:
        """Return the inputs of the built-in network, or a float32 pytree for a custom one."""
        if self.network is None:
            observations = jax.tree.map(ops.store_batch_last, observations)
        moments = params.get(OBSERVATION_STATISTICS)
        arrays = preprocessing.scale_observations(task, observations, moments, self.rescale_inputs)
        if self.network is None:
            return preprocessing.make_network_inputs(task, arrays, self.downsample)
        return task.observation_spec.to_features(task.observation_spec.structure.unflatten(arrays))

    # Reward scaling

    @property
    def tracks_returns(self) -> bool:
        """Whether `params` holds return statistics, which give an adaptive reward scale."""
        return self.reward_scale is None

    def get_adaptive_scale(self, params: Params) -> Array | float:
        """Return the factor that converts a `Trajectory`'s rewards to the network's units."""
        return params[RETURN_STATISTICS].scale if RETURN_STATISTICS in params else 1.0

    def get_output_scale(self, params: Params) -> Array | float:
        """Return the factor that converts the network's outputs to the task's reward units."""
        fixed_scale = 1.0 if self.reward_scale is None else self.reward_scale
        return 1 / (self.get_adaptive_scale(params) * fixed_scale)

    # The optimizer

    def make_optimizer(self, learning_rate: Array | float) -> optax.GradientTransformation:
        """Return the optimizer for the current `learning_rate`. The default is Adam."""
        if self.optimizer is None:
            # Adam is elementwise, and on one flat vector it compiles to far fewer kernels.
            return optax.flatten(optax.adam(learning_rate))
        return self.optimizer(learning_rate) if callable(self.optimizer) else self.optimizer

    def apply_gradients(
        self,
        loss_fn: Callable[[Params], LossOutput],
        params: Params,
        opt_state: optax.OptState,
        clock: Clock,
    ) -> GradientStep:
        """Take one optimizer step on `loss_fn(params)`, with gradient clipping."""
        weights = get_weights(params)
        grad_fn = jax.value_and_grad(lambda weights: loss_fn(params | weights), has_aux=True)
        (loss, (q_values, td_errors)), grads = grad_fn(weights)

        flat_grads, unflatten_grads = ravel_pytree(grads)
        grad_norm = jnp.sqrt((flat_grads * flat_grads).sum())
        if self.max_grad_norm is not None:
            grads = unflatten_grads(flat_grads * jnp.minimum(1, self.max_grad_norm / grad_norm))
        optimizer = self.make_optimizer(self.get_learning_rate(clock))
        updates, opt_state = optimizer.update(grads, opt_state, weights)

        output_scale = self.get_output_scale(params)
        metrics = {
            "loss": loss,
            "td_error": abs(td_errors).mean() * output_scale,
            "grad_norm": grad_norm,
            "q": q_values.mean() * output_scale,
        }
        new_params = params | optax.apply_updates(weights, updates)
        return GradientStep(new_params, opt_state, metrics, td_errors)

    # Hooks for the runner

    def get_fusion_limit(self, task: Task) -> int:
        has_images = any(len(spec.shape) >= 2 for spec in task.observation_spec.array_specs)
        is_dense = self.network is None and not has_images
        return 2**18 if is_dense else super().get_fusion_limit(task)

    def check_task(self, task: Task, is_episodic: bool) -> None:
        validation.check_custom_network(self, task)

    def get_unused_fields(self, task: Task, steps: int | None) -> dict[str, str]:
        return validation.find_unused_deep_fields(self, task, steps)
