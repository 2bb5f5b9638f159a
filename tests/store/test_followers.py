"""`follow`, `load_into`, and `only=` on `push` and `pull`."""

import random
import shutil
import threading
import time

import numpy as np
import pytest

from casckpt import (
    CasckptError,
    CasckptWarning,
    Keep,
    NotFoundError,
    Remote,
    Run,
    Store,
    UnreachableError,
)
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from tests.helpers.commands import invoke
from tests.helpers.following import PLAIN, SIZE, blank, cost_of, train, weights_at
from tests.helpers.runs import (
    PATIENCE,
    eventually,
    files_in,
    flat,
    noise,
    save_steps,
    size_of,
    state_at,
    steps_in,
)

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("error::casckpt.CasckptWarning")]


def just_before(monkeypatch, method, act):
    """Calls `act` once, just before the next call of `method`, which is a class and a name."""
    original, pending = getattr(*method), [act]

    def late(*arguments):
        if pending:
            pending.pop()()
        return original(*arguments)

    monkeypatch.setattr(*method, late)


def test_load_into_leaves_no_trace(tmp_path):
    save_steps(tmp_path, [1, 2])
    random.random(), np.random.random()
    before = files_in(tmp_path), random.getstate(), np.random.get_state()[1:3]
    state = {"model": state_at(0)["model"]}
    assert Store(tmp_path).load_into(state, 1) == 1
    assert flat(state) == flat({"model": state_at(1)["model"]})
    np.testing.assert_equal((files_in(tmp_path), random.getstate(), np.random.get_state()[1:3]), before)


def test_load_into_a_module_from_a_step_or_from_its_files(tmp_path):
    import torch

    def model():
        return torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40))

    saved = [model(), model()]
    with Run(tmp_path / "store") as run:
        run.save(1, {"model": saved[0], "optimizer": torch.optim.SGD(saved[0].parameters(), lr=0.1)})
    torch.save(saved[1].state_dict(), tmp_path / "weights.pt")
    store, live = Store(tmp_path / "store", cache=tmp_path / "cache"), model()
    store.save(tmp_path / "weights.pt", 2)
    generator, address = torch.get_rng_state(), live[0].weight.data_ptr()
    for step, expected in enumerate(saved, 1):
        assert store.load_into({"model": live}, step) == step
        torch.testing.assert_close(live.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator) and live[0].weight.data_ptr() == address


def test_a_load_into_that_fails_changes_nothing(tmp_path, s3_proxy, clock):
    url = s3_proxy.new_url()
    list(train(tmp_path / "run", [1, 2], remotes=[url]))
    store, state = Store(url, cache=tmp_path / "cache"), blank()
    store.load_into(state, 1)
    s3_proxy.fail(503, match="GET .*/packs/")
    with pytest.raises(UnreachableError):
        store.load_into(state)
    s3_proxy.recover()
    wrong = {"model": state["model"] | {"b": np.zeros(3, np.float16)}}
    with pytest.raises(ValueError, match="nothing was restored"):
        store.load_into(wrong)
    assert flat(state) == flat(weights_at(1)) and flat(wrong["model"]["a"]) == flat(weights_at(1)["model"]["a"])
    assert cost_of(store, 2) < 0.03


@pytest.mark.parametrize("method", [(Repository, "contents"), (ChunkReader, "fill")])
def test_a_step_that_is_rotated_away_while_it_is_read(tmp_path, monkeypatch, method):
    def rotate(step):
        with Run(tmp_path, keep=Keep(last=1)) as run:
            run.save(step, state_at(step))

    rotate(1)
    store, state = Store(tmp_path, threads=1), state_at(0)
    with monkeypatch.context() as patch:
        just_before(patch, method, lambda: rotate(2))
        assert store.load_into(state) == 2
    just_before(monkeypatch, method, lambda: rotate(3))
    with pytest.raises(NotFoundError, match="step 2"):
        store.load_into(state, 2)
    assert flat(state) == flat(state_at(2))


def test_short_of_memory_the_step_is_staged_in_the_cache(tmp_path, monkeypatch):
    from casckpt._state import RestorePlan, memory

    list(train(tmp_path / "run", [1]))
    monkeypatch.setattr(memory, "free_memory", lambda: PLAIN * 0.7)
    state = blank()
    with pytest.raises(ValueError, match="cache=FOLDER"):
        Store(tmp_path / "run").load_into(state)
    (tmp_path / "file").touch()
    with pytest.warns(CasckptWarning, match="cannot keep"), pytest.raises(ValueError, match="nor in the cache"):
        Store(tmp_path / "run", cache=tmp_path / "file").load_into(state)
    assert flat(state) == flat(blank())
    apply = RestorePlan.apply
    monkeypatch.setattr(RestorePlan, "apply", lambda plan: (shutil.rmtree(tmp_path / "run"), apply(plan)))
    Store(tmp_path / "run", cache=tmp_path / "cache").load_into(state)
    assert flat(state) == flat(weights_at(1))


def test_follow_waits_for_a_store_that_is_not_there_yet(tmp_path, clock, monkeypatch):
    steps = Store(tmp_path / "run").follow()
    just_before(monkeypatch, (clock, "sleep"), lambda: save_steps(tmp_path / "run", [5], name="only", config={"lr": 1}))
    first = next(steps)
    assert (first.run, first.step, first.config) == ("only", 5, {"lr": 1})
    save_steps(tmp_path / "run", [1])
    save_steps(tmp_path / "run", [6, 7], name="only")
    assert next(steps).step == 7


@pytest.mark.parametrize("kind", ["s3_url", "hub_repo_url"])
def test_follow_raises_when_there_was_nothing_to_follow(kind, request, tmp_path):
    url = request.getfixturevalue(kind)
    if kind == "s3_url":
        with pytest.raises(NotFoundError, match="there is no store"):
            next(Store(url).follow(timeout=0))
    save_steps(tmp_path, [1], remotes=[url])
    with pytest.raises(NotFoundError, match="has no run 'mian'; it has 'main'"):
        next(Store(url).follow(timeout=0, run="mian"))
    assert [info.step for info in Store(url).follow(timeout=0)] == [1]


def test_only_a_new_save_is_news(tmp_path):
    save_steps(tmp_path, [1, 2, 3])
    store, seen = Store(tmp_path), []
    changes = [
        lambda: invoke("rewind", tmp_path, 2),
        lambda: (shutil.rmtree(tmp_path), save_steps(tmp_path, [1, 4])),
        lambda: (store.tag(4, "good"), store.tag(1, "old"), store.rm(4)),
    ]
    for info in store.follow(timeout=0):
        seen.append(info.step)
        changes.pop(0)()
    assert seen == [3, 2, 4]


def test_follow_outlasts_an_outage_and_raises_if_its_time_ends_in_one(tmp_path, s3_proxy, clock):
    url = s3_proxy.new_url()
    trainer, patient, brief = train(tmp_path, [1, 2], remotes=[url]), *(Store(url).follow(timeout=t) for t in (600, 0))
    assert next(trainer) == next(patient).step == next(brief).step
    list(trainer)
    s3_proxy.fail(503, times=10)
    with pytest.raises(UnreachableError):
        next(brief)
    with pytest.warns(CasckptWarning, match="still waiting.*busy or down") as heard:
        assert next(patient).step == 2
    assert len(heard) == 1


@pytest.mark.timeout(40)
def test_a_request_that_hangs_holds_up_neither_the_timeout_nor_other_stores(tmp_path, s3_proxy, clock):
    save_steps(tmp_path, [1], keep=Keep(last=1), remotes=[url := s3_proxy.new_url()])
    s3_proxy.hang(match="GET .*/steps/")
    s3_proxy.reset_counts()
    clock.set_speed(100)
    with pytest.raises(UnreachableError, match="did not answer in time"):
        next(Store(url).follow(timeout=1))
    clock.set_speed(1)
    eventually(lambda: s3_proxy.count("GET .*/steps/"))
    save_steps(tmp_path, [2], keep=Keep(last=1))
    assert steps_in(tmp_path) == [2]


def test_a_run_that_has_diverged_has_no_latest_to_follow(tmp_path):
    for writer in "ab":
        save_steps(tmp_path / writer, [1])
    with pytest.warns(CasckptWarning, match="diverged"):
        Store(tmp_path / "a").pull(tmp_path / "b")
    with pytest.raises(CasckptError, match="diverged"):
        next(Store(tmp_path / "a").follow(timeout=0))


def test_weights_alone_are_pushed_and_pulled(tmp_path):
    save_steps(tmp_path / "run", [1, 2], size=SIZE)
    pushed = Store(tmp_path / "run").push(tmp_path / "weights", only="model")
    assert [info.step for info in pushed.steps] == [1, 2]
    assert pushed.sent_size < 0.55 * size_of(tmp_path / "run")
    assert Store(tmp_path / "run").push(tmp_path / "weights", only="model").steps == ()
    invoke("pull", tmp_path / "pulled", tmp_path / "run", "latest", "--only", "model")
    invoke("push", tmp_path / "weights", tmp_path / "onward", "latest", "--only", "model.w")
    for place, held in (("weights", "model"), ("pulled", "model"), ("onward", "model.w")):
        store, state = Store(tmp_path / place), {"model": state_at(0, SIZE)["model"]}
        assert next(store.follow()).only == (held,)
        assert store.load_into(state, only=None if held == "model" else held) == 2
        assert flat(state["model"]) == flat(state_at(2, SIZE)["model"])
        with pytest.raises(NotFoundError, match="partial copy"):
            store.load_into(state_at(0, SIZE))
    with pytest.raises(NotFoundError, match=r"holds only \['model.w'\]"):
        Store(tmp_path / "onward").push(tmp_path / "claims more", only="model")
    with pytest.raises(NotFoundError, match="'modle' matches nothing"):
        Store(tmp_path / "run").push(tmp_path / "weights", only="modle")
    Store(tmp_path / "pulled").pull(tmp_path / "run", 2)
    assert steps_in(tmp_path / "pulled") == [2] and flat(Store(tmp_path / "pulled").load()) == flat(state_at(2, SIZE))


def test_a_follower_of_a_remote_that_takes_only_weights(tmp_path, folder_url):
    def make(step):
        return weights_at(step) | {"optimizer": noise(step, SIZE)}

    store = Store(folder_url, cache=tmp_path / "cache")
    steps = train(tmp_path / "run", range(1, 5), make, keep=Keep(last=1), remotes=[Remote(folder_url, only="model")])
    assert max([cost_of(store, step) for step in steps][1:]) < 0.03


def test_close_ends_the_threads(tmp_path):
    save_steps(tmp_path, [1])
    before = set(threading.enumerate())
    with Store(tmp_path, threads=2) as store:
        assert store.load() and [info.step for info in store.follow(timeout=0)] == [1]
        started = set(threading.enumerate()) - before
    deadline = time.monotonic() + PATIENCE
    for thread in started:
        thread.join(deadline - time.monotonic())
    assert started and not any(thread.is_alive() for thread in started)
    assert flat(store.load()) == flat(state_at(1))


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda path: Store(path, cache="s3://bucket/cache"), "a folder on this machine"),
        (lambda path: Store(path, cache=True), "a bool is not a location"),
        (lambda path: Store(path).follow(timeout="soon"), "must be a duration"),
        (lambda path: Store(path).load_into([1]), "restores into a dict"),
        (lambda path: Store(path).push(path / "other", only=[]), "expected a path"),
    ],
)
def test_bad_arguments(tmp_path, call, said):
    with pytest.raises(ValueError, match=said):
        call(tmp_path)
