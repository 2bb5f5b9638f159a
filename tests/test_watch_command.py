"""`casckpt run`, around trainers that are played by shell commands."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from casckpt import Run, Store
from tests.commands import contents_of, failure, invoke
from tests.models import advance, training
from tests.runs import eventually, flip_a_bit, noise, steps_in
from tests.watching import (
    age,
    needs_posix,
    once,
    quickly,  # noqa: F401  # An autouse fixture.
    write_file,
    write_last,
    write_trainer,
)

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore::casckpt.CasckptWarning")]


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
    invoke("save", "ckpt", "out/ckpt.pt", "--step", 2, code=5 if fault == "suspect" else 0)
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
