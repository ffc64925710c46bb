"""`watch`: a GIF of one episode of a trained policy."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image
from PIL.ImageDraw import ImageDraw

from jaxql.analysis.rendering import make_renderer
from jaxql.errors import JaxqlError, format_exception_line
from jaxql.experiment.result import Result
from jaxql.parsing import parse_output_path
from jaxql.storage import files
from jaxql.storage.sources import ResultSource, load_single_result
from jaxql.training import KeyStream, derive_key
from jaxql.xla.context import use_context

MAX_FRAMES = 1001  # the initial state and 1,000 steps
MAX_HOST_FRAME_SIZE = (480, 480)
TARGET_DURATION_MS = 5000
MIN_FRAME_MS, MAX_FRAME_MS = 20, 400


class _Frame(NamedTuple):
    image: Image.Image
    reward: float  # of the step that led to this frame


def _generate_jax_frames(result: Result, run: int) -> Iterator[_Frame]:
    policy, render = result.policy(run), make_renderer(result, run)
    task = policy.run.task
    with use_context():
        episode_key = derive_key(policy.run.root_key, KeyStream.REEVALUATION)
        keys = jax.random.split(episode_key, 1 + MAX_FRAMES)
        task_state = jax.jit(task.reset)(keys[0])
    step = jax.jit(task.step)
    observation, reward, done, memory = task_state.observation, 0.0, False, None
    for key in keys[1:]:
        yield _Frame(render(task.strip_mask(observation)), reward)
        if done:
            return
        action, _, memory = policy.choose_action(observation, memory)
        with use_context():
            task_state, transition = step(key, task_state, action, None)
        observation = transition.next_observation
        reward, done = float(transition.reward), transition.done


def _generate_host_frames(result: Result, run: int) -> Iterator[_Frame]:
    from jaxql.envs.adapters.pool import get_action_mask

    experiment, policy = result.experiment, result.policy(run)
    variant, seed_index = result.locate_run(run)
    _, env_params = experiment.resolve_variant(variant)
    with contextlib.closing(experiment.env_factory.make_render_env(env_params)) as env:
        observation, info = env.reset(seed=int(experiment.seeds[seed_index]))
        reward, done = 0.0, False
        while True:
            try:
                image = Image.fromarray(np.asarray(env.render(), np.uint8)).convert("RGB")
            except Exception as error:
                raise JaxqlError(
                    f"{experiment.env} cannot render an rgb_array: {format_exception_line(error)}"
                ) from error
            image.thumbnail(MAX_HOST_FRAME_SIZE)
            yield _Frame(image, float(reward))
            if done:
                return
            action = policy(observation, get_action_mask(env, info))
            observation, reward, terminated, truncated, info = env.step(action)
            done = terminated or truncated


def watch(source: ResultSource, out: str | os.PathLike, run: int = 0) -> Path:
    """Write a GIF of up to 1,000 steps of one greedy episode. Return the path.

    Args:
        source: a result or a run directory.
        out: the `.gif` file to write.
        run: the index of the run.
    """
    result = load_single_result(source)
    path = parse_output_path(out, (".gif",))
    is_on_host = result.experiment.env_factory.is_on_host
    frames = _generate_host_frames(result, run) if is_on_host else _generate_jax_frames(result, run)
    images, episode_return = [], 0.0
    for step_index, (image, reward) in enumerate(itertools.islice(frames, MAX_FRAMES)):
        episode_return += reward
        caption = f"step {step_index}   return {episode_return:g}"
        ImageDraw(image).text((6, 4), caption, fill="black", stroke_width=1, stroke_fill="white")
        images.append(image.quantize(colors=128, method=Image.Quantize.FASTOCTREE))
    frame_ms = int(np.clip(TARGET_DURATION_MS // len(images), MIN_FRAME_MS, MAX_FRAME_MS))
    first_image, *other_images = images
    with files.write_atomically(path) as file:
        first_image.save(
            file, "GIF", save_all=True, append_images=other_images, duration=frame_ms, loop=0
        )
    return path
