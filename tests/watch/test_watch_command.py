"""`casckpt run`, around trainers that are played by shell commands."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from casckpt import Run, Store
from casckpt._base.system import is_process_alive
from tests.helpers.commands import contents_of, failure, invoke
from tests.helpers.models import advance, training
from tests.helpers.runs import eventually, flip_a_bit, noise, steps_in
from tests.watch.watching import (
    age,
    needs_posix,
    once,
    quickly,  # noqa: F401  # An autouse fixture.
    state_of,
    write_file,
    write_last,
    write_trainer,
)

WATCHED = Path(__file__).parents[1] / "data" / "watched"

pytestmark = pytest.mark.usefixtures("without_syncing")


def run(script, *options, code=0):
    return invoke("run", "out", "ckpt", "--remote", "remote", *options, "--", "sh", "-c", script, code=code).stderr


def new_disk():
    for name in ("out", "ckpt"):
        shutil.rmtree(name)


@needs_posix
def test_run_restores_the_latest_and_the_best_and_pushes_the_last():
    for step in (1, 2, 3, 4):
        write_trainer(step, best=1, folder="source")
    run("cp -r source/checkpoint-[123] out; exit 7", "--keep-last", 1, code=7)
    assert steps_in("remote") == [1, 3]
    new_disk()
    run("ls out > seen; cp -r source/checkpoint-4 out", "--keep-last", 1)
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
    written = contents_of("out/checkpoint-2")
    Path("out/.casckpt-0a.tmp").mkdir()
    run("true")
    assert os.listdir("out") == ["checkpoint-1"] and len(os.listdir("out/checkpoint-1")) == 4
    if until != "model.safetensors":
        invoke("restore", "ckpt", "main-replaced:1", "back")
        assert contents_of("back/checkpoint-2") == written


@needs_posix
def test_run_puts_back_the_checkpoint_that_the_trainer_deleted_before_it_tore_the_next():
    write_last(1, "step_1.pt")
    once()
    os.remove("out/step_1.pt")
    os.truncate(write_last(2, "step_2.pt"), 1000)
    run("true")
    assert os.listdir("out") == ["step_1.pt"]


@needs_posix
@pytest.mark.parametrize(
    ("on_disk", "seen", "counted"),
    [("torn", 200, True), ("older", 100, False), ("older", 100, True), ("newer", 300, False), ("the same", 200, True)],
)
def test_run_changes_nothing_on_its_own_disk_but_what_is_torn(on_disk, seen, counted):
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
    assert ("main-replaced" in Store("ckpt").runs()) == (on_disk == "torn")


@needs_posix
def test_a_later_image_from_another_disk_wins_whatever_the_clocks_say():
    write_file("ckpt.pt", 1)
    run("true")
    os.utime(write_file("ckpt.pt", 2), (4e9, 4e9))
    Path("out/notes").write_text("never stored")
    os.mkdir("other")
    age(write_file("../source/ckpt.pt", 3))
    invoke("run", "other/out", "other/ckpt", "--remote", "remote", "--", "cp", "-p", "source/ckpt.pt", "other/out")
    assert "main-replaced:1" in run("true")
    assert state_of("out") == state_of("other/out")
    invoke("restore", "ckpt", "main-replaced:1", "back")
    assert np.array_equal(torch.load("back/ckpt.pt")["w"], noise(2)) and Path("back/notes").exists()


@needs_posix
def test_what_a_new_job_has_put_into_an_empty_folder_stays():
    write_last(1)
    run("echo old > out/config.json; echo old > out/vocab")
    new_disk()
    os.mkdir("out")
    Path("out/config.json").write_text("new")
    run("true")
    assert sorted(os.listdir("out")) == ["ckpt.pt", "config.json", "vocab"]
    assert Path("out/config.json").read_text() == "new"


@needs_posix
@pytest.mark.parametrize("disk", ["empty", "ahead"])
def test_a_store_that_the_release_before_images_wrote(disk):
    shutil.copytree(WATCHED / "store", "remote", dirs_exist_ok=True)
    if disk == "ahead":
        shutil.copytree(WATCHED / "out", "out", dirs_exist_ok=True)
        write_trainer(40, best=10)
    run("cp -r out seen", "--keep-last", 1)
    for name in ("checkpoint-10", "checkpoint-30"):
        assert contents_of(f"seen/{name}") == contents_of(WATCHED / "out" / name)
    assert steps_in("remote")[-1] == (40 if disk == "ahead" else 30)
    write_trainer(50, best=10)
    run("true", "--keep-last", 1)
    new_disk()
    run("true", "--keep-last", 1)
    assert sorted(os.listdir("out")) == ["checkpoint-10", "checkpoint-50", "config.json"]
    assert Store("remote").info("trainer-best").step == 10 and Store("remote").export("trainer-best", "best").tensors


@needs_posix
@pytest.mark.parametrize("fault", ["suspect", "damaged"])
def test_run_passes_over_a_step_that_is_no_use(fault):
    write_last(1)
    once()
    packs = set(Path("ckpt").glob("packs/*/*"))
    write_last(2)
    if fault == "suspect":
        os.truncate("out/ckpt.pt", 1000)
    invoke("save", "ckpt", "out/ckpt.pt", "--step", 2, code=5 if fault == "suspect" else 0)
    for pack in set(Path("ckpt").glob("packs/*/*")) - packs if fault == "damaged" else ():
        flip_a_bit(pack)
    shutil.rmtree("out")
    assert "OLDER STEP 1" in run("true")
    assert torch.load("out/ckpt.pt")["iter_num"] == 1


@needs_posix
def test_run_with_steps_that_were_saved_in_other_ways():
    invoke("save", "ckpt", write_trainer(3, folder="source"))
    run("test -f out/checkpoint-3/trainer_state.json")
    with Run("ckpt") as other:
        other.save(4, {"w": noise(0)})
    assert "`casckpt restore` it" in run("touch started", code=2)
    assert not os.path.exists("started")


@pytest.mark.parametrize(
    "line",
    ["out -- touch started", "out ckpt touch started", "out ckpt touch --run started", "out ckpt touch -- started"],
)
def test_the_command_has_to_follow_the_store_and_two_dashes(line):
    before = contents_of(".")
    assert "FOLDER and STORE, then --" in failure("run", *line.split(), code=2)
    assert contents_of(".") == before
    assert "Example:" in invoke("run", "--help").stdout


def test_a_folder_and_a_store_in_the_wrong_order():
    checkpoint = write_trainer(1)
    invoke("save", "ckpt", checkpoint)
    before = contents_of(".")
    assert "folder first" in failure("run", "ckpt", "out", "--", "touch", "started", code=2)
    assert "folder first" in failure("watch", "ckpt", "out", "--once", code=2)
    assert "the order is" in failure("save", checkpoint, "ckpt", code=2)
    assert contents_of(".") == before


@needs_posix
def test_the_exit_code_of_run():
    assert "nothing was stored" in run("true", code=3)
    run("kill -KILL $$", code=137)
    assert "cannot run" in failure("run", "out", "ckpt", "--", "./missing", code=2)
    assert "cut short" in run("touch out/step_1.pt", code=1)
    write_trainer(2, folder="source")
    assert "not pushed" in run("rm -r remote; touch remote; cp -r source/* out", code=4)
    assert steps_in("ckpt") == [2]


@needs_posix
@pytest.mark.parametrize(("command", "name"), [("run", "TERM"), ("watch", "USR1")])
def test_after_a_signal_the_last_checkpoint_is_pushed(command, name):
    write_trainer(1), write_trainer(2, folder="source")
    script = "trap 'cp -r source/* out; exit 5' TERM; touch started; while :; do sleep 0.05; done"
    arguments = [command, "out", "ckpt", "--remote", "remote"]
    if command == "run":
        arguments += ["--", "sh", "-c", script]
    with subprocess.Popen([sys.executable, "-m", "casckpt", *arguments], start_new_session=True) as process:
        try:
            eventually(lambda: list(Path("remote").glob("steps/*/*")) and steps_in("ckpt"))
            eventually(lambda: command == "watch" or os.path.exists("started"))
            if command == "watch":
                write_trainer(2)
            process.send_signal(getattr(signal, f"SIG{name}"))
            assert process.wait(60) == (5 if command == "run" else 0)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert steps_in("remote") == [1, 2]


@needs_posix
def test_the_trainer_does_not_outlive_a_kill_of_run():
    script = "sleep 600 & echo $! > pid.tmp; mv pid.tmp pid; wait"
    arguments = [sys.executable, "-m", "casckpt", "run", "out", "ckpt", "--", "sh", "-c", script]
    with subprocess.Popen(arguments, start_new_session=True) as process:
        try:
            eventually(lambda: os.path.exists("pid") and len(psutil.Process(process.pid).children()) == 2)
            process.kill()
            eventually(lambda: not is_process_alive(int(Path("pid").read_text())))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
