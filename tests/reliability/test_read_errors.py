"""Reads that fail, once or for good, cost no step."""

from contextlib import nullcontext, suppress

import pytest

from casckpt import CasckptError, DamagedError, Keep, Run, Store
from casckpt._backends.urls import open_backend
from casckpt._store.history.history import History
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import write
from tests.helpers.mishaps import (
    around,
    bad_sector,
    exact_steps,
    manifests_in,
    packs_in,
)
from tests.helpers.runs import flat, noise, resumed, save_steps, state_at

pytestmark = pytest.mark.usefixtures("without_syncing", "clock")


def test_a_read_error_in_one_gc_does_not_make_the_next_delete_live_data(tmp_path):
    store = Store(tmp_path / "store", threads=1)
    for seed, run in enumerate("ab"):
        (tmp_path / run).write_bytes(noise(seed).tobytes())
        store.save(tmp_path / run, 1, run=run)
    store.verify(run="b")
    with bad_sector(manifests_in(tmp_path / "store", "a")[0]), suppress(CasckptError):
        store.gc()
    store.gc()
    for run in "ab":
        Store(tmp_path / "store").restore(1, tmp_path / "out", run=run, overwrite=True)
        assert (tmp_path / "out" / run).read_bytes() == (tmp_path / run).read_bytes()


def test_a_manifest_whose_chunk_is_in_no_pack_is_refused(tmp_path):
    save_steps(tmp_path / "source", [1])
    (tmp_path / "target").mkdir()
    source, target = (Repository(open_backend(tmp_path / name), 0) for name in ("source", "target"))
    copy, contents = History.listed(source, "main").checkpoints[0].open()
    with pytest.raises(DamagedError, match="no pack"):
        write(target, lambda writer: writer.commit(source.record(copy.name), contents))
    assert manifests_in(tmp_path / "target") == []


def loses_step_1():
    return pytest.raises(DamagedError, match=r"^step 1 of run .* is damaged.* is not affected")


PARTS = ["chunk", "index", "manifest"]


def unreadable(part, store, **options):
    """One bad sector in that part of the store's newest step."""
    file = (manifests_in(store) if part == "manifest" else packs_in(store))[-1]
    return bad_sector(file, 100 if part == "chunk" else file.stat().st_size - 20, **options)


@pytest.fixture(params=PARTS)
def failing_disk(request, tmp_path):
    """A store with one unreadable sector in what step 1 needs, and a sound remote."""
    local, remote = tmp_path / "local", tmp_path / "remote"
    save_steps(local, [1], remotes=[remote], threads=1)
    with unreadable(request.param, local):
        yield local, remote


def test_verify_reports_an_unreadable_sector_as_damage(failing_disk):
    assert [damage.step for damage in Store(failing_disk[0]).verify().damaged] == [1]


def test_repair_mends_an_unreadable_sector(failing_disk):
    local, remote = failing_disk
    verified = Store(local).verify(repair_from=remote)
    assert ([damage.step for damage in verified.repaired], verified.damaged) == ([1], ())
    assert exact_steps(local) == [1]


def test_resume_gets_past_an_unreadable_sector_with_a_sound_remote(failing_disk):
    local, remote = failing_disk
    assert resumed(local, remotes=[remote]) == 1
    assert exact_steps(local) == [1]


@pytest.mark.filterwarnings("ignore:no space was freed", "ignore:some stored bytes")
def test_saving_goes_on_beside_an_unreadable_sector(failing_disk, request):
    local, _ = failing_disk
    is_mended_by_the_save = request.node.callspec.id != "manifest"
    with nullcontext() if is_mended_by_the_save else loses_step_1(), Run(local, threads=1) as run:
        run.save(2, state_at(1))
    assert flat(Store(local).load(2)) == flat(state_at(1))


@pytest.mark.parametrize("part", PARTS)
def test_resume_gets_past_an_unreadable_sector_in_one_of_two_remotes(tmp_path, part):
    remotes = [tmp_path / "failing", tmp_path / "sound"]
    save_steps(tmp_path / "local", [1], remotes=remotes)
    with unreadable(part, remotes[0]):
        assert resumed(tmp_path / "new machine", remotes=remotes) == 1


@pytest.mark.parametrize("part", PARTS)
def test_one_failed_read_does_not_send_resume_back_to_an_older_step(tmp_path, part):
    save_steps(tmp_path, [1, 2])
    with unreadable(part, tmp_path, times=1) as failed:
        assert resumed(tmp_path) == 2
    assert failed


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("work", ["gc", "rm", "repair", "another run's rotation"])
@pytest.mark.filterwarnings(
    "ignore:no space was freed",
    "ignore:old steps could not be rotated",
    "ignore:steps in .* could not be queued",
    "ignore:some stored bytes",
)
def test_a_step_is_whole_once_its_mount_can_be_read_again(tmp_path, part, work):
    folder = tmp_path / "store"
    save_steps(tmp_path / "unrelated", [9])
    save_steps(folder, [1, 2])
    store = Store(folder, threads=1)
    with unreadable(part, folder), suppress(CasckptError):
        if work == "gc":
            store.gc(Keep(last=1))
        elif work == "rm":
            store.rm(1)
        elif work == "repair":
            store.verify(repair_from=tmp_path / "unrelated")
        else:
            save_steps(folder, [5, 6], name="other", keep=Keep(last=1))
    store.gc()
    assert exact_steps(folder, run="main")[-1] == 2


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.filterwarnings("ignore:RESUMING FROM THE OLDER STEP", "ignore:some stored bytes")
def test_gc_keeps_an_older_step_when_the_newest_cannot_be_read(tmp_path, part):
    save_steps(tmp_path, [1, 2])
    with unreadable(part, tmp_path):
        with suppress(CasckptError):
            Store(tmp_path).gc(Keep(last=1))
        assert resumed(tmp_path) == 1


def test_ls_does_not_call_a_step_damaged_that_is_pruned_while_it_looks(tmp_path):
    save_steps(tmp_path, [1, 2])
    oldest = min(manifests_in(tmp_path))

    def get(folder, name, perform):
        oldest.unlink(missing_ok=True)
        return perform()

    with around("get", get):
        assert [(info.step, info.damaged) for info in Store(tmp_path).ls()] == [(2, False)]
