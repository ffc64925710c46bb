"""The Q-network and its layers, against NumPy and XLA's convolution."""

import jax
import numpy as np
import pytest
from scipy.special import expit

from jaxql.components.networks import NetworkInputs, OneHot, QNetwork
from jaxql.xla.context import create_context, use_context
from jaxql.xla.layers import center_columns, matmul, rms_norm


def make_random_params(network, *args):
    """Return normally distributed values for every parameter, including the biases."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), *args))["params"]
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)


def apply_network(network, params, *args):
    """Return the Q-values and the recurrent state."""
    outputs, memory = jax.device_get(jax.jit(lambda: network.apply({"params": params}, *args))())
    return outputs[..., 0], memory


def apply_random_network(network, vectors=(), images=(), one_hot=None):
    inputs = NetworkInputs(list(vectors), list(images), one_hot)
    params = make_random_params(network, inputs)
    q_values, _ = apply_network(network, params, inputs)
    return params, q_values


def apply_linear(params, name, x):
    return x @ params[f"{name}_weight"].T + params[f"{name}_bias"]


def apply_convolution(params, name, images, size, stride=1, padding="VALID"):
    kernel = params[f"{name}_weight"].reshape(-1, size, size, images.shape[-1])
    feature_maps = jax.lax.conv_general_dilated(
        images, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "OHWI", "NHWC")
    )
    return (np.array(feature_maps) + params[f"{name}_bias"]).clip(0)


def flatten_channels_first(feature_maps):
    return feature_maps.transpose(0, 3, 1, 2).reshape(len(feature_maps), -1)


@pytest.mark.parametrize("norm", ["none", "rms", "layer"])
def test_dueling_network_matches_numpy(norm):
    x = np.random.default_rng(1).normal(size=(7, 3)).astype(np.float32)
    params, actual = apply_random_network(QNetwork(2, (5,), norm=norm, dueling=True), vectors=[x])
    hidden = apply_linear(params, "dense0", x)
    if norm == "rms":
        hidden /= np.sqrt((hidden**2).mean(1, keepdims=True))
    if norm == "layer":
        hidden = (hidden - hidden.mean(1, keepdims=True)) / hidden.std(1, keepdims=True)
        hidden = hidden * params["dense0_scale"] + params["dense0_shift"]
    advantage = apply_linear(params, "output", hidden.clip(0))
    value = apply_linear(params, "value", hidden.clip(0))
    expected = value + advantage - advantage.mean(1, keepdims=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_patch_convolution_matches_xla():
    images = np.random.default_rng(1).normal(size=(2, 5, 6, 3)).astype(np.float32)
    params, actual = apply_random_network(QNetwork(2, (), filters=4, norm="none"), images=[images])
    features = flatten_channels_first(apply_convolution(params, "conv", images, size=3))
    np.testing.assert_allclose(actual, apply_linear(params, "output", features), atol=1e-3)


def test_large_image_passes_through_strided_convolution():
    images = np.random.default_rng(1).normal(size=(2, 35, 9, 3)).astype(np.float32)
    params, actual = apply_random_network(QNetwork(2, (), filters=4, norm="none"), images=[images])
    downsampled = apply_convolution(
        params, "conv_from35", images, size=4, stride=4, padding=((0, 1), (0, 3))
    )
    features = flatten_channels_first(apply_convolution(params, "conv", downsampled, size=3))
    np.testing.assert_allclose(actual, apply_linear(params, "output", features), rtol=1e-4)


@pytest.mark.parametrize("is_small", [False, True])
def test_matmul_gradient_matches_numpy(is_small):
    rng = np.random.default_rng(0)
    weight, x, cotangent = (rng.random(shape) for shape in ((70, 80), (80, 90), (70, 90)))
    with use_context(create_context("cpu", is_small)):
        _, vjp_fn = jax.vjp(matmul, weight, x)
        weight_grad, x_grad = vjp_fn(cotangent.astype(np.float32))
    np.testing.assert_allclose(weight_grad, cotangent @ x.T, rtol=1e-5)
    np.testing.assert_allclose(x_grad, weight.T @ cotangent, rtol=1e-5)


@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize(
    ("platform", "is_small", "output_size", "input_size", "batch_size"),
    [
        ("gpu", True, 6, 3, 5),
        ("cpu", True, 6, 3, 5),
        ("cpu", True, 3, 7, 20),
        ("cpu", True, 70, 40, 64),
        ("cpu", True, 20, 18, 10),
        ("cpu", True, 70, 4, 128),
        ("cpu", False, 8, 36, 1100),
    ],
)
def test_normalized_layer_gradient_matches_finite_differences(
    norm, platform, is_small, output_size, input_size, batch_size
):
    rng = np.random.default_rng(0)
    weight, x = (
        rng.normal(size=(output_size, input_size)),
        rng.normal(size=(input_size, batch_size)),
    )
    cotangent, direction = rng.normal(size=(output_size, batch_size)), rng.normal(size=weight.shape)

    def compute_numpy_loss(weight):
        y = weight @ x
        if norm == "layer":
            y -= y.mean(axis=0)
        y /= np.sqrt((y * y).mean(axis=0) + 1e-6)
        return (cotangent * (np.maximum(y, 0) if norm == "rms" else y)).sum()

    def compute_jax_loss(weight):
        y = matmul(weight, x)
        y = rms_norm(y, relu=True) if norm == "rms" else rms_norm(center_columns(y))
        return (cotangent * y).sum()

    with use_context(create_context(platform, is_small)):
        grad = np.array(jax.jit(jax.grad(compute_jax_loss))(weight))
    offset = 1e-6 * direction
    expected = (compute_numpy_loss(weight + offset) - compute_numpy_loss(weight - offset)) / 2e-6
    assert (grad * direction).sum() == pytest.approx(expected, rel=1e-4)


def test_uniform_initializer_bound_is_inverse_square_root_of_fan_in():
    network = QNetwork(2, (400, 400), initializer="uniform")
    key, inputs = jax.random.key(0, impl="philox4x32"), NetworkInputs([np.zeros((1, 4))], [])
    params = jax.device_get(jax.jit(network.init)(key, inputs))["params"]
    for layer, bound in (("dense0", 0.5), ("dense1", 0.05)):
        for kind in ("weight", "bias"):
            assert 0.97 * bound < abs(params[f"{layer}_{kind}"]).max() <= bound


def test_index_lookup_equals_product_with_one_hot_vectors():
    network = QNetwork(2, (6,))
    x, indices = np.float32([[0.5], [2.0]]), np.array([[0, 3], [2, 4]])
    one_hot_vectors = np.eye(5, dtype=np.float32)[indices].sum(axis=1)
    _, actual = apply_random_network(network, vectors=[x], one_hot=OneHot(indices, size=5))
    _, expected = apply_random_network(network, vectors=[np.c_[x, one_hot_vectors]])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("step_count", [1, 5])
def test_gru_matches_numpy(step_count):
    rng, env_count, size = np.random.default_rng(1), 4, 3
    observations = rng.normal(size=(step_count, env_count, 2)).astype(np.float32)
    state = rng.normal(size=(env_count, size)).astype(np.float32)
    done = np.eye(step_count, env_count, dtype=bool)  # each environment ends at a different step
    network = QNetwork(2, (size,), norm="none")
    inputs = NetworkInputs([observations.reshape(-1, 2)], [])
    args = (inputs, state) if step_count == 1 else (inputs, state, None, done)
    params = make_random_params(network, *args)
    assert all(value.all() for value in params.values())
    actual_q, actual_states = apply_network(network, params, *args)

    expected_q, expected_states = [], []
    for time in range(step_count):
        hidden = apply_linear(params, "dense0", observations[time]).clip(0)
        input_z, input_r, input_n = np.split(apply_linear(params, "gru_input", hidden), 3, axis=1)
        state_z, state_r, state_n = np.split(apply_linear(params, "gru_state", state), 3, axis=1)
        update_gate = expit(input_z + state_z + [0, 2.65, 5.3])
        candidate = np.tanh(input_n + expit(input_r + state_r) * state_n)
        state = update_gate * state + (1 - update_gate) * candidate
        expected_q.append(apply_linear(params, "output", np.c_[hidden, state]))
        expected_states.append(state)
        state = np.where(done[time, :, None], 0, state)
    np.testing.assert_allclose(actual_states, np.concatenate(expected_states), atol=1e-5)
    np.testing.assert_allclose(actual_q, np.concatenate(expected_q), atol=1e-4)


def test_noise_is_factorized_gaussian_and_requires_key():
    network, inputs = QNetwork(1, (), noisy=True), NetworkInputs([np.float32([[3, 4]])], [])

    @jax.jit
    def sample_outputs(key):
        variables = network.init(key, inputs)
        noisy_outputs, _ = jax.vmap(
            lambda noise_key: network.apply(variables, inputs, rngs={"noise": noise_key})
        )(jax.random.split(key, 20_000))
        return variables["params"], network.apply(variables, inputs)[0], noisy_outputs

    params, output, noisy_outputs = jax.device_get(sample_outputs(jax.random.key(1)))
    assert output.item() == pytest.approx((params["output_weight"] @ [3, 4]).item(), rel=1e-5)
    assert noisy_outputs.mean() == pytest.approx(output.item(), abs=0.04)
    factor_variance = (2 / np.pi) ** 0.5  # of sign(x) * sqrt(abs(x)), for a standard normal x
    expected_variance = 0.5**2 / 2 * factor_variance * (25 * factor_variance + 1)
    assert noisy_outputs.var() == pytest.approx(expected_variance, rel=0.05)
