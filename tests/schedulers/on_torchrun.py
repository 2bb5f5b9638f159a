"""torchrun with its default rendezvous, on two hosts with a disk each."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.helpers.hosts import Cluster, obstacle, results
from tests.helpers.launching import EXAMPLES, example, launch
from tests.schedulers.jobs import Holds, assert_same_end, latest, wait_until

pytestmark = pytest.mark.timeout(900)

KILLED_AT, TERMINATED_AT = 7, 11


def torchrun(node, first_host, remote):
    return subprocess.run([EXAMPLES / "torchrun.sh", str(node), first_host, remote]).returncode


def terminate_agent_of(worker):
    psutil.Process(worker).parent().terminate()


def test_a_killed_worker_is_restarted_and_a_preempted_job_goes_on_with_empty_disks(tmp_path):
    assert not obstacle()
    holds, remote = Holds(tmp_path / "holds", KILLED_AT, TERMINATED_AT), tmp_path / "remote"
    with Cluster(tmp_path) as cluster:
        cluster.environment |= holds.environment

        def start():
            hosts = [cluster.add(), cluster.add()]
            return hosts, [host.start(torchrun, node, hosts[0].name, remote) for node, host in enumerate(hosts)]

        hosts, agents = start()
        workers = [holds.reach(KILLED_AT, rank) for rank in (0, 1)]
        wait_until(lambda: latest(remote) == 5)
        hosts[1].call(os.kill, workers[1], signal.SIGKILL)
        holds.release(KILLED_AT)

        for host, worker in [(host, holds.reach(TERMINATED_AT, rank)) for rank, host in enumerate(hosts)]:
            host.call(terminate_agent_of, worker)
        assert all(results(agents))
        holds.release(TERMINATED_AT)
        assert TERMINATED_AT <= latest(remote) < 20
        assert results(start()[1], timeout=300) == [0, 0]

    assert holds.updates() == [*range(1, KILLED_AT + 1), *range(6, 21)]
    launch(2, example, "elastic_fsdp.py", [tmp_path / "store", tmp_path / "unbroken"], init=False)
    assert_same_end(remote, tmp_path / "unbroken")
