"""Presets: named hyperparameters and budgets. Each lists only what differs from the defaults."""

from typing import Any, NamedTuple

from jaxql.agents import AGENTS, Agent
from jaxql.parsing import parse_choice


class Preset(NamedTuple):
    settings: dict[str, object]
    steps: int | None = None
    episodes: int | None = None
    eval_episodes: int = 32


def _make_preset(
    steps: int | None = None,
    episodes: int | None = None,
    eval_episodes: int = 32,
    **settings: object,
) -> Preset:
    return Preset(settings, steps, episodes, eval_episodes)


ANY_ENV = "*"
# For presets that were tuned on raw observations, with returns that continue after exploration.
_UNSCALED: dict[str, Any] = {"normalize_observations": False, "cut_returns": False}
_BASIC_NETWORK: dict[str, Any] = {
    **_UNSCALED,
    "norm": "none",
    "initializer": "uniform",
    "max_grad_norm": None,
}
# The best policy scores 0.74 against a threshold of 0.7, a gap that 32 episodes cannot resolve.
_FROZEN_LAKE = _make_preset(500_000, learning_rate=0.05, epsilon=0.5, eval_episodes=2000)
# For an agent that extends no built-in one.
_CUSTOM_AGENT = _make_preset(200_000)

# (agent, name, environment): a suffix such as "-MinAtar" stands for a family.
PRESETS: dict[tuple[str, str, str], Preset] = {
    ("dqn", "general", ANY_ENV): _make_preset(200_000),
    ("pqn", "general", ANY_ENV): _make_preset(500_000),
    ("tabular", "general", ANY_ENV): _make_preset(100_000),
    ("pqn", "recurrent", ANY_ENV): _make_preset(
        1_000_000,
        recurrent=True,
        rollout_steps=128,
        minibatches=4,
        epochs=4,
        hidden=(32,),
        td_lambda=0.95,
    ),
    ("dqn", "rainbow", ANY_ENV): _make_preset(
        200_000,
        head="categorical",
        atoms=51,
        double=True,
        dueling=True,
        prioritized=True,
        noisy=True,
        n_step=3,
        epsilon=0.0,
        epsilon_decay=0.05,
    ),
    ("dqn", "tuned", "CartPole-v1"): _make_preset(
        100_000,
        **_UNSCALED,
        hidden=(32, 32),
        rollout_steps=64,
        n_step=32,
        buffer_size=40_000,
        updates_per_round=8,
        loss="huber",
        learning_rate=5.5e-3,
        gamma=0.998,
        epsilon=0.25,
        epsilon_decay=0.22,
        reward_scale=0.012,
    ),
    ("dqn", "tuned", "gymnasium:LunarLander-v3"): _make_preset(
        160_000,
        n_step=8,
        gamma=0.995,
        updates_per_round=32,
        epsilon=0.05,
        epsilon_decay=0.2,
        buffer_size=100_000,
    ),
    ("tabular", "tuned", "gymnasium:Blackjack-v1"): _make_preset(
        150_000, gamma=1.0, learning_rate=0.02, epsilon=0.6, eval_episodes=5000
    ),
    ("dqn", "tuned", "Acrobot-v1"): _make_preset(
        400_000,
        hidden=(64, 64, 64),
        n_step=2,
        buffer_size=100_000,
        updates_per_round=64,
        learning_rate=4e-3,
        epsilon=0.05,
        epsilon_decay=0.2,
    ),
    ("dqn", "tuned", "MountainCar-v0"): _make_preset(
        600_000,
        **_UNSCALED,
        hidden=(32, 32),
        rescale_inputs=True,
        num_envs=32,
        n_step=10,
        buffer_size=200_000,
        learning_rate=4e-3,
        epsilon=0.02,
        epsilon_decay=0.1,
        reward_scale=0.03,
    ),
    ("pqn", "tuned", "CartPole-v1"): _make_preset(
        200_000,
        **_UNSCALED,
        reward_scale=0.1,
        hidden=(32, 32),
        td_lambda=0.95,
        learning_rate=6e-3,
        gamma=0.996,
        epsilon=0.05,
        epsilon_decay=0.4,
    ),
    ("pqn", "tuned", "Acrobot-v1"): _make_preset(
        700_000,
        **_UNSCALED,
        num_envs=128,
        rollout_steps=16,
        minibatches=16,
        td_lambda=0.8,
        learning_rate=5e-3,
        gamma=0.995,
        epsilon_start=0.7,
        epsilon=0.05,
        epsilon_decay=1.0,
        reward_scale=0.02,
    ),
    ("pqn", "tuned", "MountainCar-v0"): _make_preset(
        1_200_000,
        **_UNSCALED,
        hidden=(48, 48),
        rescale_inputs=True,
        td_lambda=0.7,
        learning_rate=6e-3,
        gamma=0.985,
        reward_scale=0.1,
        epsilon=0.02,
        epsilon_decay=0.0,
    ),
    ("pqn", "tuned", "-MinAtar"): _make_preset(
        10_000_000,
        **_UNSCALED,
        num_envs=128,
        minibatches=32,
        hidden=(128,),
        norm="layer",
        learning_rate=5e-4,
        td_lambda=0.65,
        epsilon=0.05,
        epsilon_decay=0.1,
        reward_scale=1.0,
    ),
    # Optimistic initial values explore Taxi. A large epsilon would degrade the on-policy rules.
    ("tabular", "tuned", "gymnasium:Taxi-v4"): _make_preset(1_000_000, initial_value=20.0),
    ("tabular", "tuned", "gymnasium:CliffWalking-v1"): _make_preset(
        100_000, learning_rate_decay=0.0
    ),
    ("tabular", "tuned", "gymnasium:FrozenLake-v1"): _FROZEN_LAKE,
    ("tabular", "tuned", "FrozenLake-misc"): _FROZEN_LAKE,
    ("tabular", "tuned", "gymnasium:FrozenLake8x8-v1"): _make_preset(
        2_000_000, learning_rate=0.05, epsilon=0.3, gamma=0.999, eval_episodes=2000
    ),
    # The workload of the throughput benchmark, which the other libraries run too.
    ("dqn", "reference", ANY_ENV): _make_preset(
        500_000,
        **_BASIC_NETWORK,
        hidden=(120, 84),
        num_envs=10,
        rollout_steps=1,
        updates_per_round=1,
        n_step=1,
        learning_rate=2.5e-4,
        learning_rate_decay=0.0,
        reward_scale=1.0,
        buffer_size=10_000,
        learning_starts=1000,
        target_period=50,
        epsilon=0.05,
        epsilon_decay=250_000.0,
    ),
    ("dqn", "classic", ANY_ENV): _make_preset(
        episodes=600,
        **_BASIC_NETWORK,
        hidden=(128, 128),
        gamma=0.98,
        learning_rate=5e-4,
        learning_rate_decay=0.0,
        loss="huber",
        reward_scale=0.01,
        n_step=1,
        buffer_size=50_000,
        batch_size=32,
        updates_per_round=10,
        learning_starts=2001,
        target_period=20,
        epsilon_start=0.08,
        epsilon=0.01,
        epsilon_decay=1400.0,
    ),
    ("tabular", "classic", "Grid"): _make_preset(
        episodes=10, learning_rate=0.5, learning_rate_decay=0.0, gamma=0.9, epsilon=0.2
    ),
    # The classic rule, Q += 0.1 * (r + 0.9 * (max Q' - Q)), is the ordinary one with no discount
    # and a learning rate of 0.09, on a table that is larger by 1 / 0.9.
    ("tabular", "classic", "Coins"): _make_preset(
        episodes=80, learning_rate=0.09, learning_rate_decay=0.0, gamma=1.0, epsilon=0.1
    ),
}

# Gymnasium's reward thresholds.
SOLVED_THRESHOLDS = {
    "CartPole-v1": 475.0,
    "Acrobot-v1": -100.0,
    "MountainCar-v0": -110.0,
    "FrozenLake-misc": 0.7,
    "gymnasium:FrozenLake-v1": 0.7,
    "gymnasium:FrozenLake8x8-v1": 0.85,
    "gymnasium:CartPole-v1": 475.0,
    "gymnasium:Acrobot-v1": -100.0,
    "gymnasium:MountainCar-v0": -110.0,
    "gymnasium:LunarLander-v3": 200.0,
}


def _matches_env(pattern: str, env_name: str) -> bool:
    return pattern in (ANY_ENV, env_name) or (pattern[0] == "-" and env_name.endswith(pattern))


def list_presets(agent_name: str, env_name: str | None) -> dict[str, Preset]:
    """Return the presets of an agent on a registered environment, with the default first."""
    matches = {
        name: preset
        for (preset_agent, name, env_pattern), preset in PRESETS.items()
        if preset_agent == agent_name and _matches_env(env_pattern, env_name or "")
    }
    return dict(sorted(matches.items(), key=lambda item: item[0] != "tuned"))


def find_preset(agent_class: type[Agent], env_name: str | None, name: str | None = None) -> Preset:
    """Return a preset by `name`; by default `tuned` where there is one, and otherwise `general`."""
    base_names = [key for key, base in AGENTS.items() if issubclass(agent_class, base)]
    candidates = list_presets(base_names[0], env_name) if base_names else {"general": _CUSTOM_AGENT}
    candidates["default"] = next(iter(candidates.values()))
    return candidates[parse_choice("preset", "default" if name is None else name, candidates)]
