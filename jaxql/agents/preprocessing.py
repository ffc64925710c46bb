"""The conversion of a task's observations to a network's inputs.

An observation is a pytree of arrays. Each holds either category indices or continuous features.
"""

import math

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxql.components.networks import MAX_IMAGE_SIDE, NetworkInputs, OneHot
from jaxql.components.normalization import RunningMoments
from jaxql.envs.spaces import ArraySpec
from jaxql.envs.task import Task

MAX_LEADING_CHANNELS = 4  # a longer first axis of an image is taken to be its height
MAX_HALF_RANGE = 5e8  # wider bounds, such as the float32 maximum, stand for no bound

type ObservationMoments = list[RunningMoments | None]  # by array; None for category indices


def find_channel_axis(spec: ArraySpec, downsample: bool) -> int | None:
    """Return the channel axis of an image, or None if `spec` is not an image.

    A large array of shape `[height, width]` is an image, whose channel axis 2 is yet to be added.
    """
    shape = spec.shape
    if spec.is_index or len(shape) not in (2, 3):
        return None
    if len(shape) == 2:
        return 2 if downsample and min(shape) > MAX_IMAGE_SIDE else None
    is_channels_first = shape[0] <= MAX_LEADING_CHANNELS and shape[2] > MAX_IMAGE_SIDE
    return 0 if downsample and is_channels_first else 2


def init_moments(task: Task, downsample: bool) -> ObservationMoments:
    """Return empty statistics: one set per channel of an image, and otherwise one per feature."""
    moments: ObservationMoments = []
    for spec in task.observation_spec.array_specs:
        channel_axis = find_channel_axis(spec, downsample)
        shape = spec.shape
        if channel_axis is not None:
            shape = tuple(size if axis == channel_axis else 1 for axis, size in enumerate(shape))
        moments.append(None if spec.is_index else RunningMoments.init(shape))
    return moments


def update_moments(
    task: Task, moments: ObservationMoments, observations: chex.ArrayTree, is_valid: Array
) -> ObservationMoments:
    """Merge in `observations`, each `[batch, ...]`, where `is_valid`, `[batch]`."""
    specs_and_arrays = task.observation_spec.zip_arrays(task.strip_mask(observations))
    return [
        None if statistics is None else statistics.update(array.astype(jnp.float32), is_valid)
        for statistics, (_, array) in zip(moments, specs_and_arrays, strict=True)
    ]


def is_bounded[T: (Array, np.ndarray)](low: T, high: T) -> T:
    """Whether each feature has usable bounds. Halving them first avoids an overflow."""
    return (low < high) & (high / 2 - low / 2 < MAX_HALF_RANGE)


def scale_observations(
    task: Task, observations: chex.ArrayTree, moments: ObservationMoments | None, rescale: bool
) -> list[Array]:
    """Return the arrays of `observations`, with continuous features as scaled float32.

    Args:
        task: the task that produced `observations`.
        observations: arrays with a leading batch axis. Category indices are returned unchanged.
        moments: the statistics by which to standardize features, or None.
        rescale: whether features with declared bounds are mapped to [-1, 1] instead.
    """
    bounds = task.get_bounds() if rescale else None
    specs_and_arrays = task.observation_spec.zip_arrays(task.strip_mask(observations))
    arrays = []
    for index, (spec, array) in enumerate(specs_and_arrays):
        if spec.is_index:
            arrays.append(array)
            continue
        features = array.astype(jnp.float32)
        statistics = moments[index] if moments else None
        scaled = features if statistics is None else statistics.standardize_features(features)
        if bounds is not None:
            low, high = map(jnp.float32, bounds[index])
            has_bounds = is_bounded(low, high)
            low, high = jnp.where(has_bounds, low, -1), jnp.where(has_bounds, high, 1)
            rescaled = (features - (low + high) / 2) * (2 / (high - low))
            scaled = jnp.where(has_bounds, rescaled, scaled)
        arrays.append(scaled)
    return arrays


def make_network_inputs(task: Task, arrays: list[Array], downsample: bool) -> NetworkInputs:
    """Group the result of `scale_observations` into vectors, images and one-hot vectors."""
    vectors, images, indices, category_count = [], [], [], 0
    for spec, array in zip(task.observation_spec.array_specs, arrays, strict=True):
        channel_axis = find_channel_axis(spec, downsample)
        if spec.is_index:
            offsets = np.cumsum((category_count, *spec.sizes[:-1]), dtype=np.int32)
            indices.append(spec.to_digits(array) + offsets)
            category_count += sum(spec.sizes)
        elif channel_axis is None:
            vectors.append(array.reshape(array.shape[0], math.prod(spec.shape)))
        elif len(spec.shape) == 2:
            images.append(array[..., None])
        else:
            images.append(jnp.moveaxis(array, channel_axis + 1, -1))
    one_hot = OneHot(jnp.concatenate(indices, axis=1), category_count) if indices else None
    return NetworkInputs(vectors, images, one_hot)
