"""Modes of saved files, and images of folders, which also have mtimes and links."""

import dataclasses
import os
import stat

import pytest

import casckpt
from casckpt import _files
from casckpt._files.images import ImageScan
from casckpt._files.links import vouch_for_links
from casckpt._files.walk import Walk
from casckpt._format.contents import File

pytestmark = pytest.mark.usefixtures("without_syncing")

LONG_AGO = 1_000_000_000_123_456_789


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "trainer"
    for name in ("checkpoint-1", "checkpoint-2/empty", "private"):
        (folder / name).mkdir(parents=True)
    modes = {"checkpoint-1/a": 0o444, "checkpoint-2/a": 0o640, "private/a": 0o644, "run.sh": 0o6755, "key": 0o600}
    for name, mode in modes.items():
        (folder / name).write_text(name * 20)
        (folder / name).chmod(mode)
    (folder / "private").chmod(0o700)
    (folder / "last").symlink_to("checkpoint-2")
    for number, path in enumerate(sorted(folder.rglob("*"))):
        os.utime(path, ns=(0, LONG_AGO - number), follow_symlinks=False)
    return folder


@pytest.fixture
def store(tmp_path):
    with casckpt.Store(tmp_path / "store") as store:
        yield store


@pytest.fixture
def outside(tmp_path):
    """A folder that has to stay as it is."""
    (outside := tmp_path / "outside").mkdir()
    (outside / "a").write_text("mine")
    before = image_of(outside), outside.stat()
    yield outside
    after = outside.stat()
    assert (image_of(outside), after.st_mode, after.st_mtime_ns) == (
        before[0],
        before[1].st_mode,
        before[1].st_mtime_ns,
    )


@pytest.fixture
def save_image(store, monkeypatch, tmp_path):
    """Saves a folder's image, with any further entries. Its links count as this user's, unless it `is_foreign`."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))

    def save(folder, step, *more, is_foreign=False):
        def with_more(*args, **options):
            scanned = image_scan(folder)
            scanned.files += more
            vouch_for_links([] if is_foreign else scanned.files, folder, None)
            return scanned

        monkeypatch.setattr(_files, "scan", with_more)
        return store.save(folder, step)

    return save


def image_scan(folder):
    return ImageScan(folder, Walk((), ()).image(str(folder)))


def image_of(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (folder / parent / name for name in folders + files):
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path.relative_to(folder))] = status.st_mode, status.st_mtime_ns, content
    return found


def without_setuid(image):
    return {name: (mode & ~0o7000, *rest) for name, (mode, *rest) in image.items()}


def test_a_save_follows_links_and_keeps_modes_but_no_times(folder, store, tmp_path):
    store.save(folder, 1)
    store.restore(1, out := tmp_path / "out")
    restored = image_of(out)
    modes = {name: stat.S_IMODE(mode) for name, (mode, _, content) in restored.items() if content}
    plain = {"checkpoint-1/a": 0o644, "checkpoint-2/a": 0o640, "last/a": 0o640, "private/a": 0o644}
    assert modes == plain | {"run.sh": 0o755, "key": 0o600}
    assert not (out / "last").is_symlink() and min(mtime for _, mtime, _ in restored.values()) > LONG_AGO


@pytest.mark.parametrize("exists", [False, True], ids=["new", "existing"])
def test_an_image_comes_back_with_links_modes_and_mtimes(folder, store, save_image, outside, tmp_path, exists):
    for name, target in {"data": outside, "dangling": "nowhere", "loop": ".", "odd": os.fsdecode(b"\xff")}.items():
        (folder / name).symlink_to(target)
    save_image(folder, 1)
    if exists:
        (tmp_path / "out" / "private").mkdir(parents=True)
    store.restore(1, tmp_path / "out")
    assert image_of(tmp_path / "out") == without_setuid(image_of(folder))


def test_new_mtimes_cost_no_chunk(folder, store, save_image):
    save_image(folder, 1)
    packs = sorted(folder.parent.glob("store/packs/*/*"))
    os.utime(folder / "key")
    save_image(folder, 2)
    assert packs and sorted(folder.parent.glob("store/packs/*/*")) == packs


def test_a_link_replaces_a_link_and_is_not_followed(folder, store, save_image, outside, tmp_path):
    save_image(folder, 1)
    (out := tmp_path / "out").mkdir()
    (out / "last").symlink_to(outside)
    with pytest.raises(casckpt.CasckptError, match="overwrite"):
        store.restore(1, out)
    store.restore(1, out, overwrite=True)
    assert image_of(out) == without_setuid(image_of(folder))


@pytest.mark.parametrize("inner", ["way/new", "way/a", "way"])
@pytest.mark.parametrize("kind", ["file", "folder", "link"])
def test_nothing_is_written_through_a_link_of_the_same_step(folder, store, save_image, outside, tmp_path, kind, inner):
    file = _files.scan(folder / "key").files[0]
    entry = {"file": file, "folder": File("", mode=0o700, mtime=0), "link": File("", link="x", mtime=0)}[kind]
    save_image(folder, 1, File("way", link=str(outside)), dataclasses.replace(entry, path=inner))
    with pytest.raises(casckpt.DamagedError, match="twice, or puts it inside"):
        store.restore(1, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_nothing_is_written_through_a_link_of_an_earlier_step(folder, store, save_image, outside, tmp_path):
    save_image(folder, 1, File("way", link=str(outside)))
    save_image(folder, 2, File("way/new", mtime=0))
    store.restore(1, tmp_path / "out")
    with pytest.raises(casckpt.CasckptError, match="leads out"):
        store.restore(2, tmp_path / "out", overwrite=True)


def test_a_new_link_cannot_turn_an_old_one_outwards(folder, store, save_image, outside, tmp_path):
    save_image(folder, 1, File("first", link="second"), File("second", link="checkpoint-1"))
    save_image(folder, 2, File("second", link=str(outside)), File("first/new", link="x"))
    store.restore(1, tmp_path / "out")
    with pytest.raises(casckpt.CasckptError, match="where a folder has to go"):
        store.restore(2, tmp_path / "out", overwrite=True)


@pytest.mark.parametrize("target", ["/", "../..", "../../trainer", "../last/../..", "empty/../a", "../here/mine/a"])
def test_a_strangers_link_that_leads_out_is_left_out(folder, store, save_image, outside, tmp_path, target):
    (out := tmp_path / "out").mkdir()
    (out / "mine").symlink_to(outside)
    links = {"here": ".", "checkpoint-2/inward": "./../last/a", "absolute": str(out / "key"), "loop": "loop"}
    more = [File(path, link=to) for path, to in (links | {"checkpoint-2/outward": target}).items()]
    save_image(folder, 1, *more, is_foreign=True)
    with pytest.warns(casckpt.CasckptWarning, match="outward' is left out"):
        store.restore(1, out)
    assert {path: os.readlink(out / path) for path in links} == links
    assert not os.path.lexists(out / "checkpoint-2/outward")


@pytest.mark.parametrize("target", ["", "a\0", "\ud800"])
def test_a_link_to_no_path_is_refused(folder, store, save_image, tmp_path, target):
    save_image(folder, 1, File("way", link=target))
    with pytest.raises(casckpt.DamagedError):
        store.restore(1, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_link_that_moves_before_it_is_read_is_noticed(folder):
    listed = Walk((), ()).image(str(folder))
    (folder / "next").symlink_to("checkpoint-1")
    (folder / "next").replace(folder / "last")
    with pytest.raises(casckpt.CasckptError, match="changed while"):
        ImageScan(folder, listed)


def test_the_files_of_a_private_folder_stay_private(folder, store, save_image, tmp_path):
    for name in ("key", "checkpoint-2/a"):
        (folder / name).chmod(0o644)
    save_image(folder, 1)
    assert stat.S_IMODE((tmp_path / "store" / "packs").stat().st_mode) == 0o700
