"""Many-seed Q-learning in JAX. Names load on first use, so importing this costs nothing."""

from typing import TYPE_CHECKING

from jaxql import lazy

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxql import envs as envs
    from jaxql.agents import DQN as DQN
    from jaxql.agents import PQN as PQN
    from jaxql.agents import Agent as Agent
    from jaxql.agents import Tabular as Tabular
    from jaxql.agents.dqn import dqn_loss as dqn_loss
    from jaxql.agents.protocol import Clock as Clock
    from jaxql.agents.protocol import Tally as Tally
    from jaxql.agents.tabular import q_update as q_update
    from jaxql.analysis import plots as plots
    from jaxql.analysis.animation import watch as watch
    from jaxql.analysis.comparison import report as report
    from jaxql.analysis.optimality import optimality as optimality
    from jaxql.api import load as load
    from jaxql.api import resume as resume
    from jaxql.api import train as train
    from jaxql.classic.coins import fewest_coins as fewest_coins
    from jaxql.errors import JaxqlError as JaxqlError
    from jaxql.planning import value_iteration as value_iteration
    from jaxql.profiling.throughput import profile as profile
    from jaxql.replay import Batch as Batch
    from jaxql.training.evaluation import evaluate as evaluate
    from jaxql.training.progress import Progress as Progress
    from jaxql.training.progress import TensorBoard as TensorBoard
    from jaxql.training.result import Result as Result

_HOMES = {
    "Agent": "agents",
    "Batch": "replay",
    "Clock": "agents.protocol",
    "DQN": "agents",
    "JaxqlError": "errors",
    "PQN": "agents",
    "Progress": "training.progress",
    "Result": "training.result",
    "Tabular": "agents",
    "Tally": "agents.protocol",
    "TensorBoard": "training.progress",
    "dqn_loss": "agents.dqn",
    "envs": "envs",
    "evaluate": "training.evaluation",
    "fewest_coins": "classic.coins",
    "load": "api",
    "optimality": "analysis.optimality",
    "plots": "analysis.plots",
    "profile": "profiling.throughput",
    "q_update": "agents.tabular",
    "report": "analysis.comparison",
    "resume": "api",
    "train": "api",
    "value_iteration": "planning",
    "watch": "analysis.animation",
}
__all__ = list(_HOMES)
__getattr__ = lazy.exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
