"""Remotes and stores that may only be read."""

import pytest

from casckpt import CasckptError, Keep, Remote, Run
from tests.helpers.commands import invoke
from tests.helpers.mishaps import exact_steps, read_only
from tests.helpers.runs import resumed, save_steps, state_at

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.mark.filterwarnings("ignore:checkpoints cannot be pushed for now")
def test_a_read_only_remote_can_be_resumed_from(local, remote):
    save_steps(remote, [1, 2])
    with read_only(remote):
        assert resumed(local, remotes=[remote]) == 2


@pytest.mark.filterwarnings(
    "ignore:a push failed", "ignore:checkpoints cannot be pushed for now", "ignore:not pushed to"
)
def test_training_goes_on_from_a_read_only_remote_into_a_writable_one(tmp_path, local, remote):
    earlier = tmp_path / "earlier output"
    save_steps(earlier, [1, 2])
    with read_only(earlier):
        save_steps(local, [3], remotes=[Remote(earlier, required=False), remote])
    assert exact_steps(remote)[-1] == 3


def test_a_read_only_local_store_can_be_resumed_from_and_refuses_the_first_save(local):
    save_steps(local, [1])
    with read_only(local), Run(local) as run:
        assert run.resume(state_at(0)) == 1
        with pytest.raises(CasckptError, match="read_only=True"):
            run.save(2, state_at(2))


@pytest.mark.filterwarnings(
    "ignore:a push failed", "ignore:checkpoints cannot be pushed for now", "ignore:not pushed to"
)
def test_a_required_remote_that_cannot_be_written_stops_the_run_at_its_first_save(local, remote):
    save_steps(remote, [1])
    refused = pytest.raises(CasckptError, match=r"step 2 is saved locally.*read_only=True")
    with read_only(remote), refused, Run(local, remotes=[remote]) as run:
        assert run.resume(state_at(0)) == 1
        run.save(2, state_at(2))
        pytest.fail("it trained on")
    assert exact_steps(local) == [1, 2]


def test_a_read_only_remote_is_never_written_to(tmp_path, local, remote):
    theirs = tmp_path / "theirs"
    save_steps(theirs, range(1, 8), losses=[5, 4, 1, 3, 3, 3, 3], keep=Keep(last=2, best="loss", every=2))
    before = {path: path.stat().st_mtime_ns for path in theirs.rglob("*")}
    save_steps(local, [8, 9], keep=Keep(last=1), remotes=[Remote(theirs, read_only=True), remote])
    assert {path: path.stat().st_mtime_ns for path in theirs.rglob("*")} == before
    assert exact_steps(remote)[-1] == 9


def test_a_read_only_remote_that_is_missing_is_not_made(local, remote):
    with pytest.raises(CasckptError, match="remote"):
        resumed(local, remotes=[Remote(remote, read_only=True)])
    assert not remote.exists()


def test_a_read_only_remote_serves_the_command_line(tmp_path, local, remote):
    save_steps(remote, [1, 2])
    with read_only(remote):
        invoke("verify", remote)
        invoke("pull", local, remote)
        invoke("push", remote, tmp_path / "copy")
    assert exact_steps(local) == exact_steps(tmp_path / "copy") == [1, 2]


@pytest.mark.filterwarnings("ignore:checkpoints cannot be pushed for now")
def test_a_read_only_remote_with_nothing_to_resume_is_no_silent_start(local, remote):
    remote.mkdir()
    with read_only(remote), pytest.raises(CasckptError, match=str(remote)):
        resumed(local, remotes=[remote])
