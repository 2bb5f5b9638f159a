"""Which steps stay, here and on a remote."""

import itertools
import math
import random
from pathlib import Path

import pytest

from casckpt import CasckptError, CasckptWarning, Keep, NotFoundError, Remote, Run, Store
from tests.helpers.faults import Fault, injected
from tests.helpers.runs import flat, heard, resumed, save_steps, size_of, state_at, steps_in

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("error::casckpt.CasckptWarning")]


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (None, [4, 8, 12, 16, 20, 24, 28]),
        (Keep(last=2), [24, 28]),
        (Keep(last=1, best="loss"), [4, 28]),
        (Keep(best="loss", top=3), [4, 16, 20, 28]),
        (Keep(best="loss", best_mode="max"), [8, 28]),
        (Keep(every=10), [12, 20, 28]),
        (Keep(last=2, best="loss", every=12), [4, 12, 24, 28]),
    ],
)
def test_a_policy_is_the_union_of_its_rules_and_the_latest(tmp_path, folder_url, keep, expected):
    store = tmp_path / "store"
    save_steps(store, range(4, 29, 4), losses=[1, 9, 5, 2, 3, 9, 6], keep=keep, remotes=[folder_url])
    for place in (store, folder_url):
        assert steps_in(place) == expected
        assert [resumed(place, step) for step in expected] == expected


def test_nan_and_missing_metrics_never_win(tmp_path):
    save_steps(tmp_path, range(1, 6), losses=[math.nan, 2, 1, math.nan, None], keep=Keep(best="loss"))
    assert steps_in(tmp_path) == [3, 5]
    assert Store(tmp_path).info("best").step == 3


def test_a_policy_cannot_empty_the_store(tmp_path):
    for rules in ({}, {"last": 0}, {"last": -1}, {"every": 0}, {"max_size": 0}, {"best": "loss", "top": 0}):
        with pytest.raises(CasckptError):
            Keep(**rules)
    with pytest.warns(CasckptWarning, match="'val_loss'"):
        save_steps(tmp_path, [1, 2], losses=[1, 2], keep=Keep(best="val_loss"))
    assert resumed(tmp_path) == 2
    with pytest.raises(NotFoundError, match="none is best"):
        Store(tmp_path).info("best")


@pytest.mark.parametrize(("keep", "expected"), [(None, [500, 700, 550, 600]), (Keep(last=3), [500, 550, 600])])
def test_after_a_rewind_each_save_is_the_latest_in_its_turn(tmp_path, folder_url, keep, expected):
    store = tmp_path / "store"
    save_steps(store, [500, 600, 700], keep=keep, remotes=[folder_url])
    with Run(store, keep=keep, remotes=[folder_url]) as run:
        assert run.resume(state_at(0), 500) == 500
        for step in (550, 600):
            run.save(step, state_at(step + 1))
            run.wait()
            for place in (store, folder_url):
                assert Store(place).info().step == step
                assert flat(Store(place).load(step)) == flat(state_at(step + 1))
        assert run.steps() == steps_in(store) == steps_in(folder_url) == expected
        assert [info.step for info in Store(folder_url).ls() if info.abandoned] == [700] * (700 in expected)


def test_abandoned_steps_stop_counting_for_best(tmp_path, folder_url):
    options = {"keep": Keep(last=2, best="loss"), "remotes": [folder_url]}
    save_steps(tmp_path / "a", [1, 2], losses=[5, 1], **options)
    with Run(tmp_path / "b", **options) as run:
        run.resume(state_at(0), 1)
        run.save(3, state_at(3), metrics={"loss": 4})
        assert run.info("best").step == 3
    save_steps(tmp_path / "c", [4, 5], losses=[6, 7], **options)
    assert steps_in(folder_url) == [3, 4, 5]


@pytest.mark.parametrize("remote_url", ["folder", "gs"], indirect=True)
def test_the_remote_keeps_a_best_step_that_this_machine_never_had(tmp_path, remote_url):
    options = {"keep": Keep(last=1, best="loss"), "remotes": [remote_url]}
    save_steps(tmp_path / "a", [1, 2], losses=[1, 2], **options)
    save_steps(tmp_path / "b", [3, 4], losses=[3, 4], **options)
    assert steps_in(remote_url) == [1, 4]
    with Run(tmp_path / "b", **options) as run:
        assert flat(run.load("best")) == flat(state_at(1))
        assert 1 not in run.steps()


def test_a_step_that_the_remote_would_drop_at_once_is_not_sent(tmp_path):
    options = {"keep": Keep(last=1, best="loss"), "remotes": [tmp_path / "bucket"]}
    with injected(Fault(), buckets=options["remotes"]) as fault:
        save_steps(tmp_path / "a", [1, 2], losses=[1, 2], **options)
        save_steps(tmp_path / "b", [3], losses=[3], **options)
        fault.calls.clear()
        assert resumed(tmp_path / "b", **options) == 3
    assert fault.calls and not [
        call for call in fault.calls if call[0] == "put" and call[1].startswith(("packs/", "steps/"))
    ]


@pytest.mark.parametrize("remote_url", ["folder", "hub_bucket"], indirect=True)
def test_collecting_a_shared_remote_leaves_an_unknown_run_alone(tmp_path, remote_url):
    save_steps(tmp_path / "a", [1, 2], name="theirs", remotes=[remote_url])
    save_steps(tmp_path / "b", [1, 2, 3], keep=Keep(last=1), remotes=[remote_url])
    assert (steps_in(remote_url, "theirs"), steps_in(remote_url, "main")) == ([1, 2], [3])
    assert Store(remote_url).verify().damaged == ()


@pytest.mark.parametrize("remote_url", ["folder", "hub_repo"], indirect=True)
def test_two_machines_that_continue_one_run_are_named_and_both_kept(tmp_path, remote_url):
    options = {"keep": Keep(last=1), "remotes": [remote_url]}
    save_steps(tmp_path / "a", [1], **options)
    with heard() as said, Run(tmp_path / "a", **options) as first, Run(tmp_path / "b", **options) as second:
        assert first.resume(state_at(0)) == second.resume(state_at(0)) == 1
        for step in (2, 3):
            for run, values in ((first, step), (second, 10 * step)):
                run.save(step, state_at(values))
                run.wait()
        refs = first.info().ref, second.info().ref
    assert "another writer" in said()
    assert [flat(Store(remote_url).load(ref)) for ref in refs] == [flat(state_at(3)), flat(state_at(30))]
    with Run(tmp_path / "c", **options) as run:
        for ref in ("latest", 3):
            with pytest.raises(CasckptError) as caught:
                run.resume(state_at(0), ref)
            assert all(name in str(caught.value) for name in refs)
        run.resume(state_at(0), refs[0])
        run.save(4, state_at(4))
    assert steps_in(remote_url) == [4]


def test_a_start_without_the_remote_cannot_overwrite_its_history(tmp_path, folder_url):
    options = {"keep": Keep(last=1), "remotes": [folder_url]}
    save_steps(tmp_path / "a", [2], **options)
    original = Store(folder_url).info().ref
    Path(folder_url).rename(tmp_path / "away")
    Path(folder_url).touch()
    with heard() as said, Run(tmp_path / "b", **options) as run:
        assert run.resume(state_at(0), offline=True) == 0
        Path(folder_url).unlink()
        (tmp_path / "away").rename(folder_url)
        for step in (1, 2, 3):
            run.save(step, state_at(10 * step))
            run.wait()
    assert "another writer" in said()
    assert resumed(folder_url, original) == 2


def test_max_size_drops_the_oldest_but_never_latest_best_or_tagged(tmp_path, folder_url):
    store, cap = tmp_path / "store", 760_000
    with Run(store, keep=Keep(best="loss", last=100, max_size=cap), remotes=[folder_url]) as run:
        for step in range(1, 10):
            run.save(step, state_at(step, 20_000), metrics={"loss": abs(step - 2)}, tags=["first"] * (step == 1))
            run.wait()
            assert max(size_of(store), size_of(folder_url)) <= cap
    assert steps_in(store) == steps_in(folder_url) == [1, 2, 7, 8, 9]


def test_a_cap_below_one_step_warns_and_keeps_it(tmp_path):
    with pytest.warns(CasckptWarning, match="max_size"):
        save_steps(tmp_path, [1, 2], keep=Keep(max_size="1 kB"))
    assert steps_in(tmp_path) == [2]


def test_each_remote_rotates_by_its_own_policy(tmp_path):
    policies = {"all": None, "best": Keep(best="loss"), "milestones": Keep(every=3)}
    remotes = [Remote(tmp_path / name, keep=keep) for name, keep in policies.items()]
    save_steps(tmp_path / "store", range(1, 6), losses=[3, 1, 2, 4, 5], keep=Keep(last=1), remotes=remotes)
    assert [steps_in(tmp_path / name) for name in ("store", *policies)] == [[5], [1, 2, 3, 4, 5], [2, 5], [3, 5]]


@pytest.mark.parametrize("seed", range(3))
def test_random_sessions_on_several_machines_agree_with_a_simple_model(tmp_path, folder_url, seed):
    dice = random.Random(seed)
    keep = Keep(last=dice.choice([1, 3]), best="loss", every=dice.choice([None, 5]))
    remotes = [Remote(folder_url, every=dice.choice([None, 4]))]
    line, tags, values = [], {}, itertools.count(1)
    for _ in range(8):
        with Run(tmp_path / dice.choice("abc"), keep=keep, remotes=remotes) as run:
            rewinding = line and dice.random() < 0.3
            if rewinding:
                del line[line.index(min(line)) + 1 :]
            _, step, value = line[-1] if line else (None, 0, 0)
            assert run.resume(state := state_at(0), "best" if rewinding else "latest") == step
            assert flat(state) == flat(state_at(value))
            for _ in range(dice.randint(1, 4)):
                step += dice.randint(1, 2)
                loss, value, tag = dice.random(), next(values), dice.choice(["x", "y", None, None, None])
                run.save(step, state_at(value), metrics={"loss": loss}, tags=tag)
                line.append((loss, step, value))
                tags |= {tag: value} if tag else {}
        firsts = {step // 5: (step, value) for _, step, value in reversed(line) if keep.every and step >= 5}
        for ref, value in {"latest": line[-1][2], "best": min(line)[2], **tags, **dict(firsts.values())}.items():
            assert flat(Store(folder_url).load(ref)) == flat(state_at(value)), ref
