"""A run's whole life at random, through the public API and on real threads, against a model of what it saved.

`CASCKPT_LIVES=1000` takes that many seeds of each kind of life.
"""

import os
import re
import shutil

import pytest

from tests.reliability.lives.calm import CalmLife
from tests.reliability.lives.rough import RoughLife


def seeds(default):
    return range(int(os.environ.get("CASCKPT_LIVES", default)))


@pytest.mark.parametrize("seed", seeds(4))
def test_what_is_kept_stays_exact_through_restarts_rewinds_and_new_policies(tmp_path, seed, without_syncing, recwarn):
    life = CalmLife(tmp_path, seed)
    for _ in range(5):
        life.script()
        life.check()
    # The cap is smaller than some states, so a step that waits for its push may have to go.
    expected = "more than max_size|will not be pushed" if life.had_cap else "more than max_size"
    assert [str(warning.message) for warning in recwarn if not re.search(expected, str(warning.message))] == []
    shutil.rmtree(tmp_path)  # Many seeds would fill the disk.


@pytest.mark.parametrize("seed", seeds(2))
def test_a_run_loses_nothing_and_goes_on_through_the_mishaps_of_real_machines(
    tmp_path, seed, without_syncing, monkeypatch
):
    """Each life meets every mishap, in its own order. With an odd seed, the disk is as small as the manual allows."""
    RoughLife(tmp_path, seed, monkeypatch).live()
    shutil.rmtree(tmp_path)
