"""Whether the lowest or the highest value is best, and that `gc` holds to the recorded rule."""

from dataclasses import replace

import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from casckpt._store.history.direction import mode_by_name
from casckpt._store.repo.writer import WriteSession
from tests.helpers.commands import invoke, report
from tests.helpers.runs import flat, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")

VALUES = {1: 0.5, 2: 0.9, 3: 0.1, 4: 0.6, 5: 0.4}


def train(path, metric, steps=VALUES, **options):
    with Run(path, threads=1, **options) as run:
        run.resume(state_at(0))
        for step in steps:
            run.save(step, state_at(step), metrics={metric: VALUES.get(step, 0.3)})
            run.wait()


@pytest.mark.parametrize(
    "mode, names",
    [
        ("min", "loss val/loss eval_loss valLoss ppl top1_error WER val_mse dice_loss reward_loss"),
        ("max", "val_acc eval/accuracy Acc@5 macro_f1 mAP50 val/mIoU rougeL bleu4 mean_reward valAccuracy"),
        (None, "score metric neg_loss acc_drop loss_scale loss_acc lossless entropy top1 x"),
    ],
)
def test_what_a_name_says(mode, names):
    assert {name: mode_by_name(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize("metric, best", [("val_acc", 2), ("val_loss", 3)])
def test_a_plain_name_needs_no_mode_here_or_on_a_remote(tmp_path, metric, best):
    train(tmp_path / "a", metric, keep=Keep(best=metric))
    train(tmp_path / "b", metric, remotes=[Remote(tmp_path / "remote", keep=Keep(best=metric))])
    assert steps_in(tmp_path / "a") == steps_in(tmp_path / "remote") == [best, 5]
    assert Store(tmp_path / "a").info("best").step == best


def test_any_other_name_is_refused_before_anything_is_saved(tmp_path):
    keep, store = Keep(best="score"), tmp_path / "ckpt"
    for options in ({"keep": keep}, {"remotes": [Remote(tmp_path / "remote", keep=keep)]}):
        with Run(store, **options) as run:
            for call in (lambda: run.resume(state_at(0)), lambda: run.save(1, state_at(1))):
                with pytest.raises(ValueError, match=r"'score' does not say .* best_mode="):
                    call()
    (out := tmp_path / "out" / "checkpoint-1").mkdir(parents=True)
    (out / "weights.bin").write_bytes(b"1" * 100)
    assert "--best-mode" in invoke("save", store, out, "--best", "score", code=2).stderr
    assert "--best-mode" in invoke("watch", out.parent, store, "--once", "--keep-best", "score", code=2).stderr
    assert not steps_in(store)
    invoke("save", store, out, "--metric", "score=1")
    assert "--best-mode" in invoke("gc", store, "--keep-best", "score", code=2).stderr


def test_the_recorded_direction_is_enough(tmp_path):
    train(tmp_path, "score", [1, 2], keep=Keep(best="score", best_mode="max"))
    train(tmp_path, "score", [3, 4], keep=Keep(best="score"))
    assert steps_in(tmp_path) == [2, 4]
    with Run(tmp_path, "fork", keep=Keep(best="score")) as run:
        assert run.resume(state_at(0), "main:best") == 2


def test_a_name_that_contradicts_the_record_needs_the_mode(tmp_path, monkeypatch):
    commit = WriteSession.commit
    with monkeypatch.context() as patch:  # As release 0.1 wrote `Keep(best="val_acc")`.
        patch.setattr(WriteSession, "commit", lambda one, record, *rest: commit(one, replace(record, keep=None), *rest))
        train(tmp_path, "val_acc", keep=Keep(last=5, best="val_acc", best_mode="min"))
    state = state_at(0)
    with Run(tmp_path, keep=Keep(best="val_acc")) as run, pytest.raises(ValueError, match=r"recorded .* as 'min'"):
        run.resume(state)
    assert flat(state) == flat(state_at(0))
    with pytest.raises(CasckptError, match="lowest 'val_acc' is best"):
        Store(tmp_path).load("best")
    assert report("runs", tmp_path)["runs"][0]["best"] is None
    invoke("gc", tmp_path, "--keep-last", 1)
    assert steps_in(tmp_path) == [2, 3, 5]
    train(tmp_path, "val_acc", [6], keep=Keep(best="val_acc", best_mode="max"))
    assert Store(tmp_path).info("best").step == 2


@pytest.mark.parametrize(
    "flags, kept",
    [
        ("--keep-best score", [2, 5]),
        ("--keep-last 1", [2, 4, 5]),
        ("--max-size 1", [2, 4, 5]),
        ("--keep-best score --best-mode min", [3, 5]),
        ("--keep-last 1 --no-keep-best", [5]),
        ("--max-size 1 --no-keep-best", [5]),
    ],
)
def test_gc_holds_to_the_recorded_rule(tmp_path, flags, kept):
    train(tmp_path, "score", keep=Keep(last=5, best="score", best_mode="max", top=2))
    invoke("gc", tmp_path, *flags.split())
    assert steps_in(tmp_path) == kept


def test_gc_in_python_holds_to_the_recorded_rule(tmp_path):
    train(tmp_path, "val_acc", keep=Keep(last=5, best="val_acc"))
    Store(tmp_path).gc(Keep(last=1))
    assert steps_in(tmp_path) == [2, 5]
