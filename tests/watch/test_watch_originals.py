"""`--delete-originals`: which of a trainer's own files go, and when."""

import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from casckpt import DamagedError, Keep, Store
from casckpt._watch.folder import TrainerFolder
from casckpt._watch.watcher import Watcher
from tests.helpers.runs import flip_a_bit, steps_in
from tests.watch.watching import (
    files_at,
    needs_posix,
    once,
    quickly,  # noqa: F401  # An autouse fixture.
    tops_at,
    watching,
    write_file,
    write_trainer,
)

pytestmark = pytest.mark.usefixtures("without_syncing")


@needs_posix
@pytest.mark.parametrize("rules", [(), ("--keep-last", 1)])
def test_originals_go_but_for_the_newest_the_best_and_what_is_linked_to(rules):
    for step in (1, 2, 3, 4, 5):
        write_trainer(step, best=min(step, 2))
    write_trainer(6, best=2, until="trainer_state.json")
    os.symlink("checkpoint-3/trainer_state.json", "out/note")
    Path("data").mkdir()
    Path("data/vocab").write_text("shared")
    os.symlink("../../data", "out/checkpoint-4/data")
    once("--delete-originals", *rules, code=1)
    assert sorted(os.listdir("out")) == [*(f"checkpoint-{step}" for step in (2, 3, 5, 6)), "note"]
    assert steps_in("ckpt") == ([2, 5] if rules else [1, 2, 3, 4, 5])
    assert Path("data/vocab").exists()


def flip_every_pack():
    for pack in Path("ckpt").glob("packs/*/*"):
        flip_a_bit(pack)


@pytest.mark.parametrize(
    "mishap",
    [
        flip_every_pack,
        lambda: Store("ckpt").rm(1),
        lambda: write_file("checkpoint-1/optimizer.pt", 9),
        lambda: write_file("checkpoint-1/added.pt", 9),
    ],
    ids=["damaged", "removed", "rewritten", "added to"],
)
@pytest.mark.filterwarnings("ignore:originals are kept for now")
def test_an_original_stays_unless_the_store_has_just_that(mishap, request):
    is_damaged = request.node.callspec.id == "damaged"
    ending = pytest.raises(DamagedError, match=r"step 1 of run .* is damaged") if is_damaged else nullcontext()
    with ending, watching(Keep(last=5), deletes=True) as look:
        write_trainer(1)
        look()
        verify = Watcher._is_verified
        with pytest.MonkeyPatch.context() as patch:
            # The mishap comes once the first has been found old, and before it is read back.
            patch.setattr(Watcher, "_is_verified", lambda *arguments: (patch.undo(), mishap(), verify(*arguments))[2])
            write_trainer(2)
            assert 2 in look()
    assert len(os.listdir("out/checkpoint-1")) >= 4


def test_a_file_that_is_rewritten_after_it_was_verified_stays(monkeypatch):
    remove = TrainerFolder.remove
    monkeypatch.setattr(
        TrainerFolder, "remove", lambda *given: (write_file("checkpoint-1/optimizer.pt", 9), remove(*given))
    )
    write_trainer(1), write_trainer(2)
    assert "changed after it was stored" in once("--delete-originals")
    assert len(os.listdir("out/checkpoint-1")) == 4


def test_two_stay_unless_the_newest_is_proven_whole():
    for step in (1, 2, 3):
        write_file(f"step_{step}/model.pt", step)
    once("--delete-originals", "--keep-last", 1)
    assert sorted(os.listdir("out")) == ["step_2", "step_3"]


@pytest.mark.parametrize("name", ["shard_{}.pt", "ckpt_{}.pt", "model_{}.pt", "{}/part.npy", "step_5_rank{}.pt"])
def test_numbered_files_that_belong_together_stay(name):
    for number in range(5):
        os.utime(write_file(name.format(number), number), (10 * number,) * 2)
    before = sorted(os.listdir("out"))
    once("--delete-originals", "--keep-last", 1)
    assert sorted(os.listdir("out")) == tops_at() == before


def test_models_and_experiments_that_each_have_their_own_step_stay():
    for number, step in enumerate((100, 250, 300, 420)):
        write_file(f"agent_{number}.pt", number, step=step)
        write_trainer(step, folder="source").rename(f"out/trial_{number}")
    once("--delete-originals")
    assert len(os.listdir("out")) == len(tops_at()) == 8


def test_a_deletion_that_was_cut_short_is_finished():
    write_trainer(1), write_trainer(2)
    once()
    os.remove("out/checkpoint-1/optimizer.pt")
    once("--delete-originals")
    assert os.listdir("out") == ["checkpoint-2"] and "checkpoint-1/optimizer.pt" in files_at(1)
