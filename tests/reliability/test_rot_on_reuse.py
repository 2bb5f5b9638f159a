"""Rot that a save, a load or a push meets is not built on."""

import re
from contextlib import suppress

import numpy as np
import pytest

from casckpt import CasckptError, DamagedError, Remote, Run, Store
from tests.helpers.mishaps import (
    packs_in,
    rot,
)
from tests.helpers.runs import heard
from tests.helpers.stores import assert_exact, state_of

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.mark.parametrize("background", [False, True], ids=["streamed", "background"])
def test_rot_that_a_save_meets_is_reported_and_later_steps_do_not_build_on_it(tmp_path, background):
    size = 30_000
    with heard() as warnings, loses_step_1(), Run(tmp_path, background=background, threads=1) as run:
        run.save(1, state_of(1, size))
        run.wait()
        # In the frozen tensor, which a save need not read, and in the base that it reads for a delta.
        rot(*packs_in(tmp_path), 1 / 6, 1 / 2)
        for step in (2, 3, 4, 5):
            run.save(step, state_of(step, size))
    for step in (2, 3, 4, 5):
        assert_exact(Store(tmp_path).load(step), step, size)
    assert re.search("damage|hash", warnings().replace(str(tmp_path), ""))


def loses_step_1():
    return pytest.raises(DamagedError, match=r"^step 1 of run .* is damaged.* is not affected")


@pytest.mark.filterwarnings("ignore:some stored bytes")
def test_rot_that_a_load_meets_is_not_built_on(tmp_path):
    size = 30_000
    with loses_step_1(), Run(tmp_path, threads=1) as run:
        run.save(1, state_of(1, size))
        run.wait()
        rot(*packs_in(tmp_path), 1 / 6, 5 / 6)
        with pytest.raises(DamagedError):
            run.load(1, only="fresh")
        run.save(2, state_of(2, size))
    assert_exact(Store(tmp_path).load(2), 2, size)


@pytest.mark.filterwarnings("ignore:some stored bytes")
def test_rot_that_a_push_meets_is_not_built_on(tmp_path):
    local, remote, size = tmp_path / "local", tmp_path / "remote", 30_000
    with Run(local, remotes=[Remote(remote, every=2)], background=False, threads=1) as run:
        run.save(1, state_of(1, size))
        rot(*packs_in(local), 1 / 6)
        run.save(2, state_of(2, size))
        with suppress(CasckptError):
            run.wait()
        run.save(4, state_of(4, size))
    for store in (local, remote):
        assert_exact(Store(store).load(4), 4, size)


def test_rot_that_saving_files_meets_is_reported_and_not_built_on(tmp_path):
    store, files = Store(tmp_path / "store", threads=1), tmp_path / "files"
    files.mkdir()
    with heard() as warnings:
        for step in (1, 2):
            np.savez(files / "state.npz", **state_of(step, 30_000))
            store.save(files, step)
            if step == 1:
                rot(*packs_in(tmp_path / "store"), 1 / 6, 1 / 2)
    assert 2 not in [damage.step for damage in Store(tmp_path / "store").verify().damaged]
    assert re.search("damage|hash", warnings().replace(str(tmp_path), ""))
