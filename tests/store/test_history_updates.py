"""A history that is carried from save to save has to decide as one that is built afresh does."""

import random
import shutil

import numpy as np
import pytest

from casckpt import Keep, Run, Store
from casckpt._store.history import resolver
from casckpt._store.history.history import History
from casckpt._store.history.retention import Policy, given_up

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore:step .* is suspect")]

POLICIES = [Policy(keep) for keep in (Keep(last=3), Keep(last=2, best="loss", top=2), Keep(best="loss", every=5))]


def decisions(history):
    going = [[checkpoint.id for checkpoint in given_up(history, policy)] for policy in POLICIES]
    return (
        going,
        [c.id for c in history.line],
        [c.id for c in history.standing],
        history.heads,
        {tag: c.id for tag, c in history.tags.items()},
    )


@pytest.mark.parametrize("seed", range(2))
def test_through_saves_removals_tags_and_scores(tmp_path, seed):
    chance, store, history, step = random.Random(seed), Store(tmp_path, threads=1), History("main"), 0
    repo = Store(tmp_path, threads=1)._repo
    with Run(tmp_path, threads=1, background=False) as run:
        for _ in range(45):
            older = [checkpoint.label for checkpoint in history.standing[:-1]]
            change = chance.choice(["save", "save", "save", "remove", "tag", "score", "rewind"]) if older else "save"
            if change == "save":
                step += 1 if not step or seed or chance.random() < 0.8 else 0
                weights = np.full(4, np.nan if chance.random() < 0.1 else 1.0)
                run.save(step, {"weights": weights}, metrics={"loss": chance.randrange(20)})
                run.wait()
            elif change == "rewind":
                step = run.resume({"weights": np.zeros(4)}, chance.choice(older[-3:]))
            elif change == "remove":
                store.rm(chance.choice(older))
            elif change == "tag":
                store.tag(chance.choice(older), chance.choice("ab"))
            else:
                store.set_metrics(chance.choice(older), {"loss": chance.randrange(20)})
            repo.refresh(packs=False)
            history = history.updated(repo)
            assert decisions(history) == decisions(History.listed(Store(tmp_path, threads=1)._repo, "main"))


def test_no_cap_takes_steps_of_which_no_record_can_be_read(tmp_path):
    with Run(tmp_path) as run:
        for step in 1, 2:
            run.save(step, {"x": step})
    for path in tmp_path.glob("steps/main/*/*"):
        path.write_bytes(b"")
    history = History.listed(Store(tmp_path)._repo, "main")
    assert len(history.checkpoints) == 2
    assert given_up(history, Policy(Keep(max_size=1)), cost=lambda: lambda checkpoint: 100) == []


def test_a_history_answers_without_its_store(tmp_path):
    with Run(tmp_path / "store", keep=Keep(last=9, best="loss")) as run:
        for step in range(1, 7):
            run.save(step, {"x": step}, metrics={"loss": 9 - step}, tags=["first"] if step == 1 else [])
    Store(tmp_path / "store").set_metrics(2, {"loss": 0})
    repo = Store(tmp_path / "store")._repo
    history = History.listed(repo, "main")
    shutil.rmtree(tmp_path / "store" / "steps")
    repo.refresh()
    assert [resolver.resolve(history, ref).step for ref in ("first", "best", "latest~1", "healthy")] == [1, 2, 5, 6]
    assert [checkpoint.step for checkpoint in given_up(history, Policy(Keep(last=2, best="loss")))] == [3, 4]
