"""The work that is interrupted, how the script then goes on, and what must hold afterwards.

Each scenario starts in a copy of the folder that `prepare` made. It returns the `Run` that it has closed, if any, so
that its threads have to end while the object is still alive.
"""

from functools import cache, partial

import numpy as np

from casckpt import Keep, Run, Store
from tests.reliability.unrotated import unrotated

NEW_BYTES = 1 << 15
"""What each step has that no other has, and that does not compress."""


@cache
def values(version):
    """Parts that stay, drift and are new, and two that are large enough to be copied by worker threads."""
    frozen, weights, drift = np.random.default_rng(0).normal(size=(3, 1000)).astype(np.float32)
    return {
        "frozen": frozen,
        "weights": weights * (1 + drift * np.float32(version * 1e-6)),
        "new": np.random.default_rng([1, version]).integers(0, 256, NEW_BYTES, dtype=np.uint8),
        "zeros": np.zeros(1 << 18, np.uint8),
        "ones": np.ones(1 << 18, np.uint8),
    }


def is_exact(tree, version):
    wanted = values(version)
    return tree.keys() == wanted.keys() and all(tree[name].tobytes() == wanted[name].tobytes() for name in wanted)


def sound_steps(path):
    """The steps of the main run, once a new `Store` has verified both runs and loaded each of these exactly."""
    store = Store(path, threads=1)
    damaged = store.verify().damaged
    assert not damaged, f"{path.name} is damaged: {damaged[0]}"
    listed = store.ls()
    assert [info.step for info in listed if info.run == "other"] == [100], f"the other run in {path.name} is gone"
    main = [info for info in listed if info.run == "main"]
    for info in main:
        is_own = is_exact(store.load(info.ref, run="main"), int(info.metrics["version"]))
        assert is_own, f"step {info.step} in {path.name} holds other values"
    return [info.step for info in main]


def assert_steps(path, *possible):
    steps = sound_steps(path)
    assert steps in possible, f"{path.name} has the steps {steps}, and not {' or '.join(map(str, possible))}"


class Script:
    """A run, and a state whose arrays change in place, as a model's do."""

    def __init__(self, path, name="main", **options):
        self.run = Run(path, name, threads=2, **options)
        self.state = {name: array.copy() for name, array in values(0).items()}

    def train(self, version):
        for name, array in values(version).items():
            self.state[name][...] = array

    def save(self, step, version=None):
        self.train(version or step)
        self.run.save(step, self.state, metrics={"version": version or step})


def save_steps(path, steps, name="main", version=None):
    script = Script(path, name, keep=Keep(last=2), background=False)
    with unrotated(), script.run:
        for step in steps:
            script.save(step, version)


def prepare(folder):
    """`short` and `remote` hold step 1, and `long` steps 1 to 3. Each has another run, which shares chunks."""
    save_steps(folder / "short", [100], "other")
    save_steps(folder / "short", [1])
    for copy in ("remote", "long"):
        Store(folder / "short").push(folder / copy)
    script = Script(folder / "long", keep=Keep(last=2))
    with unrotated(), script.run:
        script.run.resume(script.state)
        script.save(2)
        script.save(3)


def save(folder, injector, *, background=True, pushes=False):
    """Step 3 rotates step 1 out, which deletes packs and rewrites others."""
    stores = [folder / "short", folder / "remote"][: 1 + pushes]
    script = Script(stores[0], keep=Keep(last=2), remotes=stores[1:], background=background)
    run = script.run
    assert run.resume(script.state) == 1
    script.save(2)
    run.wait()
    with injector.armed():
        script.save(3)
        run.wait()
    script.save(4)
    injector.release_workers()
    run.wait()
    for store in stores:
        # Step 3 may be absent only if the script was told so.
        assert_steps(store, [3, 4], *[[2, 4]] * bool(injector.raised))
    script.save(5)
    run.close()
    for store in stores:
        assert_steps(store, [4, 5])
    return run


def resume(folder, injector):
    """On a node that holds step 1, from a remote that holds steps up to 3."""
    script = Script(folder / "short", keep=Keep(last=2), remotes=[folder / "long"])
    run = script.run
    with injector.armed():
        assert run.resume(script.state) == 3
        run.wait()
    assert injector.raised or is_exact(script.state, 3), "resume returned with other values"
    script.train(9)
    assert run.resume(script.state) == 3
    injector.release_workers()
    assert is_exact(script.state, 3), "the second resume returned with other values"
    script.save(4)
    run.close()
    for store in ("short", "long"):
        assert_steps(folder / store, [3, 4])
    return run


def prune(folder, injector, *, remove):
    path = folder / "long"
    store = Store(path, threads=2)
    # The store now knows one run and not the other, and has more to learn during the prune.
    store.verify(run="main")
    with injector.armed():
        remove(store)
    injector.release_workers()
    assert_steps(path, [3], *[[1, 2, 3], [1, 3], [2, 3]] * bool(injector.raised))
    # These values bring back chunks that the prune may have taken for dead.
    save_steps(path, [4], version=2)
    store.gc(Keep(last=2), run="main")
    assert_steps(path, [3, 4])
    assert is_exact(store.load(4, run="main"), 2)


def store_push(folder, injector):
    source, target = folder / "long", folder / "remote"
    store = Store(source, threads=2)
    with injector.armed():
        store.push(target)
    injector.release_workers()
    assert_steps(target, [1, 2, 3], *[[1], [1, 2], [1, 3]] * bool(injector.raised))
    save_steps(source, [4])
    store.push(target)
    # Only a prune removes what an interrupted push left.
    Store(target, threads=1).gc()
    for path in (source, target):
        assert_steps(path, [1, 2, 3, 4])


SCENARIOS = {
    "background-save": save,
    "streamed-save": partial(save, background=False),
    "run-push": partial(save, pushes=True),
    "store-push": store_push,
    "gc": partial(prune, remove=lambda store: store.gc(Keep(last=1), run="main")),
    "rm": partial(prune, remove=lambda store: store.rm(1, 2, run="main")),
    "resume": resume,
}
