"""The metric of `Keep(best=...)` has to arrive under that name."""

import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from tests.helpers.runs import heard, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.mark.parametrize(
    ("best", "given"),
    [
        *(("val_loss", name) for name in ("val/loss", "eval_loss", "Valid Loss", "valLoss", "loss/val", "val_los")),
        ("loss", "eval_loss"),
        ("val_acc", "validation_accuracy"),
    ],
)
def test_a_look_alike_is_refused_once_the_step_is_saved(tmp_path, best, given):
    refused = pytest.raises(CasckptError, match=f"step 1 is saved.*best={given!r}")
    with refused, Run(tmp_path, keep=Keep(last=1, best=best)) as run:
        run.save(1, state_at(1), metrics={given: 1.0})
        pytest.fail("it trained on")
    assert steps_in(tmp_path) == [1]


def test_a_remote_with_its_own_rule_is_checked_too_and_at_any_save(tmp_path):
    with Run(tmp_path / "local", remotes=[Remote(tmp_path / "remote", keep=Keep(best="val_loss"))]) as run:
        run.save(1, state_at(1))
        with pytest.raises(CasckptError, match="val/loss"):
            run.save(2, state_at(2), metrics={"val/loss": 1.0})
    assert steps_in(tmp_path / "local") == [1, 2]


@pytest.mark.parametrize("given", ["loss", "train_loss", "val_acc", "val_loss2"])
def test_a_metric_that_a_follower_sends_later_is_allowed(tmp_path, given):
    with heard() as warnings, Run(tmp_path, keep=Keep(last=1, best="val_loss")) as run:
        for step, score in enumerate([3.0, 1.0, 2.0, 4.0], 1):
            run.save(step, state_at(step), metrics={given: 1.0})
            run.wait()
            Store(tmp_path).set_metrics(step, {"val_loss": score})
    assert (steps_in(tmp_path), warnings()) == ([2, 4], "")
