"""The digest of a Gymnasium environment covers its code and data, or is marked unverifiable."""

import ast
import importlib
import linecache
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium import wrappers
from helpers import ROOT, make_env_task

import jaxql
from jaxql.envs import registry
from jaxql.runner import pickling

# The probe never reaches step 1000, so only the snapshot can detect an edit to `get_reward`.
SOURCE = '''
import abc, collections, dataclasses, enum, functools, logging, os, threading, time
from typing import NamedTuple
import gymnasium
import numpy as np
import chain_config

SCALE = 2.0
HISTORY = []
LOGGER = logging.getLogger("chain")

class Move(enum.IntEnum):
    LEFT = 0
    RIGHT = 1

class Point(NamedTuple):
    x: int = 3

@dataclasses.dataclass
class Weights:
    values: list = dataclasses.field(default_factory=lambda: [0.25])
    offset: float = 0.125

@functools.cache
def get_penalty():
    return 7.0

def make_multiplier(factor):
    return lambda x: factor * x

class Base(gymnasium.Env, abc.ABC):
    size = 5

class Chain(Base):
    """A docstring."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)
    size = 5
    table = np.array([11, 12])
    metadata = {"render_modes": [], "cost": 31}

    def __init__(self, unused=0):
        self.multiply = make_multiplier(13)
        self.first, self.second = (lambda: 21 if SCALE else 23), (lambda: 22)
        self.spaces = [self.action_space, gymnasium.spaces.Discrete(4)]
        self.names = {"a", "b", "c"}
        self.recent = collections.deque([17], maxlen=3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    @property
    def extra(self):
        return 19

    def get_reward(self, bonus=5.0):
        LOGGER.debug("goal")
        reward = chain_config.PRIZE + bonus + SCALE + get_penalty() + Chain.table[0]
        if self.time > 2000:
            reward -= np.sqrt(Point().x + Weights().offset)
            reward += 100
        return self.multiply(reward) + Move.RIGHT

    def step(self, action):
        self.time += 1
        reward = self.get_reward() if self.time == 1000 else 0.0
        return int(action), reward, False, self.time == 1000, {}

    def render(self):
        return "frame"

TRAIN_STEPS = 3000
'''
CONFIG = "PRIZE = 10\nLEARNING_RATE = 0.1\n"


@pytest.fixture
def import_module(tmp_path, monkeypatch):
    """Return a function that writes `chain_env.py` and `chain_config.py`, and imports them."""

    def unload_modules():
        for name in ("chain_env", "chain_config"):
            sys.modules.pop(name, None)

    def write_and_import(source=SOURCE, config=CONFIG):
        Path("chain_env.py").write_text(source)
        Path("chain_config.py").write_text(config)
        unload_modules()
        linecache.clearcache()
        importlib.invalidate_caches()
        return importlib.import_module("chain_env")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write_and_import
    unload_modules()


def get_verified_digest(env, **env_params):
    factory, _ = registry.find_env(env)
    dynamics = factory.make_task(env_params).dynamics
    assert dynamics.is_verifiable
    return dynamics.digest


def edit_source(old, new):
    assert old in SOURCE
    return SOURCE.replace(old, new)


def run_notebook_cell(source, monkeypatch):
    """Execute `source` as IPython does: by statement, with its text only in `linecache`."""
    filename, namespace = "<cell-1>", {"__name__": "__main__"}
    entry = len(source), None, source.splitlines(keepends=True), filename
    monkeypatch.setitem(linecache.cache, filename, entry)
    for statement in ast.parse(source).body:
        exec(compile(ast.Module([statement], []), filename, "exec"), namespace)
    return namespace


BEHAVIOUR_EDITS = {
    "statement": ("reward += 100", "reward += 101"),
    "indentation": ("            reward += 100", "        reward += 100"),
    "default_argument": ("bonus=5.0", "bonus=6.0"),
    "global": ("SCALE = 2.0", "SCALE = 3.0"),
    "closure": ("make_multiplier(13)", "make_multiplier(14)"),
    "lambda": ("factor * x", "factor + x"),
    "second_lambda_on_line": ("lambda: 22", "lambda: 24"),
    "cached_function": ("return 7.0", "return 8.0"),
    "property": ("return 19", "return 20"),
    "class_array": ("[11, 12]", "[12, 12]"),
    "data_in_metadata": (": 31", ": 32"),
    "enum": ("RIGHT = 1", "RIGHT = 2"),
    "named_tuple_default": ("x: int = 3", "x: int = 4"),
    "dataclass_default": ("0.125", "0.5"),
    "dataclass_factory": ("[0.25]", "[0.5]"),
    "installed_module": ("import numpy as np", "import jax.numpy as np"),
}
COSMETIC_EDITS = {
    "comment": ("        self.time += 1", "\n        self.time += 1  # a comment"),
    "docstring": ("def step(self, action):", 'def step(self, action):\n        """Step."""'),
    "line_break": ("bonus + SCALE", "bonus + \\\n SCALE"),
    "annotation": ("bonus=5.0", "bonus: float = 5.0"),
    "future_import": ("import abc,", "from __future__ import annotations\nimport abc,"),
    "unrelated_statement": ("TRAIN_STEPS = 3000", "TRAIN_STEPS = 4000"),
    "render": ('"frame"', '"image"'),
}


@pytest.mark.parametrize("edit", BEHAVIOUR_EDITS)
def test_digest_changes_with_behaviour(import_module, edit):
    baseline = get_verified_digest(import_module().Chain)
    assert get_verified_digest(import_module(edit_source(*BEHAVIOUR_EDITS[edit])).Chain) != baseline


@pytest.mark.parametrize("edit", COSMETIC_EDITS)
def test_digest_ignores_cosmetic_edit(import_module, edit):
    baseline = get_verified_digest(import_module().Chain)
    assert get_verified_digest(import_module(edit_source(*COSMETIC_EDITS[edit])).Chain) == baseline


def test_digest_ignores_class_name(import_module):
    baseline = get_verified_digest(import_module().Chain)
    assert get_verified_digest(import_module(edit_source("Chain", "Renamed")).Renamed) == baseline


def test_digest_covers_only_config_attributes_that_are_read(import_module):
    baseline = get_verified_digest(import_module().Chain)
    assert get_verified_digest(import_module(config=CONFIG.replace("10", "11")).Chain) != baseline
    assert get_verified_digest(import_module(config=CONFIG.replace(".1", ".2")).Chain) == baseline


def test_digest_covers_arguments_attributes_and_wrappers(import_module):
    env_class = import_module().Chain
    baseline = get_verified_digest(env_class)
    assert get_verified_digest(env_class, unused=0) == get_verified_digest(env_class()) == baseline
    edited_env = env_class()
    edited_env.recent.append(18)
    digests = [
        baseline,
        get_verified_digest(env_class, unused=1),
        get_verified_digest(edited_env),
        get_verified_digest(lambda: wrappers.ClipReward(env_class(), 0, 1)),
        get_verified_digest(lambda: wrappers.ClipReward(env_class(), 0, 2)),
        get_verified_digest(lambda: wrappers.TransformReward(env_class(), lambda x: 2 * x)),
        get_verified_digest(lambda: wrappers.TransformReward(env_class(), lambda x: 3 * x)),
    ]
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.time = 0", "self.time, self.lock = 0, threading.Lock()"),
        ("self.time = 0", "self.time, self.start_time = 0, time.perf_counter_ns()"),
        ("self.time += 1", "self.time += 1; HISTORY.append(action)"),
        ("return 19", "return eval('SCALE')"),
        ("return 19", "import chain_config as config; return config.LEARNING_RATE"),
    ],
    ids=["opaque_object", "timestamp", "mutated_global", "eval", "local_import"],
)
def test_uncovered_state_is_unverifiable_with_stable_digest(import_module, old, new):
    env_class = import_module(edit_source(old, new)).Chain
    first, second = (make_env_task(env_class).dynamics for _ in range(2))
    assert not first.is_verifiable and first.digest == second.digest


def test_missing_source_is_unverifiable(import_module):
    import_module()
    namespace = {"__name__": "__main__"}
    exec(SOURCE, namespace)
    assert not make_env_task(namespace["Chain"]).dynamics.is_verifiable


def test_stale_source_is_unverifiable(import_module):
    env_class = import_module().Chain
    Path("chain_env.py").write_text(edit_source("reward += 100", "reward += 1"))
    assert not make_env_task(env_class).dynamics.is_verifiable


def test_stock_env_and_wrappers_are_verifiable():
    def make_wrapped_env():
        env = wrappers.RecordEpisodeStatistics(gymnasium.make("Acrobot-v1"))
        env = wrappers.NormalizeReward(wrappers.NormalizeObservation(env))
        env = wrappers.FrameStackObservation(wrappers.TimeAwareObservation(env), 2)
        return wrappers.StickyAction(wrappers.FlattenObservation(env), 0.25)

    assert get_verified_digest(make_wrapped_env) == get_verified_digest(make_wrapped_env)
    by_name = get_verified_digest("gymnasium:CartPole-v1")
    assert get_verified_digest(lambda: gymnasium.make("CartPole-v1")) == by_name


@pytest.mark.parametrize(
    ("page", "name"), [("README.md", "Shop"), ("docs/environments.md", "Doors")]
)
def test_documented_env_is_verifiable(import_module, page, name):
    text = (ROOT / page).read_text("utf-8")
    (source,) = re.findall(rf"^class {name}\(gymnasium.Env\):\n(?:(?: .*)?\n)+", text, re.M)
    module = import_module(f"import gymnasium\nimport numpy as np\n{source}")
    assert make_env_task(getattr(module, name)).dynamics.is_verifiable


def test_notebook_digest_is_equal_in_another_process(import_module, monkeypatch):
    source = edit_source("@functools.cache", "")  # a cache cannot be pickled by value
    expected = get_verified_digest(import_module(source).Chain)
    factory, _ = registry.find_env(run_notebook_cell(source, monkeypatch)["Chain"])
    assert get_verified_digest(factory) == expected
    code = (
        "import pickle, sys; dynamics = pickle.load(sys.stdin.buffer).make_task({}).dynamics; "
        "print(dynamics.digest, dynamics.is_verifiable)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        input=pickling.serialize_object(factory),
        env=os.environ | {"PYTHONHASHSEED": "random"},
    )
    assert output.decode().split() == [expected, "True"]


@pytest.mark.slow
def test_worker_rejects_patched_config_module(import_module):
    module = import_module()
    module.chain_config.PRIZE = 100
    with pytest.raises(jaxql.JaxqlError, match="worker process"):
        jaxql.train("tabular", module.Chain, seeds=1, steps=100)


@pytest.mark.slow
@pytest.mark.slow
def test_report_pools_only_equal_digests(import_module):
    results = []
    for seed, prize in enumerate(["10", "10", "11"]):
        env_class = import_module(config=CONFIG.replace("10", prize)).Chain
        results.append(jaxql.train("tabular", env_class, seeds=[seed], steps=100, eval_episodes=1))
    assert sorted(group["n"] for group in jaxql.report(results).groups) == [1, 2]
