"""A prune spares what the policy that a step was saved under keeps, until `gc` is told otherwise."""

from dataclasses import replace

import pytest

from casckpt import Keep, NoSpaceError, Remote, Run, Store
from casckpt._backends.folder import FolderBackend
from casckpt._store.repo.writer import WriteSession
from tests.helpers.runs import save_steps, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")

THEIRS = Keep(last=2, best="loss", every=2)
LOSSES = [5, 4, 1, 4, 4, 4, 4]


def test_a_new_policy_leaves_the_milestones_and_the_best_of_the_one_before(tmp_path, folder_url):
    save_steps(tmp_path / "theirs", range(1, 8), losses=LOSSES, keep=THEIRS, remotes=[folder_url])
    assert steps_in(folder_url) == [2, 3, 4, 6, 7]
    save_steps(tmp_path / "mine", [8], losses=[0], keep=Keep(last=1), remotes=[folder_url])
    assert steps_in(folder_url) == [2, 3, 4, 6, 7, 8]
    save_steps(tmp_path / "mine", [9, 10], losses=[3, 3], keep=Keep(last=1), remotes=[folder_url])
    assert steps_in(folder_url) == [2, 3, 4, 6, 10] and steps_in(tmp_path / "mine") == [10]
    Store(folder_url).gc(Keep(last=1))
    assert steps_in(folder_url) == [3, 10]


@pytest.mark.parametrize(
    "before, after, kept",
    [
        (None, Keep(last=1), [1, 2, 3, 4, 8]),
        (None, Keep(max_size=1), [1, 2, 3, 4, 8]),
        (Keep(last=3), Keep(last=1), [8]),
        (Keep(every=2), Keep(every=3), [2, 4, 6, 8]),
        (Keep(best="loss"), Keep(last=1), [3, 8]),
        (Keep(best="loss"), Keep(last=2, best="loss"), [5, 7, 8]),
        (Keep(best="loss", top=3), Keep(last=2, best="loss"), [2, 3, 5, 7, 8]),
        (Keep(best="loss"), Keep(last=1, best="loss", best_mode="max"), [3, 4, 8]),
        (Keep(max_size="1 GB"), Keep(max_size=1), [8]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*more than max_size")
def test_what_stays_after_a_change_of_policy(tmp_path, before, after, kept):
    save_steps(tmp_path, [1, 2, 3, 4], losses=LOSSES, keep=before)
    save_steps(tmp_path, [5, 6, 7, 8], losses=[0, 3, 3, 3], keep=after)
    assert steps_in(tmp_path) == kept


def test_each_store_goes_by_its_own_policy(tmp_path):
    archive, small = tmp_path / "archive", tmp_path / "small"
    remotes = [Remote(archive, keep=None), Remote(small, keep=Keep(last=1))]
    save_steps(tmp_path / "a", [1, 2, 3, 4], keep=Keep(last=1, every=2), remotes=remotes)
    save_steps(tmp_path / "b", [5, 6], keep=Keep(last=1), remotes=[archive, small])
    assert [steps_in(url) for url in (archive, small, tmp_path / "b")] == [[1, 2, 3, 4, 6], [6], [6]]


@pytest.mark.parametrize(
    "before, after, kept",
    [
        (THEIRS, Keep(last=1), [2, 3, 4, 6, 7, 10]),
        (None, Keep(last=2), [1, 2, 3, 4, 5, 6, 7, 9, 10]),
        (Keep(last=2), Keep(last=2), [9, 10]),
        (Keep(last=2, best="loss"), Keep(last=2), [3, 9, 10]),
    ],
    ids=str,
)
def test_steps_without_a_recorded_policy_go_only_if_they_were_just_recent(tmp_path, monkeypatch, before, after, kept):
    save_steps(tmp_path / "new", range(1, 8), losses=LOSSES, keep=before)
    commit = WriteSession.commit
    with monkeypatch.context() as patch:
        patch.setattr(WriteSession, "commit", lambda one, record, *rest: commit(one, replace(record, keep=None), *rest))
        Store(tmp_path / "new").push(tmp_path / "old")
    save_steps(tmp_path / "old", [8, 9, 10], keep=after)
    assert steps_in(tmp_path / "old") == kept


def test_a_full_disk_takes_none_of_them_and_names_gc(tmp_path, monkeypatch):
    save_steps(tmp_path, [1, 2, 3])
    put = FolderBackend.put

    def put_on_a_full_disk(backend, name, parts):
        if name.startswith("packs/"):
            raise NoSpaceError("the disk is full")
        put(backend, name, parts)

    monkeypatch.setattr(FolderBackend, "put", put_on_a_full_disk)
    with Run(tmp_path, keep=Keep(last=1), background=False) as run:
        run.resume(state_at(0))
        with pytest.raises(NoSpaceError, match="casckpt gc"):
            run.save(4, state_at(4))
    assert steps_in(tmp_path) == [1, 2, 3]
