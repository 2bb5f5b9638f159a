"""`casckpt watch`: what it takes for a whole checkpoint, and stores."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from casckpt import Keep, Store
from casckpt._backends.folder import FolderBackend
from casckpt._base.errors import NoSpaceError
from casckpt._files.scanning import Scan
from casckpt._watch import watcher
from casckpt._watch.watcher import Trainer
from tests.commands import contents_of, failure, invoke
from tests.runs import heard, noise, steps_in
from tests.watching import (
    age,
    files_at,
    once,
    quickly,  # noqa: F401  # An autouse fixture.
    tick,
    watching,
    write_file,
    write_last,
    write_trainer,
)

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore::casckpt.CasckptWarning")]


def test_what_is_there_is_stored_with_its_metrics_rotated_and_pushed():
    for step, best in {9: 9, 10: 10, 100: 10, 104: 10}.items():
        write_trainer(step, best)
    Path("out/runs/Jan01_10-00-00").mkdir(parents=True)
    Path("out/train.log").write_text("not a checkpoint")
    said = once("--remote", "remote", "--keep-last", 1, "--keep-best", "eval_loss")
    assert f"Pushed step 104 to {os.path.abspath('remote')}: " in said and said.count("Removed step 100 from") >= 1
    assert steps_in("ckpt") == steps_in("remote") == [9, 10, 104]
    assert Store("remote").info("best").metrics == {"loss": 1.5, "eval_loss": 2}
    assert Store("remote").info("trainer-best").step == 10
    invoke("restore", "remote", "latest", "back")
    assert os.listdir("back") == ["checkpoint-104"]
    assert contents_of("back/checkpoint-104") == contents_of("out/checkpoint-104")
    assert "Saved" not in once()
    assert Store("ckpt").export("latest", "model").tensors == 1
    assert np.array_equal(Store("ckpt").load()["model"]["w"], noise(104))


def test_a_metric_that_no_checkpoint_has_is_named():
    write_trainer(1)
    assert "'eval_loss', 'loss'" in once("--keep-best", "perplexity")


@pytest.mark.parametrize("until", ["model.safetensors", "training_args.bin", "optimizer.pt", "trainer_state.json"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_folder_is_stored_only_when_it_is_whole(until, is_first):
    with watching(Keep(last=1)) as look:
        if not is_first:
            write_trainer(1)
        before = look()
        write_trainer(2, until=until)
        assert look() == look(Trainer.FAILED) == before
        write_trainer(2)
        assert look() == [2]


def test_nothing_is_stored_while_it_changes(monkeypatch):
    monkeypatch.setattr(watcher, "SETTLE", 1000)
    write_trainer(1)
    with watching() as look:
        assert look() == look() == []
        assert look(Trainer.FAILED) == [1]


@pytest.mark.parametrize("layout", ["iter_{:07}/{}.pt", "{1}_{0}.pt"])
def test_one_with_less_than_the_last_is_suspect_until_that_is_the_rule(layout):
    def write(step, *names):
        return [write_file(layout.format(step, name), step) for name in names]

    with watching(Keep(last=1)) as look:
        age(*write(1, "model", "adam"))
        assert look() == [1]
        written = write(2, "model")
        assert look() == [1]
        age(*written)
        assert look() == [1, 2]
    with watching(Keep(last=1)) as look:
        for _ in range(4):  # The trainer dies at the same point each time.
            age(write_file(layout.format(2, "model"), time.time_ns()))
            assert look() == [1, 2]
        tick()
        Path("out/latest").write_text("2")
        assert look() == [1, 2] and "latest" in files_at(2)
        for step in (3, 4):
            age(*write(step, "model"))
            assert look() == [1, step]
        write(5, "model")
        assert look() == [5]


def test_a_cut_in_a_file_of_unknown_format_shows_by_its_size():
    with watching() as look:
        Path("out/step_1.msgpack").write_bytes(os.urandom(100_000))
        assert look() == []
        assert look(Trainer.FINISHED) == [1]
        Path("out/step_2.msgpack").write_bytes(os.urandom(50_000))
        assert look(Trainer.FAILED) == [1]
        Path("out/step_2.msgpack").write_bytes(os.urandom(100_000))
        assert look() == [1, 2]


@pytest.mark.parametrize(("inside", "steps"), [("iter_num", [100, 200]), ("unknown", [1, 2])])
def test_a_file_that_is_overwritten(inside, steps):
    with watching() as look:
        for step in (100, 200):
            whole = write_file("ckpt.pt", step, **{inside: step}).read_bytes()
            before = steps_in("ckpt")
            os.truncate("out/ckpt.pt", len(whole) // 2)
            assert look() == before
            Path("out/ckpt.pt").write_bytes(whole)
            look()
        os.utime("out/ckpt.pt")
        assert look() == steps
    assert np.array_equal(Store("ckpt").load(steps[0])["w"], noise(100))


def test_files_that_are_overwritten_together_are_not_stored_half_new():
    with watching() as look:
        age(write_file("last/model.pt", 1), write_file("last/adam.pt", 1))
        assert look() == [1]
        write_file("last/model.pt", 2)
        assert look() == look(Trainer.FAILED) == [1]
        write_file("last/adam.pt", 2)
        assert look() == [1, 2]


def test_loose_files_go_with_every_step():
    with watching(Keep(last=1)) as look:
        write_file("epoch=0-val_loss=0.50.ckpt", 1, global_step=100)
        assert look() == [100]
        write_file("last.ckpt", 1, global_step=100)
        Path("out/latest").write_text("100")
        assert look() == [100]
        assert files_at() == ["epoch=0-val_loss=0.50.ckpt", "last.ckpt", "latest"]
        assert Store("ckpt").info().metrics == {"val_loss": 0.5}
        assert Store("ckpt").load()["global_step"] == 100
        write_file("last.ckpt", 2, global_step=200)
        assert look() == [200] and files_at() == ["last.ckpt", "latest"]


def test_the_final_model_never_replaces_a_checkpoint_that_the_trainer_deleted():
    with watching() as look:
        path = write_trainer(5)
        look()
        (path / "optimizer.pt").unlink()
        assert look() == [5]
        save_file({"w": noise(0)}, "out/model.safetensors")
        assert look() == [5, 6]
    assert "checkpoint-5/optimizer.pt" in files_at(5)


@pytest.mark.parametrize("change", ["rewrite", "delete"])
def test_a_trainer_that_gets_in_between_leaves_no_trace(monkeypatch, change):
    check = Scan.check_unchanged

    def interfere(scan):
        monkeypatch.setattr(Scan, "check_unchanged", check)
        write_file("step_1.ckpt", 2) if change == "rewrite" else os.remove("out/step_1.ckpt")
        check(scan)

    write_file("step_1.ckpt", 1)
    with watching() as look, heard() as warnings:
        monkeypatch.setattr(Scan, "check_unchanged", interfere)
        assert look() == []
        assert look() == ([1] if change == "rewrite" else [])
        assert not warnings()
    assert change == "delete" or np.array_equal(Store("ckpt").load()["w"], noise(2))


@pytest.mark.parametrize("write", [write_trainer, write_last])
def test_a_trainer_that_starts_over_cannot_rotate_the_run_away(write):
    write(500)
    once()
    write(100)
    assert "already at step 500" in once("--keep-last", 1, code=2)
    assert steps_in("ckpt") == [500]


def test_a_full_disk_is_an_error_and_deletes_nothing(monkeypatch):
    def full(*_):
        raise NoSpaceError("no space is left")

    write_trainer(1)
    once()
    write_trainer(2)
    monkeypatch.setattr(FolderBackend, "put", full)
    monkeypatch.setattr(FolderBackend, "put_uncached", full)
    assert "no space" in once("--delete-originals", code=6)
    assert sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-2"]


def test_a_token_in_the_arguments_stays_out_of_the_store():
    torch.save({"hub_token": "hf_" + "a1" * 17}, write_trainer(1) / "training_args.bin")
    assert "training_args.bin holds a secret" in once()
    assert len(files_at()) == 3 and "Saved" not in once()


def test_wrong_folders():
    assert "no folder" in failure("watch", "missing", "ckpt", "--once", code=3)
    assert "the store itself" in failure("watch", "out", "out", "--once", code=2)
    assert "the store itself" in failure("watch", "out", "ckpt", "--remote", "out", "--once", code=2)
    assert not os.path.exists("out/format")
    write_trainer(1)
    for _ in range(2):
        invoke("watch", "out", "out/step_store_1", "--once")
    assert steps_in("out/step_store_1") == [1]
