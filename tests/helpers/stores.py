"""Small numpy runs, and what must hold of a store whatever has happened to it. Also used by bench/."""

import re
from pathlib import Path

import numpy as np

from casckpt import Run, Store
from casckpt._backends.urls import is_url, open_backend


def state_of(step, size=1500):
    """A part that never changes, one that is stored as deltas, one as a chain, and one that is new each step."""
    fixed = np.random.default_rng(0)
    frozen, weights, drift = fixed.normal(size=(3, size)).astype(np.float32)
    fresh = np.random.default_rng([1, step]).integers(0, 256, 4 * size, dtype=np.uint8)
    chained = drift.astype(np.float16)
    chained.view(np.uint16)[: step % 64 * 4] ^= 1
    weights *= 1 + drift * np.float32(step % 64 * 1e-6)
    return {"frozen": frozen, "weights": weights, "chained": chained, "fresh": fresh}


def assert_exact(loaded, step, size=1500):
    def plain(state):
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in state.items()}

    assert plain(loaded) == plain(state_of(step, size)), f"step {step} loaded wrong"


def save_steps(path, steps, **options):
    with Run(path, threads=1, **options) as run:
        for step in steps:
            run.save(step, state_of(step))


def sizes_in(path):
    return {str(file.relative_to(path)): file.stat().st_size for file in Path(path).rglob("*") if file.is_file()}


def names_in(place):
    if not is_url(place):
        return list(sizes_in(place))
    backend = open_backend(place)
    folders = [path for path in backend.peek() if path.endswith("/") and path.count("/") == 1]
    return [name for folder in folders for name in backend.list(folder)]


def sound_steps(path, size=1500):
    """The steps listed, once each has loaded exactly and `verify` has found nothing."""
    store = Store(path, threads=1)
    if not any(name.startswith(("format/", "steps/")) for name in names_in(path)):
        return []  # No store yet.
    assert store.verify().damaged == ()
    listed = store.ls()
    for info in listed:
        assert_exact(store.load(info.ref, run=info.run), info.step, size)
    return [info.step for info in listed]


def assert_collects_debris(path, size=1500):
    """After one `gc`: the same steps, one manifest for each, and nothing that they do not need. Returns them."""
    store = Store(path, threads=1)
    before = [(info.step, info.tags) for info in store.ls()]
    assert not store.gc().waiting
    assert [(info.step, info.tags) for info in store.ls()] == before
    files = names_in(path)
    lasting = r"format/casckpt-[123]|summary/\w+\.bin|steps/[^/]+/header|remotes/\w+\.(note|run)|(packs|steps)/.*\.bin"
    lasting += r"|steps/.*\.(tag|log)"
    debris = [name for name in files if not re.fullmatch(lasting, name)]
    assert not debris, debris
    assert sum(name.startswith("steps/") and name.endswith(".bin") for name in files) == len(before)
    store._collector.look()
    for pack in store._repo.index.packs.values():
        assert store._collector.liveness.live_bytes[pack.id] >= 0.98 * pack.index_offset, f"{pack.path} is debris"
    return sound_steps(path, size)
