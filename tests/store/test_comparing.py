"""The history of saves, and comparing runs and steps."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from casckpt import Keep, NotFoundError, Run, Store
from casckpt._store.repo import log
from tests.helpers.commands import failure, invoke, report
from tests.helpers.runs import save_steps, state_at

pytestmark = pytest.mark.usefixtures("without_syncing")

BEST = Keep(last=1, best="loss")


def train(path, name, losses, *, start="latest", keep=BEST, **options):
    with Run(path, name, keep=keep, threads=1, **options) as run:
        first = run.resume(state_at(0), start, allow_changes="*") + 1
        for step, loss in enumerate(losses, first):
            run.save(step, state_at(step), metrics={"runtime": 9, "loss": loss})
            run.wait()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    train(folder, "base", [5, 4], config={"optim": {"lr": 1}, "layers": 2})
    for name, lr, losses in (("lr-a", 0.1, [3, 2, 6]), ("lr-b", 0.2, [3, 1, np.nan]), ("other", 0.3, [0.5, 7])):
        train(folder, name, losses, start="base:2", config={"optim": {"lr": lr}, "layers": 2})
    return folder


@pytest.fixture
def sweep(original, tmp_path):
    return shutil.copytree(original, tmp_path / "sweep")


def test_a_score_outlives_its_step_and_travels_without_any(tmp_path):
    store, copy = Store(tmp_path / "a"), Store(tmp_path / "b")
    save_steps(tmp_path / "a", [1, 2], losses=[2, 1])
    store.push(tmp_path / "b", 2)
    store.set_metrics(1, {"score": 5, "loss": 3})
    store.set_metrics(1, {"score": 6})
    store.push(tmp_path / "b", 2)
    save_steps(tmp_path / "a", range(3, 9), keep=Keep(last=1))
    store.gc(Keep(last=1))
    for first in (store.history()[0], copy.history()[0]):
        assert (first.step, first.kept, first.metrics) == (1, False, {"loss": 3, "score": 6})


def test_a_step_whose_row_and_score_were_never_logged_gets_both_before_it_goes(tmp_path):
    save_steps(tmp_path, [1, 2])
    Store(tmp_path).set_metrics(1, {"score": 5})
    for segment in tmp_path.rglob("*.log"):
        segment.unlink()
    assert [save.kept for save in Store(tmp_path).history()] == [True, True]
    Store(tmp_path).rm(1)
    assert [(s.step, s.kept, s.metrics) for s in Store(tmp_path).history()] == [(1, False, {"score": 5}), (2, True, {})]


def test_a_rewind_abandons_saves_that_have_gone_too(tmp_path):
    train(tmp_path, "main", [5, 1, 4, 3])
    train(tmp_path, "main", [9, 8], start="best")
    saves = Store(tmp_path).history()
    assert [save.step for save in saves] == [1, 2, 3, 4, 3, 4]
    assert [save.abandoned for save in saves] == [False, False, True, True, False, False]
    assert report("runs", tmp_path)["runs"][0]["curve"] == [[1, 5], [2, 1], [3, 9], [4, 8]]
    lines = invoke("log", tmp_path).stdout.splitlines()
    assert re.search(r" 2\b", lines[6].partition("B ")[2]) and "abandoned" in lines[4] and "best" in lines[3]


def test_two_writers_both_stand_and_later_saves_elsewhere_are_not_abandoned(tmp_path):
    train(tmp_path / "a", "main", [1])
    Store(tmp_path / "b").pull(tmp_path / "a")
    for place in "ab":
        train(tmp_path / place, "main", [3, 2])
    Store(tmp_path / "early").pull(tmp_path / "a", "best")
    assert [(s.kept, s.abandoned) for s in Store(tmp_path / "early").history()] == [
        (True, False),
        *[(False, False)] * 2,
    ]
    with pytest.warns(match="diverged"):
        Store(tmp_path / "a").pull(tmp_path / "b")
    saves = Store(tmp_path / "a").history()
    assert [save.step for save in saves] == [1, 2, 2, 3, 3] and len({save.ref for save in saves}) == 5
    assert not any(save.abandoned for save in saves) and "diverged" in invoke("log", tmp_path / "a").stdout


def test_a_reader_misses_no_row_when_a_writer_merges_segments_under_it(tmp_path):
    save_steps(tmp_path, [1, 2, 3], keep=Keep(last=1))
    (repo := Store(tmp_path)._repo).refresh()
    save_steps(tmp_path, [4], keep=Keep(last=1))
    assert len(log.logged_rows(repo, "main")) == 4


def test_a_log_too_long_for_one_segment_is_copied_in_several(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_MOST_ROWS", 4)
    save_steps(tmp_path / "a", range(1, 12), keep=Keep(last=1))
    Store(tmp_path / "a").push(tmp_path / "b")
    assert [save.step for save in Store(tmp_path / "b").history()] == list(range(1, 12))
    assert sorted(int(path.name.split("-")[2]) for path in tmp_path.glob("b/steps/main/*.log")) == [3, 4, 4]


def test_every_save_of_a_fork_has_its_origin(sweep):
    train(sweep, "lr-a", [7])
    assert {(save.run, save.origin) for save in Store(sweep).history("[bl]*[ea]")} == {
        ("base", None),
        ("lr-a", "base:2"),
    }
    assert Store(sweep).info("lr-a:latest").origin == "base:2" and "base:2" in invoke("show", sweep, "lr-a:best").stdout


def test_the_commit_is_the_scripts_and_a_rewind_keeps_it(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=code, text=True).strip()

    (code := tmp_path / "code").mkdir()
    source = "import casckpt\nwith casckpt.Run('ckpt') as run:\n    run.save(run.resume({'a': 0}) + 1, {'a': 1})\n"
    (code / "train.py").write_text(source)
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Train")
    for edit in ("", "# edited"):
        (code / "train.py").write_text(source + edit)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        subprocess.run([sys.executable, code / "train.py"], cwd=tmp_path, env=environment, check=True)
    invoke("rewind", tmp_path / "ckpt", 1)
    commit = git("rev-parse", "HEAD")
    assert [save.commit for save in Store(tmp_path / "ckpt").history()] == [commit, f"{commit}-dirty", commit]


def test_runs_sorts_by_the_best_and_shows_the_fields_that_differ(sweep):
    rows = report("runs", sweep)["runs"]
    assert [(row["run"], row["winner"], row["config"]) for row in rows] == [
        (name, name == "other", {"optim.lr": lr})
        for name, lr in (("other", 0.3), ("lr-b", 0.2), ("lr-a", 0.1), ("base", 1))
    ]
    assert (rows[2]["steps"], rows[2]["saves"], rows[2]["curve"]) == (2, 3, [[3, 3], [4, 2], [5, 6]])
    head, first, *_ = invoke("runs", sweep).stdout.splitlines()
    assert "optim.lr" in head and "layers" not in head and first.endswith("winner")


def test_a_glob_names_runs_and_their_best_step(sweep):
    store = Store(sweep)
    assert [(info.run, info.step) for info in map(store.info, ("*:best", "lr-?:best"))] == [("other", 3), ("lr-b", 4)]
    assert {row["run"] for row in report("ls", sweep, "--run", "lr-*")["steps"]} == {"lr-a", "lr-b"}
    assert len(report("log", sweep, "--run", "lr-*")["saves"]) == 6
    assert "no run 'x*'" in failure("ls", sweep, "--run", "x*", code=3)
    assert "only with best" in failure("show", sweep, "*:latest", code=3)
    train(sweep, "lr-*", [9])
    assert store.info("lr-*:best").run == "lr-*" and len(store.history("lr-*")) == 1


def test_a_run_without_a_rule_competes_and_one_with_another_rule_is_refused(sweep):
    train(sweep, "plain", [0.25, 0.75], keep=None)
    assert (Store(sweep).info("*:best").run, Store(sweep).info("*:best").step) == ("plain", 1)
    with pytest.raises(NotFoundError, match="none of these runs has a rule"):
        Store(sweep).info("p*:best")
    train(sweep, "slow", [1], keep=Keep(best="runtime", best_mode="max"))
    assert "'slow' by the max of 'runtime'" in failure("show", sweep, "*:best", code=2)
    assert not any(row["winner"] for row in report("runs", sweep)["runs"])


def test_ls_marks_the_best_and_puts_timings_last(sweep):
    _, head, best, latest = invoke("ls", sweep, "--run", "lr-a").stdout.splitlines()
    assert head.split()[2:4] == ["loss", "runtime"] and "best" in best and "best" not in latest


def test_diff_compares_configs_and_metrics(sweep):
    found = report("diff", sweep, "lr-a:best", "lr-b:best")
    assert found["config"] == [{"path": "optim.lr", "status": "changed", "a": 0.1, "b": 0.2}]
    assert found["metrics"] == [{"path": "loss", "status": "changed", "a": 2, "b": 1}]
    assert re.search(r"optim.lr +0.1 +0.2\n.*\nloss +2 +1\n", invoke("diff", sweep, "lr-a:best", "lr-b:best").stdout)


def test_diff_pairs_tensors_across_files_of_other_names(tmp_path):
    ones, store = np.ones(50, "f4"), Store(tmp_path / "store")
    with Run(tmp_path / "store") as run:
        run.save(0, {"model": {"a": ones, "b": ones}})
    for step, files in enumerate([{"best": {"a": ones, "b": ones}}, {"x": {"a": ones}, "y": {"b": ones * 3}}], 1):
        (folder := tmp_path / str(step)).mkdir()
        for name, tensors in files.items():
            save_file(tensors, folder / f"{name}.safetensors")
        store.save(folder, step)
    for earlier, was in ((0, "was model.b"), (1, "was best.safetensors/b")):
        same, changed = store.diff(earlier, 2).tensors
        assert (same.status, changed.relative_change, changed.note) == ("same", pytest.approx(2), was)


def test_show_and_diff_fit_a_screen_unless_all_is_asked_for(tmp_path):
    with Run(tmp_path) as run:
        for step in (1, 2):
            layers = {f"h.{n}.{part}.weight": np.full(4, step, "f4") for n in range(40) for part in ("attn", "mlp")}
            run.save(step, {"model": layers | {"head": np.zeros(3, "f4")}})
    shown, changes = invoke("show", tmp_path).stdout, invoke("diff", tmp_path, 1, 2).stdout
    assert re.search(r"model.h.\*.mlp.weight +40 +float32 +\[4\] +640 B", shown) and "model.head" in shown
    assert re.search(r"model.h.\*.attn.weight +40 changed +1.00e\+00", changes) and len(changes.splitlines()) == 4
    for command in (["show", tmp_path], ["diff", tmp_path, 1, 2]):
        assert invoke(*command, "--all").stdout.count(".weight") == 80


def test_show_sums_up_the_modules_that_do_not_fit_a_screen(tmp_path):
    with Run(tmp_path) as run:
        run.save(1, {letter + other: np.zeros(2, "f4") for letter in "abcdef" for other in "abcde"})
    assert re.search(r"\nec +float32.*\n\(others\) +7 +float32", invoke("show", tmp_path).stdout)


@pytest.mark.parametrize("fixture", ["format-1", "format-2/store"])
def test_an_older_stores_history_starts_with_its_steps(fixture):
    store = Store(Path(__file__).parents[1] / "data" / fixture)
    kept = [(info.run, info.ref, True) for info in store.ls()]
    assert kept and [(save.run, save.ref, save.kept) for save in store.history()] == kept


@pytest.mark.slow
def test_trainer_runs_are_compared_by_their_metric_for_the_best_model(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from casckpt.integrations.transformers import CasckptCallback

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x).squeeze(1) - labels).square().mean()}

    data = [{"x": [1.0], "labels": 5.0}] * 8
    options = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "use_cpu": True}
    for name, lr in (("a", 0.001), ("b", 0.3), ("c", 0.01)):
        torch.manual_seed(0)
        args = transformers.TrainingArguments(
            tmp_path / name, learning_rate=lr, metric_for_best_model="loss", report_to=[], **options
        )
        callbacks = [CasckptCallback(args, tmp_path / "store", name)]
        transformers.Trainer(Model(1, 1), args, train_dataset=data, eval_dataset=data, callbacks=callbacks).train()
    rows = report("runs", tmp_path / "store")["runs"]
    assert [(row["run"], row["metric"]) for row in rows] == [(name, "eval_loss") for name in "bca"]
    assert (Store(tmp_path / "store").info("*:best").run, rows[0]["best"]["step"]) == ("b", 4)
