"""Ctrl-C, or an array that keeps changing, in the middle of a save."""

import threading
from contextlib import suppress

import numpy as np
import pytest

from casckpt import CasckptError, Keep, Run, Store
from tests.helpers.mishaps import (
    CtrlC,
    around,
    at_every_call,
    exact_steps,
    is_manifest,
)
from tests.helpers.runs import noise, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.mark.slow
def test_ctrl_c_anywhere_in_rotation_spares_the_step_just_saved(tmp_path):
    def interrupted_at(place, folder):
        committed = threading.Event()

        def put(_, name, perform):
            perform()
            if is_manifest(name):
                committed.set()

        with Run(folder, keep=Keep(last=2), background=False, threads=1) as run:
            for step in (1, 2, 3):
                run.save(step, state_at(step, 50))
            with around("put", put), CtrlC(place, armed=committed.is_set) as ctrl_c:
                run.save(4, state_at(4, 50))
            run.save(5, state_at(5, 50))
        try:
            assert exact_steps(folder, 50) == [4, 5]
        except (AssertionError, CasckptError) as error:
            pytest.fail(f"after Ctrl-C at {place}: {error}")
        return ctrl_c

    places = [place for place in interrupted_at(None, tmp_path / "whole").places if place[1] == 1]
    assert sum(interrupted_at(place, tmp_path / str(n)).struck for n, place in enumerate(places)) > len(places) / 2


def test_ctrl_c_as_a_background_save_returns_leaves_its_step_exact_or_absent(tmp_path):
    def interrupted_at(place, folder):
        saved_again = threading.Event()

        def slow_put(_, name, perform):
            # A correct second save waits for this write, so it cannot be held until that save has returned.
            saved_again.wait(0.03)
            saved_again.set()
            perform()

        with Run(folder, threads=1) as run, around("put", slow_put):
            with CtrlC(place, events=("call", "c_return")) as ctrl_c:
                run.save(1, state_at(1))
            run.save(2, state_at(2))
            saved_again.set()
        try:
            assert exact_steps(folder) in ([1, 2], [2])
        except (AssertionError, CasckptError) as error:
            pytest.fail(f"after Ctrl-C at {place}: {error}")
        return ctrl_c

    interrupted_at(None, tmp_path / "with imports")
    places = interrupted_at(None, tmp_path / "whole").places[-40:]
    assert sum(interrupted_at(place, tmp_path / str(n)).struck for n, place in enumerate(places)) > len(places) / 2


@pytest.mark.parametrize("drift", [1, 0x9E3779], ids=["as deltas", "standalone"])
def test_a_streamed_save_of_an_array_that_keeps_changing_loads_or_is_refused(tmp_path, drift):
    state, acknowledged = {"w": noise(0, 20_000)}, [1, 2]
    bits, changing = state["w"].view(np.uint32), threading.Event()

    def write_to_it():
        if changing.is_set():
            bits[:: 100 if drift == 1 else 1] += drift

    with at_every_call(write_to_it), Run(tmp_path, keep=Keep(last=2), background=False, threads=1) as run:
        for step in (1, 2):
            run.save(step, state)
        changing.set()
        for step in (3, 4, 5):
            with suppress(CasckptError):
                run.save(step, state)
                acknowledged.append(step)
        changing.clear()
    store = Store(tmp_path)
    assert store.verify().damaged == ()
    assert [info.step for info in store.ls()] == acknowledged[-2:]


@pytest.mark.slow
def test_the_dcp_writer_stores_a_tensor_that_keeps_changing_so_that_it_loads(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    from casckpt.integrations.dcp import StoreWriter

    bits = noise(0, 20_000).view(np.uint32)
    state = {"w": torch.from_numpy(bits.view(np.float32))}
    for step in (1, 2, 3):
        with at_every_call(lambda: np.add(bits, 1, out=bits)):
            dcp.save(state, storage_writer=StoreWriter(tmp_path, step, keep=Keep(last=2), threads=1), no_dist=True)
    assert Store(tmp_path).verify().damaged == ()
    assert steps_in(tmp_path) == [2, 3]


def stream_a_changing_shard(rank, store):
    import torch
    from torch.distributed import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    bits = noise(rank, 20_000).view(np.uint32)
    state = {
        "w": DTensor.from_local(torch.from_numpy(bits.view(np.float32)), init_device_mesh("cpu", (2,)), [Shard(0)])
    }
    with at_every_call(lambda: np.add(bits, 1, out=bits)), Run(store, background=False, threads=1) as run:
        run.save(1, state)


@pytest.mark.slow
def test_ranks_stream_shards_that_keep_changing_so_that_they_load(tmp_path):
    from tests.helpers.launching import launch

    launch(2, stream_a_changing_shard, tmp_path)
    assert (steps_in(tmp_path), Store(tmp_path).verify().damaged) == ([1], ())
