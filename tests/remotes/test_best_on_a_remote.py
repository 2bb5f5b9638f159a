"""After a resume on an empty disk, the best step may be on a remote only."""

import shutil

import pytest

from casckpt import Keep, NotFoundError, Run, Store
from tests.helpers.commands import invoke
from tests.helpers.runs import state_at

pytestmark = pytest.mark.usefixtures("without_syncing")


def train_on_an_empty_disk(local, remote, losses, ref="latest"):
    shutil.rmtree(local, ignore_errors=True)
    with Run(local, keep=Keep(last=2, best="loss"), remotes=[remote]) as run:
        for step, loss in enumerate(losses, run.resume(state_at(0), ref) + 1):
            run.save(step, state_at(step), metrics={"loss": loss})
            run.wait()


def test_a_worse_step_does_not_pass_for_the_best(tmp_path):
    local, remote = tmp_path / "local", tmp_path / "remote"
    train_on_an_empty_disk(local, remote, [0.1, 0.2, 0.3])
    train_on_an_empty_disk(local, remote, [0.4, 0.5])
    store = Store(local)
    for read in (store.info, store.load, store.open, lambda ref: store.export(ref, tmp_path / "out")):
        with pytest.raises(NotFoundError, match=f"is step 1, which is only in {remote}"):
            read("best")
    assert f"is step 1, which is only in {remote}" in " ".join(invoke("ls", local).stdout.split())
    assert store.info(3).metrics == {"loss": 0.3}
    assert Store(remote).info("best").step == 1
    store.pull(remote, "best")
    assert store.info("best").step == 1


@pytest.mark.parametrize(("losses", "ref", "best"), [([0.05], "latest", 4), ([0.1], "latest", 4), ([0.4], 1, 1)])
def test_only_a_better_step_of_the_same_line_counts(tmp_path, losses, ref, best):
    local, remote = tmp_path / "local", tmp_path / "remote"
    with Run(tmp_path / "first", remotes=[remote]) as run:
        for step, loss in enumerate([0.2, 0.3, 0.1] if ref == 1 else [0.1, 0.2, 0.3], 1):
            run.save(step, state_at(step), metrics={"loss": loss})
            run.wait()
    train_on_an_empty_disk(local, remote, losses, ref)
    assert Store(local).info("best").step == best


@pytest.mark.parametrize(("rivals_loss", "is_refused"), [(0.2, True), (0.05, False)])
def test_another_run_does_not_win_because_the_best_step_is_on_a_remote(tmp_path, rivals_loss, is_refused):
    local, remote = tmp_path / "local", tmp_path / "remote"
    train_on_an_empty_disk(local, remote, [0.1, 0.2, 0.3])
    train_on_an_empty_disk(local, remote, [0.4])
    with Run(local, "rival", keep=Keep(best="loss")) as run:
        run.save(1, state_at(1), metrics={"loss": rivals_loss})
    assert ("winner" in invoke("runs", local).stdout) != is_refused
    if is_refused:
        with pytest.raises(NotFoundError, match="the best of run 'main' is step 1, which is only in"):
            Store(local).info("*:best")
    else:
        assert Store(local).info("*:best").run == "rival"
