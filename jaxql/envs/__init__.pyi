from .adapters.toy_text import from_gymnasium as from_gymnasium
from .builtin.coins import Coins as Coins
from .builtin.finite import FiniteMDP as FiniteMDP
from .builtin.grid import Grid as Grid
from .builtin.gridworld import GridWorld as GridWorld
from .task import Task as Task
