"""Runs the scripts in docs/examples, and the examples on the pages, as they are written."""

import contextlib
import functools
import io
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import casckpt
from tests.helpers import warm
from tests.helpers.commands import invoke
from tests.helpers.runs import eventually, resumed, save_steps, size_of, state_at, steps_in

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def run_script(script, argv, interrupt_at=None, pushed=None):
    """In a process of its own. When it prints `interrupt_at` it gets SIGTERM, or SIGKILL once a step is `pushed`."""

    class Output(io.StringIO):
        def write(self, text):
            if interrupt_at and interrupt_at in text:
                if pushed:
                    warm.die_once_pushed(argv[0], pushed)
                os.kill(os.getpid(), signal.SIGTERM)
            return super().write(text)

    if jax := sys.modules.get("jax"):  # A test's three starts compile the same functions.
        jax.config.update("jax_compilation_cache_dir", os.path.abspath("../compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    sys.argv = [script, *argv]
    with contextlib.redirect_stdout(Output()) as output:
        try:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        except SystemExit as ending:
            print("exit code", ending.code)
    return output.getvalue(), "torch" in sys.modules


example = functools.partial(warm.call, "tests.project.test_examples.run_script")


def differ(first, second, tmp_path, only):
    """Whether the tensors of two stores' latest steps do."""
    exported = []
    for store in (first, second):
        casckpt.Store(store).export("latest", tmp_path / f"{store.name}-export", only=only)
        exported.append((tmp_path / f"{store.name}-export" / "model.safetensors").read_bytes())
    return exported[0] != exported[1]


@pytest.mark.parametrize(
    ("script", "early_line", "interrupt_at", "pushed", "only"),
    [
        ("plain_loop.py", "step 1:", "step 37:", 30, ["model", "optimizer"]),
        ("accelerate_loop.py", "step 1:", "step 37:", 30, ["accelerator.models", "accelerator.optimizers"]),
        ("jax_loop.py", "step 1:", "step 37:", 30, ["model", "optimizer"]),
        ("equinox_loop.py", "step 1:", "step 37:", 30, ["model", "optimizer"]),
        ("trainer.py", "'epoch': '0.625'", "'epoch': '1.875'", 20, ["model", "optimizer"]),
        ("lightning_loop.py", "epoch 0", "epoch 3", 24, ["checkpoint.state_dict", "checkpoint.optimizer_states"]),
    ],
)
def test_killed_and_resumed_on_an_empty_disk(tmp_path, script, early_line, interrupt_at, pushed, only):
    needs_torch = script not in ("jax_loop.py", "equinox_loop.py")
    run = functools.partial(example, script=script, modules=warm.TORCH if needs_torch else warm.JAX)
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    assert run(tmp_path / "disk", argv=[broken], interrupt_at=interrupt_at, pushed=pushed) == warm.KILLED
    shutil.rmtree(tmp_path / "disk")
    resumed_output, has_torch = run(tmp_path / "disk", argv=[broken])
    whole_output, _ = run(tmp_path / "other", argv=[unbroken])
    assert early_line in whole_output and early_line not in resumed_output
    assert not differ(broken, unbroken, tmp_path, only)
    assert has_torch == needs_torch


def test_the_plain_loop_saves_and_stops_on_sigterm(tmp_path):
    output, _ = example(tmp_path / "disk", script="plain_loop.py", argv=[tmp_path / "remote"], interrupt_at="step 13:")
    assert output.endswith("exit code 143\n")
    assert casckpt.Store(tmp_path / "remote").info().step == 13


def test_kaggle_sessions(tmp_path):
    def session(disk, remote, *argv):
        return example(tmp_path / disk, script="kaggle.py", argv=[tmp_path / remote, "--steps", "150", *argv])[0]

    assert "stopped at step 1:" in session("first", "broken", "--time-limit", "0.001s")
    assert "starting after step 1\nfinished" in session("second", "broken")
    assert (tmp_path / "second/model/model.safetensors").exists()
    session("third", "unbroken")
    assert not differ(tmp_path / "broken", tmp_path / "unbroken", tmp_path, ["model", "optimizer"])


def train_until_scored(remote):
    """Runs the evaluator's trainer, and holds it after each save until that step has its score."""

    class Output(io.StringIO):
        def write(self, text):
            if text.startswith("saved step"):
                warm.await_push(remote, step := int(text.split()[-1]))
                eventually(lambda: casckpt.Store(remote).info(step).metrics)
            return len(text)

    sys.argv = ["evaluator.py", "train", remote]
    with contextlib.redirect_stdout(Output()):
        runpy.run_path(str(EXAMPLES / "evaluator.py"), run_name="__main__")


def test_an_evaluator_chooses_the_trainers_best_step(tmp_path):
    remote = tmp_path / "remote"
    command = [sys.executable, EXAMPLES / "evaluator.py", "evaluate", remote]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as evaluator:
        try:
            warm.call("tests.project.test_examples.train_until_scored", tmp_path / "trainer", remote=remote)
            output, _ = evaluator.communicate(timeout=60)
        finally:
            evaluator.kill()
    scores = {int(step): float(loss) for step, loss in re.findall(r"scored step (\d+): (.*)", output)}
    assert evaluator.returncode == 0 and list(scores) == [10, 20, 30, 40, 50, 60]
    best = min(scores, key=scores.get)
    assert best < 40, "`last` would have kept it anyway"
    for store in (remote, tmp_path / "trainer/ckpt"):
        assert casckpt.Store(store).info("best").step == best
        assert steps_in(store) == [best, 40, 50, 60]


def test_demo():
    output = subprocess.check_output([sys.executable, EXAMPLES / "demo.py", "--steps", "16"], text=True)
    assert "bit-identical" in output
    assert "checkpoints in the remote" in output


def first_example(page, language):
    text = (EXAMPLES.parent / page).read_text("utf-8")
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def run_commands(page):
    for line in first_example(page, "sh").splitlines():
        invoke(*shlex.split(line, comments=True)[1:])


def run_readme():
    names = {}
    exec(first_example("../README.md", "python"), names)
    return names["model"].weight.tolist()


def test_the_readmes_example(tmp_path):
    trained = warm.call("tests.project.test_examples.run_readme", tmp_path)
    shutil.rmtree(tmp_path / "ckpt")
    assert warm.call("tests.project.test_examples.run_readme", tmp_path) == trained
    assert steps_in(tmp_path / "backup") == [1000]


def test_the_page_on_an_unedited_trainer(tmp_path):
    command = shlex.split(first_example("unedited-trainer.md", "sh"))
    command = [sys.executable, "-m", *(sys.executable if word == "python" else word for word in command)]
    shutil.copy(EXAMPLES / "train.py", tmp_path)
    for start in (0, 30):
        assert f"starting after step {start}\n" in subprocess.check_output(command, cwd=tmp_path, text=True)
        shutil.rmtree(tmp_path / "out")
        shutil.rmtree(tmp_path / "ckpt")


def test_the_page_on_freeing_space(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_steps("ckpt", range(1, 7), remotes=["backup"])
    before = size_of("ckpt")
    run_commands("freeing-space.md")
    for store in ("ckpt", "backup"):
        assert steps_in(store) == [5, 6] and size_of(store) < before / 2


def test_the_page_on_troubleshooting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_steps("ckpt", [1], remotes=["backup"])
    packs = list(Path("ckpt/packs").rglob("*.bin"))
    with pytest.warns(casckpt.CasckptWarning, match="NaN"), casckpt.Run("ckpt", remotes=["backup"]) as run:
        run.resume(state_at(0))
        run.save(2, state_at(2) | {"model": {"w": np.full(2000, np.nan, np.float32)}})
    for pack in packs:
        pack.unlink()
    assert casckpt.Store("ckpt").verify().damaged
    run_commands("troubleshooting.md")
    assert resumed("ckpt") == 1
    assert resumed("empty-disk", remotes=["backup"]) == 1
