import pickle
import subprocess
import sys

import pytest

from jaxql.runner import pickling

SCRIPT = """
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import chex, jax, loky
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

import jaxql

if TYPE_CHECKING:
    from jax import Array

@chex.dataclass
class Ones:
    x: Array

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tens:
    x: Array
    unit: str = dataclasses.field(default="ten", metadata={"static": True})

@jax.tree_util.register_pytree_node_class
class Hundreds:
    def __init__(self, x): self.x = x
    def tree_flatten(self): return (self.x,), None
    @classmethod
    def tree_unflatten(cls, _, leaves): return cls(*leaves)

class Purse(NamedTuple):
    coins: tuple

@struct.dataclass
class State(environment.EnvState):
    purse: Purse

@struct.dataclass
class Params(environment.EnvParams):
    fee: Array = 0.0
    max_steps_in_episode: int = 5

class Pay(environment.Environment):
    default_params = Params()
    def action_space(self, params=None): return spaces.Discrete(1)
    def observation_space(self, params): return spaces.Discrete(1)
    def reset_env(self, key: Array, params):
        return jnp.int32(0), State(0, Purse((Ones(x=1.0), Tens(10.0), Hundreds(100.0))))
    def step_env(self, key: Array, state, action, params):
        reward = sum(coin.x for coin in state.purse.coins) - params.fee
        return jnp.int32(0), state.replace(time=state.time + 1), reward, True, {}

class Generous(jaxql.Tabular):
    tip: float = 0.0
    times: int = struct.field(pytree_node=False, default=1)
    def step(self, task, state, key, clock):
        state, tally = super().step(task, state, key, clock)
        return state, tally._replace(metrics={"tips": sum([self.tip] * self.times)})

with loky.ProcessPoolExecutor(1) as pool:
    job = {"seeds": 1, "steps": 10, "env_params": {"fee": 0.5}, "executor": pool}
    result = jaxql.train(Generous(tip=2.0, times=3), Pay, **job)
print(result.final_returns[0], result.metrics["tips"][0, 0])
"""


@pytest.mark.slow
def test_script_classes_keep_fields_in_another_process():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.stdout.split() == ["110.5", "6.0"], process.stderr


def test_copied_function_keeps_file_name():
    assert pickle.loads(pickling.serialize_object(lambda: 1)).__code__.co_filename == __file__
