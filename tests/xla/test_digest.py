import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, Doors, make_env_task, train_tabular
from jax import lax
from jax.experimental.hijax import HiPrim
from jax.extend.core import Primitive
from jax.extend.random import define_prng_impl, threefry_prng_impl

import jaxql
from jaxql.envs import registry
from jaxql.training import TrainFunction, make_root_key, prepare_run, run_episodes
from jaxql.xla.compilation import compile_and_call
from jaxql.xla.context import create_context, use_context
from jaxql.xla.digest import OPAQUE_CONSTANT, compute_digest
from jaxql.xla.jaxpr import TracedFunction

VECTOR = np.ones(4, np.float32)


class Multiply(HiPrim):
    """`x * factor` as a hijax primitive, whose jaxpr parameter is a Python object."""

    def __init__(self, x, factor):
        self.in_avals, self.out_aval = (jax.typeof(x),), jax.typeof(x)
        self.params = {"factor": factor}
        super().__init__()

    def expand(self, x):
        return x * self.factor

    def batch_dim_rule(self, axis_data, in_axes):
        return in_axes[0]


class ScaledDoors(Doors):
    def __init__(self, factor):
        self.factor = factor

    def step_env(self, key, state, action, params):
        observation, state, reward, terminated, info = super().step_env(key, state, action, params)
        reward = jnp.float32(reward)
        return observation, state, Multiply(reward, self.factor)(reward), terminated, info


def test_hijax_primitives_do_not_share_executable():
    for factor in (2, 3):
        assert compile_and_call(Multiply(VECTOR, factor), VECTOR).tolist() == [factor] * 4


@pytest.mark.slow
def test_hijax_environments_train_on_different_rewards():
    for factor in (2, 3):
        result = train_tabular(ScaledDoors(factor))
        assert result.final_returns.tolist() == [10 * factor] * 2


def make_primitive(name):
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, **params: x)
    return primitive


def sample_with_custom_prng(x):
    impl = define_prng_impl(
        key_shape=threefry_prng_impl.key_shape,
        seed=threefry_prng_impl.seed,
        split=threefry_prng_impl.split,
        fold_in=threefry_prng_impl.fold_in,
        random_bits=lambda key, bit_width, shape: jnp.zeros(shape, jnp.uint32),
    )
    return jax.random.bits(jax.random.key(0, impl=impl))


def call_on_host(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


# Functions of a vector, by the name of their opaque primitive.
OPAQUE_FUNCTIONS = {
    "call_hi_primitive": lambda x: Multiply(x, 2)(x),
    "pure_callback": lambda x: lax.cond(x[0] > 0, jax.jit(call_on_host), jnp.sin, x),
    "debug_callback": lambda x: jax.debug.callback(print, x),
    "ffi_call": lambda x: jax.ffi.ffi_call("target", jax.ShapeDtypeStruct(x.shape, x.dtype))(x),
    "user_primitive": lambda x: make_primitive("user_primitive").bind(x),
    "sin": lambda x: lax.sin(x, accuracy=lax.Tolerance(atol=1.0)),
    "get": lambda x: jax.new_ref(x)[1:3],  # the slice's bounds are in a tree definition
    "random_seed": sample_with_custom_prng,
}


@pytest.mark.parametrize("primitive_name", OPAQUE_FUNCTIONS)
def test_undescribable_primitive_is_opaque(primitive_name):
    traced = TracedFunction(OPAQUE_FUNCTIONS[primitive_name], VECTOR)
    assert traced.opaque_primitives == {primitive_name}
    assert traced.digest == TracedFunction(OPAQUE_FUNCTIONS[primitive_name], VECTOR).digest


def test_captured_mutable_array_is_opaque():
    reference = jax.new_ref(jnp.ones(4))
    assert OPAQUE_CONSTANT in TracedFunction(lambda: reference[...]).opaque_primitives


@jax.custom_vjp
def negate_gradient(x):
    return x


negate_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


def apply_library_functions(x):
    matrix = jnp.outer(x, x)
    return (
        jax.nn.relu(x),
        negate_gradient(x),
        jax.custom_batching.sequential_vmap(jnp.sin)(x),
        jax.checkpoint(jnp.sin, policy=jax.checkpoint_policies.dots_saveable)(x),
        jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2,), (1,), "SAME").sum())(x),
        lax.reduce(x, 0.0, lambda a, b: a * b + 1, (0,)),
        jax.grad(lambda x: lax.scan(lambda total, y: (total * y * x[0], total), 1.0, x)[0])(x),
        jax.device_put(x),
        jnp.linalg.solve(matrix, x),
        jnp.dot(matrix, x, preferred_element_type=jnp.float32),
        jnp.fft.fft(x),
        jnp.convolve(x, x),
        jnp.searchsorted(x, x),
        x.at[jnp.arange(2)].apply(jnp.sin),
        [jax.random.normal(jax.random.key(0, impl=impl)) for impl in ("threefry2x32", "rbg")],
    )


def test_library_functions_are_not_opaque():
    assert TracedFunction(apply_library_functions, VECTOR).opaque_primitives == set()


def compute_example_digests():
    functions = [apply_library_functions, *OPAQUE_FUNCTIONS.values()]
    return [TracedFunction(function, VECTOR).digest for function in functions]


@pytest.mark.slow
def test_digests_are_equal_across_processes():
    script = f"""
import sys
sys.path += [{str(ROOT / "tests")!r}, {str(Path(__file__).parent)!r}]
import test_digest
print(*test_digest.compute_example_digests())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == compute_example_digests()


def test_digest_ignores_function_names():
    def double_vector(x):
        return x * 2

    named, anonymous = jax.jit(double_vector), jax.jit(lambda y: y * 2)
    assert TracedFunction(named, VECTOR).digest == TracedFunction(anonymous, VECTOR).digest


def make_large_array(middle_value):
    """Return an array whose middle element NumPy's `repr` omits."""
    array = np.zeros(5000, np.float32)
    array[2500] = middle_value
    return array


def sample_threefry(is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        return jax.random.bits(jax.random.key(0), (4,))


class HashableArray(np.ndarray):
    __hash__ = object.__hash__  # JAX requires hashable parameters


ARRAY_PRIMITIVE = make_primitive("array_primitive")


@pytest.mark.parametrize(
    ("function", "variants"),
    [
        pytest.param(lambda x, value: x * value, (1.0, 1.0000001), id="literal_value"),
        pytest.param(lambda x, dtype: dtype(0), (np.int32, np.uint32), id="literal_dtype"),
        pytest.param(lambda x, shape: np.zeros(shape), ((2, 3), (3, 2)), id="constant_shape"),
        pytest.param(lambda x, value: x[0] + make_large_array(value), (1, 2), id="constant_value"),
        pytest.param(lambda x, dtype: x.astype(dtype), (np.int32, np.uint32), id="output_dtype"),
        pytest.param(lambda x, shape: x.reshape(shape), ((1, 4), (4, 1)), id="output_shape"),
        pytest.param(lambda x, step: (x, -x)[::step], (1, -1), id="output_order"),
        pytest.param(
            lambda x, mode: x.at[x.argmax()[None]].get(mode=mode), ("clip", "fill"), id="enum"
        ),
        pytest.param(lambda x, y: lax.map(lambda z: z + y, x), (1.0, 2.0), id="nested_jaxpr"),
        pytest.param(lambda x, flag: sample_threefry(flag), (False, True), id="threefry_option"),
        pytest.param(
            lambda x, impl: jax.random.key_data(jax.random.key(0, impl=impl)),
            ("threefry2x32", "philox4x32"),
            id="prng_impl",
        ),
        pytest.param(
            lambda x, value: ARRAY_PRIMITIVE.bind(
                x, table=make_large_array(value).view(HashableArray)
            ),
            (1, 2),
            id="array_parameter",
        ),
    ],
)
def test_digest_distinguishes_computations(function, variants):
    def trace_variant(variant):
        return TracedFunction(lambda x: function(x, variant), VECTOR)

    first, second = variants
    assert trace_variant(first).digest == trace_variant(first).digest
    assert trace_variant(first).digest != trace_variant(second).digest


def test_compute_digest_covers_nested_arrays():
    assert compute_digest([make_large_array(1)]) != compute_digest([make_large_array(2)])
    assert compute_digest([np.array([0.1])]) != compute_digest([np.array([0.1 + 1e-12])])


def find_opaque_primitives(agent, task):
    """Trace initialization, one round and evaluation, with every CPU optimization enabled."""
    agent, task = prepare_run(agent, task, steps=10_000)
    train = TrainFunction(agent, task, round_count=1, is_episodic=False)

    def train_and_evaluate(key):
        state, metrics = train.step(train.init(key))
        evaluation = run_episodes(agent, task, state.params, key, episodes=2, is_random=False)
        return state, metrics, evaluation

    with use_context(create_context("cpu", is_small=True)):
        return TracedFunction(train_and_evaluate, make_root_key(0)).opaque_primitives


# These have continuous actions, or download a data set.
EXCLUDED_ENVS = (
    "MNISTBandit-bsuite",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
    "PointRobot-misc",
    "Reacher-misc",
    "Swimmer-misc",
)
SUITE_ENVS = ("pgx:2048", "jumanji:Snake-v1")
QUICK_ENV = "Coins"  # all three agents accept it


@pytest.mark.parametrize(
    "env",
    [
        env if env == QUICK_ENV else pytest.param(env, marks=pytest.mark.slow)
        for env in (*registry.list_names(), *SUITE_ENVS)
        if env not in EXCLUDED_ENVS
    ],
)
@pytest.mark.slow
def test_builtin_programs_are_not_opaque(env):
    if env in SUITE_ENVS:
        pytest.importorskip(env.partition(":")[0])
    task = make_env_task(env)
    agents = [jaxql.DQN(), jaxql.PQN()]
    if task.num_states is not None:
        agents.append(jaxql.Tabular())
    for agent in agents:
        assert find_opaque_primitives(agent, task) == set(), type(agent)


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        jaxql.DQN(head="categorical", prioritized=True, noisy=True, dueling=True, double=True),
        jaxql.DQN(head="quantile", munchausen=True, norm="layer"),
        jaxql.DQN(head="implicit"),
        jaxql.PQN(recurrent=True),
        jaxql.Tabular(n_step=3, planning_steps=2),
        jaxql.Tabular(rule="sarsa", trace_decay=0.5),
        jaxql.Tabular(rule="double_q"),
    ],
)
def test_agent_variants_are_not_opaque(agent):
    assert find_opaque_primitives(agent, make_env_task(QUICK_ENV)) == set()


def test_host_environment_is_opaque_only_in_callback():
    task = make_env_task("gymnasium:CartPole-v1")
    assert find_opaque_primitives(jaxql.PQN(), task) == {"buffer_callback"}
