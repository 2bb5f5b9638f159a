"""`tag` and `rewind` reach the run's remotes, and no others."""

import shutil

import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from casckpt._store import store as store_module
from tests.helpers.commands import invoke
from tests.helpers.runs import files_in, resumed, save_steps, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def ckpt(tmp_path):
    return tmp_path / "ckpt"


@pytest.fixture
def remote(tmp_path, ckpt):
    save_steps(ckpt, [1, 2, 3, 4], keep=Keep(last=2), remotes=[tmp_path / "remote"])
    return tmp_path / "remote"


def tags_in(url):
    return {info.step: info.tags for info in Store(url).ls() if info.tags}


@pytest.mark.parametrize("kind", ["folder_url", "hub_repo_url"])
def test_a_start_on_an_empty_disk_sees_the_tag_and_the_rewind(tmp_path, ckpt, kind, request):
    remote_url = request.getfixturevalue(kind)
    options = {"keep": Keep(last=2), "remotes": [remote_url]}
    save_steps(ckpt, [1, 2, 3, 4], **options)
    invoke("tag", ckpt, 3, "paper")
    invoke("rewind", ckpt, 3)
    assert steps_in(ckpt) == steps_in(remote_url) == [4, 3]
    assert resumed(tmp_path / "empty", **options) == 3
    save_steps(tmp_path / "empty", [4, 5, 6], **options)
    assert steps_in(remote_url) == [3, 5, 6] and tags_in(remote_url) == {3: ("paper",)}


def test_a_tag_moves_and_goes_everywhere_and_takes_its_step_along(tmp_path, ckpt):
    archive, weights = tmp_path / "archive", tmp_path / "weights"
    remotes = [Remote(archive, keep=None), Remote(weights, only="model", keep=Keep(last=1))]
    save_steps(ckpt, [1, 2, 3], keep=Keep(last=2), remotes=remotes)
    for step in (2, 1):
        Store(ckpt).tag(step, "paper")
        assert tags_in(ckpt) == tags_in(archive) == tags_in(weights) == {step: ("paper",)}
    assert {info.only for info in Store(weights).ls()} == {("model",)}
    Store(ckpt).tag(1, "paper", delete=True)
    assert tags_in(ckpt) == tags_in(archive) == tags_in(weights) == {}


def test_a_rewind_leaves_behind_what_another_machine_pushed_since(tmp_path, ckpt, remote):
    save_steps(tmp_path / "other", [5, 6], keep=Keep(last=2), remotes=[remote])
    invoke("rewind", ckpt, 3)
    assert resumed(tmp_path / "empty", remotes=[remote]) == resumed(tmp_path / "other", remotes=[remote]) == 3


def test_a_remote_that_is_missing_is_named_and_a_second_try_reaches_it(tmp_path, ckpt, remote):
    remote.rename(tmp_path / "away")
    for command in (["tag", ckpt, 3, "paper"], ["rewind", ckpt, 3]):
        said = invoke(*command, code=3).stderr
        assert str(remote) in said and "--local" in said and not remote.exists()
    assert tags_in(ckpt) == {3: ("paper",)} and Store(ckpt).info().step == 4
    (tmp_path / "away").rename(remote)
    invoke("tag", ckpt, 3, "paper")
    assert tags_in(remote) == {3: ("paper",)}


def test_local_changes_reach_the_remote_with_the_next_start_on_that_disk(tmp_path, ckpt, remote):
    before = files_in(remote)
    invoke("tag", ckpt, 3, "paper", "--local")
    invoke("rewind", ckpt, 3, "--local")
    assert files_in(remote) == before
    assert resumed(ckpt, remotes=[remote]) == resumed(tmp_path / "empty", remotes=[remote]) == 3
    assert tags_in(remote) == {3: ("paper",)}


def test_a_copy_of_the_store_has_no_remotes_but_a_store_that_was_moved_has(tmp_path, ckpt, remote):
    before = files_in(remote)
    shutil.copytree(ckpt, tmp_path / "copy")
    invoke("tag", tmp_path / "copy", 3, "paper")
    invoke("rewind", tmp_path / "copy", 3)
    assert files_in(remote) == before
    invoke("tag", ckpt.rename(tmp_path / "moved"), 4, "paper")
    assert tags_in(remote) == {4: ("paper",)}


def test_the_remote_in_another_users_store_is_named_but_not_contacted(tmp_path, ckpt, remote, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))
    save_steps(tmp_path / "their own", [1], remotes=[tmp_path / "their remote"])
    monkeypatch.setattr("casckpt._store.editing.open_backend", None)
    for command in (["tag", ckpt, 3, "paper"], ["rewind", ckpt, 3]):
        assert f"{remote}: it is not contacted" in invoke(*command, code=2).stderr
    assert not tags_in(remote)


def test_a_remote_that_is_now_read_only_or_was_dropped_is_left_alone(ckpt, remote):
    before = files_in(remote)
    save_steps(ckpt, [5], remotes=[Remote(remote, read_only=True)])
    Store(ckpt).tag(4, "paper")
    assert files_in(remote) == before
    save_steps(ckpt, [6], remotes=[remote])
    before = files_in(remote)
    save_steps(ckpt, [7])
    Store(ckpt).tag(7, "paper")
    assert files_in(remote) == before


@pytest.mark.parametrize("name", ["healthy", "latest~1"])
def test_a_tag_cannot_shadow_a_ref_and_one_from_an_old_store_still_keeps_its_step(ckpt, monkeypatch, name):
    save_steps(ckpt, [1, 2], keep=Keep(last=2))
    with pytest.raises(CasckptError, match="choose another"):
        Store(ckpt).tag(1, name.upper())
    with Run(ckpt) as run, pytest.raises(CasckptError, match="choose another"):
        run.save(3, state_at(3), tags=name)
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "clean_tags", list)
        Store(ckpt).tag(1, name)
    save_steps(ckpt, [3, 4], keep=Keep(last=2))
    assert steps_in(ckpt) == [1, 3, 4] and Store(ckpt).info(name).step != 1
    invoke("tag", ckpt, 1, name, "--delete")
    assert not tags_in(ckpt)
