"""Each operation, with a fault at each of its calls to a backend.

By default a crash strikes every put and delete, and the other faults a sample. Calls that two operations share are
swept in only one of them. CASCKPT_FULL_SWEEP=1 takes every fault at every call of every operation.
"""

import itertools
import os
import shutil

import pytest

from casckpt import CasckptError, Keep, Run, Store
from tests.helpers.faults import Fault, injected, is_call, is_change, takes_space
from tests.helpers.stores import assert_collects_debris, assert_exact, save_steps, state_of
from tests.reliability.unrotated import unrotated

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:a push failed",
        "ignore:checkpoints cannot be pushed for now",
        "ignore:old steps could not be rotated",
        "ignore:steps in .* could not be queued",
        "ignore:step .* was not saved",
        "ignore:some packs could not be rewritten",
    ),
    pytest.mark.usefixtures("without_syncing"),
]

FULL_SWEEP = os.environ.get("CASCKPT_FULL_SWEEP") == "1"
# For each fault: the calls at which it can leave a different store behind, and the sample's first and stride.
KINDS = {
    "crash": (is_change, 0, 1),
    "full": (takes_space, 0, 1),
    "lost reply": (is_change, 0, 2),
    "hang": (is_change, 1, 2),
    "blip": (is_call, 3, 37),
    "outage": (is_call, 5, 19),
}


class RemoteFault(Fault):
    """Starts only at a call to the remote. From then on, the local store's calls go wrong too."""

    def call(self, backend, method, args, options):
        if backend.url.endswith("local") and not self.since:
            return getattr(backend, method)(*args, **options)
        return super().call(backend, method, args, options)


def faults(operation, kind):
    """Yields a fault for each call that is to be struck, without end."""
    counts, first, stride = KINDS[kind]
    fault_type = Fault
    if FULL_SWEEP:
        first, stride = 0, 1
    elif operation == "save":  # "rotation" starts with the same calls.
        stride *= 4
    elif operation == "background push":  # Its local calls are those of "rotation".
        fault_type = RemoteFault
        stride += kind in ("lost reply", "hang")
    for at in itertools.count(first, stride):
        yield fault_type(kind, at, counts)


def train(local, **options):
    state = state_of(0)
    with Run(local, threads=1, **options) as run:
        step = run.resume(state)
        assert step >= 3
        assert_exact(state, step)
        if step == 3:
            run.save(4, state_of(4))


# The local store has steps 1 to 3, of which 2 is tagged. The remote has 1 and 2.
# For each operation: what it does, the store that it changes, and what that then holds.
OPERATIONS = {
    "save": (lambda local, remote: train(local), "local", [1, 2, 3, 4]),
    "rotation": (lambda local, remote: train(local, keep=Keep(last=1)), "local", [2, 4]),
    "repack": (lambda local, remote: Store(local, threads=1).gc(Keep(last=1)), "local", [2, 3]),
    "tag": (lambda local, remote: Store(local, threads=1).tag(3, "good"), "local", [1, 2, 3]),
    "push": (lambda local, remote: Store(local, threads=1).push(remote), "remote", [1, 2, 3]),
    "pull": (lambda local, remote: Store(local / "../new", threads=1).pull(remote, 2), "new", [2]),
    "remote collection": (lambda local, remote: Store(remote, threads=1).gc(Keep(last=1)), "remote", [2]),
    "background push": (lambda local, remote: train(local, remotes=remote, keep=Keep(last=1)), "remote", [2, 4]),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with unrotated():
        save_steps(folder / "local", [1, 2, 3], keep=Keep(last=1))
    Store(folder / "local").tag(2, "good")
    Store(folder / "local").push(folder / "remote", 1, 2)
    (folder / "new").mkdir()
    return folder


def attempt(operation, folder, fault):
    """Whether the operation reported success."""
    with injected(fault, buckets=[folder / "remote"]):
        try:
            OPERATIONS[operation][0](folder / "local", folder / "remote")
        except CasckptError:
            assert fault.since
            return False
    return True


def verified_steps(path):
    """The steps listed, once all their chunks have passed their hashes."""
    if not (path / "steps").exists():
        return set()
    store = Store(path, threads=1)
    assert store.verify().damaged == ()
    return {info.step for info in store.ls()}


def check(operation, folder, before, fault, acknowledged):
    _, changed, after = OPERATIONS[operation]
    store = folder / changed
    steps = verified_steps(store)
    # Old steps go only once the new ones are there. A run pushes the step that it resumed before it saves.
    halfway = [before, {2, 3}] if operation == "background push" else [before]
    if fault.kind == "full":  # What the policy had given up before goes to make room.
        halfway += {"rotation": [{2, 3}], "background push": [{2}]}.get(operation, [])
    assert steps >= set(after) or (not acknowledged and any(steps >= least for least in halfway))
    if acknowledged and operation in ("repack", "remote collection"):
        assert steps == set(after)
    if steps and changed != "new":
        assert Store(store).info("good").step in ((2,) if operation != "tag" else (3,) if acknowledged else (2, 3))
    if fault.hanging:
        Store(store).gc()
        fault.hanging()
        if revenants := {info.step for info in Store(store).ls()} - steps:
            # A manifest landed after its step had been rotated out. It lacks its chunks, and rotates out again.
            assert operation == "background push" and revenants == {3}
            Store(store).gc(Keep(last=1))
            assert verified_steps(store) == steps
    assert_collects_debris(store)
    if operation == "background push":
        assert_collects_debris(folder / "local")
    if not acknowledged:
        assert attempt(operation, folder, Fault())
        assert {info.step for info in Store(store).ls()} >= set(after)
        assert_exact(Store(store).load(), after[-1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_fault_at_any_call_loses_nothing(original, tmp_path, operation, kind):
    before = {info.step for info in Store(original / OPERATIONS[operation][1]).ls()}
    for struck, fault in enumerate(faults(operation, kind)):
        folder = shutil.copytree(original, tmp_path / "copy")
        acknowledged = attempt(operation, folder, fault)
        print("call", fault.at, fault.calls[-fault.since], "acknowledged" if acknowledged else "failed")
        if kind in ("blip", "lost reply", "hang"):
            assert acknowledged, "one retry should have been enough"
        if not fault.since:
            assert struck >= 1
            break
        check(operation, folder, before, fault, acknowledged)
        shutil.rmtree(folder)


@pytest.mark.parametrize("operation", ["rotation", "repack", "remote collection", "background push"])
def test_the_sweeps_reach_the_collector(original, tmp_path, operation):
    fault = Fault()
    assert attempt(operation, shutil.copytree(original, tmp_path / "copy"), fault)
    puts = [call[1].partition("/")[0] for call in fault.calls if call[0] == "put"]
    assert "packs" in puts[puts.index("doomed") :]
