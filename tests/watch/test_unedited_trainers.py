"""Scripts that know nothing of casckpt, under `casckpt run` with a bucket, killed and moved to empty disks.

Each script trains for 32 steps, and saves every 4. Set CASCKPT_KILL_ROUNDS for more rounds than one.
"""

import contextlib
import functools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import casckpt

SCRIPTS = Path(__file__).parent / "unedited"
ROUNDS = int(os.environ.get("CASCKPT_KILL_ROUNDS", "1"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(os.name != "posix", reason="it kills process groups"),
]


def training(script, *plan):
    return [sys.executable, SCRIPTS / "launch.py", SCRIPTS / f"with_{script}.py", *map(json.dumps, plan)]


def outcome(output):
    return [line for line in output.splitlines() if line.startswith(("result ", "steps "))]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    def train(script):
        return outcome(subprocess.check_output(training(script), cwd=tmp_path_factory.mktemp(script), text=True))

    return functools.cache(train)


def latest_in(url):
    with contextlib.suppress(casckpt.NotFoundError):
        return casckpt.Store(url).info().step
    return 0


def live(disk, url, options, command):
    """Returns the exit code and the output."""
    disk.mkdir(exist_ok=True)
    (disk / "pushed").unlink(missing_ok=True)
    before, deadline = latest_in(url), time.monotonic() + 300
    arguments = [sys.executable, "-m", "casckpt", "run", "out", "ckpt", "--remote", url, *options, "--", *command]
    with (
        open(disk / "output", "w") as output,
        subprocess.Popen(arguments, cwd=disk, stdout=output, start_new_session=True) as process,
    ):
        try:
            while process.poll() is None:
                assert time.monotonic() < deadline
                if not (disk / "pushed").exists() and latest_in(url) > before:
                    (disk / "pushed").touch()
                time.sleep(0.5)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, (disk / "output").read_text()


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("script", ["trainer", "lightning", "accelerate", "one_file"])
def test_it_ends_as_an_unbroken_run_does(tmp_path, s3_url, unbroken, script, seed):
    # Lightning trusts its best checkpoint only under the same path, so every disk is mounted in the same place.
    chance, disk = random.Random(f"{script} {seed}"), tmp_path / "disk"
    options = ["--keep-last", "1", *["--delete-originals"] * (script == "accelerate")]
    for while_writing in (False, True):
        plan = {
            "seed": chance.random(),
            "step": chance.randint(5, 13),
            "while_writing": while_writing,
            "whole_machine": chance.random() < 0.5,
        }
        code, _ = live(disk, s3_url, options, training(script, plan))
        assert code == (-signal.SIGKILL if plan["whole_machine"] else 128 + signal.SIGKILL)
        # Every other round keeps the disk with the half-written checkpoint on it.
        if is_moved := not while_writing or seed % 2 == 0:
            shutil.rmtree(disk)
    pushed = latest_in(s3_url)
    code, output = live(disk, s3_url, options, training(script))
    result, steps = outcome(output)
    assert (code, result) == (0, unbroken(script)[0])
    resumed_from = 32 - int(steps.split()[1])
    assert pushed >= 8 and (resumed_from == pushed if is_moved else resumed_from >= pushed)
    assert latest_in(s3_url) == 32 and not casckpt.Store(s3_url).verify().damaged
