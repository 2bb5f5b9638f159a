"""`Run` on jax.distributed processes, each with two CPU devices. What they do is in jax_rank.py."""

import signal

import jax
import numpy as np
import pytest

from casckpt import Store
from tests.helpers import warm


def launch(scenario, folder, ranks=2, exit_code=0):
    job = "tests.distributed.jax_rank.launch"
    assert warm.call(job, folder, modules=warm.JAX, scenario=scenario, ranks=ranks) == [exit_code] * ranks


def bits(tree):
    tree = tree | {"key": jax.random.key_data(tree["key"])}
    return jax.tree.map(lambda leaf: (str(leaf.dtype), np.asarray(leaf).tobytes()), tree)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    launch("first", folder, exit_code=-signal.SIGKILL)
    return folder


def test_killed_and_resumed_on_empty_disks_of_their_own_ends_the_same(folder):
    assert Store(folder / "remote").info().step == 4
    launch("second", folder)
    resumed, unbroken = Store(folder / "remote"), Store(folder / "unbroken")
    assert [(info.step, info.ranks) for info in resumed.ls()] == [(8, 2), (12, 2)]
    assert bits(resumed.load(12)) == bits(unbroken.load(12)) != bits(unbroken.load(8))


def test_state_of_two_processes_and_four_devices_resumes_on_one_with_two(folder):
    launch("reshard", folder, ranks=1)
    store = Store(folder / "unbroken")
    assert bits(store.load("resharded:12")) == bits(store.load(12))


def test_sigterm_on_one_process_makes_both_save_one_step(folder):
    (info,) = Store(folder / "stopped").ls()
    assert 5 <= info.step <= 5 + 16
    assert Store(folder / "stopped").load() == {"step": info.step, "rank": [0, 1]}


def test_replicated_arrays_are_stored_once_and_need_no_shared_disk(folder):
    # The replicas, and rank 1's own array with the same values.
    assert Store(folder / "disk0").info().added_size < 1_500_000 * 4
    assert not list(folder.glob("disk1/*/*"))


def test_each_process_pushes_half_of_the_replicated_arrays(folder):
    sizes = [pack.stat().st_size for pack in folder.glob("replicas/packs/*/*")]
    assert len(sizes) == 2 and min(sizes) > 0.9 * max(sizes)
    assert len(Store(folder / "replicas").load()) == 4
