"""No run starts at 0, or from the wrong step, without a word."""

import re
import shlex
import shutil
from contextlib import suppress

import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from tests.commands import invoke
from tests.mishaps import exact_steps, read_only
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


def test_a_remote_that_is_not_required_and_does_not_answer_is_named_when_the_run_starts_at_0(tmp_path, local):
    with heard() as warnings:
        assert resumed(local, remotes=[Remote(tmp_path / "unmounted/remote", required=False)]) == 0
    assert "unmounted" in warnings()


def test_a_read_only_remote_serves_the_command_line(tmp_path, local, remote):
    save_steps(remote, [1, 2])
    with read_only(remote):
        invoke("verify", remote)
        invoke("pull", local, remote)
        invoke("push", remote, tmp_path / "copy")
    assert exact_steps(local) == exact_steps(tmp_path / "copy") == [1, 2]


def test_a_read_only_remote_with_nothing_to_resume_is_no_silent_start(local, remote):
    remote.mkdir()
    with read_only(remote), heard() as warnings:
        try:
            resumed(local, remotes=[remote])
        except CasckptError as error:
            assert str(remote) in str(error)
        else:
            assert str(remote) in warnings()


HEADS = (7120, 7130)


def diverge(first, second, **options):
    """Two writers go on from step 7100, each without seeing the other."""
    save_steps(first, [7100], **options)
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


@pytest.mark.parametrize("head", HEADS)
def test_the_advice_for_heads_in_two_stores_leads_to_the_one_chosen(local, remote, head):
    diverge(local, remote)
    with pytest.raises(CasckptError) as caught:
        resumed(local, remotes=[remote])
    for advice in re.findall("`casckpt (.*?)`", str(caught.value)):
        invoke(*(head if word == "REF" else word for word in shlex.split(advice)))
    assert resumed(local, remotes=[remote]) == head


@pytest.mark.parametrize("command", ["push", "pull"])
def test_a_copy_that_brings_two_heads_together_says_so(tmp_path, local, remote, command):
    diverge(local, remote)
    assert re.search("diverged|another writer", invoke(command, local, remote).output.replace(str(tmp_path), ""))


def test_rewinding_keeps_the_step_chosen_through_gc_and_rotation(local, remote):
    save_steps(local, [1, 2, 3], remotes=[remote])
    invoke("rewind", remote, 1)
    invoke("gc", remote, "--keep-last", 1)
    assert exact_steps(remote) == [1]
    assert resumed(local, remotes=[remote]) == 1
    save_steps(local, [4], keep=Keep(last=2), remotes=[remote])
    assert exact_steps(local) == exact_steps(remote) == [1, 4]
