"""No run starts afresh without a word, and every failure reaches the caller or the exit code."""

import os
import re
import shutil
import subprocess
from contextlib import suppress

import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from tests.commands import failure, invoke
from tests.mishaps import drive, exact_steps, manifests_in, read_only, run_child
from tests.runs import flat, heard, resumed, save_steps, state_at

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore::casckpt.CasckptWarning")]


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.mark.parametrize("others", [[], ["unmounted/remote"]], ids=["alone", "beside a dead one"])
def test_resuming_offline_still_uses_a_remote_that_answers(tmp_path, local, remote, others):
    save_steps(remote, [1, 2])
    state = state_at(0)
    run = Run(local, remotes=[*(tmp_path / other for other in others), remote])
    try:
        assert run.resume(state, offline=True) == 2
    finally:
        with suppress(CasckptError):
            run.close()
    assert flat(state) == flat(state_at(2))


def test_a_read_only_remote_can_be_resumed_from(local, remote):
    save_steps(remote, [1, 2])
    with read_only(remote):
        assert resumed(local, remotes=[remote]) == 2


def test_training_goes_on_from_a_read_only_remote_into_a_writable_one(tmp_path, local, remote):
    earlier = tmp_path / "earlier output"
    save_steps(earlier, [1, 2])
    with read_only(earlier):
        save_steps(local, [3], remotes=[Remote(earlier, required=False), remote])
    assert exact_steps(remote)[-1] == 3


def test_a_read_only_local_store_is_warned_of_before_training_starts(local):
    save_steps(local, [1])
    with read_only(local), heard() as warnings, Run(local) as run:
        assert run.resume(state_at(0)) == 1
        assert str(local) in warnings() and re.search("(?i)read-only|writ", warnings())


def save_around(mishap, local, remote, later=(2, 3)):
    """Returns what was raised after the mishap, if anything was."""
    with Run(local, keep=Keep(last=1, best="v"), remotes=[remote]) as run:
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


def test_a_folder_remote_that_vanishes_is_an_error_and_is_not_made_again(tmp_path, local, remote):
    error = save_around(lambda: remote.rename(tmp_path / "gone"), local, remote)
    assert not remote.exists()
    assert str(remote) in str(error)


@pytest.mark.parametrize("within", ["ckpt", ""], ids=["a folder on it", "its mount point"])
def test_a_remote_whose_drive_unmounts_is_an_error_and_does_not_fill_the_disk_below(tmp_path, local, within):
    mount_point = tmp_path / "drive"
    with drive(mount_point) as unmount:
        error = save_around(unmount, local, mount_point / within)
    assert list(mount_point.iterdir()) == []
    assert str(mount_point) in str(error)


IN_ANOTHER_ROOT = """
import os, sys
from casckpt import Run
from tests.runs import heard, state_at

def warnings_for(remote, local):
    with heard() as warnings, Run(local, remotes=[remote], background=False) as run:
        run.resume({})
        run.save(1, state_at(1))
    return warnings()

root = sys.argv[1]
warnings_for(f"{root}/first remote", f"{root}/first")  # Nothing can be imported from inside the new root.
os.chroot(root)
for number, remote in enumerate(sys.argv[2:]):
    os.makedirs(os.path.dirname(remote), exist_ok=True)
    if remote in warnings_for(remote, f"/local{number}"):
        print(remote)
"""


def test_a_new_remote_where_a_drive_should_be_mounted_is_warned_of(tmp_path):
    unmounted = ["/mnt/disk/ckpt", "/media/me/usb/ckpt", "/Volumes/ssd/ckpt", "/content/drive/MyDrive/ckpt"]
    with drive(tmp_path / "mnt/mounted"):
        done = run_child(IN_ANOTHER_ROOT, tmp_path, *unmounted, "/mnt/mounted/ckpt", "/home/me/ckpt", "/mnt2/ckpt")
    assert (done.stdout.split(), done.stderr) == (unmounted, "")


@pytest.mark.parametrize("later", [(2, 3), ()], ids=["mid-run", "after the last push"])
@pytest.mark.parametrize("lost", ["*", "steps", "packs"])
def test_a_remote_that_is_emptied_gets_its_steps_again_or_close_raises(local, remote, lost, later):
    def empty():
        for folder in remote.glob(lost):
            shutil.rmtree(folder)

    error = save_around(empty, local, remote, later)
    assert error or exact_steps(remote) == [0, 1, *later[-1:]]


def packs_alone(folder):
    save_steps(folder, [1])
    shutil.rmtree(folder / "steps")
    return "pack"


def a_store_one_folder_deeper(folder):
    save_steps(folder / "inner", [1])
    return "inner"


def files_named(name):
    def make(folder):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"weights")
        return name.partition("/")[0]

    return pytest.param(make, id=name)


FOREIGN_FILES = ["checkpoint-500/optimizer.bin", "last.pt", "model.safetensors"]


@pytest.mark.parametrize("where", ["local", "remote"])
@pytest.mark.parametrize("leave", [packs_alone, a_store_one_folder_deeper, *map(files_named, FOREIGN_FILES)])
def test_starting_at_0_beside_signs_of_an_earlier_run_says_what_is_there(tmp_path, local, remote, leave, where):
    sign = leave(tmp_path / where)
    with heard() as warnings:
        assert resumed(local, remotes=[remote]) == 0
    assert str(tmp_path / where) in warnings()
    assert sign in warnings().replace(str(tmp_path), "")


@pytest.mark.parametrize("name", FOREIGN_FILES)
def test_starting_at_0_beside_a_hub_repo_of_plain_checkpoints_says_what_is_there(local, hub_repo_url, hub_api, name):
    repo = {"repo_id": hub_repo_url.removeprefix("hf://datasets/"), "repo_type": "dataset"}
    hub_api.create_repo(**repo, private=True, exist_ok=True)
    hub_api.upload_file(**repo, path_or_fileobj=b"weights", path_in_repo=name)
    with heard() as warnings:
        assert resumed(local, remotes=[hub_repo_url]) == 0
    assert name.partition("/")[0] in warnings()


def test_a_first_start_is_quiet_beside_other_runs_and_unrelated_files(local, remote):
    save_steps(local, [1], name="other", remotes=[remote])
    (local / "notes.txt").write_text("lr was too high")
    with heard() as warnings:
        assert resumed(local, remotes=[remote]) == 0
    assert warnings() == ""


WITHOUT_CLOSE = """
import errno, os, sys
from pathlib import Path
from casckpt import Run
from tests.runs import state_at

folder, failing, ending = Path(sys.argv[1]), *sys.argv[2:]
replace = os.replace

def refuse(source, target):
    if str(target).startswith(str(folder / failing)):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    replace(source, target)

def train():
    run = Run(folder / "local", remotes=[folder / "remote"])
    run.save(41, state_at(41))
    run.wait()
    os.replace = refuse
    run.save(42, state_at(42))
    return run

if ending == "in a worker process":
    import multiprocessing
    worker = multiprocessing.get_context("fork").Process(target=train)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
run = train()
if ending == "dropped":
    del run
if ending == "sys.exit(0)":
    sys.exit(0)
"""


@pytest.mark.parametrize(
    ("failing", "ending"),
    [
        *(("local", "at the last line"), ("remote", "at the last line")),
        *(("local", "dropped"), ("remote", "sys.exit(0)"), ("local", "in a worker process")),
    ],
)
def test_a_script_whose_last_save_or_push_fails_does_not_exit_with_0(tmp_path, failing, ending):
    done = run_child(WITHOUT_CLOSE, tmp_path, failing, ending)
    assert "42" in done.stderr.replace(str(tmp_path), "")
    assert done.returncode != 0


def test_a_script_without_close_exits_with_0_once_all_is_pushed(tmp_path, remote):
    done = run_child(WITHOUT_CLOSE, tmp_path, "nothing", "at the last line")
    assert (done.returncode, done.stderr) == (0, "")
    assert exact_steps(remote) == [41, 42]


@pytest.mark.parametrize("where", ["local", "remote"])
def test_wait_and_close_raise_when_a_broken_manifest_keeps_rotation_from_freeing_space(tmp_path, local, remote, where):
    save_steps(tmp_path / where, [1], name="other")
    os.truncate(*manifests_in(tmp_path / where, "other"), 100)
    run = Run(local, keep=Keep(max_size="50 kB"), remotes=[remote])
    raised = []
    for step in range(1, 7):
        run.save(step, state_at(step))
        with suppress(CasckptError):
            run.wait()
    for call in (run.wait, run.close):
        try:
            call()
        except CasckptError as error:
            raised += [call.__name__] * ("other" in str(error))
    assert raised == ["wait", "close"]
    assert exact_steps(tmp_path / where, run="main")[-1] == 6


@pytest.mark.parametrize("files", [[], ["model.pt"]], ids=["empty", "with other files"])
@pytest.mark.parametrize("arguments", ["push folder store", "pull store folder", "verify folder"])
def test_a_folder_that_is_no_store_gives_exit_code_3(tmp_path, monkeypatch, arguments, files):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    for name in files:
        (tmp_path / "folder" / name).write_bytes(b"weights")
    assert "store" in failure(*arguments.split(), code=3).replace(str(tmp_path), "")


COMMAND_LINE = "from casckpt._cli import main; main()"


@pytest.mark.parametrize("arguments", ["ls", "verify", "ls --json"])
@pytest.mark.parametrize("how", ["a pipe without a reader", "no descriptor"])
def test_a_closed_stdout_gives_no_traceback(local, how, arguments):
    save_steps(local, [1])
    reader, writer = os.pipe()
    os.close(reader)
    closed = {"stdout": writer} if how.startswith("a pipe") else {"preexec_fn": lambda: os.close(1)}
    try:
        done = run_child(COMMAND_LINE, *arguments.split(), local, stdin=subprocess.DEVNULL, **closed)
    finally:
        os.close(writer)
    assert not re.search("Traceback|Exception ignored", done.stderr)


@pytest.mark.parametrize("arguments", ["push a b x:latest", "pull b a x:latest", "rm a x:latest", "tag a x:1 good"])
def test_a_ref_and_an_option_that_name_different_runs_are_a_usage_error(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    for name in "xy":
        save_steps("a", [1], name=name)
    message = failure(*arguments.split(), "--run", "y", code=2)
    assert re.search(r"\bx\b", message) and re.search(r"\by\b", message)
    assert [(info.run, info.tags) for info in Store("a").ls()] == [("x", ()), ("y", ())]
    invoke(*arguments.split(), "--run", "x")


@pytest.mark.parametrize("only", ["modle", ["model", "optimiser"]], ids=str)
def test_a_typo_in_what_a_remote_gets_is_a_usage_error_by_the_first_save(local, remote, only):
    run = Run(local, remotes=[Remote(remote, only=only)])
    try:
        with pytest.raises(ValueError, match=r"modle|optimiser"):
            run.save(1, state_at(1))
    finally:
        with suppress(CasckptError):
            run.close()


HEADS = (7120, 7130)


def diverge(first, second, **options):
    """Two writers go on from step 7100, each without seeing the other."""
    save_steps(first, [7100], **options)
    if second != first:
        Store(second).pull(first)
    with Run(first, **options) as one, Run(second, **options) as other:
        assert one.resume(state_at(0)) == other.resume(state_at(0)) == 7100
        for run, step in zip((one, other), HEADS, strict=True):
            run.save(step, state_at(step))
            run.wait()


def test_resume_names_both_diverged_heads_where_they_are_and_the_command_that_picks_one(local, remote):
    diverge(local, remote)
    with pytest.raises(CasckptError) as caught:
        resumed(local, remotes=[remote])
    assert [word for word in (*HEADS, local, remote, "casckpt rewind") if str(word) not in str(caught.value)] == []


def test_ls_says_that_a_run_has_diverged_and_names_both_heads(tmp_path, local, remote):
    diverge(local, tmp_path / "other", remotes=[remote])
    notice = invoke("ls", remote).output.replace(str(tmp_path), "").partition("diverged")
    assert notice[1]
    notice = notice[0].rpartition("\n")[2] + notice[2]
    assert all(str(step) in notice for step in HEADS)


@pytest.mark.parametrize("head", HEADS)
def test_rewind_picks_one_of_two_diverged_heads(tmp_path, local, remote, head):
    diverge(local, tmp_path / "other", remotes=[remote])
    invoke("rewind", remote, head)
    assert "diverged" not in invoke("ls", remote).output.replace(str(tmp_path), "")
    for disk in ("local", "other", "new machine"):
        assert resumed(tmp_path / disk, remotes=[remote]) == head
    save_steps(local, [7200], remotes=[remote])
    assert resumed(tmp_path / "other", remotes=[remote]) == 7200
