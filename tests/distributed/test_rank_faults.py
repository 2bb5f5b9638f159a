"""What several ranks do about signals, deaths, errors on one of them, and collectors."""

import errno
import os
import shutil
import signal
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from casckpt import CasckptError, CasckptWarning, Keep, Remote, Run, Store
from casckpt._backends.folder import FolderBackend
from casckpt._distributed.shared_lease import guest_writer, serials_of
from casckpt._format.contents import CHUNK_SIZE, Contents, LiveBlob, Tensor
from casckpt._run.pipeline import SavePipeline
from casckpt._run.push import uploads
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.encoding import store_blobs
from casckpt._store.repo.leases import EXPIRY, live_writers
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import write_session
from tests.helpers.clock import MovableClock
from tests.helpers.launching import KILLED, assert_same, launch
from tests.helpers.mishaps import around, is_manifest
from tests.helpers.runs import before_put, die, flip_a_bit, heard, steps_in


def whole(step):
    return torch.randn(6, 5000, generator=torch.Generator().manual_seed(step))


def sharded(step):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return {"w": distribute_tensor(whole(step), mesh, [Shard(0)], src_data_rank=None)}


def same_everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values == [value] * len(values)


def loop(rank, store, signalled, options):
    dues = []
    ending = nullcontext() if signalled is None else pytest.raises(SystemExit, match="143")
    with ending, Run(store, **options[rank]) as run:
        for step in range(run.resume({}) + 1, 100_000):
            if (rank, step) == (signalled, 50):
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.001 * rank)
            if run.due(step):
                dues.append(step)
                run.save(step, {"step": step})
            if run.should_stop:
                break
    assert run.should_stop
    assert same_everywhere(dues)
    assert steps_in(store) == dues


@pytest.mark.parametrize("signalled", [0, 2])
def test_sigterm_on_one_rank_makes_all_save_one_step_and_stop(tmp_path, signalled):
    launch(3, loop, tmp_path, signalled, [{"every": 40}] * 3)
    first, last = steps_in(tmp_path)
    assert first == 40 and 50 <= last <= 50 + 16
    assert Store(tmp_path).load() == {"step": last}


def test_ranks_whose_clocks_disagree_save_the_same_steps(tmp_path):
    launch(2, loop, tmp_path, None, [{"every": "0.1s"}, {"every": "1h", "time_limit": "1s"}])


def die_in_a_save(rank, store, victim, is_sharded):
    states = [sharded(step) if is_sharded else {"own": whole(step + 10 * rank)} for step in (1, 2)]
    run = Run(store)
    run.save(1, states[0])
    run.wait()
    dist.barrier()
    if rank == victim and is_sharded:
        before_put("packs/", die)
    elif rank == victim:
        SavePipeline._write = lambda *_: die()
    with pytest.raises(CasckptError, match=f"rank {victim}"):
        run.save(2, states[1])
        run.wait()
    with pytest.raises(CasckptError, match=f"rank {victim}"):
        run.save(3, states[1])
    with pytest.raises(CasckptError, match=f"rank {victim}"):
        run.close()


@pytest.mark.parametrize(("victim", "is_sharded"), [(0, True), (1, True), (2, False)])
def test_when_a_rank_dies_in_a_save_the_others_raise_and_nothing_is_committed(tmp_path, victim, is_sharded):
    launch(3, die_in_a_save, tmp_path, victim, is_sharded, exits=[KILLED * (rank == victim) for rank in range(3)])
    store = Store(tmp_path)
    store.gc()
    assert steps_in(tmp_path) == [1] and not store.verify().damaged
    assert not list(tmp_path.glob("writers/*"))


def fail_to_write_a_refused_step(rank, store):
    def put(folder, name, perform):
        if is_manifest(name):
            raise PermissionError(errno.EACCES, "Permission denied")
        perform()

    with heard(), Run(store, keep=Keep(best="val_loss")) as run:
        with around("put", put), pytest.raises(CasckptError, match="step 1 was not saved"):
            run.save(1, {"w": whole(1)}, metrics={"val/loss": 1.0})
        run.save(2, {"w": whole(2)}, metrics={"val_loss": 1.0})


def test_a_failed_write_of_a_refused_step_does_not_cost_the_next_save(tmp_path):
    launch(2, fail_to_write_a_refused_step, tmp_path)
    assert steps_in(tmp_path) == [2]


def fail_in_training(rank, store):
    with pytest.raises(ZeroDivisionError if rank else CasckptError) as raised, Run(store) as run:
        run.save(1, sharded(1))
        run.save(2 // (1 - rank), sharded(2))
    assert rank or "rank 1 has closed its Run" in str(raised.value)


def test_a_rank_that_raises_finishes_the_save_under_way_and_tells_the_others(tmp_path):
    launch(2, fail_in_training, tmp_path)
    assert_same(Store(tmp_path).load(), {"w": whole(1)})


def save_alone(rank, store):
    if rank == 0:
        with pytest.MonkeyPatch.context() as patch, pytest.warns(CasckptWarning, match="waiting for rank 1"):
            clock = MovableClock().install(patch)
            clock.sleep = lambda seconds: clock.advance(100)
            with pytest.raises(CasckptError, match="group=None"):
                Run(store).save(1, {})
    dist.barrier()
    with Run(store) as run:
        run.save(1, {"rank": rank})


def test_saving_on_rank_0_alone_names_the_way_out(tmp_path):
    launch(2, save_alone, tmp_path)
    assert Store(tmp_path).load() == {"rank": [0, 1]}


def full_disk():
    with FolderBackend("/")._explained():
        raise OSError(errno.ENOSPC, "No space left on device")


def err_on_one_rank(rank, store):
    with Run(store) as run:
        with pytest.raises(CasckptError, match=r"cannot save state\['x'\]"):
            run.save(1, {"x": object() if rank else 1})
        with pytest.raises(CasckptError, match=r"save\(1\) on rank 0 met save\(2\) on rank 1"):
            run.save(1 + rank, {})
        with pytest.raises(CasckptError, match="met resume"):
            run.resume({}) if rank else run.save(1, {})
        run.save(1, {"x": sharded(1)["w"] if rank else 1})
        with pytest.raises(CasckptError, match="different things at x"):
            run.wait()
        if rank:
            before_put("packs/", lambda: (before_put("packs/", full_disk), full_disk()))
        run.save(1, sharded(1))
        with pytest.raises(CasckptError, match=r"step 1 was not saved.*on rank 1.*No space"):
            run.save(2, sharded(2))
        assert run.steps() == []
        run.save(3, sharded(3) | {"x": torch.ones(100)})
    with Run(store) as run:
        with pytest.raises(CasckptError, match="call resume first"):
            run.save(1, {})
        state = sharded(0) | {"x": torch.zeros(100 + rank)}
        with pytest.raises(CasckptError, match=r"x has shape \(101,\)"):
            run.resume(state)
        assert not state["x"].any() and torch.equal(state["w"].full_tensor(), whole(0))


def test_an_error_on_one_rank_is_raised_on_all_and_the_run_goes_on(tmp_path):
    launch(2, err_on_one_rank, tmp_path)
    assert steps_in(tmp_path) == [3]


def fail_to_push(rank, folder):
    run = Run(folder / "store", remotes=[Remote(folder / "mount" / "remote", strict=True)])
    run.resume({})
    if rank == 0:
        uploads.LAST_PUSH_PATIENCE = 0
        shutil.rmtree(folder / "mount")
    with pytest.raises(CasckptError, match="is saved locally, but a push"):
        for step in range(1, 1000):
            run.save(step, {})
            time.sleep(0.05)
    with pytest.raises(CasckptError, match="not pushed"):
        run.close()


def test_a_failed_push_reaches_every_rank(tmp_path):
    (tmp_path / "mount").mkdir()
    launch(2, fail_to_push, tmp_path)


def save_shards_apart(rank, folder):
    with Run(folder / str(rank)) as run, pytest.raises(CasckptError, match="needs a store that all ranks see"):
        run.save(1, sharded(1))


def test_shards_need_a_shared_store(tmp_path):
    launch(2, save_shards_apart, tmp_path)
    assert not list(tmp_path.glob("*/packs")) + list(tmp_path.glob("*/steps"))


def damage_shard_of_rank_1(rank, folder):
    def packs():
        return set(Path(folder).glob("store/packs/*/*.1000001-*"))

    with Run(folder / "store", remotes=[folder / "remote"]) as run:
        run.save(1, sharded(1))
        run.wait()
        before = packs()
        run.save(2, sharded(2))
    if rank == 0:
        (pack,) = packs() - before
        flip_a_bit(pack)
    state = sharded(0)
    with Run(folder / "store") as run:
        with pytest.raises(CasckptError, match=r"on rank 1.*step 2.*damaged"):
            run.resume(state, 2)
        assert torch.equal(state["w"].full_tensor(), whole(0))
        assert run.resume(state) == 1
        assert torch.equal(state["w"].full_tensor(), whole(1))
    with Run(folder / "store", remotes=[folder / "remote"]) as run:
        assert run.resume(state) == 2
        assert torch.equal(state["w"].full_tensor(), whole(2))


def test_damage_that_one_rank_finds_sends_all_to_an_older_step_or_is_mended(tmp_path):
    launch(2, damage_shard_of_rank_1, tmp_path)


def collect_before_the_commit(rank, store, lapsed):
    def collect():
        packs = set(store.glob("packs/*/*"))
        for marker in store.glob("writers/*") if lapsed else ():
            marker.unlink()
        Store(store).gc()
        (store / "freed").write_text(str(len(packs - set(store.glob("packs/*/*")))))

    if rank == 0:
        before_put("steps/", collect)
    with Run(store) as run:
        run.save(1, sharded(1))


@pytest.mark.parametrize("lapsed", [False, True])
def test_a_collector_spares_all_ranks_packs_or_else_all_start_again(tmp_path, lapsed):
    launch(2, collect_before_the_commit, tmp_path, lapsed)
    assert int((tmp_path / "freed").read_text()) == 2 * lapsed
    assert_same(Store(tmp_path).load(), {"w": whole(1)})
    assert not Store(tmp_path).verify().damaged


def test_a_slow_ranks_heartbeats_keep_rank_0s_marker_standing(tmp_path, clock):
    host, guest, collector = (Repository(FolderBackend(tmp_path), 0) for _ in range(3))

    def read_slowly(offset, size):
        clock.advance(EXPIRY / 2)
        assert live_writers(collector) == {writer.lease.writer}
        return bytes([offset // CHUNK_SIZE]) * size

    blob = LiveBlob("w", "uint8", 4 * CHUNK_SIZE, read_slowly)
    with write_session(host) as writer:
        contents = Contents(Tensor.whole("numpy", (blob.size,), blob))
        with guest_writer(guest, writer.lease.writer, serials_of(1, 2)) as other:
            store_blobs(other, contents, Bases(True))
        assert writer.lease.stands()
