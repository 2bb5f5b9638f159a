"""Two writers have continued one run, and the user picks a head."""

import re
import shlex

import pytest

from casckpt import CasckptError, Keep, Run, Store
from tests.helpers.commands import invoke
from tests.helpers.mishaps import exact_steps
from tests.helpers.runs import resumed, save_steps, state_at

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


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


@pytest.mark.filterwarnings("ignore:another writer")
def test_ls_says_that_a_run_has_diverged_and_names_both_heads(tmp_path, local, remote):
    diverge(local, tmp_path / "other", remotes=[remote])
    notice = invoke("ls", remote).output.replace(str(tmp_path), "").partition("diverged")
    assert notice[1]
    notice = notice[0].rpartition("\n")[2] + notice[2]
    assert all(str(step) in notice for step in HEADS)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.filterwarnings("ignore:another writer")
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
    save_steps(local, [1, 2, 3], keep=Keep(last=3), remotes=[remote])
    invoke("rewind", remote, 1)
    invoke("gc", remote, "--keep-last", 1)
    assert exact_steps(remote) == [1]
    assert resumed(local, remotes=[remote]) == 1
    save_steps(local, [4], keep=Keep(last=2), remotes=[remote])
    assert exact_steps(local) == exact_steps(remote) == [1, 4]
