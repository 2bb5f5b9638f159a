"""Remotes and stores that vanish, are unmounted or are emptied during a run."""

import shutil
from contextlib import suppress

import pytest

from casckpt import CasckptError, Keep, Run, Store
from tests.helpers.mishaps import around, drive, exact_steps
from tests.helpers.runs import flat, state_at
from tests.helpers.scripts import run_forked

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


def save_around(mishap, local, remote, later=(2, 3)):
    """Returns what was raised after the mishap, if anything was."""
    with Run(local, keep=Keep(last=1, best="v", best_mode="min"), remotes=[remote]) as run:
        run.save(0, state_at(0), metrics={"v": 0.5}, tags="first")
        run.save(1, state_at(1), metrics={"v": 0.1})
        run.wait()
        mishap()
        for step in later:
            run.save(step, state_at(step), metrics={"v": 0.9})
            with suppress(CasckptError):
                run.wait()
        try:
            run.close()
        except CasckptError as error:
            return error


@pytest.mark.filterwarnings("ignore:a push failed")
def test_a_folder_remote_that_vanishes_is_an_error_and_is_not_made_again(tmp_path, local, remote):
    error = save_around(lambda: remote.rename(tmp_path / "gone"), local, remote)
    assert not remote.exists()
    assert str(remote) in str(error)


@pytest.mark.parametrize("within", ["ckpt", ""], ids=["a folder on it", "its mount point"])
@pytest.mark.filterwarnings("ignore:a push failed")
def test_a_remote_whose_drive_unmounts_is_an_error_and_does_not_fill_the_disk_below(tmp_path, local, within):
    mount_point = tmp_path / "drive"
    with drive(mount_point) as unmount:
        error = save_around(unmount, local, mount_point / within)
    assert list(mount_point.iterdir()) == []
    assert str(mount_point) in str(error)


@pytest.mark.filterwarnings("ignore:a push failed")
def test_a_remote_that_comes_back_gets_what_it_missed(tmp_path, local, remote):
    with Run(local, keep=Keep(last=1), remotes=[remote]) as run:
        run.save(1, state_at(1))
        run.wait()
        remote.rename(tmp_path / "away")
        run.save(2, state_at(2), tags="missed")
        with pytest.raises(CasckptError):
            run.wait()
        (tmp_path / "away").rename(remote)
        run.save(3, state_at(3))
    assert exact_steps(remote) == [2, 3]


@pytest.mark.parametrize("within", ["ckpt", ""], ids=["a folder on it", "its mount point"])
@pytest.mark.filterwarnings("ignore:step .* was not saved")
def test_a_local_store_whose_drive_unmounts_fails_the_next_save(tmp_path, within):
    mount_point = tmp_path / "drive"
    with drive(mount_point) as unmount, pytest.raises(CasckptError), Run(mount_point / within) as run:
        run.save(1, state_at(1))
        run.wait()
        unmount()
        run.save(2, state_at(2))
    assert list(mount_point.iterdir()) == []


IN_ANOTHER_ROOT = """
import os, sys
from casckpt import Remote, Run
from tests.helpers.runs import heard, state_at

def is_refused(local, *remotes):
    try:
        run = Run(local, remotes=remotes, background=False)
    except ValueError as error:
        return "no drive is mounted" in str(error)
    with run:
        run.save(1, state_at(1))
    return False

root = sys.argv[1]
is_refused(f"{root}/first", f"{root}/first remote")  # Nothing can be imported from inside the new root.
os.chroot(root)
with heard():
    assert is_refused("/content/drive/MyDrive/own") and not os.path.exists("/content")
    assert not is_refused("/mnt/scratch/own", Remote("/mnt/optional", required=False))
    assert not os.path.exists("/mnt/optional")
    os.makedirs("/mnt/meant/any")
    for number, remote in enumerate(sys.argv[2:]):
        os.makedirs(os.path.dirname(remote), exist_ok=True)
        if is_refused(f"/local{number}", remote):
            print(remote)
"""


def test_a_new_remote_where_a_drive_should_be_mounted_is_refused(tmp_path):
    unmounted = ["/mnt/disk/ckpt", "/media/me/usb/ckpt", "/Volumes/ssd/ckpt", "/content/drive/MyDrive/ckpt"]
    usable = ["/mnt/mounted/ckpt", "/mnt/meant", "/home/me/ckpt", "/mnt2/ckpt"]
    with drive(tmp_path / "mnt/mounted"):
        done = run_forked(IN_ANOTHER_ROOT, tmp_path, *unmounted, *usable)
    assert (done.stdout.split(), done.stderr) == (unmounted, "")


@pytest.mark.parametrize("later", [(2, 3), ()], ids=["mid-run", "after the last push"])
@pytest.mark.parametrize("lost", ["*", "steps", "packs"])
def test_a_remote_that_is_emptied_gets_its_steps_again_or_close_raises(local, remote, lost, later):
    def empty():
        for folder in remote.glob(lost):
            shutil.rmtree(folder)

    error = save_around(empty, local, remote, later)
    assert error or exact_steps(remote) == [0, 1, *later[-1:]]


def test_a_remote_that_is_emptied_in_the_middle_of_a_push_gets_its_steps_again(local, remote):
    doomed = []

    def put(folder, name, perform):
        while doomed and folder == remote and name.startswith("packs/"):
            shutil.rmtree(doomed.pop())
        perform()

    with around("put", put):
        assert save_around(lambda: doomed.extend(remote.iterdir()), local, remote) is None
    assert exact_steps(remote) == [0, 1, 3]


def test_a_hub_repo_that_is_emptied_gets_its_steps_again_or_close_raises(local, hub_repo_url, hub_api):
    from huggingface_hub import CommitOperationDelete

    def empty():
        repo = {"repo_id": hub_repo_url.removeprefix("hf://datasets/"), "repo_type": "dataset"}
        files = set(hub_api.list_repo_files(**repo)) - {".gitattributes"}
        hub_api.create_commit(**repo, operations=map(CommitOperationDelete, files), commit_message="Clean up")

    assert save_around(empty, local, hub_repo_url) or exact_steps(hub_repo_url) == [0, 1, 3]


def test_a_local_store_that_is_emptied_still_gets_whole_steps(local, remote):
    def empty():
        for folder in local.iterdir():
            shutil.rmtree(folder)

    with Run(local, keep=Keep(last=2), remotes=[remote]) as run:
        run.save(1, state_at(1))
        run.wait()
        empty()
        run.save(2, state_at(1))
    assert flat(Store(local).load(2)) == flat(Store(remote).load(2)) == flat(state_at(1))


@pytest.mark.filterwarnings("ignore:.* was emptied")
def test_an_emptied_remote_gets_the_best_step_that_it_did_not_need_before(local, remote):
    options = {"keep": Keep(last=1, best="loss"), "remotes": [remote]}
    with Run(local, **options) as run:
        for step, loss in (1, 0.1), (2, 0.5):
            run.save(step, state_at(step), metrics={"loss": loss})
    shutil.rmtree(local)
    with pytest.raises(CasckptError, match=r"step 1 .* cannot be sent again"), Run(local, **options) as run:
        run.save(run.resume(state_at(0)) + 1, state_at(3), metrics={"loss": 0.9})
        run.wait()
        assert exact_steps(remote) == [1, 3]
        for folder in remote.iterdir():
            shutil.rmtree(folder)
        run.save(4, state_at(4), metrics={"loss": 0.9})
    assert exact_steps(remote) == [2, 4]
