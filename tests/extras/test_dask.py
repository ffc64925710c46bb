import os
import signal

from helpers import TINY_DQN, assert_results_equal

import jaxql
from jaxql.runner import remote

JOB = {**TINY_DQN, "seeds": 6, "steps": 200_000}


def test_dask_result_is_bit_identical_after_worker_is_killed(monkeypatch):
    from distributed import Client, LocalCluster

    monkeypatch.setattr(remote, "SLICE_SECONDS", 0.1)
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        pids_to_kill = [min(client.run(os.getpid).values())]

        def kill_worker(progress):
            if progress.fraction > 0.1 and pids_to_kill:
                os.kill(pids_to_kill.pop(), signal.SIGKILL)

        actual = jaxql.train(
            "dqn", "CartPole-v1", **JOB, executor=client.get_executor(), on_progress=kill_worker
        )
    assert not pids_to_kill
    assert_results_equal(actual, jaxql.train("dqn", "CartPole-v1", **JOB))
