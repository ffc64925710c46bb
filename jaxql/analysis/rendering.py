"""Rendering the observations of JAX environments as images."""

import io
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from PIL.ImageDraw import ImageDraw

from jaxql.analysis import run_plots
from jaxql.analysis.figures import COLORS
from jaxql.errors import JaxqlError
from jaxql.experiment.result import Result

WIDTH, HEIGHT = 400, 260  # of a frame, in pixels
CAPTION_HEIGHT = 20

type Renderer = Callable[[chex.ArrayTree], Image.Image]


def _draw_cartpole(canvas: ImageDraw, observation: np.ndarray, env_params: Any) -> None:
    position, _, angle, _ = observation
    cart_x, cart_top, track_y = WIDTH / 2 + 75 * position, 195, 215
    pole_length = 220 * float(env_params.length)
    tip = cart_x + pole_length * math.sin(angle), cart_top - pole_length * math.cos(angle)
    canvas.line([0, track_y, WIDTH, track_y], fill="gray")
    canvas.rectangle([cart_x - 22, cart_top, cart_x + 22, track_y], fill=COLORS[0])
    canvas.line([cart_x, cart_top, *tip], fill=COLORS[1], width=6)


def _draw_acrobot(canvas: ImageDraw, observation: np.ndarray, env_params: object) -> None:
    cos_1, sin_1, cos_2, sin_2, _, _ = observation
    angles = np.cumsum([math.atan2(sin_1, cos_1), math.atan2(sin_2, cos_2)])
    x, y, link_length = WIDTH / 2, 140.0, 55
    canvas.line([0, y - link_length, WIDTH, y - link_length], fill="gray")  # the goal height
    for angle, color in zip(angles, COLORS, strict=False):
        end_x, end_y = x + link_length * math.sin(angle), y + link_length * math.cos(angle)
        canvas.line([x, y, end_x, end_y], fill=color, width=8)
        x, y = end_x, end_y


def _draw_mountain_car(canvas: ImageDraw, observation: np.ndarray, env_params: object) -> None:
    def to_pixels(position: float) -> tuple[float, float]:
        return (position + 1.2) / 1.8 * WIDTH, 150 - 90 * math.sin(3 * position)

    track = [to_pixels(position) for position in np.linspace(-1.2, 0.6, 60)]
    canvas.line(track, fill="gray", width=2)
    goal_x, goal_y = to_pixels(0.5)
    canvas.line([goal_x, goal_y, goal_x, goal_y - 30], fill=COLORS[1], width=3)
    car_x, car_y = to_pixels(observation[0])
    canvas.circle((car_x, car_y - 9), radius=9, fill=COLORS[0])


def _draw_cells(canvas: ImageDraw, color_ids: np.ndarray) -> None:
    """Draw `color_ids[rows, columns]`, where 0 is an empty cell and 1 the first of `COLORS`."""
    row_count, column_count = color_ids.shape
    size = min(WIDTH / column_count, (HEIGHT - CAPTION_HEIGHT) / row_count)
    left = (WIDTH - size * column_count) / 2
    outline = "white" if size > 5 else None
    for (row, column), color_id in np.ndenumerate(color_ids):
        x, y = left + column * size, CAPTION_HEIGHT + row * size
        fill = COLORS[(color_id - 1) % len(COLORS)] if color_id else "#eeeeee"
        canvas.rectangle([x, y, x + size, y + size], fill=fill, outline=outline)


def _draw_channels(canvas: ImageDraw, observation: np.ndarray, env_params: object) -> None:
    """Draw each pixel of an image in the colour of its last positive channel."""
    channels = np.atleast_3d(observation)
    color_ids = np.arange(1, channels.shape[2] + 1)
    _draw_cells(canvas, np.where(channels > 0, color_ids, 0).max(axis=2))


def _draw_corridor(canvas: ImageDraw, observation: np.ndarray, env_params: Any) -> None:
    color_ids = np.zeros((1, env_params.length), int)
    color_ids[0, -1] = 3  # the goal
    color_ids[0, observation] = 1
    _draw_cells(canvas, color_ids)


def _make_map_renderer(result: Result, run: int, column_count: int) -> Renderer:
    """Render the plot of `values_on_map`, with a circle around the agent's cell."""
    figure, png_file = Figure(figsize=(5.6, 3.6), layout="constrained"), io.BytesIO()
    ax = run_plots.values_on_map(result, run, ax=figure.add_subplot())
    figure.savefig(png_file, format="png", dpi=figure.dpi)
    background = Image.open(png_file).convert("RGB")

    def render(observation: chex.ArrayTree) -> Image.Image:
        row, column = divmod(int(np.asarray(observation)), column_count)
        (x, y), (right_x, _) = ax.transData.transform([(column, row), (column + 0.42, row)])
        frame = background.copy()
        ImageDraw(frame).circle((x, frame.height - y), radius=right_x - x, outline="red", width=3)
        return frame

    return render


def make_renderer(result: Result, run: int) -> Renderer:
    """Return a function from an observation of one run's JAX environment to an RGB image."""
    from jaxql.envs import Grid
    from jaxql.envs.base import gymnax

    if board := run_plots.get_board(result, run):
        return _make_map_renderer(result, run, column_count=len(board.rows[0]))
    draw_functions: dict[type, Callable[[ImageDraw, np.ndarray, Any], None]] = {
        gymnax.environments.CartPole: _draw_cartpole,
        gymnax.environments.Acrobot: _draw_acrobot,
        gymnax.environments.MountainCar: _draw_mountain_car,
        Grid: _draw_corridor,
        gymnax.environments.Catch: _draw_channels,
        gymnax.environments.DeepSea: _draw_channels,
    }
    experiment = result.experiment
    variant, _ = result.locate_run(run)
    _, param_overrides = experiment.resolve_variant(variant)
    env, env_params = experiment.env_factory.make_gymnax_env(param_overrides)
    array_specs = experiment.build_run(variant).task.observation_spec.array_specs
    if env_class := next((cls for cls in draw_functions if isinstance(env, cls)), None):
        draw_observation = draw_functions[env_class]
    elif len(array_specs) == 1 and len(array_specs[0].shape) == 3:
        draw_observation = _draw_channels
    else:
        class_names = ", ".join(cls.__name__ for cls in draw_functions)
        raise JaxqlError(
            f"{experiment.env} cannot be drawn; watch supports {class_names}, maps, image "
            "observations, and Gymnasium environments that render"
        )

    def render(observation: chex.ArrayTree) -> Image.Image:
        frame = Image.new("RGB", (WIDTH, HEIGHT), "white")
        draw_observation(ImageDraw(frame), np.asarray(jax.tree.leaves(observation)[0]), env_params)
        return frame

    return render
