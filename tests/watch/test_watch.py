"""`casckpt watch`: when it stores an image of the folder, what that holds, and what it is called."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from casckpt import Keep, Store
from casckpt._backends.folder import FolderBackend
from casckpt._base.errors import NoSpaceError
from casckpt._files import images, scanning
from casckpt._watch import session, watcher
from casckpt._watch.watcher import TrainerStatus
from tests.helpers.commands import failure, invoke
from tests.helpers.runs import flip_a_bit, heard, noise, steps_in
from tests.watch.watching import (
    files_at,
    needs_posix,
    once,
    quickly,  # noqa: F401  # An autouse fixture.
    state_of,
    tops_at,
    watching,
    write_file,
    write_last,
    write_trainer,
)

pytestmark = pytest.mark.usefixtures("without_syncing")


def append(name, data):
    with open(Path("out", name), "ab") as file:
        file.write(data)


def test_what_is_there_is_stored_with_its_metrics_rotated_and_pushed():
    Path("out/config.json").write_text("{}")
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
    old = ("checkpoint-9", "checkpoint-100")
    assert state_of("back") == {path: state for path, state in state_of("out").items() if not path.startswith(old)}
    assert "Saved" not in once()
    for ref, step in {"latest": 104, "best": 9}.items():
        assert Store("ckpt").export(ref, ref).files == ["model.safetensors", "config.json"]
        assert np.array_equal(load_file(f"{ref}/model.safetensors")["w"], noise(step))
    assert np.array_equal(Store("ckpt").load()["model"]["w"], noise(104))


def test_export_reads_the_steps_own_checkpoint_unless_another_is_named():
    with watching() as look:
        for step in (100, 200):
            write_file(f"deep/down/model_{step}.pt", step, net={"b": torch.tensor(noise(step))})
            write_file(f"deep/down/optim_{step}.pt", 0)
            write_file("best.pt", step + 1)
            look.wait(2)
    assert set(Store("ckpt").load()) == {"model_200", "optim_200"}
    Store("ckpt").export("latest", "own", only="net")
    assert np.array_equal(load_file("own/model.safetensors")["b"], noise(200))
    Store("ckpt").export("latest", "other", only="best.pt")
    assert np.array_equal(load_file("other/model.safetensors")["w"], noise(201))


def test_a_metric_that_no_checkpoint_has_is_named():
    write_trainer(1)
    said = once("--keep-best", "perplexity")
    assert "'perplexity'" in said and "'eval_loss', 'loss'. Give --keep-best" in said and "metrics=" not in said


def test_a_metric_under_a_similar_name_is_refused_with_the_option_to_write():
    write_trainer(1)
    assert "write --keep-best 'eval_loss'" in once("--keep-best", "val_loss", code=2)


def spoil_state(checkpoint):
    state = checkpoint / "trainer_state.json"
    state.write_text(state.read_text()[:-1] + ",}")


def test_a_step_whose_metrics_cannot_be_read_is_named_and_kept_as_it_may_be_the_best():
    spoil_state(write_trainer(7))
    for step in (8, 9, 10):
        write_trainer(step)
    said = once("--keep-last", 1, "--keep-best", "eval_loss", "--remote", "remote")
    assert "checkpoint-7/trainer_state.json" in said and "line 1 column" in said
    assert steps_in("ckpt") == steps_in("remote") == [7, 8, 10]
    assert Store("remote").info("unread-metrics-7").step == 7


def test_unread_metrics_keep_no_step_under_a_policy_without_a_best_but_the_trainers_best_stays():
    for step in (1, 2, 3, 4):
        spoil_state(write_trainer(step, best=1))
    assert "line 1 column" in once("--keep-last", 1, "--delete-originals")
    assert steps_in("ckpt") == [1, 4] and sorted(os.listdir("out")) == tops_at() == ["checkpoint-1", "checkpoint-4"]


@pytest.mark.parametrize("until", ["model.safetensors", "training_args.bin", "optimizer.pt", "trainer_state.json"])
@pytest.mark.filterwarnings("ignore:.* is not stored")
def test_a_folder_without_the_file_that_its_trainer_writes_last_is_torn(until):
    with watching(Keep(last=1)) as look:
        write_trainer(1)
        assert look() == [1]
        write_trainer(2, until=until)
        assert look() == look(TrainerStatus.FAILED) == [1] and tops_at() == ["checkpoint-1"]
        write_trainer(2)
        assert look() == [2] and tops_at() == ["checkpoint-2"]


def test_nothing_is_torn_for_being_smaller_or_different():
    with watching(Keep(last=1)) as look:
        for step, size in enumerate([100_000, 100_000, 300, 300, 300], 1):
            Path(f"out/step_{step}.msgpack").write_bytes(os.urandom(size))
            assert look() == [step]
    # The large ones may be the last that are whole.
    assert files_at() == [f"step_{step}.msgpack" for step in (1, 2, 4, 5)]


def test_nothing_is_stored_while_it_changes():
    with watching() as look:
        for seed in range(4):
            write_file("step_1.pt", seed)
            look.wait(0.25)
        assert steps_in("ckpt") == [] and look() == [1]


def test_a_file_that_never_rests_is_stored_all_the_same():
    write_file("best.pt", 0)
    with watching() as look:
        for seed in range(1, 21):
            os.replace(write_file("next", seed), "out/last.pt")
            look.wait(0.25)
        assert len(steps_in("ckpt")) == 2
    assert any(np.array_equal(Store("ckpt").load()["w"], noise(seed)) for seed in range(16, 21))


def test_a_large_file_that_never_rests_is_named_at_once_and_then_left_behind(monkeypatch):
    monkeypatch.setattr(watcher, "IMAGE_MEMORY", 0)
    scan = images.ImageScan

    def rewriting_first(*arguments):
        Path("out/replay").write_bytes(os.urandom(1000))
        return scan(*arguments)

    monkeypatch.setattr("casckpt._watch.folder.ImageScan", rewriting_first)
    write_last(1)
    with watching() as look, heard() as warnings:
        for turn in range(70):
            Path("out/replay").write_bytes(os.urandom(1000 + turn))
            look.clock.advance(0.75)
            look.wait(0.25)
            assert turn < 6 or "replay keeps changing" in warnings()
        assert files_at() == ["ckpt.pt"] and "--exclude" in str(look.watcher.failure)


@pytest.mark.parametrize("line", [b"loss 0.5, saved step_1.pt\n", b"\0\1\2" * 9], ids=["text", "binary"])
def test_a_log_neither_starts_a_step_nor_holds_one_up(line):
    with watching(Keep(last=5)) as look:
        for turn in range(60):
            append("progress", line.replace(b"1", b"%d" % (turn // 12 + 1)))
            if turn % 12 == 11:
                write_file(f"step_{turn // 12 + 1}.pt", turn)
            look.wait(0.25)
        assert steps_in("ckpt")[-4:] == [1, 2, 3, 4] and look() == [1, 2, 3, 4, 5]
        append("progress", line[:5])
        look.wait(400)
    invoke("restore", "ckpt", 5, "back")
    assert sorted(os.listdir("back")) == ["progress", "step_4.pt", "step_5.pt"]
    assert Path("back/progress").read_bytes() == Path("out/progress").read_bytes()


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
        os.utime("out/ckpt.pt", (5, 5))
        assert look() == steps
    assert np.array_equal(Store("ckpt").load(steps[0])["w"], noise(100))


def test_small_changes_amend_the_latest_step_and_its_tags_stay():
    with watching(Keep(last=1)) as look:
        write_file("epoch=0-val_loss=0.50.ckpt", 1, global_step=100)
        assert look() == [100]
        Store("ckpt").tag(100, "mine")
        write_file("last.ckpt", 1, global_step=100)
        Path("out/latest").write_text("100")
        assert look() == [100]
        assert files_at("mine") == ["epoch=0-val_loss=0.50.ckpt", "last.ckpt", "latest"]
        assert Store("ckpt").info().metrics == {"val_loss": 0.5}
        write_file("last.ckpt", 2, global_step=200)
        assert look() == [100, 200] and Store("ckpt").load()["global_step"] == 200


def test_the_final_model_never_replaces_a_checkpoint_that_the_trainer_deleted():
    with watching() as look:
        path = write_trainer(5)
        look()
        shutil.rmtree(path)
        assert look() == look(TrainerStatus.FAILED) == [5]
        save_file({"w": noise(0)}, "out/model.safetensors")
        assert look() == [5, 6]
    assert "checkpoint-5/optimizer.pt" in files_at(5)


def test_what_an_evaluator_adds_to_an_earlier_checkpoint_is_no_step():
    with watching() as look:
        for step in (100, 200):
            write_file(f"run_1/step_{step}/model.pt", step)
            look()
        write_file("run_1/step_100/predictions.pt", 0)
        assert look() == [100, 200] and "run_1/step_100/predictions.pt" in files_at()
    assert np.array_equal(Store("ckpt").load()["w"], noise(200))


def test_steps_beside_epochs_and_pictures():
    with watching() as look:
        for epoch in (1, 2, 3):
            for name in (f"global_step{50 * epoch}/states.pt", f"epoch{epoch}/adapter.pt"):
                write_file(name, epoch)
                look()
            Path(f"out/sample_step_{50 * epoch + 9}.png").write_bytes(bytes(300))
            look.wait(10)
    assert steps_in("ckpt") == [50, 100, 150] and {"epoch3", "sample_step_159.png"} <= set(tops_at())


@pytest.mark.parametrize("write", [write_trainer, write_last])
def test_numbers_that_go_back_count_on_but_another_folder_is_refused(write):
    write(500)
    once()
    write(100)
    once()
    assert steps_in("ckpt") == [500, 501]
    os.rename("out", "earlier")
    os.mkdir("out")
    write(200)
    assert "already at step 501" in once("--keep-last", 1, code=2)
    assert steps_in("ckpt") == [500, 501]


def test_the_trainers_best_is_what_it_names_or_keeps():
    with watching(Keep(last=1)) as look:
        for step in range(1, 9):
            write_file(f"epoch_{step}.pt", step)
            if step == 1:
                Path("out/scores.json").write_text(json.dumps({"best_epoch": 1}))
            elif step == 2:
                os.symlink("epoch_2.pt", "out/favourite")
            elif step == 6:
                os.remove("out/epoch_4.pt")
            look()
    assert tops_at() == [*(f"epoch_{step}.pt" for step in (1, 2, 3, 7, 8)), "scores.json"]
    with watching(Keep(last=1)) as look:
        write_file("epoch_9.pt", 9)
        look()
    assert tops_at()[:5] == [f"epoch_{step}.pt" for step in (1, 2, 3, 8, 9)]


def test_a_gap_in_the_numbers_shows_what_the_trainer_kept():
    for epoch in (2, 5, 6, 7, 8):
        write_file(f"epoch_{epoch}.pt", epoch)
    once("--delete-originals")
    assert sorted(os.listdir("out")) == tops_at() == [f"epoch_{epoch}.pt" for epoch in (2, 7, 8)]


def test_files_that_only_look_cut_short_are_stored():
    Path("out/step.pt").write_text("three")
    Path("out/arrays.pkl").write_bytes(pickle.dumps({"size": 400}) + bytes(400))
    Path("out/trace.json").write_text('[{"event": 1},')
    (write_trainer(1) / "done.ckpt").touch()
    once()
    assert len(files_at()) == 8


def test_a_new_step_reads_only_the_new_files(monkeypatch):
    for number in range(20):
        Path(f"out/picture_{number}.jpg").write_bytes(os.urandom(500))
    write_trainer(1)
    once()
    write_trainer(2)
    opened, opening = [], scanning.FileOnDisk.open
    monkeypatch.setattr(scanning.FileOnDisk, "open", lambda file: (opened.append(file.path), opening(file))[1])
    once()
    assert {Path(path).parent.name for path in opened} == {"checkpoint-2"} and len(tops_at()) == 21


@pytest.mark.parametrize("mishap", ["rot", "removal"])
@pytest.mark.filterwarnings("ignore:some stored bytes")
def test_an_unchanged_file_is_stored_again_if_the_store_has_lost_it(mishap):
    Path("out/data").write_bytes(os.urandom(50_000))
    write_last(1)
    with watching(Keep(last=1)) as look:
        look()
        if mishap == "rot":
            flip_a_bit(max(Path("ckpt").glob("packs/*/*"), key=os.path.getsize))
        else:
            Store("ckpt").rm(1)
        write_last(2)
        assert look() == [2]
    invoke("restore", "ckpt", "latest", "back")
    assert state_of("back") == state_of("out")


@pytest.mark.parametrize("change", ["rewrite", "delete"])
def test_a_trainer_that_gets_in_between_leaves_no_trace(monkeypatch, change):
    check = scanning.Scan.check_unchanged

    def interfere(scan):
        monkeypatch.setattr(scanning.Scan, "check_unchanged", check)
        write_file("step_1.ckpt", 2, more=1) if change == "rewrite" else os.remove("out/step_1.ckpt")
        check(scan)

    monkeypatch.setattr(images, "IMAGE_MEMORY", 0)
    write_file("step_1.ckpt", 1)
    with watching() as look, heard() as warnings:
        monkeypatch.setattr(scanning.Scan, "check_unchanged", interfere)
        assert look() == ([1] if change == "rewrite" else [])
        assert not warnings()
    assert change == "delete" or np.array_equal(Store("ckpt").load()["w"], noise(2))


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


@needs_posix
def test_no_secret_is_stored_and_no_link_is_followed(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789abcdef" * 2)
    torch.save({"hub_token": "hf_" + "a1" * 17}, write_trainer(1) / "training_args.bin")
    Path("out/environment.txt").write_text(f"WANDB_API_KEY={key}")
    Path("out/.env").write_text("PASSWORD=x")
    Path("elsewhere").mkdir()
    Path("elsewhere/private").write_text("private")
    os.symlink("../elsewhere", "out/data")
    os.mkfifo("out/pipe")
    Path(os.fsdecode(b"out/caf\xe9")).write_text("a name that is not UTF-8")
    said = once()
    assert said.count("holds a secret") == 3 and "data leads out" in said and "Saved" not in once()
    invoke("restore", "ckpt", "latest", "back")
    left_out = {"checkpoint-1/training_args.bin", "environment.txt", ".env", "pipe"}
    assert state_of("back") == {path: state for path, state in state_of("out").items() if path not in left_out}


def test_it_says_how_much_it_will_store_and_refuses_past_its_limits(monkeypatch):
    write_trainer(1)
    Path("out/.venv").mkdir()
    for number in range(30):
        Path(f"out/.venv/module{number}.py").write_bytes(bytes(10_000))
    command = ("run", "out", "ckpt", "--", "touch", "started")
    for name, limit in {"MOST_FILES": 20, "MOST_BYTES": 200_000}.items():
        with monkeypatch.context() as patch:
            patch.setattr(session, name, limit)
            assert "--exclude" in failure(*command, code=2) and not os.path.exists("started")
            invoke("watch", "out", name, "--once", "--exclude", ".venv")
    assert not any(".venv" in file.path for file in Store("MOST_FILES").show().files)
    notice = once().splitlines()[0]
    assert "34 files" in notice and ".venv has 300" in notice and "--exclude" in notice


def test_wrong_folders():
    assert "no folder" in failure("watch", "missing", "ckpt", "--once", code=3)
    assert "the store itself" in failure("watch", "out", "out", "--once", code=2)
    assert "the store itself" in failure("watch", "out", "ckpt", "--remote", "out", "--once", code=2)
    assert not os.path.exists("out/format")
    write_trainer(1)
    for _ in range(2):
        invoke("watch", "out", "out/step_store_1", "--once")
    assert steps_in("out/step_store_1") == [1]
    assert not any("step_store_1" in file.path for file in Store("out/step_store_1").show().files)


def test_a_first_state_that_is_still_being_written_pins_no_step():
    with watching(Keep(last=1, best="eval_loss")) as look:
        (write_trainer(6) / "trainer_state.json").write_text('{"global_step": 6, "log_hi')
        look()
        for step in (6, 7):
            write_trainer(step)
            look()
    assert steps_in("ckpt") == [7]
