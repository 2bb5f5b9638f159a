"""Seven libraries under `casckpt run`, through a kill and an empty disk. `make test-trainers` runs them."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from casckpt import NotFoundError, Store

SCRIPT = Path(__file__).parent / "unedited" / "defaults.py"
LAST_STEPS = {"transformers": 32, "lightning": 32, "accelerate": 7, "stable_baselines3": 800, "timm": 7, "orbax": 8}

pytestmark = [
    pytest.mark.skipif(not os.environ.get("CASCKPT_REAL_TRAINERS"), reason="`make test-trainers` runs it"),
    pytest.mark.timeout(900),
]


def start(disk, remote, library, seconds):
    """The trainer runs in `out`, and its output goes to a log there as well."""
    disk.mkdir()
    script = 'mkdir -p out; cd out; "$@" 2>&1 | tee -a train.log'
    trainer = ["bash", "-o", "pipefail", "-c", script, "-", sys.executable, SCRIPT, library, str(seconds)]
    command = [sys.executable, "-m", "casckpt", "run", "out", "ckpt", "--remote", remote, "--keep-last", "2", "--"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([*command, *trainer], cwd=disk, text=True, start_new_session=True, **pipes)


def reported(event, output):
    return {int(step): total for step, total in re.findall(rf"^{event} (\d+) (\S+)$", output, re.MULTILINE)}


def pushed(remote):
    try:
        return [info.step for info in Store(remote).ls()]
    except NotFoundError:
        return []


@pytest.mark.parametrize("library", [*LAST_STEPS, "keras"])
def test_it_resumes_from_the_last_push(tmp_path, library):
    remote, seen = tmp_path / "remote", set()
    with start(tmp_path / "first", remote, library, 2) as first:
        try:
            while len(seen) < 3 and first.poll() is None:
                time.sleep(0.25)
                seen.update(pushed(remote))
        finally:
            os.killpg(first.pid, signal.SIGKILL)
        saved = reported("saving", output := first.stdout.read())
    assert first.returncode == -signal.SIGKILL, output
    latest = max(pushed(remote))
    with start(tmp_path / "second", remote, library, 0.1) as second:
        output = second.stdout.read()
    assert second.returncode == 0, output
    ((step, total),) = reported("resumed", output).items()
    assert total == saved[step] and step >= sorted(saved)[1]
    if library in LAST_STEPS:  # Keras's files do not state their step.
        assert (step, max(pushed(remote))) == (latest, LAST_STEPS[library]), output
    assert not Store(remote).verify().damaged and "Warning: " not in re.sub(r"\w+Warning", "", output)
