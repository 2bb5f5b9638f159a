"""Ray Train loses a worker, and then a node after a notice. Each time it goes on with an empty disk."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ray.cluster_utils import Cluster

from casckpt._base.system import is_process_alive
from tests.helpers.launching import EXAMPLES
from tests.helpers.runs import steps_in
from tests.schedulers.jobs import Holds, assert_same_end, latest, require_only_loopback, wait_until

pytestmark = pytest.mark.timeout(1200)

KILLED_AT, NOTICE_AT, PREEMPTED_AT = 30, 52, 72
SMALL = {"object_store_memory": 100 << 20}


@pytest.fixture
def holds(tmp_path):
    return Holds(tmp_path / "holds", KILLED_AT, NOTICE_AT, PREEMPTED_AT)


@pytest.fixture
def cluster(tmp_path, holds, monkeypatch):
    require_only_loopback()
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray makes itself a token there.
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo", "no_proxy": "*", "NO_PROXY": "*"}
    settings["RAY_worker_niceness"] = "0"  # On a busy machine its workers would take minutes to start.
    for name, value in (holds.environment | settings).items():
        monkeypatch.setenv(name, value)
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **SMALL})
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    yield cluster
    cluster.shutdown()


def start(folder):
    folder.mkdir()
    places = [folder / name for name in ("store", "remote", "results")]
    with open(folder / "output", "w") as output:
        return subprocess.Popen([sys.executable, EXAMPLES / "ray_train.py", *places], stdout=output, stderr=output)


def workers_logs(cluster):
    return "".join(log.read_text() for log in Path(cluster.head_node.get_logs_dir_path()).glob("train/*worker*.log"))


def test_a_killed_worker_and_a_preempted_node(tmp_path, cluster, holds):
    node, job = cluster.add_node(num_cpus=2, **SMALL), start(broken := tmp_path / "broken")
    store, remote = broken / "store", broken / "remote"
    try:
        workers = [holds.reach(KILLED_AT, rank) for rank in (0, 1)]
        wait_until(lambda: latest(remote) == 25)
        os.kill(workers[1], signal.SIGKILL)
        wait_until(lambda: not any(map(is_process_alive, workers)))
        shutil.rmtree(store)
        holds.release(KILLED_AT)

        holds.reach(NOTICE_AT)
        drain = ["drain-node", "--node-id", node.node_id, "--reason", "DRAIN_NODE_REASON_PREEMPTION"]
        drain += ["--reason-message", "test", "--deadline-remaining-seconds", "600"]
        subprocess.run([sys.executable, "-m", "ray.scripts.scripts", *drain], check=True)
        wait_until(lambda: all(f"Rank {rank} received preemption signal" in workers_logs(cluster) for rank in (0, 1)))
        holds.release(NOTICE_AT)

        workers = [holds.reach(PREEMPTED_AT, rank) for rank in (0, 1)]
        last = wait_until(lambda: latest(remote) >= NOTICE_AT and latest(remote))
        cluster.remove_node(node, allow_graceful=False)
        wait_until(lambda: not any(map(is_process_alive, workers)))
        shutil.rmtree(store)
        holds.release(PREEMPTED_AT)
        cluster.add_node(num_cpus=2, **SMALL)
        assert job.wait(300) == 0
    finally:
        job.kill()
        print(output := (broken / "output").read_text())

    assert holds.updates() == [*range(1, KILLED_AT + 1), *range(26, PREEMPTED_AT + 1), *range(last + 1, 101)]
    assert "result: {'step': 100, 'loss': " in output
    reported = {path.read_text() for path in broken.glob("results/*/checkpoint_*/step")}
    assert reported & {"75", "100"} == {"100"}, "Ray has rotated its own folders"
    assert steps_in(remote) == [last, 75, 100]
    assert "pushed step 100" in workers_logs(cluster) and "Logging error" not in output
    assert start(tmp_path / "unbroken").wait(300) == 0
    assert_same_end(remote, tmp_path / "unbroken" / "remote")
