"""One tombstone names any number of packs, and collection goes on if its content cannot be written or read."""

import numpy as np
import pytest

from casckpt import Run, Store
from casckpt._backends.folder import FolderBackend
from casckpt._base.errors import NoSpaceError
from casckpt._store.gc.collector import Collector
from casckpt._store.repo import writer
from tests.helpers.runs import flip_a_bit

pytestmark = pytest.mark.usefixtures("without_syncing")

PACKS = 20


def state_of(step):
    return {f"w{number}": np.random.default_rng([step, number]).random(1000) for number in range(PACKS)}


def assert_holds(store, *steps):
    for step in steps:
        assert all(np.array_equal(store.load(step)[key], array) for key, array in state_of(step).items())
    assert not store.verify().damaged


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PACK_SIZE", 1)
    with Run(tmp_path) as run:
        for step in 1, 2:
            run.save(step, state_of(step))
    return tmp_path


@pytest.mark.parametrize(("is_full", "tombstones"), [(False, 1), (True, 4)])
def test_a_step_goes_with_one_tombstone_or_on_a_full_disk_with_empty_ones(folder, monkeypatch, is_full, tombstones):
    put, names, before = FolderBackend.put, [], len(list(folder.glob("packs/*/*")))

    def counted_put(self, name, parts):
        if is_full and parts:
            raise NoSpaceError("not one byte is free")
        put(self, name, parts)
        names.append(name)

    monkeypatch.setattr(FolderBackend, "put", counted_put)
    Store(folder).rm(1)
    assert sum(name.startswith("doomed/") for name in names) == tombstones
    assert len(list(folder.glob("packs/*/*"))) == before - PACKS and not list(folder.glob("doomed/*"))
    assert_holds(Store(folder), 2)


@pytest.mark.parametrize("rots", [False, True])
def test_a_dead_collectors_tombstone_is_honoured_even_if_it_has_rotted(folder, monkeypatch, rots):
    with monkeypatch.context() as patch:
        patch.setattr(Collector, "_finish", lambda self, patience: False)
        Store(folder).rm(1)
    (tombstone,) = folder.glob("doomed/*.bin")
    doomed = [pack for pack in folder.glob("packs/*/*") if pack.name.split(".")[0] in tombstone.name]
    if rots:
        flip_a_bit(tombstone)
    with monkeypatch.context() as patch, Run(folder) as run:
        patch.setattr(Collector, "collect", lambda *_: None)
        run.save(3, state_of(1))
        run.close()
    for pack in sorted(doomed, key=lambda pack: pack.stat().st_size)[-PACKS:]:  # Its collector wakes up.
        pack.unlink()
    store = Store(folder)
    store.gc()
    assert not list(folder.glob("doomed/*"))
    assert_holds(store, 2)
    assert np.array_equal(store.load(3)["w0"], state_of(1)["w0"])
