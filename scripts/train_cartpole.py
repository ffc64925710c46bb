"""Train 32 DQN seeds on CartPole. It accepts every flag of `jaxql train`; see --help."""

import sys

from jaxql.cli import run

if __name__ == "__main__":
    run(["train", "dqn", "--env", "CartPole-v1", *sys.argv[1:]])
