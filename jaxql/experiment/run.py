"""`Run`: the agent, task and seed of one run of an experiment."""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxql.agents.base import Agent
from jaxql.envs.task import Task
from jaxql.training import TrainFunction, make_root_key
from jaxql.xla.context import create_context, use_context


class Run(NamedTuple):
    agent: Agent
    task: Task
    seed: int | Array = 0

    @property
    def root_key(self) -> Array:
        return make_root_key(jax.numpy.uint32(self.seed))

    def get_param_shapes(self) -> Any:
        """Return the agent's parameters as a pytree of `jax.ShapeDtypeStruct`."""
        train = TrainFunction(self.agent, self.task, round_count=1, is_episodic=False)
        with use_context(create_context()):
            return jax.eval_shape(lambda: train.init(self.root_key).params)
