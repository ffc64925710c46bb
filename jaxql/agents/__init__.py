"""The learning algorithms. Each is a frozen pytree of hyperparameters with pure methods.

tabular.py, dqn.py and pqn.py hold the algorithms, and base.py the interface that they implement.
"""

from jaxql.agents import rollout as rollout
from jaxql.agents.base import Agent
from jaxql.agents.dqn import DQN
from jaxql.agents.pqn import PQN
from jaxql.agents.tabular import Tabular

AGENTS: dict[str, type[Agent]] = {"dqn": DQN, "pqn": PQN, "tabular": Tabular}
