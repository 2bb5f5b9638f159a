"""A step that a follower is evaluating waits for its score."""

import pytest

from casckpt import Keep, NoSpaceError, Run, Store
from casckpt._backends.folder import FolderBackend
from casckpt._base.errors import AccessError
from tests.helpers.runs import files_in, state_at, steps_in

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore:no step so far")]

KEEP = Keep(last=2, best="val_loss")


def save(run, *steps, **options):
    for step in steps:
        run.save(step, state_at(step), **options)
        run.wait()


def evaluate_slowly(ckpt, remote, followed):
    with Run(ckpt, keep=KEEP, remotes=[remote]) as run, Store(followed) as store:
        save(run, 1)
        info = next(store.follow())
        save(run, 2, 3, 4, 5)
        store.set_metrics(info.ref, {"val_loss": 0.1})
        save(run, 6)
    assert steps_in(ckpt) == steps_in(remote) == [1, 5, 6]
    assert Store(ckpt).info("best").step == 1


@pytest.mark.parametrize("kind", ["folder_url", "hub_repo_url"])
def test_an_evaluation_on_a_remote_may_take_many_saves(tmp_path, kind, request):
    remote_url = request.getfixturevalue(kind)
    evaluate_slowly(tmp_path / "ckpt", remote_url, followed=remote_url)


def test_an_evaluation_on_the_runs_own_store_may_take_many_saves(tmp_path):
    evaluate_slowly(tmp_path / "ckpt", tmp_path / "remote", followed=tmp_path / "ckpt")


def test_the_wait_ends_with_a_worse_score_with_the_next_step_or_in_time(tmp_path, clock):
    with Run(tmp_path, keep=KEEP) as run, Store(tmp_path) as store:
        save(run, 1, metrics={"val_loss": 0.1})
        save(run, 2)
        steps = store.follow()
        assert next(steps).step == 2
        save(run, 3, 4)
        store.set_metrics(2, {"val_loss": 0.5})
        assert next(steps).step == 4
        save(run, 5, 6)
        assert steps_in(tmp_path) == [1, 4, 5, 6]
        assert next(steps).step == 6
        save(run, 7, 8)
        assert steps_in(tmp_path) == [1, 6, 7, 8]
        clock.advance(6 * 3600)
        save(run, 9)
    assert steps_in(tmp_path) == [1, 8, 9] and not list(tmp_path.rglob("*.claim"))


def test_a_follower_writes_nothing_where_no_score_is_awaited(tmp_path):
    with Run(tmp_path, keep=KEEP) as run:
        save(run, 1, metrics={"val_loss": 0.1})
    before = files_in(tmp_path)
    assert [info.step for info in Store(tmp_path).follow(timeout=0)] == [1]
    assert files_in(tmp_path) == before


@pytest.mark.filterwarnings("error::casckpt.CasckptWarning", "ignore:no step so far")
def test_a_follower_that_may_not_write_follows_all_the_same(tmp_path, monkeypatch):
    refused, put = [], FolderBackend.put

    def put_all_but_claims(backend, name, parts):
        if name.endswith(".claim"):
            refused.append(name)
            raise AccessError("the store is read-only")
        put(backend, name, parts)

    monkeypatch.setattr(FolderBackend, "put", put_all_but_claims)
    with Run(tmp_path, keep=KEEP) as run:
        steps = Store(tmp_path).follow()
        for step in (1, 2, 3):
            save(run, step)
            assert next(steps).step == step
    assert len(refused) == 1


def test_a_full_disk_ends_the_wait(tmp_path, monkeypatch):
    put = FolderBackend.put

    def put_with_room_for_three(backend, name, parts):
        if name.startswith("packs/") and len(steps_in(tmp_path)) >= 3:
            raise NoSpaceError("the disk is full")
        put(backend, name, parts)

    with Run(tmp_path, keep=KEEP) as run:
        save(run, 1)
        next(Store(tmp_path).follow())
        save(run, 2, 3)
        assert steps_in(tmp_path) == [1, 2, 3]
        monkeypatch.setattr(FolderBackend, "put", put_with_room_for_three)
        save(run, 4)
    assert steps_in(tmp_path) == [3, 4]
