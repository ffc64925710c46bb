"""The list of registered environments with their presets."""

from typing import TypedDict

from jaxql.agents import AGENTS
from jaxql.experiment import presets

DOWNLOADING_ENVS = ("MNISTBandit-bsuite",)  # constructing one of these uses the network


class Catalog(TypedDict):
    environments: dict[str, dict[str, list[str]]]  # preset names, by environment and agent
    continuous: list[str]  # environments with continuous actions, which Q-learning cannot use
    downloads: list[str]


def environments() -> Catalog:
    """Return the registered JAX environments with each agent's presets, and the unusable ones."""
    from jaxql.envs import registry

    catalog = Catalog(environments={}, continuous=[], downloads=list(DOWNLOADING_ENVS))
    for env_name in registry.list_names():
        has_discrete_observations = False
        if env_name not in DOWNLOADING_ENVS:
            env, params = registry.find_by_name(env_name).make_gymnax_env({})
            if not hasattr(env.action_space(params), "n"):
                catalog["continuous"].append(env_name)
                continue
            has_discrete_observations = hasattr(env.observation_space(params), "n")
        catalog["environments"][env_name] = {
            agent_name: list(presets.list_presets(agent_name, env_name))
            for agent_name, agent_class in AGENTS.items()
            if has_discrete_observations or not agent_class.is_tabular
        }
    return catalog
