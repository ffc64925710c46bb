from pathlib import Path

import pytest
from helpers import TINY_DQN, format_flags

from jaxql.profiling import breakdown


@pytest.mark.slow
def test_profile_reports_consistent_rates_and_flops(cli):
    options = format_flags(TINY_DQN | {"steps": 6400, "plot": "p.png", "trace": "trace"})
    options += ["--seeds", 1, 4]
    rows = cli("profile", "dqn", "--env", "CartPole-v1", *options, "--json")["rows"]
    assert [row["seeds"] for row in rows] == [1, 4]
    for row in rows:
        assert row["env_steps_per_second"] == pytest.approx(16 * row["updates_per_second"])
        assert row["compile_seconds"] > 0 and row["peak_memory_bytes"] > 0
        fractions = row["time_shares"]
        assert (
            min(fractions[scope] for scope in ("rollout", "replay", "learning", "evaluation")) > 0
        )
        assert fractions["learning"] > fractions["environment"]  # whose steps are in the rollout
        # A pass through 4-8-2 is 96 operations. An update of 8 rows makes two, and a backward pass
        # of 96 for the weights and 32 for the hidden layer; there is one for every 16 steps.
        per_step = 96 + 8 * (2 * 96 + 96 + 32) / 16
        assert row["flops_per_second"] == pytest.approx(per_step * row["env_steps_per_second"])
    assert Path("p.png").exists() and list(Path("trace").rglob("perfetto_trace.json.gz"))


def test_unnamed_matmul_takes_scope_of_consumer():
    hlo = """
  %dot.1 = f32[8,8] dot(%a, %b)
  %bitcast.2 = f32[64] bitcast(%dot.1)
  %relu = f32[64] fusion(%bitcast.2), metadata={op_name="jit(f)/learning/max"}
  %count = s32[] fusion(%c), metadata={op_name="jit(f)/add"}
  %store = f32[64] fusion(%relu, %count), metadata={op_name="jit(f)/replay/set"}
"""
    scopes = breakdown._map_kernels_to_scopes(hlo)
    assert [scopes[x] for x in ("dot.1", "relu", "count")] == ["learning", "learning", "other"]
