"""What is kept when a run goes back, or saves a step again."""

import pytest

from casckpt import Keep, Run, Store
from tests.helpers.mishaps import (
    exact_steps,
)
from tests.helpers.runs import save_steps, size_of, state_at

pytestmark = pytest.mark.usefixtures("without_syncing")


def rewind_to_400_and_save_450(local, **options):
    save_steps(local, [400, 500], **options)
    with Run(local, **options) as run:
        run.resume(state_at(0), 400)
        run.save(450, state_at(450))


def test_rotation_drops_an_abandoned_step_before_the_one_that_was_resumed(tmp_path):
    rewind_to_400_and_save_450(tmp_path / "local", keep=Keep(last=2), remotes=[tmp_path / "remote"])
    assert exact_steps(tmp_path / "local") == exact_steps(tmp_path / "remote") == [400, 450]


@pytest.mark.parametrize("rule", ["last", "max_size"])
def test_gc_drops_an_abandoned_step_first(tmp_path, rule):
    rewind_to_400_and_save_450(tmp_path)
    Store(tmp_path).gc(Keep(last=2) if rule == "last" else Keep(max_size=int(0.85 * size_of(tmp_path))))
    assert exact_steps(tmp_path) == [400, 450]


@pytest.mark.parametrize("restart", [False, True], ids=["in one process", "after a restart"])
def test_the_best_step_stays_best_when_it_is_saved_again_without_metrics(tmp_path, restart):
    local, remote = tmp_path / "local", tmp_path / "remote"
    saves = [(100, {"v": 0.1}), (100, None), (200, {"v": 0.9})]
    for life in [saves[:1], saves[1:]] if restart else [saves]:
        with Run(local, keep=Keep(last=1, best="v", best_mode="min"), remotes=[remote]) as run:
            run.resume(state_at(0))
            for step, metrics in life:
                run.save(step, state_at(step), metrics=metrics)
                run.wait()
    for store in (local, remote):
        assert exact_steps(store) == [100, 200]
        assert Store(store).info("best").step == 100


def test_the_best_step_stays_best_when_it_is_resumed_from_and_saved_again(tmp_path):
    keep = Keep(last=1, best="loss")
    save_steps(tmp_path, [100, 200], losses=[0.1, 0.5], keep=keep)
    with Run(tmp_path, keep=keep) as run:
        run.save(run.resume(state_at(0), "best"), state_at(100))
        run.save(300, state_at(300), metrics={"loss": 0.9})
    assert exact_steps(tmp_path) == [100, 300]


def test_the_best_step_stays_best_when_it_is_saved_again_with_other_metrics(tmp_path):
    with Run(tmp_path, keep=Keep(last=1, best="v", best_mode="min")) as run:
        for step, metrics in [(100, {"v": 0.1}), (100, {"train_loss": 2.0}), (200, {"v": 0.9})]:
            run.save(step, state_at(step), metrics=metrics)
    assert exact_steps(tmp_path) == [100, 200]
