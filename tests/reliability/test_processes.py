"""Real kills, real neighbours and a disk that really fills."""

import errno
import fcntl
import os
import re
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from casckpt import CasckptError, Keep, Run, Store
from tests.helpers.stores import assert_collects_debris, assert_exact, save_steps, sizes_in, sound_steps, state_of

ROOT = Path(__file__).parents[2]
SIZE = 30_000


def test_kills_at_random_lose_nothing():
    command = [sys.executable, "-m", "bench.soak_kills", "--count", "13"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(re.match(r"13 kills .* (\d+) inside", done.stdout)[1]) > 0


NEIGHBOUR = """
import sys
from casckpt import Keep, Run
from tests.helpers.stores import assert_exact, state_of

with Run(sys.argv[1], sys.argv[2], keep=Keep(last=2), threads=1) as run:
    print("ready", flush=True)
    sys.stdin.read()
    for step in range(1, 11):
        run.save(step, state_of(step))
        assert_exact(run.load(step), step)
"""


def test_four_runs_share_chunks_while_each_rotates_and_a_fifth_process_collects(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    runs = [subprocess.Popen([sys.executable, "-c", NEIGHBOUR, tmp_path, name], cwd=ROOT, **pipes) for name in "abcd"]
    try:
        assert [run.stdout.readline() for run in runs] == [b"ready\n"] * 4
        for run in runs:
            run.stdin.close()
        while any(run.poll() is None for run in runs):
            Store(tmp_path, threads=1).gc()
            time.sleep(0.05)
        assert [(run.returncode, run.stderr.read().decode()) for run in runs] == [(0, "")] * 4
    finally:
        for run in runs:
            with run:
                run.kill()
    for name in "abcd":  # A last rotation spares old steps while the collector has a tombstone on the new ones' packs.
        Store(tmp_path, threads=1).gc(Keep(last=2), run=name)
    assert assert_collects_debris(tmp_path) == [9, 10] * 4
    packed = sum(size for name, size in sizes_in(tmp_path).items() if name.startswith("packs/"))
    assert packed < 2 * Store(tmp_path).info(run="a").plain_size + 10_000


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if not shutil.which("mount"):
        pytest.skip("there is no mount command")
    done = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", disk], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"a tmpfs cannot be mounted: {done.stderr.strip()}")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def fill(disk):
    with open(disk / "filler", "ab", buffering=0) as filler, pytest.raises(OSError, match="No space"):
        while True:
            filler.write(bytes(4096))
    assert shutil.disk_usage(disk).free == 0


@pytest.mark.filterwarnings("ignore:step 3 was not saved")
@pytest.mark.parametrize("background", [False, True])
def test_a_save_that_cannot_fit_says_so_and_deletes_nothing(small_disk, background):
    with Run(small_disk / "store", keep=Keep(last=2), background=background) as run:
        for step in (1, 2):
            run.save(step, state_of(step, SIZE))
        run.wait()
        fill(small_disk)
        with pytest.raises(CasckptError, match=r"step 3 was not saved.*No space left"):
            run.save(3, state_of(3, SIZE))
            run.wait()
        assert sound_steps(small_disk / "store", SIZE) == [1, 2]
        (small_disk / "filler").unlink()
        run.save(4, state_of(4, SIZE))
    assert assert_collects_debris(small_disk / "store", SIZE) == [2, 4]


@pytest.mark.parametrize("how", ["gc", "rm"])
def test_with_no_free_bytes_steps_load_and_space_can_be_freed(small_disk, how):
    path, saved = small_disk / "store", []
    with Run(path, background=False) as run, pytest.raises(CasckptError, match="No space left"):
        for step in range(1, 100):
            run.save(step, state_of(step, SIZE))
            saved.append(step)
    fill(small_disk)
    assert sound_steps(path, SIZE) == saved
    state = state_of(0, SIZE)
    with Run(path) as run:
        assert run.resume(state) == saved[-1]
    assert_exact(state, saved[-1], SIZE)
    collected = Store(path).gc(Keep(last=1)) if how == "gc" else Store(path).rm(*saved[:-1])
    assert min(collected.freed_size, shutil.disk_usage(small_disk).free) > 2_000_000
    with Run(path) as run:
        run.save(100, state_of(100, SIZE))
    assert sound_steps(path, SIZE) == [saved[-1], 100]


def test_a_tagged_step_can_be_removed_from_a_full_disk(small_disk):
    save_steps(small_disk / "store", [1, 2, 3])
    for step in (1, 2):
        Store(small_disk / "store").tag(step, "good")
    fill(small_disk)
    Store(small_disk / "store").rm(1, 2)
    assert sound_steps(small_disk / "store") == [3]


def test_a_full_remote_is_reported_and_keeps_its_steps(small_disk, tmp_path):
    save_steps(tmp_path / "store", [1, 2])
    store = Store(tmp_path / "store")
    store.push(small_disk / "remote", 1)
    fill(small_disk)
    with pytest.raises(CasckptError, match="No space left"):
        store.push(small_disk / "remote")
    assert assert_collects_debris(small_disk / "remote") == [1]


def test_a_mount_without_locks_links_or_folder_renames(tmp_path, monkeypatch):
    """A stand-in for Google Drive and gcsfuse: the calls that they lack fail as they do there."""

    def unsupported(*args, **options):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def not_for_folders(real):
        def call(first, *args, **options):
            return (unsupported if stat.S_ISDIR(os.stat(first).st_mode) else real)(first, *args, **options)

        return call

    for module, name in ((fcntl, "flock"), (fcntl, "lockf"), (os, "link"), (os, "symlink")):
        monkeypatch.setattr(module, name, unsupported)
    for name in ("rename", "replace", "fsync"):
        monkeypatch.setattr(os, name, not_for_folders(getattr(os, name)))
    (tmp_path / "notes.txt").write_text("kept")
    with Run(tmp_path / "store", keep=Keep(last=2), remotes=[tmp_path / "remote"]) as run:
        for step in range(1, 5):
            run.save(step, state_of(step), files={"notes.txt": tmp_path / "notes.txt"})
            run.wait()
        run.restore_files(tmp_path / "out")
    assert (tmp_path / "out/notes.txt").read_text() == "kept"
    for store in ("store", "remote"):
        assert assert_collects_debris(tmp_path / store) == [3, 4]
