"""A run's log of saves, and what a long history costs a save and a push."""

import numpy as np
import pytest

from casckpt import CasckptWarning, DamagedError, Keep, Remote, Run, Store
from casckpt._store.repo.log import logged_rows
from tests.helpers.faults import Fault, injected
from tests.helpers.runs import save_steps, state_at, steps_in
from tests.helpers.second_reader import SecondReader

pytestmark = pytest.mark.usefixtures("without_syncing")


def log_of(path):
    repo = Store(path)._repo
    repo.refresh(packs=False)
    return [row for _, row in sorted(logged_rows(repo, "main").items())]


def logged_steps(path):
    return [save.step for save in Store(path).history()]


@pytest.mark.filterwarnings("ignore:step 7 is saved")
def test_rows_outlive_their_steps_in_a_few_small_objects(tmp_path):
    with Run(tmp_path, keep=Keep(last=1), threads=1) as run:
        for step in range(1, 32):
            run.save(step, {"weights": np.full(100, np.nan if step == 7 else step)}, metrics={"loss": 1 / step})
            run.wait()
    rows, segments = log_of(tmp_path), list(tmp_path.glob("steps/main/*.log"))
    assert steps_in(tmp_path) == [31] and rows == SecondReader(tmp_path).log("main")
    assert [(row["step"], row["metrics"]) for row in rows] == [(step, {"loss": 1 / step}) for step in range(1, 32)]
    assert [row["step"] for row in rows if "suspect" in row] == [7]
    assert rows[1]["parent"] == ["main", 1, rows[0]["sequence"], rows[0]["author"]] and rows[1]["plain_size"] >= 800
    assert len(segments) == 5 and sum(path.stat().st_size for path in segments) < 31 * 100


def test_rows_of_steps_that_were_never_sent_travel_with_pushes_and_resumes(tmp_path):
    options = {"keep": Keep(last=1), "remotes": [Remote(tmp_path / "remote", every=4)]}
    save_steps(tmp_path / "a", range(1, 7), **options)
    assert logged_steps(tmp_path / "remote") == list(range(1, 7))
    with Run(tmp_path / "b", **options) as run:
        run.save(run.resume(state_at(0)) + 1, state_at(7))
    Store(tmp_path / "c").pull(tmp_path / "remote")
    assert logged_steps(tmp_path / "b") == logged_steps(tmp_path / "c") == list(range(1, 8))


def test_a_damaged_segment_costs_no_step_and_a_removed_run_leaves_no_log(tmp_path):
    save_steps(tmp_path, [1, 2], keep=Keep(last=1))
    (segment,) = tmp_path.glob("steps/main/*.log")
    segment.write_bytes(segment.read_bytes()[:-1])
    with pytest.warns(CasckptWarning, match="lacks up to 2 saves"):
        assert logged_steps(tmp_path) == [2]
    save_steps(tmp_path, [3, 4], keep=Keep(last=1))
    with pytest.warns(CasckptWarning, match="lacks up to 2 saves"):
        assert logged_steps(tmp_path) == [2, 3, 4]
    Store(tmp_path).rm(4)
    assert not list(tmp_path.rglob("*.log"))


def test_taking_a_tag_away_writes_no_manifest(tmp_path):
    with Run(tmp_path) as run:
        run.save(1, state_at(1), tags="good")
    manifests = set(tmp_path.glob("steps/main/*/*.bin"))
    Store(tmp_path).tag(1, "good", delete=True)
    assert set(tmp_path.glob("steps/main/*/*.bin")) == manifests and Store(tmp_path).info().tags == ()
    assert len(list(tmp_path.rglob("*.tag"))) == 1


@pytest.fixture
def moved_tag_is_damaged(tmp_path):
    with Run(tmp_path / "store", remotes=[tmp_path / "remote"]) as run:
        for step in (1, 2, 3):
            run.save(step, state_at(step), tags=["good"] if step < 3 else [])
    next(tmp_path.glob("store/steps/main/0/2-*.tag")).write_bytes(b"rot")
    return Store(tmp_path / "store")


def test_a_damaged_tag_keeps_its_step_and_names_no_other_until_it_is_set_again(tmp_path, moved_tag_is_damaged):
    store = moved_tag_is_damaged
    store.gc(Keep(last=1))
    assert 2 in steps_in(tmp_path / "store")
    with pytest.raises(DamagedError, match="tag of step 2 is damaged"):
        store.load("good")
    store.tag(2, "good", local=True)
    assert store.info("good").step == 2 and store.verify().damaged == ()


def test_a_push_says_that_it_leaves_a_damaged_tag_behind(tmp_path, moved_tag_is_damaged):
    with pytest.raises(DamagedError, match=r"step 2 .* without one of its tags"):
        moved_tag_is_damaged.push(tmp_path / "copy")
    assert steps_in(tmp_path / "copy") == [1, 2, 3]


def test_a_long_history_is_seldom_listed_and_yet_others_changes_count_at_once(tmp_path):
    def save(step):
        run.save(step, state_at(step, 50))
        run.wait()

    with injected(fault := Fault()), Run(tmp_path, keep=Keep(last=100, best="loss"), threads=1) as run:
        for step in range(1, 81):
            run.save(step, state_at(step, 50), metrics={"loss": 1 / step})
        run.wait()
        fault.calls.clear()
        for step in range(81, 101):
            save(step)
        assert 0 < sum(call[0] == "list" and call[1].startswith("steps/") for call in fault.calls) <= 6
        Store(tmp_path).tag(1, "first")
        save(101)
        Store(tmp_path).set_metrics(2, {"loss": 0})
        save(102)
        save(103)
    assert steps_in(tmp_path) == [1, 2, *range(4, 104)]
