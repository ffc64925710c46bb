"""A 2-D gridworld from a text map, and two examples from Sutton and Barto."""

import textwrap
from collections.abc import Iterable

import numpy as np

from jaxql.envs.builtin.finite import FiniteMDP
from jaxql.envs.model import Board, TransitionEntry, build_model, iter_slip_directions
from jaxql.errors import JaxqlError
from jaxql.parsing import parse_float, parse_ints

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # the row and column offsets of each action
MAX_CELLS = 40_000
START, GOAL, WALL, CLIFF, EMPTY = "S", "G", "#", "C", "."
_BYTE_ORDER_MARK = "\ufeff"


def _parse_map(lines: str | Iterable[str]) -> tuple[str, ...]:
    """Return the non-empty rows, in upper case and without whitespace."""
    if isinstance(lines, str):
        lines = textwrap.dedent(lines.lstrip(_BYTE_ORDER_MARK)).splitlines()
    rows = tuple(filter(None, ("".join(str(line).split()).upper() for line in lines)))
    for number, row in enumerate(rows, 1):
        if invalid := set(row) - {START, GOAL, WALL, CLIFF, EMPTY}:
            raise JaxqlError(
                f"row {number} of the map contains {min(invalid)!r}; use S, G, C, # and ."
            )
        if len(row) != len(rows[0]):
            raise JaxqlError(
                f"row {number} of the map has {len(row)} cells, but row 1 has {len(rows[0])}"
            )
    cells = "".join(rows)
    if START not in cells or GOAL not in cells:
        raise JaxqlError("the map needs a start, S, and a goal, G")
    if len(cells) > MAX_CELLS:
        raise JaxqlError(f"the map has {len(cells):,} cells; the limit is {MAX_CELLS:,}")
    return rows


def _apply_move(board: Board, cell: int, direction: int) -> int:
    """Return the cell after a move. The wind adds to it, and walls and edges block it."""
    height, width = len(board.rows), len(board.rows[0])
    row, column = divmod(cell, width)
    row_offset, column_offset = MOVES[direction]
    row_offset -= board.wind[column]
    vertical_step = (1 if row_offset > 0 else -1, 0)
    for row_step, column_step in [(0, column_offset)] + [vertical_step] * abs(row_offset):
        next_row, next_column = row + row_step, column + column_step
        is_inside = 0 <= next_row < height and 0 <= next_column < width
        if is_inside and board.rows[next_row][next_column] != WALL:
            row, column = next_row, next_column
    return row * width + column


class GridWorld(FiniteMDP):
    """A gridworld. States index the cells row by row, and the actions are up, right, down and left.

    Args:
        map: rows of `S` (a start), `G` (a goal), `#` (a wall), `C` (a cliff) and `.` (empty).
        wind: for each column, the number of cells by which a move from it is displaced upward.
        slip: the probability of moving sideways instead, half to each side.
        step_reward: the reward of a move.
        goal_reward: the reward of a move onto a goal. The default is `step_reward`.
        cliff_reward: the reward of a move onto a cliff, which returns the agent to a start.
        max_steps: the time limit. By default, episodes are truncated at 1,000 steps.
    """

    def __init__(
        self,
        map: str | Iterable[str],
        wind: str | Iterable[int] = (),
        slip: float = 0.0,
        step_reward: float = -1.0,
        goal_reward: float | None = None,
        cliff_reward: float = -100.0,
        max_steps: int | None = None,
    ) -> None:
        rows, slip = _parse_map(map), parse_float("slip", slip, 0, 1)
        height, width, cells = len(rows), len(rows[0]), "".join(rows)
        wind = parse_ints("wind", wind, -height, height) or (0,) * width
        if len(wind) != width:
            raise JaxqlError(f"wind needs a number for each of {width} columns, not {len(wind)}")
        board = Board(rows, wind=wind)
        step_reward = parse_float("step_reward", step_reward)
        if goal_reward is None:
            goal_reward = step_reward
        goal_reward = parse_float("goal_reward", goal_reward)
        cliff_reward = parse_float("cliff_reward", cliff_reward)
        start_cells = [cell for cell, symbol in enumerate(cells) if symbol == START]

        def list_outcomes(cell: int, action: int) -> list[TransitionEntry]:
            if cells[cell] in (GOAL, WALL, CLIFF):
                return [TransitionEntry(1.0, cell, 0.0, terminated=True)]
            outcomes = []
            for direction, probability in iter_slip_directions(action, 1 - slip, slip / 2):
                next_cell = _apply_move(board, cell, direction)
                if cells[next_cell] == CLIFF:
                    outcomes += [
                        TransitionEntry(probability / len(start_cells), start, cliff_reward, False)
                        for start in start_cells
                    ]
                else:
                    is_goal = cells[next_cell] == GOAL
                    reward = goal_reward if is_goal else step_reward
                    outcomes.append(TransitionEntry(probability, next_cell, reward, is_goal))
            return [outcome for outcome in outcomes if outcome.probability > 0]

        actions = range(len(MOVES))
        entries = [
            [list_outcomes(cell, action) for action in actions] for cell in range(len(cells))
        ]
        start_distribution = np.zeros(len(cells))
        start_distribution[start_cells] = 1 / len(start_cells)
        self._set_model(build_model(entries, start_distribution), max_steps, board)


def make_windy_gridworld(slip: float = 0.0) -> GridWorld:
    """Return Example 6.5. The shortest path has 15 steps."""
    rows = ["." * 10] * 3 + ["S......G.."] + ["." * 10] * 3
    return GridWorld(rows, wind=(0, 0, 0, 1, 1, 1, 2, 2, 1, 0), slip=slip, max_steps=10_000)


def make_dyna_maze(slip: float = 0.0) -> GridWorld:
    """Return Example 8.1. Only the goal gives a reward, and the shortest path has 14 steps."""
    rows = ".......#G", "..#....#.", "S.#....#.", "..#......", ".....#...", "........."
    return GridWorld(rows, slip=slip, step_reward=0, goal_reward=1, max_steps=10_000)
