"""A store with many runs: `casckpt runs`, and removing a whole run."""

import numpy as np
import pytest

from casckpt import Keep, Run, Store
from casckpt._cli.sweeps import sparkline
from tests.helpers.commands import failure, invoke, report
from tests.helpers.runs import noise, resumed, save_steps, size_of, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")


def rows(store):
    return {row["run"]: row for row in report("runs", store)["runs"]}


def fork(store):
    with Run(store, "fork") as run:
        run.resume(state := state_at(0), "base:2")
        run.save(2, state)


def test_each_run_has_its_latest_best_curve_and_size(tmp_path):
    save_steps(tmp_path, [1, 2, 3, 4], losses=[8, 1, np.nan, 5], name="base", keep=Keep(last=9, best="loss"))
    save_steps(tmp_path, [5, 6], losses=[2, 3], size=20_000, name="plain")
    fork(tmp_path)
    found = rows(tmp_path)
    base, plain = found["base"], found["plain"]
    assert (base["steps"], base["latest"]["step"], base["best"]["step"], base["metric"]) == (4, 4, 2, "loss")
    assert base["curve"] == [[1, 8], [2, 1], [3, None], [4, 5]]
    assert (plain["best"]["step"], plain["curve"], found["fork"]["metric"]) == (5, [[5, 2], [6, 3]], None)
    assert sum(row["stored_size"] for row in found.values()) == Store(tmp_path).du().stored_size
    assert found["fork"]["stored_size"] < base["stored_size"] / 8 < plain["stored_size"] / 8
    words = invoke("runs", tmp_path).stdout.splitlines()[1].split()
    assert words[:3] + words[4:9] == ["base", "4", "4", "loss", "█▁!▅", "5", "1", "2"]


def test_abandoned_steps_are_not_on_the_curve(tmp_path):
    save_steps(tmp_path, [1, 2, 3], losses=[3, 2, 1], keep=Keep(last=9, best="loss"))
    invoke("rewind", tmp_path, 2)
    (row,) = rows(tmp_path).values()
    assert (row["latest"]["step"], row["best"]["step"], row["curve"]) == (2, 2, [[1, 3], [2, 2]])


def test_scores_that_came_later_count(tmp_path):
    save_steps(tmp_path, [1, 2])
    for step, score in ((1, 0.5), (2, 0.25)):
        Store(tmp_path).set_metrics(step, {"score": score})
    assert rows(tmp_path)["main"]["curve"] == [[1, 0.5], [2, 0.25]]
    invoke("rm", tmp_path, "--run", "main", "--all")
    assert not rows(tmp_path) and not size_of(tmp_path)


def test_the_size_follows_chunks_that_were_repacked(tmp_path):
    with Run(tmp_path) as run:
        run.save(1, {"frozen": noise(0, 20_000), "w": noise(1, 20_000)})
        run.save(2, {"frozen": noise(0, 20_000)})
    packs = set(tmp_path.glob("packs/*/*"))
    Store(tmp_path).rm(1)
    assert packs.isdisjoint(tmp_path.glob("packs/*/*"))
    assert rows(tmp_path)["main"]["stored_size"] == Store(tmp_path).du().stored_size


@pytest.mark.parametrize(
    ("values", "curve"),
    [([], ""), ([0], "0"), ([7, 7], "00"), ([-1e308, 1e308, np.inf], "09!"), ([0] * 50 + [1] * 50, "0" * 8 + "9" * 8)],
)
def test_a_curve_takes_any_numbers(values, curve):
    assert sparkline(values, "0123456789") == curve


def test_a_remote_is_asked_for_listings_records_logs_and_one_config_a_run(tmp_path, s3_proxy):
    for name in "abc":
        save_steps(tmp_path, [ord(name), 200 + ord(name)], losses=[2, 1], name=name)
    Store(tmp_path).push(url := s3_proxy.new_url())
    s3_proxy.reset_counts()
    assert [row["curve"][-1][1] for row in rows(url).values()] == [1, 1, 1]
    assert s3_proxy.count(r"\.log") <= 3
    assert len(s3_proxy.requests) - s3_proxy.count(r"\.log") <= 6 + 5 + 3 and not s3_proxy.count("/packs/.*bin")


def test_removing_a_run_spares_its_forks_and_frees_its_name(tmp_path):
    save_steps(tmp_path, [1, 2, 3], name="base")
    Store(tmp_path).tag(1, "release", run="base")
    fork(tmp_path)
    # The sizes of a log and of tags are in no listing, and so are not counted.
    small = [path for pattern in ("*.log", "*/*.tag") for path in (tmp_path / "steps/base").glob(pattern)]
    before = size_of(tmp_path) - sum(path.stat().st_size for path in small)
    done = report("rm", tmp_path, "--run", "base", "--all")
    assert [info["step"] for info in done["removed"]] == [1, 2, 3]
    assert done["freed_size"] == before - size_of(tmp_path) > before / 2
    assert list(rows(tmp_path)) == ["fork"] and resumed(tmp_path, name="fork") == 2
    save_steps(tmp_path, [1], name="base")
    assert steps_in(tmp_path, "base") == [1] and not Store(tmp_path).verify().damaged


def test_a_run_that_lost_its_steps_shows_so_and_can_be_removed(tmp_path, clock):
    save_steps(tmp_path, [1])
    for manifest in tmp_path.glob("steps/main/0/*"):
        manifest.unlink()
    assert "lost its steps" in invoke("runs", tmp_path).stdout
    invoke("rm", tmp_path, "--run", "main", "--all")
    assert invoke("runs", tmp_path).stdout == "No runs.\n" and not list(tmp_path.glob("packs/*/*"))


def test_all_needs_the_name_of_a_run_and_no_refs(tmp_path):
    save_steps(tmp_path, [1, 2])
    assert "--run NAME" in failure("rm", tmp_path, "--all", code=2)
    assert "--all" in failure("rm", tmp_path, "--run", "main", code=2)
    assert "not both" in failure("rm", tmp_path, 1, "--run", "main", "--all", code=2)
    assert "it has 'main'" in failure("rm", tmp_path, "--run", "mian", "--all", code=3)
    assert steps_in(tmp_path) == [1, 2]


def test_a_run_that_is_named_like_anothers_parts_keeps_its_steps(tmp_path):
    with Run(tmp_path, "body.parts") as run:
        run.save(7, state_at(7))
    with Run(tmp_path, "body", keep=Keep(last=1)) as run:
        for step in 1, 2:
            run.save(step, state_at(step))
    assert (steps_in(tmp_path, "body"), steps_in(tmp_path, "body.parts")) == ([2], [7])
