import pytest
from helpers import ROOT, TINY_DQN
from PIL import Image

import jaxql


def count_frames(path):
    with Image.open(path) as image:
        return image.n_frames


@pytest.mark.slow
def test_watch_writes_frame_per_step(cli):
    cli("watch", ROOT / "tests/fixtures/format-1/tabular", "--run", 2, "--out", "grid.gif")
    assert count_frames("grid.gif") == 5


@pytest.mark.slow
def test_watch_renders_acrobot():
    result = jaxql.train("dqn", "Acrobot-v1", **TINY_DQN, seeds=1, steps=1)
    assert count_frames(jaxql.watch(result, "acrobot.gif")) > 60


@pytest.mark.slow
def test_watch_rejects_env_without_renderer():
    result = jaxql.train("tabular", "gymnasium:Taxi-v4", steps=1)
    with pytest.raises(jaxql.JaxqlError, match="cannot be drawn"):
        jaxql.watch(result, "taxi.gif")
