"""`casckpt watch` and `casckpt run`, beside trainers that are played by the tests and by shell commands."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from casckpt import Keep, Run, Store
from casckpt._backends.folder import FolderBackend
from casckpt._base.errors import NoSpaceError
from casckpt._files.scanning import Scan
from casckpt._watch import originals, session, watcher
from casckpt._watch.folder_run import FolderRun
from casckpt._watch.watcher import Trainer
from casckpt._watch.wholeness import State
from tests.commands import contents_of, failure, invoke
from tests.models import advance, training
from tests.runs import eventually, flip_a_bit, heard, noise, steps_in

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore::casckpt.CasckptWarning")]
needs_posix = pytest.mark.skipif(os.name != "posix", reason="the trainer is a shell command")


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(watcher, "SETTLE", 0)
    monkeypatch.setattr(session, "_POLL", 0.01)
    for name in ("out", "remote"):
        os.mkdir(name)


def tick():
    """File times come from a coarser clock than those of steps."""
    time.sleep(0.02)


def write_trainer(step, best=None, folder="out", until=None):
    """In Trainer's order, up to but not including the file `until`."""
    tick()
    (path := Path(folder, f"checkpoint-{step}")).mkdir(parents=True, exist_ok=True)
    state = {
        "global_step": step,
        "best_model_checkpoint": best and f"/elsewhere/checkpoint-{best}",
        "log_history": [{"step": 0, "old": 1}, {"step": step, "loss": 1.5}, {"step": step, "eval_loss": step % 7}],
    }
    for name, write in {
        "model.safetensors": lambda to: save_file({"w": noise(step)}, to),
        "training_args.bin": lambda to: torch.save({}, to),
        "optimizer.pt": lambda to: torch.save({"m": torch.tensor(noise(step + 1))}, to),
        "trainer_state.json": lambda to: to.write_text(json.dumps(state)),
    }.items():
        if name == until:
            break
        write(path / name)
    return path


def write_file(name, seed, **entries):
    tick()
    (path := Path("out", name)).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"w": torch.tensor(noise(seed)), **entries}, path)
    return path


def write_last(step, name="ckpt.pt"):
    return write_file(name, step, iter_num=step, optimizer={})


def once(*options, code=0):
    return invoke("watch", "out", "ckpt", "--once", *options, code=code).stderr


def run(script, *options, code=0):
    return invoke("run", "out", "ckpt", "--remote", "remote", *options, "--", "sh", "-c", script, code=code).stderr


def files_at(ref="latest"):
    return [file.path for file in Store("ckpt").show(ref).files]


def new_disk():
    for name in ("out", "ckpt"):
        shutil.rmtree(name)


def age(*paths):
    for path in paths:
        for file in (path, *path.rglob("*")):
            os.utime(file, (time.time() - 100,) * 2)


@contextmanager
def watching(keep=None, deletes=False):
    """Gives a function that has the watcher take one look."""
    with FolderRun("ckpt", keep=keep, background=False, group=None) as opened:
        looker = watcher.Watcher(os.path.abspath("out"), opened, print, None)
        session.Session(looker, deletes_originals=deletes)
        opened.begin(looker.go_on_from, offline=True)

        def look(trainer=Trainer.RUNNING):
            looker.take_in(trainer)
            return opened.steps()

        yield look


def test_what_is_there_is_stored_with_its_metrics_rotated_and_pushed():
    for step, best in {9: 9, 10: 10, 100: 10, 104: 10}.items():
        write_trainer(step, best)
    Path("out/runs/Jan01_10-00-00").mkdir(parents=True)
    Path("out/train.log").write_text("not a checkpoint")
    once("--remote", "remote", "--keep-last", 1, "--keep-best", "eval_loss")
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
    assert "'eval_loss', 'loss'" in once("--keep-best", "val_loss")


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
    assert "access token" in once()
    assert len(files_at()) == 3 and "Saved" not in once()


def test_wrong_folders():
    assert "no folder" in failure("watch", "missing", "ckpt", "--once", code=3)
    assert "the store itself" in failure("watch", "out", "out", "--once", code=2)
    write_trainer(1)
    for _ in range(2):
        invoke("watch", "out", "out/step_store_1", "--once")
    assert steps_in("out/step_store_1") == [1]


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
def test_an_original_stays_unless_the_store_has_just_that(mishap):
    with watching(Keep(last=5), deletes=True) as look:
        write_trainer(1)
        look()
        write_trainer(2, until="trainer_state.json")
        with pytest.MonkeyPatch.context() as patch:
            # The mishap comes after the second step is in the store, and before any deletion.
            verify = originals.by_step
            patch.setattr(originals, "by_step", lambda entries: (mishap(), verify(entries))[1])
            write_trainer(2)
            assert 2 in look()
    assert len(os.listdir("out/checkpoint-1")) >= 4


def test_a_file_that_is_rewritten_after_it_was_verified_stays(monkeypatch):
    delete = originals._delete
    monkeypatch.setattr(originals, "_delete", lambda entry: (write_file("checkpoint-1/optimizer.pt", 9), delete(entry)))
    write_trainer(1), write_trainer(2)
    assert "changed after it was stored" in once("--delete-originals")
    assert len(os.listdir("out/checkpoint-1")) == 4


def test_a_suspect_step_is_no_reason_to_delete(monkeypatch):
    monkeypatch.setitem(watcher.PATIENCE, State.SHORT, 0)
    age(write_file("step_1/model.pt", 1), write_file("step_1/adam.pt", 1))
    write_file("step_2/model.pt", 2)
    assert "may be incomplete" in once("--delete-originals", "--keep-last", 1)
    assert steps_in("ckpt") == [1, 2] and len(os.listdir("out/step_1")) == 2


def test_a_deletion_that_was_cut_short_is_finished():
    write_trainer(1), write_trainer(2)
    once()
    os.remove("out/checkpoint-1/optimizer.pt")
    once("--delete-originals")
    assert os.listdir("out") == ["checkpoint-2"] and len(files_at(1)) == 4


@needs_posix
def test_run_restores_the_latest_and_the_best_and_pushes_the_last():
    for step in (1, 2, 3, 4):
        write_trainer(step, best=1, folder="source")
    run("cp -r source/checkpoint-[123] out; exit 7", "--keep-last", 1, code=7)
    assert steps_in("remote") == [1, 3]
    new_disk()
    run("ls -tr out > seen; cp -r source/checkpoint-4 out", "--keep-last", 1)
    assert Path("seen").read_text().split() == ["checkpoint-1", "checkpoint-3"]
    assert contents_of("out/checkpoint-3") == contents_of("source/checkpoint-3")
    assert steps_in("remote") == [1, 4]
    assert "Saved" not in run("true")


@needs_posix
def test_compact_checkpoints_are_known_again_both_as_written_and_as_restored():
    for step in (1, 2, 3):
        optimizer = advance(training(step, width=40), [0])["optimizer"]
        torch.save(optimizer.state_dict(), write_trainer(step, best=1, folder="source") / "optimizer.pt")
    options = ("--precision", "compact", "--delete-originals")
    run("cp -r source/checkpoint-[12] out", *options)
    assert Store("remote").info().precision and "Saved" not in run("true", *options)
    new_disk()
    assert "Saved" not in run("true", *options) + run("true", *options)
    assert contents_of("out/checkpoint-2") != contents_of("source/checkpoint-2")
    run("cp -r source/checkpoint-3 out", *options)
    assert sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-3"]
    changed = torch.load("out/checkpoint-3/optimizer.pt")
    changed["param_groups"][0]["lr"] = 0.5
    torch.save(changed, "out/checkpoint-3/optimizer.pt")
    assert "Saved" in run("true", *options)


@needs_posix
def test_run_never_starts_the_command_without_its_remote():
    os.rmdir("remote")
    Path("remote").write_text("not a folder")
    assert "cannot resume" in run("touch started", code=4)
    assert not os.path.exists("started")


@needs_posix
@pytest.mark.parametrize("until", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_run_moves_a_half_written_folder_out_of_the_way(until):
    write_trainer(1)
    once()
    write_trainer(2, until=until)
    os.remove("out/checkpoint-1/optimizer.pt")
    Path("out/.casckpt-0a.tmp").mkdir()
    run("true")
    assert os.listdir("out") == ["checkpoint-1"] and len(os.listdir("out/checkpoint-1")) == 4
    assert len(list(Path("ckpt").glob("set-aside/*/checkpoint-2"))) == 1


@needs_posix
@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(("on_disk", "seen"), [("torn", 200), ("older", 200), ("newer", 300), ("the same", 200)])
def test_run_gives_the_command_the_newest_whole_file(on_disk, seen, counted):
    def write(step):
        return write_file("ckpt.pt", step) if counted else write_last(step)

    write(200)
    once()
    if on_disk == "older":
        age(write(100))
    elif on_disk != "the same":
        write(300)
    if on_disk == "torn":
        os.truncate("out/ckpt.pt", 1000)
    run("cp out/ckpt.pt seen.pt")
    assert np.array_equal(torch.load("seen.pt")["w"], noise(seen))
    assert np.array_equal(Store("remote").load()["w"], noise(seen))
    assert len(list(Path("ckpt").glob("set-aside/*/ckpt.pt"))) == (on_disk in ("torn", "older"))


@needs_posix
@pytest.mark.parametrize("fault", ["suspect", "damaged"])
def test_run_passes_over_a_step_that_is_no_use(fault):
    write_last(1)
    once()
    packs = set(Path("ckpt").glob("packs/*/*"))
    write_last(2)
    if fault == "suspect":
        os.truncate("out/ckpt.pt", 1000)
    invoke("save", "ckpt", "out/ckpt.pt", "--step", 2)
    for pack in set(Path("ckpt").glob("packs/*/*")) - packs if fault == "damaged" else ():
        flip_a_bit(pack)
    shutil.rmtree("out")
    assert "OLDER STEP 1" in run("true")
    assert torch.load("out/ckpt.pt")["iter_num"] == 1


@needs_posix
def test_run_leaves_a_config_and_what_it_cannot_read_alone():
    write_last(1, "last/ckpt.pt")
    Path("out/config.json").write_text("{}")
    run("true")
    Path("out/config.json").write_text('{"edited": true}')
    age(Path("out/config.json"))
    os.symlink("nowhere", "out/last/a link")
    assert "leads nowhere" in run("grep -q edited out/config.json && test -f out/last/ckpt.pt", code=1)
    assert not os.path.exists("ckpt/set-aside")


@needs_posix
def test_run_with_steps_that_were_saved_in_other_ways():
    invoke("save", "ckpt", write_trainer(3, folder="source"))
    run("test -f out/checkpoint-3/trainer_state.json")
    with Run("ckpt") as other:
        other.save(4, {"w": noise(0)})
    assert "`casckpt restore` it" in run("touch started", code=2)
    assert not os.path.exists("started")


@needs_posix
def test_the_exit_code_of_run():
    assert "nothing that looks like a checkpoint" in run("true")
    run("kill -KILL $$", code=137)
    assert "cannot run" in failure("run", "out", "ckpt", "--", "./missing", code=2)
    assert "cut short" in run("touch out/step_1.pt", code=1)
    write_trainer(2, folder="source")
    assert "not pushed" in run("rm -r remote; touch remote; cp -r source/* out", code=4)
    assert steps_in("ckpt") == [2]


@needs_posix
@pytest.mark.parametrize("command", ["run", "watch"])
def test_after_sigterm_the_last_checkpoint_is_pushed(command):
    write_trainer(1), write_trainer(2, folder="source")
    script = "trap 'cp -r source/* out; exit 5' TERM; while :; do sleep 0.05; done"
    arguments = [command, "out", "ckpt", "--remote", "remote", *["--", "sh", "-c", script] * (command == "run")]
    with subprocess.Popen([sys.executable, "-m", "casckpt", *arguments], start_new_session=True) as process:
        try:
            eventually(lambda: list(Path("remote").glob("steps/*/*")) and steps_in("ckpt"))
            if command == "watch":
                write_trainer(2)
            process.terminate()
            assert process.wait(60) == (5 if command == "run" else 0)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert steps_in("remote") == [1, 2]
