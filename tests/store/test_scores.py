"""Metrics that an evaluator sets on a stored step, and how they reach the trainer's `best`."""

import math
import warnings
from pathlib import Path

import pytest

from casckpt import CasckptWarning, DamagedError, Keep, NotFoundError, Remote, Run, Store
from casckpt._backends.folder import FolderBackend
from tests.helpers.commands import failure, invoke, report
from tests.helpers.faults import Fault, injected
from tests.helpers.runs import flip_a_bit, heard, resumed, save_steps, state_at, steps_in
from tests.helpers.second_reader import SecondReader

pytestmark = pytest.mark.usefixtures("without_syncing")
KEEP = Keep(last=2, best="score", best_mode="max")


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture(autouse=True)
def _no_word_of_missing_metrics():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no step so far has the metric", CasckptWarning)
        yield


def scores_in(folder):
    return sorted(Path(folder).glob("steps/*/*/*-score-*"))


def train(run, steps):
    for step in steps:
        run.save(step, state_at(step))
        run.wait()


def test_metrics_are_added_and_replaced_and_nothing_else_changes(local):
    save_steps(local, [1, 2], losses=[0.5, 0.4])
    before = Store(local).ls()
    Store(local).set_metrics(1, {"score": 3, "other": 1.5})
    Store(local).set_metrics("1", {"score": 4, "loss": 0.25, "unmeasured": None})
    first, second = Store(local).ls()
    assert first.metrics == {"loss": 0.25, "score": 4, "other": 1.5}
    assert (first.ref, first.time, second) == (before[0].ref, before[0].time, before[1])
    assert resumed(local) == 2


def test_a_later_score_wins_even_if_its_clock_is_behind(local, monkeypatch):
    save_steps(local, [1])
    Store(local).set_metrics(1, {"score": 1})
    monkeypatch.setattr("time.time", lambda: 1e9)
    for value in (2, 3):
        Store(local).set_metrics(1, {"score": value})
    assert Store(local).info(1).metrics == {"score": 3}


@pytest.mark.parametrize(
    "remote_url",
    ["folder", "hub_repo", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("s3", "gs", "hub_bucket"))],
    indirect=True,
)
def test_a_score_on_a_remote_keeps_the_best_step_there_and_here(local, tmp_path, remote_url):
    with heard() as said, Run(local, keep=KEEP, remotes=[remote_url]) as run:
        for step, score in enumerate([0.1, 0.9, 0.3, 0.2], 1):
            train(run, [step])
            Store(remote_url).set_metrics(step, {"score": score})
    assert not said()
    for store in (local, remote_url):
        assert steps_in(store) == [2, 3, 4]
        assert Store(store).info("best").metrics == {"score": 0.9}
    assert Store(local).info(4).metrics == {"score": 0.2}, "close fetches the last score"

    Store(remote_url).set_metrics(4, {"score": 1.0})
    save_steps(elsewhere := tmp_path / "elsewhere", [5, 6], keep=KEEP, remotes=[remote_url])
    assert steps_in(elsewhere) == steps_in(remote_url) == [4, 5, 6]
    assert resumed(elsewhere, "best", keep=KEEP) == 4


@pytest.mark.parametrize("last", [None, 1, 3])
def test_a_step_waits_until_so_many_later_ones_are_pushed(local, folder_url, last):
    places = last or 1
    with Run(local, keep=Keep(last, best="score", best_mode="min"), remotes=[folder_url]) as run:
        train(run, range(1, places + 2))
        with pytest.raises(NotFoundError, match="no step 1"):
            Store(folder_url).set_metrics(1, {"score": 0})
        Store(folder_url).set_metrics(2, {"score": 1})
        train(run, range(places + 2, places + 4))
        assert run.steps() == steps_in(folder_url) == [2, *range(4, places + 4)]


def test_with_a_cadence_the_local_step_waits_for_the_next_push(local, folder_url):
    with Run(
        local, keep=Keep(1, best="score", best_mode="min"), remotes=[Remote(folder_url, every=4, only="model")]
    ) as run:
        train(run, range(1, 8))
        assert run.steps() == [4, 7]
        Store(folder_url).set_metrics(4, {"score": 1})
        train(run, range(8, 14))
        assert run.steps() == [4, 12, 13]
    assert resumed(local, "best") == 4


def test_no_step_waits_in_a_run_whose_saves_bring_the_metric(local, folder_url):
    with Run(local, keep=Keep(1, best="score", best_mode="min"), remotes=[Remote(folder_url, every=4)]) as run:
        run.save(1, state_at(1), metrics={"score": 1})
        train(run, range(2, 7))
        assert run.steps() == [1, 6]


def test_a_score_that_came_while_the_trainer_was_down_counts_after_its_restart(local, folder_url):
    options = {"keep": Keep(1, best="score", best_mode="min"), "remotes": [folder_url]}
    save_steps(local, [1], **options)
    Store(folder_url).set_metrics(1, {"score": 1})
    save_steps(local, [2, 3], **options)
    assert steps_in(local) == steps_in(folder_url) == [1, 3]


def test_a_score_passes_from_the_local_store_and_one_remote_to_another(local, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    with Run(local, keep=Keep(3, best="score", best_mode="min", top=2), remotes=[first, second]) as run:
        train(run, [1, 2])
        Store(local).set_metrics(1, {"score": 1})
        Store(first).set_metrics(2, {"score": 2})
        train(run, range(3, 8))
    for store in (local, first, second):
        assert steps_in(store) == [1, 2, 5, 6, 7] and len(scores_in(store)) == 2


def test_push_and_pull_carry_scores_once(local, tmp_path, folder_url):
    save_steps(local, [1, 2])
    Store(local).push(folder_url)
    Store(local).set_metrics(1, {"score": 1})
    assert [info.step for info in Store(local).push(folder_url).steps] == [1]
    assert not Store(local).push(folder_url).steps
    Store(tmp_path / "copy").pull(folder_url, 1)
    assert Store(tmp_path / "copy").info().metrics == {"score": 1}


def test_a_score_that_loses_the_race_with_rotation_brings_nothing_back(local, monkeypatch):
    save_steps(local, [1, 2])
    Store(local).set_metrics(1, {"score": 1})
    put = FolderBackend.put

    def late_put(backend, name, parts):
        monkeypatch.setattr(FolderBackend, "put", put)
        Store(local).rm(1)
        assert not scores_in(local)
        put(backend, name, parts)

    monkeypatch.setattr(FolderBackend, "put", late_put)
    Store(local).set_metrics(1, {"score": 2})
    assert steps_in(local) == [2] and not Store(local).verify().damaged and scores_in(local)
    save_steps(local, [3], keep=Keep(2))
    assert not scores_in(local)


def test_a_step_that_is_saved_again_or_rewound_to_keeps_its_score(local, folder_url):
    with Run(local, keep=Keep(2, best="score", best_mode="min"), remotes=[folder_url]) as run:
        train(run, [1])
        Store(folder_url).set_metrics(1, {"score": 1})
        train(run, [1, 1, 2, 3, 4])
    invoke("rewind", local, 1)
    assert [Store(store).info("best").metrics for store in (local, folder_url)] == [{"score": 1}] * 2


def test_a_step_that_is_trained_again_does_not_inherit_the_abandoned_ones_score(local):
    save_steps(local, [1, 2])
    Store(local).set_metrics(2, {"score": 1})
    with Run(local) as run:
        run.resume(state_at(0), 1)
        train(run, [2])
    assert Store(local).info(2).metrics == {}


def test_a_step_whose_score_is_damaged_stays_until_it_is_scored_again(local):
    save_steps(local, [1, 2, 3])
    for step in (1, 2):
        Store(local).set_metrics(step, {"score": step})
    flip_a_bit(scores_in(local)[0])
    with pytest.warns(CasckptWarning, match="set on step 1 .* are lost"):
        assert not Store(local).gc(Keep(1, best="score", best_mode="min")).removed
        with Run(local, keep=KEEP) as run, pytest.raises(DamagedError, match="a score of step 1 is damaged; set"):
            run.info("best")
        Store(local).set_metrics(1, {"score": 5})
        Store(local).gc(Keep(1, best="score", best_mode="min"))
    assert steps_in(local) == [2, 3]


def test_a_score_costs_a_push_two_requests_for_itself_and_its_row(tmp_path):
    class BucketRequests(Fault):
        count = 0

        def call(self, backend, method, args, options):
            self.count += not backend.url.endswith("local") and method in ("put", "get", "list", "delete")
            return super().call(backend, method, args, options)

    def requests(folder, is_scored):
        url, counts, keep = folder / "bucket", [], Keep(2, best="score", best_mode="min")
        with injected(BucketRequests(), [url]) as seen, Run(folder / "local", keep=keep, remotes=[url]) as run:
            for step in range(1, 7):
                seen.count = 0
                run.save(step, state_at(step), metrics={} if is_scored else {"score": step})
                run.wait()
                counts.append(seen.count)
                if is_scored:
                    Store(url).set_metrics(step, {"score": step})
        return sum(counts[3:])

    assert requests(tmp_path / "scored", True) == requests(tmp_path / "plain", False) + 2 * 3


def test_a_metric_that_never_comes_is_warned_of_once(local):
    with heard() as said:
        save_steps(local, range(1, 8), keep=Keep(1, best="scoer", best_mode="min"), losses=[1] * 7)
    assert said().count("'scoer'") == 2 and "\n" not in said() and "set_metrics" in said()


def test_the_command_sets_metrics_and_ls_shows_the_one_for_best_first(local):
    with Run(local, keep=Keep(best="score", best_mode="min", last=5)) as run:
        run.save(1, state_at(1), metrics=dict.fromkeys("abcde", 1))
        run.save(2, state_at(2))
    assert report("metric", local, 1, "score=0.25", "x = nan") == {"metrics": {"score": 0.25, "x": None}}
    invoke("metric", local, "latest", "score=-1")
    assert math.isnan(Store(local).info(1).metrics["x"])
    assert invoke("ls", local).stdout.splitlines()[1].split()[:3] == ["step", "age", "score"]
    assert Store(local).info("best").step == SecondReader(local).best("main") == 2
    assert "NAME=NUMBER" in failure("metric", local, 1, "score", code=2)
    assert "no step 7" in failure("metric", local, 7, "score=1", code=3)
    with pytest.raises(ValueError, match="one number"):
        Store(local).set_metrics(1, {"score": "high"})
