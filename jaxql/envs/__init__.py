"""Environments. All follow the gymnax interface; gymnax itself loads on first use."""

from typing import TYPE_CHECKING

from jaxql import lazy

if TYPE_CHECKING:
    from jaxql.envs.coins import Coins
    from jaxql.envs.finite import FiniteMDP
    from jaxql.envs.grid import Grid
    from jaxql.envs.task import Task
    from jaxql.envs.toy_text import from_gymnasium

__all__ = ["Coins", "FiniteMDP", "Grid", "Task", "from_gymnasium"]
__getattr__ = lazy.exports(
    __name__,
    {
        "Coins": "coins",
        "FiniteMDP": "finite",
        "Grid": "grid",
        "Task": "task",
        "from_gymnasium": "toy_text",
    },
)
