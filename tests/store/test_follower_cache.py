"""`Store(cache=)`: what it saves on the wire, its bound, and damage to it."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from casckpt import (
    CasckptWarning,
    DamagedError,
    Keep,
    Store,
)
from casckpt._base import system
from casckpt._store.repo import chunks
from casckpt._store.repo.cache import ChunkCache
from tests.helpers.following import PLAIN, SIZE, blank, cached, cost_of, train, weights_at
from tests.helpers.runs import (
    PATIENCE,
    files_in,
    flat,
    flip_a_bit,
    index_of,
    noise,
    size_of,
    state_at,
)

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("error::casckpt.CasckptWarning")]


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
        depths.append(max(len(index.delta_chain(chunk)) for chunk in index.copies))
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


def test_a_follower_reads_and_hashes_only_what_changed(tmp_path, monkeypatch):
    def frozen_a(step):
        return {"model": weights_at(step)["model"] | {"a": weights_at(0)["model"]["a"]}}

    store, state, work = Store(tmp_path / "run", cache=tmp_path / "cache"), blank(), []
    read, chunk_id, decodes = ChunkCache.read, chunks.chunk_id, chunks.decodes
    for step in train(tmp_path / "run", range(1, 5), frozen_a):
        with monkeypatch.context() as patch:
            patch.setattr(ChunkCache, "read", lambda *args: work.append("read") or read(*args))
            patch.setattr(chunks, "chunk_id", lambda plain: work.append("hash") or chunk_id(plain))
            patch.setattr(chunks, "decodes", lambda chain, *rest: work.append(len(chain)) or decodes(chain, *rest))
            work.clear()
            store.load_into(state)
        assert flat(state) == flat(frozen_a(step))
        assert work in ([1], [1, "hash"]) or step == 1


@pytest.mark.parametrize("keeps", [False, True])
def test_a_loader_may_change_or_keep_the_values_that_it_is_given(tmp_path, keeps):
    class Careless:
        def __init__(self, step):
            self.values, self.kept = weights_at(step)["model"], []

        def state_dict(self):
            return self.values

        def load_state_dict(self, values):
            self.values = {name: array.copy() for name, array in values.items()}
            self.kept += [array[1:] for array in values.values() if keeps]
            for array in values.values():
                array[:] = 7

    store, follower = Store(tmp_path / "run", cache=tmp_path / "cache"), Careless(0)
    for step in train(tmp_path / "run", range(1, 4), lambda step: {"model": Careless(step)}):
        for _ in range(2):
            kept = [array.fill(9) or array for array in follower.kept]
            store.load_into({"model": follower})
            assert flat(follower.values) == flat(weights_at(step)["model"])
            assert all((array == 9).all() for array in kept)


def test_a_base_that_the_step_itself_holds_stays_cached(tmp_path):
    def with_target(step):
        return {"target": weights_at(max(step - 1, 0))["model"]} | weights_at(step)

    store, state = Store(tmp_path / "run", cache=tmp_path / "cache", threads=1), with_target(0)
    for step in train(tmp_path / "run", range(1, 6), with_target):
        assert store.fetch("latest") == step
        before = store._repo.received
        assert store.load_into(state) == step
        assert flat(state) == flat(with_target(step)) and store._repo.received == before
