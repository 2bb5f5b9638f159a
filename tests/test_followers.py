"""`follow`, `load_into`, `Store(cache=)`, and `only=` on `push` and `pull`."""

import errno
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from casckpt import (
    CasckptError,
    CasckptWarning,
    DamagedError,
    Keep,
    NotFoundError,
    Remote,
    Run,
    Store,
    UnreachableError,
)
from casckpt._backends.base import Backend
from casckpt._base import system
from casckpt._store import following
from casckpt._store.repo.reader import Reader
from casckpt._store.repo.repo import Repo
from tests.commands import invoke
from tests.runs import (
    PATIENCE,
    eventually,
    files_in,
    flat,
    flip_a_bit,
    index_of,
    noise,
    save_steps,
    size_of,
    state_at,
    steps_in,
)

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("error::casckpt.CasckptWarning")]

SIZE = 100_000
PLAIN = 2 * 2 * SIZE


def weights_at(step):
    """Each step changes a few of the same elements, so a chain that is full starts over from its root."""
    weights = {name: noise(seed, SIZE).astype(np.float16) for seed, name in enumerate("ab")}
    for array in weights.values():
        array.view(np.uint16)[::50] ^= np.random.default_rng(step).integers(0, 4, SIZE // 50, np.uint16)
    return {"model": weights}


def blank():
    return {"model": {name: np.zeros(SIZE, np.float16) for name in "ab"}}


def train(path, steps, make=weights_at, **options):
    """Yields each step once it is stored."""
    with Run(path, threads=1, **options) as run:
        run.resume(make(0))
        for step in steps:
            run.save(step, make(step))
            run.wait()
            yield step


def cost_of(store, step, ref="latest"):
    """What an exact `load_into` reads from the store, as a share of plain."""
    state, before = blank(), store._repo.received
    assert store.load_into(state, ref) == step
    assert flat(state) == flat(weights_at(step))
    return (store._repo.received - before) / PLAIN


def cached(cache):
    return sorted((cache / "chunks").glob("*.chunk"))


def just_before(monkeypatch, method, act):
    """Calls `act` once, just before the next call of `method`, which is a class and a name."""
    original, pending = getattr(*method), [act]

    def late(*arguments):
        if pending:
            pending.pop()()
        return original(*arguments)

    monkeypatch.setattr(*method, late)


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(Backend, "retry_delays", (0.001,))
    monkeypatch.setattr(following, "_SHORTEST_PAUSE", 0.01)


def test_a_follower_of_a_bucket_fetches_only_what_is_new(tmp_path, s3_proxy):
    url, state, shares = s3_proxy.new_url(), blank(), []
    with Store(url, cache=tmp_path / "cache") as store:
        steps = store.follow(timeout=PATIENCE)
        for step in train(tmp_path / "run", range(1, 6), keep=Keep(last=2), remotes=[url]):
            s3_proxy.reset_counts()
            assert store.load_into(state, next(steps).ref) == step
            shares.append(s3_proxy.bytes_down / PLAIN)
            assert flat(state) == flat(weights_at(step))
            assert s3_proxy.count("^(PUT|POST|DELETE)") == 0
    assert shares[0] > 0.7 and max(shares[1:]) < 0.06


def test_a_chain_that_starts_over_does_not_cost_its_root_again(tmp_path):
    store, depths, costs = Store(tmp_path / "run", cache=tmp_path / "cache"), [], []
    for step in train(tmp_path / "run", range(1, 37), keep=Keep(last=2)):
        if step < 4:  # It joins a chain that has begun.
            continue
        costs.append(cost_of(store, step))
        index = index_of(tmp_path / "run")
        depths.append(max(len(index.route(chunk)) for chunk in index.copies))
    assert min(depths[1:]) < depths[0] < max(depths), f"no chain started over: {depths}"
    assert costs[0] > 0.7 and max(costs[1:]) < 0.05


def test_a_restarted_follower_goes_on_from_its_cache_and_may_skip_steps(tmp_path):
    costs = [
        cost_of(Store(tmp_path / "run", cache=tmp_path / "cache"), step)
        for step in train(tmp_path / "run", range(1, 8), keep=Keep(last=2))
        if step in (2, 3, 7)
    ]
    assert costs[0] > 0.7 and costs[1] < 0.03 and costs[1] * 2 < costs[2] < 0.1
    assert size_of(tmp_path / "cache") == 2 * PLAIN
    assert cost_of(Store(tmp_path / "run", cache=tmp_path / "cache"), 6, 6) < 0.15


def test_a_large_tensor_is_followed_in_the_same_room(tmp_path):
    weights = noise(0, 3_500_000).astype(np.float16)

    def make(step):
        weights.view(np.uint16)[step::100] ^= 1
        return {"weights": weights}

    store = Store(tmp_path / "run", cache=tmp_path / "cache", threads=1)
    for step in train(tmp_path / "run", range(1, 6), make):
        before = store._repo.received
        assert flat(store.load()) == flat({"weights": weights})
        assert store._repo.received - before < 0.02 * weights.nbytes or step == 1
    assert size_of(tmp_path / "cache") == 2 * weights.nbytes


def replace_with_folder(path):
    path.unlink()
    path.mkdir()


@pytest.mark.filterwarnings("ignore:the cache")
@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: os.truncate(path, 99), os.unlink, replace_with_folder])
def test_a_damaged_cache_costs_only_bytes(tmp_path, harm):
    store, steps = Store(tmp_path / "run", cache=tmp_path / "cache"), train(tmp_path / "run", range(1, 6))
    for step in steps:
        if step in (3, 4):
            for path in filter(os.path.isfile, cached(tmp_path / "cache")):
                harm(path)
        cost = cost_of(store, step)
        if step == 4:
            harm(max(cached(tmp_path / "cache"), key=os.path.getmtime))
            cost_of(store, step)
    assert cost < 0.03 or harm is replace_with_folder
    assert store.verify().damaged == ()


def test_a_damaged_base_is_made_again_from_the_cached_root(tmp_path):
    store = Store(tmp_path / "run", cache=tmp_path / "cache")
    for step in train(tmp_path / "run", range(1, 4)):
        assert cost_of(store, step) < 0.06 or step == 1
        if step == 1:
            roots = cached(tmp_path / "cache")
        for path in set(cached(tmp_path / "cache")).difference(roots):
            flip_a_bit(path)


def test_a_cache_hides_no_damage_from_verify_and_makes_none_of_a_bad_link(tmp_path):
    store, steps = Store(tmp_path / "run", cache=tmp_path / "cache"), train(tmp_path / "run", [1, 2])
    cost_of(store, next(steps))
    (roots,) = (tmp_path / "run").glob("packs/*/*")
    list(steps)
    (links,) = set((tmp_path / "run").glob("packs/*/*")) - {roots}
    flip_a_bit(links)
    with pytest.raises(DamagedError):
        store.load_into(state := blank())
    assert flat(state) == flat(blank())
    flip_a_bit(roots)
    assert cost_of(store, 1, 1) < 0.01
    assert [damage.step for damage in store.verify().damaged] == [1, 2]


def test_the_cache_is_bounded_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "cache/chunks").mkdir(parents=True)
    others = {tmp_path / "cache/notes": b"", tmp_path / "cache/chunks/mine.chunk": b""}
    for path in others:
        path.touch()
    store = Store(tmp_path / "run", cache=tmp_path / "cache")
    for step in train(tmp_path / "run", range(1, 10), state_at):
        assert flat(store.load()) == flat(state_at(step))
        assert 0 < size_of(tmp_path / "cache") <= 4 * store.info().plain_size
    assert others.items() <= files_in(tmp_path / "cache").items()
    shutil.rmtree(tmp_path / "run/packs")
    assert flat(store.load()) == flat(state_at(9))


@pytest.mark.parametrize("trouble", ["little room", "no room", "not a folder"])
def test_a_cache_that_cannot_be_written_warns_once(tmp_path, monkeypatch, trouble):
    list(train(tmp_path / "run", [1, 2]))

    def refuse(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "little room":
        monkeypatch.setattr(system, "free_disk_space", lambda path: PLAIN + 10 - size_of(path))
    elif trouble == "no room":
        monkeypatch.setattr(system, "replace_file", refuse)
    else:
        (tmp_path / "cache").touch()
    store = Store(tmp_path / "run", cache=tmp_path / "cache")
    with pytest.warns(CasckptWarning, match="cannot keep all that is read") as heard:
        cost_of(store, 1, 1), cost_of(store, 2)
    assert len(heard) == 1 and size_of(tmp_path / "cache") <= PLAIN / 2


FOLLOWER = """
import sys
from casckpt import Store

store, steps = Store("run", cache="cache"), [int(step) for step in sys.argv[1:]]
expected = {step: Store("run").load(step)["model"] for step in set(steps)}
print(flush=True)
input()
for step in steps:
    assert all(array.tobytes() == expected[step][name].tobytes() for name, array in store.load(step)["model"].items())
"""


def test_followers_in_two_processes_share_a_cache(tmp_path):
    list(train(tmp_path / "run", range(1, 9)))
    options = {"cwd": tmp_path, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    orders = ["12345678" * 9, "8765432112345678" * 4]
    children = [subprocess.Popen([sys.executable, "-W", "error", "-c", FOLLOWER, *o], **options) for o in orders]
    for child in children:
        child.stdout.readline()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda child: child.communicate(b"\n"), children))
    assert [child.returncode for child in children] == [0, 0]
    cost_of(Store(tmp_path / "run", cache=tmp_path / "cache"), 8)
    assert cost_of(Store(tmp_path / "run", cache=tmp_path / "cache"), 8) < 0.02


def test_files_are_restored_and_exported_through_the_cache(tmp_path):
    np.save(tmp_path / "w.npy", noise(0, SIZE))
    store = Store(tmp_path / "store", cache=tmp_path / "cache")
    store.save(tmp_path / "w.npy", 1)
    store.restore(1, tmp_path / "first")
    shutil.rmtree(tmp_path / "store/packs")
    store.restore(1, tmp_path / "second")
    assert (tmp_path / "second/w.npy").read_bytes() == (tmp_path / "w.npy").read_bytes()
    assert store.export(1, tmp_path / "exported").tensors == 1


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


def test_a_load_into_that_fails_changes_nothing(tmp_path, s3_proxy, hurried):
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


@pytest.mark.parametrize("method", [(Repo, "contents"), (Reader, "fill")])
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
    from casckpt._state import Plan, memory

    list(train(tmp_path / "run", [1]))
    monkeypatch.setattr(memory, "free_memory", lambda: PLAIN * 0.7)
    state = blank()
    with pytest.raises(ValueError, match="cache=FOLDER"):
        Store(tmp_path / "run").load_into(state)
    (tmp_path / "file").touch()
    with pytest.warns(CasckptWarning, match="cannot keep"), pytest.raises(ValueError, match="nor in the cache"):
        Store(tmp_path / "run", cache=tmp_path / "file").load_into(state)
    assert flat(state) == flat(blank())
    apply = Plan.apply
    monkeypatch.setattr(Plan, "apply", lambda plan: (shutil.rmtree(tmp_path / "run"), apply(plan)))
    Store(tmp_path / "run", cache=tmp_path / "cache").load_into(state)
    assert flat(state) == flat(weights_at(1))


def test_follow_waits_for_a_store_that_is_not_there_yet(tmp_path, hurried):
    steps = Store(tmp_path / "run").follow(timeout=PATIENCE)
    trainer = threading.Timer(0.1, save_steps, [tmp_path / "run", [5]], {"name": "only", "config": {"lr": 1}})
    trainer.start()
    first = next(steps)
    trainer.join()
    assert (first.run, first.step, first.config) == ("only", 5, {"lr": 1})
    save_steps(tmp_path / "run", [1])
    save_steps(tmp_path / "run", [6, 7], name="only")
    assert next(steps).step == 7


@pytest.mark.parametrize("kind", ["s3_url", "hub_repo_url"])
def test_follow_says_when_there_was_nothing_to_follow(kind, request, tmp_path):
    url = request.getfixturevalue(kind)
    if kind == "s3_url":
        with pytest.warns(CasckptWarning, match="found no step to follow: there is no store"):
            assert list(Store(url).follow(timeout=0)) == []
    save_steps(tmp_path, [1], remotes=[url])
    with pytest.warns(CasckptWarning, match="has no run 'mian'; it has 'main'"):
        assert list(Store(url).follow(timeout=0, run="mian")) == []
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


def test_follow_outlasts_an_outage_and_raises_if_its_time_ends_in_one(tmp_path, s3_proxy, hurried):
    url = s3_proxy.new_url()
    trainer, patient, brief = train(tmp_path, [1, 2], remotes=[url]), *(Store(url).follow(timeout=t) for t in (60, 0))
    assert next(trainer) == next(patient).step == next(brief).step
    list(trainer)
    s3_proxy.fail(503, times=10)
    with pytest.raises(UnreachableError):
        next(brief)
    with pytest.warns(CasckptWarning, match="still waiting.*busy or down") as heard:
        assert next(patient).step == 2
    assert len(heard) == 1


@pytest.mark.timeout(40)
def test_a_request_that_hangs_holds_up_neither_the_timeout_nor_other_stores(tmp_path, s3_proxy, monkeypatch):
    save_steps(tmp_path, [1], remotes=[url := s3_proxy.new_url()])
    monkeypatch.setattr(following, "SILENCE", 0.1)
    s3_proxy.hang(match="GET .*/steps/")
    s3_proxy.reset_counts()
    with pytest.raises(UnreachableError, match="did not answer in time"):
        next(Store(url).follow(timeout=0.1))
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
