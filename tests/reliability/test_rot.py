"""Rot while a run trains: it is found, does not spread to later steps, and is mended or raised."""

import shutil
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from casckpt import DamagedError, Keep, Remote, Run, Store, UnreachableError
from casckpt._backends.folder import FolderBackend
from casckpt._format.contents import CHUNK_SIZE
from casckpt._run.push.uploader import Uploader
from casckpt._run.schedule import Schedule
from casckpt._store.copy.mending import Mender
from casckpt._store.repo import chunks
from tests.helpers.runs import flat, flip_a_bit, index_of, noise, steps_in
from tests.store.test_chains import training

pytestmark = [
    pytest.mark.usefixtures("without_syncing"),
    pytest.mark.filterwarnings("ignore:some stored bytes"),
    pytest.mark.filterwarnings("ignore:a push failed"),
]


def rot(folder, array, kind="chunk"):
    """Harms the root of the array's first chunk, or the pack that has it."""
    root = index_of(folder).delta_chain(chunks.chunk_id(array.tobytes()[:CHUNK_SIZE]))[0]
    path = folder / root.pack.path
    if kind == "pack":
        return path.unlink()
    with path.open("r+b") as file:
        file.seek(root.offset + root.length // 2 if kind == "chunk" else root.pack.size - 50)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 16]))


def loads(folder, step, state):
    """Whether it does for a process that knows nothing of the store."""
    copy = shutil.copytree(folder, f"{folder}-copy")
    try:
        return flat(Store(copy).load(step)) == flat(state)
    except DamagedError:
        return False
    finally:
        shutil.rmtree(copy)


@pytest.mark.parametrize("kind", ["chunk", "index", "pack"])
@pytest.mark.parametrize("where", ["local", "remote"])
def test_a_rotten_root_is_found_by_the_next_save_or_push(tmp_path, where, kind):
    states, folder = dict(training(7)), tmp_path / where
    remotes = [tmp_path / "remote"] if where == "remote" else []
    with Run(tmp_path / "local", keep=Keep(last=2), remotes=remotes) as run:
        for step, state in states.items():
            run.save(step, state)
            run.wait()
            assert loads(folder, step, state)
            if step == 3:
                rot(folder, state["model"]["a"], kind)
            if step == 4 and (kind == "index" or (where, kind) == ("remote", "chunk")):
                assert loads(folder, 3, states[3])
    assert steps_in(folder) == [6, 7] and Store(folder).verify().damaged == ()


@pytest.mark.parametrize("where", ["local", "remote"])
def test_every_frozen_chunk_has_its_turn_within_a_few_saves(tmp_path, monkeypatch, where):
    monkeypatch.setattr(chunks, "_LEAST_SCRUBBED", 0)
    frozen, period = {f"layer{number}": noise(number) for number in range(12)}, chunks.SCRUB_PERIOD
    with Run(tmp_path / "local", remotes=[tmp_path / "remote"]) as run:
        step = 0
        for name in (None, "layer0", "layer11", "layer5"):
            if name:
                rot(tmp_path / where, frozen[name])
            for _ in range(period if name else 1):
                run.save(step := step + 1, frozen)
                run.wait()
            assert loads(tmp_path / where, 1, frozen) and loads(tmp_path / where, step, frozen)


@pytest.mark.parametrize("kind", ["chunk", "index", "pack", "manifest"])
@pytest.mark.parametrize("where", ["local", "remote", "both", "rounded"])
def test_close_checks_all_of_the_last_step_and_mends_it(tmp_path, where, kind):
    local, remote = tmp_path / "local", tmp_path / "remote"
    state = {"model": {"w": noise(0)}}
    remotes = [] if where == "local" else [Remote(remote, precision={"model": "bf16"} if where == "rounded" else None)]
    harmed = {"local": [local], "both": [local, remote]}.get(where, [remote])
    with Run(local, keep=Keep(last=1), remotes=remotes) as run:
        run.save(1, state, tags="kept")
        run.wait()
        before = {folder: Store(folder).load() for folder in harmed}
        for folder in harmed:
            if kind == "manifest":
                flip_a_bit(*folder.glob("steps/main/*/*.bin"))
            else:
                rot(folder, state["model"]["w"].astype("bfloat16" if where == "rounded" else "float32"), kind)
    for folder in harmed:
        assert loads(folder, "kept", before[folder]) and Store(folder).verify().damaged == ()


@pytest.mark.parametrize("remote", ["exact", "rounded", None])
@pytest.mark.parametrize("kind", ["chunk", "manifest"])
def test_without_a_snapshot_close_mends_from_an_exact_remote_or_raises(tmp_path, remote, kind):
    local, state = tmp_path / "local", {"model": {"w": noise(0)}}
    remotes = [Remote(tmp_path / "remote", precision={"model": "bf16"} if remote == "rounded" else None)]
    run = Run(local, remotes=remotes if remote else [], background=False)
    run.save(1, state)
    run.wait()
    if kind == "chunk":
        rot(local, state["model"]["w"])
    else:
        flip_a_bit(*local.glob("steps/main/*/*.bin"))
    is_lost = remote != "exact" and kind == "chunk"  # The manifest is still in memory.
    with pytest.raises(DamagedError, match=r"step 1 .* is damaged") if is_lost else nullcontext():
        run.close()
    assert loads(local, 1, state) != is_lost


@pytest.mark.parametrize(("keep", "raised_by"), [(Keep(last=2), "close"), (Keep(last=1, every=3), "wait")])
def test_a_kept_step_that_cannot_be_mended_is_raised_and_costs_no_later_one(tmp_path, keep, raised_by):
    states, run = dict(training(4)), Run(local := tmp_path / "local", keep=keep)
    for step in (1, 2, 3):
        run.save(step, states[step])
    run.wait()
    rot(local, states[3]["model"]["a"])
    run.save(4, states[4])
    lost = pytest.raises(DamagedError, match=r"step 3 of run .* is damaged.*step 4, is not affected")
    with lost if raised_by == "wait" else nullcontext():
        run.wait()
    with pytest.raises(DamagedError, match=r"step (2, )?3 of run"):
        run.close()
    assert loads(local, 4, states[4])


def test_an_earlier_local_step_is_mended_from_the_remote(tmp_path):
    states, local = dict(training(4)), tmp_path / "local"
    with Run(local, remotes=[tmp_path / "remote"]) as run:
        for step, state in states.items():
            run.save(step, state)
            run.wait()
            if step == 3:
                rot(local, state["model"]["a"])
    assert all(loads(local, step, state) for step, state in states.items())


@pytest.mark.parametrize("kind", ["chunk", "pack"])
def test_close_stores_again_what_a_reader_has_found_rotten_before_it(tmp_path, kind):
    state = {"w": noise(1)}
    with Run(tmp_path / "local") as run:
        run.save(1, state)
        run.wait()
        rot(tmp_path / "local", state["w"], kind)
        assert Store(tmp_path / "local").verify().damaged
    assert loads(tmp_path / "local", 1, state)


def test_a_step_that_only_a_folder_remote_had_is_raised_when_it_rots(tmp_path):
    remote, frozen = tmp_path / "remote", noise(0)
    run = Run(tmp_path / "local", keep=Keep(last=1), remotes=[Remote(remote, keep=Keep(last=3))])
    for step in (1, 2):
        run.save(step, {"frozen": frozen, "w": noise(step)})
        run.wait()
    rot(remote, frozen, "pack")
    with pytest.raises(DamagedError, match=r"step 1 of run .*remote is damaged"):
        run.close()
    assert loads(remote, 2, {"frozen": frozen, "w": noise(2)})


@pytest.mark.parametrize("harm", [False, True])
def test_a_pack_of_format_2_is_checked_without_being_rewritten(tmp_path, harm):
    store = shutil.copytree(Path(__file__).parents[1] / "data/format-2/store", tmp_path / "store")
    packs = {path: path.read_bytes() for path in store.glob("packs/*/*.bin")}
    index = index_of(store)
    assert all(entry.checksum is None for copies in index.copies.values() for entry in copies)
    root = next(copies[0] for copies in index.copies.values() if not copies[0].delta)
    repo = Store(store)._repo
    repo.refresh()
    repo.read_indexes()
    if harm:
        data = bytearray(packs[store / root.pack.path])
        data[root.offset + root.length // 2] ^= 16
        (store / root.pack.path).write_bytes(data)
    for _ in range(2):  # By decoding, and then by the checksum which that has yielded.
        assert chunks.check(repo, [repo.index.delta_chain(root.id, even_damaged=True)]) != harm


def test_a_check_that_outlasts_the_timeout_does_not_make_a_pushed_step_an_error(tmp_path, monkeypatch, clock):
    remote, closing, closed = tmp_path / "remote", threading.Event(), threading.Event()
    push, hurry, check = Uploader._push, Uploader.hurry, Mender.check

    def push_once_closing(self, own):
        closing.wait(60)
        push(self, own)

    def hurry_and_tell(self, recheck=False):
        ticket = hurry(self, recheck)
        if recheck:
            closing.set()
        return ticket

    def check_slowly(self, *args, **options):
        if threading.current_thread().name == "casckpt-push":
            clock.advance(100)
            closed.wait(60)
        return check(self, *args, **options)

    monkeypatch.setattr(Uploader, "_push", push_once_closing)
    monkeypatch.setattr(Uploader, "hurry", hurry_and_tell)
    monkeypatch.setattr(Mender, "check", check_slowly)
    run = Run(tmp_path / "local", remotes=[remote], background=False)
    run.save(1, {"w": noise(0)})
    try:
        with pytest.warns(UserWarning, match="all was pushed"):
            run.close(timeout=100)
    finally:
        closed.set()
    assert steps_in(remote) == [1]


@pytest.mark.filterwarnings("ignore:all was pushed")
def test_a_check_that_lasts_until_the_time_limit_does_not_lift_it(tmp_path, monkeypatch):
    closed, was_awaited, check = threading.Event(), [], Mender.check

    def check_slowly(self, *args, **options):
        if threading.current_thread().name == "casckpt-push":
            was_awaited.append(not closed.wait(5))
        else:
            monkeypatch.setattr(Schedule, "deadline", time.monotonic())
        return check(self, *args, **options)

    monkeypatch.setattr(Mender, "check", check_slowly)
    run = Run(tmp_path / "local", remotes=[tmp_path / "remote"], time_limit="1h")
    run.save(1, {"w": noise(0)})
    run.wait()
    run.close()
    closed.set()
    assert not any(was_awaited)


@pytest.mark.filterwarnings("ignore:.*no route")
def test_a_remote_that_is_down_is_asked_once_for_all_the_damaged_steps(tmp_path, monkeypatch):
    states, local, down = dict(training(6)), tmp_path / "local", tmp_path / "down"
    down.mkdir()
    run, listing, asked = Run(local, remotes=[Remote(down, read_only=True)]), FolderBackend.list, []

    def list_unless_down(self, prefix):
        if self.url == str(down):
            asked.append(prefix)
            raise UnreachableError("no route")
        return listing(self, prefix)

    for step in range(1, 6):
        run.save(step, states[step])
    run.wait()
    rot(local, states[5]["model"]["a"])
    monkeypatch.setattr(FolderBackend, "list", list_unless_down)
    run.save(6, states[6])
    with pytest.raises(DamagedError, match="step 6, is not affected"):
        run.close()
    assert len(asked) == 1
