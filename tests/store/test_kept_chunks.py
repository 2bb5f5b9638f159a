"""A save builds links on the bytes that it kept of the step before, and relies on nothing that it has not checked."""

import sys
import threading

import pytest

from casckpt import Keep, Run, Store, _codec
from casckpt._base import system
from casckpt._store.repo import chunks, kept
from tests.codec.versions import replace_sparse_encoder, use_numpy
from tests.helpers.runs import flat, index_of, size_of
from tests.store.test_chains import PLAIN, depths, training

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def replays(monkeypatch):
    """The length of each chain that a save has decoded."""
    lengths, read_back = [], chunks.read_back

    def counting(repo, chain, *args):
        lengths.append(len(chain))
        return read_back(repo, chain, *args)

    monkeypatch.setattr(chunks, "read_back", counting)
    return lengths


def save_all(folder, steps, after=lambda step: None, **options):
    states = dict(training(steps))
    with Run(folder, **options) as run:
        for step, state in states.items():
            run.save(step, state)
            run.wait()
            after(step)
    store = Store(folder)
    assert all(flat(store.load(info.step)) == flat(states[info.step]) for info in store.ls())
    return store


@pytest.mark.parametrize("background", [True, False])
def test_only_the_first_link_decodes_its_base(tmp_path, replays, background):
    save_all(tmp_path, 8, background=background)
    assert replays == [1, 1] and depths(tmp_path) == set(range(8))


def test_short_of_memory_each_save_decodes_the_chain_and_stores_the_same(tmp_path, replays, monkeypatch):
    save_all(tmp_path / "ample", 5)
    replays.clear()
    monkeypatch.setattr(system, "free_memory", lambda: PLAIN)
    save_all(tmp_path / "short", 5)
    assert sorted(replays) == [1, 1, 2, 2, 3, 3, 4, 4]
    assert size_of(tmp_path / "short") == pytest.approx(size_of(tmp_path / "ample"), rel=0.002)


def test_what_is_kept_is_freed_when_memory_becomes_short(tmp_path, replays, monkeypatch):
    save_all(tmp_path, 5, lambda step: step == 3 and monkeypatch.setattr(system, "free_memory", lambda: PLAIN // 2))
    assert replays == [1, 1, 4, 4]


def test_a_bit_that_flips_in_memory_costs_only_time(tmp_path, replays, monkeypatch):
    buffers, allocate = [], kept.KeptChunks.allocate
    monkeypatch.setattr(kept.KeptChunks, "allocate", lambda *args: buffers.append(allocate(*args)) or buffers[-1])

    def flip(step):
        if step == 3:
            buffers[0][1000] ^= 1

    save_all(tmp_path, 5, flip)
    assert replays == [1, 1, 3] and depths(tmp_path) == set(range(5))


@pytest.mark.parametrize("memory", [100 * PLAIN, PLAIN])
def test_a_link_that_does_not_give_its_chunk_is_not_stored(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(system, "free_memory", lambda: memory)
    encode = _codec.encode_sparse

    def miss_a_change(plain, base, dtype):
        return encode(bytes([plain[0] ^ 1]) + plain[1:], base, dtype)

    use_numpy(monkeypatch)  # test_codec.py has the kernels' own check.
    store = save_all(tmp_path, 5, lambda step: step == 3 and replace_sparse_encoder(monkeypatch, miss_a_change))
    assert store.verify().damaged == ()


def test_a_pack_that_goes_during_a_save_is_not_built_on(tmp_path, monkeypatch):
    states, check = dict(training(4)), chunks.check

    def lose_the_roots_first(repo, chains, *args):
        for chain in (chains := list(chains)):
            (tmp_path / chain[0].pack.path).unlink(missing_ok=True)
            monkeypatch.setattr(chunks, "check", check)
        return check(repo, chains, *args)

    with Run(tmp_path, keep=Keep(last=1)) as run:
        for step, state in states.items():
            if step == 4:
                monkeypatch.setattr(chunks, "check", lose_the_roots_first)
            run.save(step, state)
            run.wait()
        assert chunks.check is check and flat(Store(tmp_path).load(4)) == flat(state)
        assert len(index_of(tmp_path).delta_chain(chunks.chunk_id(state["model"]["a"].tobytes()))) == 1


def test_the_switch_interval_is_left_alone(tmp_path, monkeypatch):
    seen, chunk_id = set(), chunks.chunk_id

    def noting(plain):
        seen.add((sys.getswitchinterval(), threading.current_thread() is threading.main_thread()))
        return chunk_id(plain)

    monkeypatch.setattr(chunks, "chunk_id", noting)
    with Run(tmp_path / "local", remotes=[tmp_path / "remote"]) as run:
        run.save(*next(training(1)))
    assert seen == {(sys.getswitchinterval(), False)}
