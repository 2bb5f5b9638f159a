"""Tags on their way to a run's remote, when something is damaged or lost."""

import shutil

import pytest

from casckpt import CasckptWarning, DamagedError, Keep, Run, Store
from tests.helpers.runs import state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")


def test_a_run_that_pushes_a_step_without_its_damaged_tag_fails_until_that_is_set_again(tmp_path):
    local, remote = tmp_path / "local", tmp_path / "remote"
    with Run(local) as run:
        for step in (1, 2):
            run.save(step, state_at(step), tags="good")
    next(local.glob("steps/main/0/2-*.tag")).write_bytes(b"rot")
    with Run(local, remotes=[remote]) as run:
        with pytest.warns(CasckptWarning, match="without one of its tags"):
            run.save(run.resume(state_at(0)) + 1, state_at(3))
            with pytest.raises(DamagedError, match=r"tag of step 2 .* `casckpt tag`"):
                run.wait()
        Store(local).tag(2, "good")
        run.wait()
    assert steps_in(remote) == [1, 2, 3] and Store(remote).info("good").step == 2


def test_an_emptied_remote_has_not_lost_a_step_that_had_given_up_its_tag(tmp_path):
    local, remote = tmp_path / "local", tmp_path / "remote"
    with Run(local, keep=Keep(last=2), remotes=[remote]) as run:
        for step in (1, 2):
            run.save(step, state_at(step), tags="good")
    shutil.rmtree(local)
    with Run(local, keep=Keep(last=2), remotes=[remote]) as run:
        run.resume(state_at(0))
        run.wait()
        for folder in remote.iterdir():
            shutil.rmtree(folder) if folder.is_dir() else folder.unlink()
        run.save(3, state_at(3))
    assert steps_in(remote) == [2, 3]
