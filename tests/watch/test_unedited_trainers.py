"""Scripts that know nothing of casckpt, under `casckpt run` with a bucket, killed and moved to empty disks.

Each script trains for 32 steps, and saves every 4. Set CASCKPT_KILL_ROUNDS for more rounds than one. To spare the
imports, a script runs in a fork of a warm process, for as long as a shell stands in for it as the command.
"""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent import futures

import pytest

import casckpt
from tests.helpers import warm
from tests.helpers.runs import eventually

TRAIN = "tests.watch.unedited.launch.train"
STAND_IN = "touch started; until test -e killed -o -e finished; do sleep 0.05; done; test -e finished || kill -9 $$"
ROUNDS = int(os.environ.get("CASCKPT_KILL_ROUNDS", "1"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(os.name != "posix", reason="it kills process groups"),
]


def latest_in(url):
    with contextlib.suppress(casckpt.NotFoundError):
        return casckpt.Store(url).info().step
    return 0


def live(disk, url, options, script, plan=None):
    """Returns the exit code of `casckpt run`, and what the script's launcher returned."""
    disk.mkdir(exist_ok=True)
    for name in ("started", "pushed", "killed", "finished"):
        (disk / name).unlink(missing_ok=True)
    before = latest_in(url)
    command = [sys.executable, "-m", "casckpt", "run", "out", "ckpt", "--remote", url, *options, "--"]
    with (
        futures.ThreadPoolExecutor(1) as pool,
        subprocess.Popen([*command, "sh", "-c", STAND_IN], cwd=disk, start_new_session=True) as process,
    ):
        try:
            eventually((disk / "started").exists)
            training = pool.submit(warm.call, TRAIN, disk, script=script, plan=plan, group=process.pid)
            while not futures.wait([training], 0.2).done:
                if not (disk / "pushed").exists() and latest_in(url) > before:
                    (disk / "pushed").touch()
            (disk / ("killed" if training.result() == warm.KILLED else "finished")).touch()
            return process.wait(300), training.result()
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("script", ["trainer", "lightning", "accelerate", "one_file"])
def test_it_ends_as_an_unbroken_run_does(tmp_path, s3_url, script, seed):
    # Lightning trusts its best checkpoint only under the same path, so every disk is mounted in the same place.
    chance, disk = random.Random(f"{script} {seed}"), tmp_path / "disk"
    options = ["--keep-last", "1", "--delete-originals"] if script == "accelerate" else ["--keep-last", "1"]
    for while_writing in (False, True):
        plan = {
            "seed": chance.random(),
            "step": chance.randint(5, 13),
            "while_writing": while_writing,
            "whole_machine": chance.random() < 0.5,
        }
        code, _ = live(disk, s3_url, options, script, plan)
        assert code == (-signal.SIGKILL if plan["whole_machine"] else 128 + signal.SIGKILL)
        # Every other round keeps the disk with the half-written checkpoint on it.
        if is_moved := not while_writing or seed % 2 == 0:
            shutil.rmtree(disk)
    pushed = latest_in(s3_url)
    code, (result, steps) = live(disk, s3_url, options, script)
    assert code == 0 and (result, 32) == warm.call(TRAIN, tmp_path / "unbroken", script=script)
    resumed_from = 32 - steps
    assert pushed >= 8 and (resumed_from == pushed if is_moved else resumed_from >= pushed)
    assert latest_in(s3_url) == 32 and not casckpt.Store(s3_url).verify().damaged
