"""The built-in Q-network.

Its activations have shape `[features, batch]`. The weight gradients then need no transposed left
operand, for which a CPU has no fast matrix kernel.

Parameter names are keys in saved files, so they must not change.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxql.xla.layers import center_columns, matmul, matmul_one_hot, rms_norm
from jaxql.xla.ops import insert_barrier

MAX_IMAGE_SIDE = 16  # in pixels; `downsample` reduces larger images to this
KERNEL_SIZE = 3  # of the last convolution
COSINE_COUNT = 16  # in IQN's embedding of a quantile fraction
INITIAL_NOISE_SCALE = 0.5  # sigma_0 of a noisy layer
MAX_UPDATE_GATE_BIAS = 5.3  # log(200): the slowest GRU unit starts with a time scale of 200 steps


class OneHot(NamedTuple):
    """A batch of concatenated one-hot vectors, stored as the indices of their ones."""

    indices: Array  # [batch, index_count]
    size: int  # the length of the concatenated vector


class NetworkInputs(NamedTuple):
    """The arrays of a batch of observations, grouped by the layer that reads them."""

    vectors: list[Array]  # each [batch, features]
    images: list[Array]  # each [batch, height, width, channels]
    one_hot: OneHot | None = None


def extract_patches(images: Array) -> Array:
    """Stack every 3x3 patch of `images`, `[channels, height, width, batch]`, on the first axis.

    A convolution is then one matrix product, which on a CPU is several times faster than XLA's own.
    """
    _, height, width, _ = images.shape
    patch_height, patch_width = min(KERNEL_SIZE, height), min(KERNEL_SIZE, width)
    output_height, output_width = height - patch_height + 1, width - patch_width + 1
    return jnp.concatenate(
        [
            images[:, row : row + output_height, column : column + output_width]
            for row in range(patch_height)
            for column in range(patch_width)
        ]
    )


def extract_strided_patches(images: Array, stride: int) -> Array:
    """Like `extract_patches`, for non-overlapping patches of side `stride`, with zero padding."""
    _, height, width, _ = images.shape
    images = jnp.pad(images, ((0, 0), (0, -height % stride), (0, -width % stride), (0, 0)))
    channels, padded_height, padded_width, batch_size = images.shape
    rows, columns = padded_height // stride, padded_width // stride
    patches = images.reshape(channels, rows, stride, columns, stride, batch_size)
    patches = patches.transpose(2, 4, 0, 1, 3, 5)
    return patches.reshape(stride * stride * channels, rows, columns, batch_size)


def _make_uniform_initializer(bound: float) -> nn.initializers.Initializer:
    if bound == 0:
        return nn.initializers.zeros
    return lambda key, shape, *_: jax.random.uniform(key, shape, jnp.float32, -bound, bound)


class QNetwork(nn.Module):
    """Convolutions for each image, then dense ReLU layers, an optional GRU and an output layer.

    The fields are the agents' hyperparameters of the same names. If `noisy` is set and `apply`
    gets a key for the "noise" stream, the dense layers add noise to their weights.
    """

    num_actions: int
    hidden: tuple[int, ...] = (64, 64)
    filters: int = 16
    norm: str = "rms"
    dueling: bool = False
    initializer: str = "small_output"
    downsample: bool = True
    noisy: bool = False
    outputs_per_action: int = 1

    @nn.compact
    def __call__(
        self,
        inputs: NetworkInputs,
        memory: Array | None = None,
        fractions: Array | None = None,
        done: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """Compute the outputs for a batch of observations.

        Args:
            inputs: the preprocessed observations.
            memory: the GRU's hidden state, `[num_envs, hidden[-1]]`. None for no GRU.
            fractions: IQN's quantile fractions, `[outputs_per_action]`. None for other heads.
            done: episode ends, `[time, num_envs]`, if the batch is a flattened rollout of that
                shape. None if it is one step of each environment.

        Returns:
            outputs: `[batch, num_actions, outputs_per_action]`.
            memory: the GRU's hidden state after each observation, `[batch, hidden[-1]]`, or None.
        """
        features = [
            self._apply_convolutions(f"conv{index or ''}", images)
            for index, images in enumerate(inputs.images)
        ]
        features += [vectors.T for vectors in inputs.vectors]
        one_hot = inputs.one_hot
        if one_hot is not None and not features:
            x = jnp.zeros((0, one_hot.indices.shape[0]))  # in an export, `len` would raise
        else:
            x = jnp.concatenate(features)

        for index, size in enumerate(self.hidden):
            name = f"dense{index}"
            x = self._apply_activation(name, self._apply_linear(name, x, size, one_hot))
            one_hot = None  # only the first layer reads it

        if memory is not None:
            hidden_state = self._apply_gru(x, memory.T, done)
            x, memory = jnp.concatenate([x, hidden_state]), hidden_state.T

        if fractions is None:
            outputs = self._apply_output_layer(x, self.outputs_per_action, one_hot)
        else:
            outputs = self._apply_output_layer(self._embed_fractions(x, fractions), 1)
            outputs = outputs.reshape(self.num_actions, len(fractions), -1)
        return outputs.transpose(2, 0, 1), memory

    @nn.nowrap
    def _apply_convolutions(self, name: str, images: Array) -> Array:
        """Map `[batch, height, width, channels]` to `[features, batch]`."""
        x = images.transpose(3, 1, 2, 0)
        while self.downsample and (side := max(x.shape[1:3])) > MAX_IMAGE_SIDE:
            stride = 4 if side > 2 * MAX_IMAGE_SIDE else 2
            x = self._apply_filters(f"{name}_from{side}", extract_strided_patches(x, stride))
        x = self._apply_filters(name, extract_patches(x))
        channels, height, width, batch_size = x.shape
        return x.reshape(channels * height * width, batch_size)

    @nn.nowrap
    def _apply_filters(self, name: str, patches: Array) -> Array:
        """Map `[patch_size, height, width, batch]` to `[filters, height, width, batch]`."""
        x = patches.reshape(len(patches), -1)
        x = self._apply_linear(name, x, self.filters, allow_noise=False)
        return self._apply_activation(name, x).reshape(self.filters, *patches.shape[1:])

    @nn.nowrap
    def _apply_gru(self, x: Array, hidden_state: Array, done: Array | None) -> Array:
        """Return the hidden state of a GRU (Cho et al., 2014) after each column of `x`."""
        size = len(hidden_state)
        input_gates = self._apply_linear("gru_input", x, 3 * size)
        weight, bias = self._declare_weights("gru_state", size, 3 * size)
        update_gate_bias = jnp.linspace(0, MAX_UPDATE_GATE_BIAS, size)[:, None]

        def apply_cell(state: Array, input_gates: Array) -> Array:
            input_update, input_reset, input_candidate = jnp.split(input_gates, 3)
            state_gates = matmul(weight, state) + bias[:, None]
            state_update, state_reset, state_candidate = jnp.split(state_gates, 3)
            update_gate = nn.sigmoid(input_update + state_update + update_gate_bias)
            reset_gate = nn.sigmoid(input_reset + state_reset)
            candidate = jnp.tanh(input_candidate + reset_gate * state_candidate)
            return update_gate * state + (1 - update_gate) * candidate

        def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            input_gates, done = inputs
            state = apply_cell(state, input_gates)
            return jnp.where(done, 0, state), state

        if done is None:
            return apply_cell(hidden_state, input_gates)
        # Only the cell is sequential. All other layers process the whole rollout as one batch.
        gates_by_time = input_gates.reshape(-1, *done.shape).swapaxes(0, 1)
        _, states_by_time = lax.scan(step, hidden_state, (gates_by_time, done))
        return states_by_time.swapaxes(0, 1).reshape(size, -1)

    @nn.nowrap
    def _embed_fractions(self, x: Array, fractions: Array) -> Array:
        """Multiply `x` by IQN's embedding of each fraction, to `[features, fractions * batch]`."""
        cosines = jnp.cos(jnp.pi * jnp.arange(COSINE_COUNT)[:, None] * fractions)
        embedding = self._apply_linear("fraction", cosines, len(x), allow_noise=False)
        return (x[:, None] * (1 + embedding[..., None])).reshape(len(x), -1)

    @nn.nowrap
    def _apply_output_layer(self, x: Array, size: int, one_hot: OneHot | None = None) -> Array:
        """Map `[features, batch]` to `[num_actions, size, batch]`."""
        outputs = self._apply_linear("output", x, self.num_actions * size, one_hot)
        outputs = outputs.reshape(self.num_actions, size, outputs.shape[-1])
        if self.dueling:  # Wang et al., 2016: the outputs so far are the advantages
            value = self._apply_linear("value", x, size, one_hot)
            return value + outputs - outputs.mean(axis=0)
        return outputs

    @nn.nowrap
    def _apply_linear(
        self,
        name: str,
        x: Array,
        size: int,
        one_hot: OneHot | None = None,
        *,
        allow_noise: bool = True,
    ) -> Array:
        """Map `x`, `[features, batch]`, concatenated with any `one_hot`, to `[size, batch]`."""
        feature_count = len(x)
        fan_in = feature_count if one_hot is None else feature_count + one_hot.size
        weight, bias = self._declare_weights(name, fan_in, size)
        if self.noisy and allow_noise:
            weight, bias = self._add_noise(name, weight, bias)
        if one_hot is None:
            return matmul(weight, x) + bias[:, None]
        product = matmul(weight[:, :feature_count], x) if feature_count else 0
        return product + matmul_one_hot(weight, feature_count + one_hot.indices) + bias[:, None]

    @nn.nowrap
    def _apply_activation(self, name: str, x: Array) -> Array:
        """Normalize the features, and apply a ReLU."""
        if self.norm == "rms":
            return rms_norm(x, relu=True)
        if self.norm == "layer":
            x = rms_norm(center_columns(x))
            scale = self.param(f"{name}_scale", nn.initializers.ones, (len(x),))
            shift = self.param(f"{name}_shift", nn.initializers.zeros, (len(x),))
            x = x * scale[:, None] + shift[:, None]
        return nn.relu(x)

    @nn.nowrap
    def _declare_weights(self, name: str, fan_in: int, size: int) -> tuple[Array, Array]:
        """Return a layer's weight, `[size, fan_in]`, and bias. `name` selects the initializer."""
        weight_bound = bias_bound = fan_in**-0.5  # "uniform", which is PyTorch's default
        if self.initializer == "small_output":  # LeCun uniform, with a gain of 0.1 at the output
            weight_bound *= 3**0.5 * (0.1 if name in ("output", "value") else 1)
            # With no bias in the first layer, normalization would erase the input's magnitude.
            bias_bound = 0.17 if name.startswith(("conv", "dense0")) else 0
        weight_initializer = _make_uniform_initializer(weight_bound)
        weight = self.param(f"{name}_weight", weight_initializer, (size, fan_in))
        bias = self.param(f"{name}_bias", _make_uniform_initializer(bias_bound), (size,))
        return weight, bias

    @nn.nowrap
    def _add_noise(self, name: str, weight: Array, bias: Array) -> tuple[Array, Array]:
        """Add factorized Gaussian noise with a learned scale (Fortunato et al., 2018)."""
        size, fan_in = weight.shape
        initializer = nn.initializers.constant(INITIAL_NOISE_SCALE * fan_in**-0.5)
        weight_scale = self.param(f"{name}_weight_noise", initializer, weight.shape)
        bias_scale = self.param(f"{name}_bias_noise", initializer, bias.shape)
        if not self.has_rng("noise"):
            return weight, bias
        noise = jax.random.normal(self.make_rng("noise"), (size + fan_in,))
        noise = insert_barrier(jnp.sign(noise) * jnp.sqrt(abs(noise)))
        output_noise, input_noise = jnp.split(noise, [size])
        return (
            weight + weight_scale * jnp.outer(output_noise, input_noise),
            bias + bias_scale * output_noise,
        )
