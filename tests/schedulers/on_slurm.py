"""A one-node Slurm warns, ends and requeues the examples. Each comes back on an empty disk."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.helpers.launching import EXAMPLES, assert_same
from tests.schedulers.jobs import Holds, assert_same_end, require_only_loopback, wait_until

pytestmark = pytest.mark.timeout(600)

SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def output_of(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, **options).strip()


@pytest.fixture(scope="module", autouse=True)
def slurm():
    require_only_loopback()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(*command):
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)

        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        (folder / "spool").mkdir()
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        output_of("mungekey", f"--keyfile={folder}/munge.key")
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D", "-c")
        start("slurmd", "-D")
        wait_until(lambda: output_of("sinfo", "--noheader", "--format=%t") == "idle")
        yield


def await_state(job, state):
    def has_state():
        now = output_of("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")
        assert now == state or now in ("PENDING", "RUNNING", "COMPLETING")
        return now == state

    wait_until(has_state)


def bring_time_limit_near(job):
    """Slurm sends the warning at its next look at the limits, within half a minute."""
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=2")


def preempt(job):
    output_of("scontrol", "requeue", job)


def interrupt(job, how, holds, step, disk):
    """Returns once the job has been requeued, and can start again on an empty disk."""
    holds.reach(step)
    how(job)
    await_state(job, "PENDING")
    holds.release(step)
    for name in ("ckpt", "out"):
        shutil.rmtree(disk / name, ignore_errors=True)
    # A start within the second of the requeue would get a credential that Slurm has revoked.
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=240", "StartTime=now+3")


def sbatch(disk, holds, *command):
    return output_of("sbatch", "--parsable", EXAMPLES / "slurm.sbatch", *command, cwd=disk, env=os.environ | holds)


@pytest.fixture
def disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    yield disk
    for log in [*disk.glob("*.out"), *disk.glob("logs/*.out"), *disk.glob("logs/*.err")]:
        print(log.read_text()[-5000:])


def test_a_run_is_warned_and_then_preempted(tmp_path, disk):
    holds, remote, script = Holds(tmp_path / "holds", 13, 37), tmp_path / "remote", EXAMPLES / "plain_loop.py"
    job = sbatch(disk, holds.environment, "python", script, remote)
    interrupt(job, bring_time_limit_near, holds, 13, disk)
    interrupt(job, preempt, holds, 37, disk)
    await_state(job, "COMPLETED")
    assert holds.updates() == [*range(1, 61)]
    output_of(sys.executable, script, tmp_path / "unbroken", cwd=tmp_path)
    assert_same_end(remote, tmp_path / "unbroken")


def test_submitit_requeues_after_the_last_push(tmp_path, disk):
    holds, remote, script = Holds(tmp_path / "holds", 13, 37), tmp_path / "remote", EXAMPLES / "submitit_job.py"
    command = [sys.executable, script, remote]
    client = subprocess.Popen(command, cwd=disk, env=os.environ | holds.environment, stdout=subprocess.PIPE, text=True)
    try:
        job = wait_until(lambda: output_of("squeue", "--noheader", "--format=%i"))
        interrupt(job, bring_time_limit_near, holds, 13, disk)
        interrupt(job, preempt, holds, 37, disk)
        assert client.communicate(timeout=240)[0].endswith("finished at step 60\n")
    finally:
        client.kill()
    assert holds.updates() == [*range(1, 61)]
    unbroken = "import runpy, sys; runpy.run_path(sys.argv[1])['Training']()(sys.argv[2])"
    output_of(sys.executable, "-c", unbroken, script, tmp_path / "unbroken", cwd=tmp_path)
    assert_same_end(remote, tmp_path / "unbroken")


def test_an_unedited_trainer_under_casckpt_run(tmp_path, disk):
    holds, remote = Holds(tmp_path / "holds", 10, 22), tmp_path / "remote"
    trainer = ("python", Path(__file__).parents[1] / "watch" / "unedited" / "with_one_file.py")
    job = sbatch(disk, holds.environment, "casckpt", "run", "out", "ckpt", "--remote", remote, "--", *trainer)
    interrupt(job, bring_time_limit_near, holds, 10, disk)
    interrupt(job, preempt, holds, 22, disk)
    await_state(job, "COMPLETED")
    # It saves every fourth step by itself.
    assert holds.updates() == [*range(1, 11), *range(9, 23), *range(21, 33)]
    output_of(*trainer, cwd=tmp_path)
    output_of("casckpt", "restore", remote, "latest", tmp_path / "restored")
    assert_same(*(torch.load(tmp_path / folder / "ckpt.pt") for folder in ("restored", "out")))
