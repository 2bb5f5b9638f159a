"""URLs that fsspec serves, on its file system in memory and on drivers with known faults."""

import errno
import sys
import threading
import traceback
from types import SimpleNamespace

import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from casckpt._backends.urls import open_backend
from casckpt._base.errors import TransientError, UsageError
from casckpt._run.fetching import StepFetcher
from tests.helpers.runs import files_in, flat, heard, resumed, save_steps, state_at, steps_in
from tests.helpers.stores import names_in

fsspec = pytest.importorskip("fsspec")
LocalFileSystem, MemoryFileSystem = map(fsspec.get_filesystem_class, ("local", "memory"))

pytestmark = pytest.mark.usefixtures("without_syncing")
PACK = "packs/a/one.bin"


@pytest.fixture
def url_for(tmp_path, monkeypatch):
    """Registers a driver under the scheme `lab`."""

    def register(driver):
        strip = staticmethod(lambda path: "/" + path.removeprefix("lab://").strip("/"))
        own = {"protocol": "lab", "_strip_protocol": strip, "store": {}, "pseudo_dirs": [""]}
        registry = sys.modules["fsspec.registry"]._registry
        monkeypatch.setitem(registry, "lab", type(driver.__name__, (driver,), own))
        return f"lab://{tmp_path}/remote"

    return register


@pytest.mark.parametrize("driver", [MemoryFileSystem, LocalFileSystem])
def test_a_run_rotates_there_and_resumes_on_an_empty_disk(driver, url_for, tmp_path):
    url = url_for(driver)
    with heard() as warnings:
        save_steps(tmp_path / "a", [1, 2, 3], keep=Keep(last=2), remotes=[url])
        Store(tmp_path / "a").tag(2, "paper")
        assert resumed(tmp_path / "b", "paper", remotes=[url]) == 2
    assert (steps_in(url), Store(url).verify().damaged, warnings()) == ([2, 3], (), "")
    Store(url).rm(2, 3)
    assert not [name for name in names_in(url) if name.startswith(("packs/", "writers/", "doomed/"))]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [(" Memory://a b//é/ ", "memory://a b/é"), ("local:///tmp//x/", "local:///tmp/x"), ("ftp://me@h:21/a@b", None)],
)
def test_urls_as_typed(typed, clean):
    assert open_backend(typed).url == (clean or typed)


@pytest.mark.parametrize(
    ("url", "missing", "line"),
    [
        ("az://container/p", "adlfs", "adlfs"),
        ("abfss://container@account.dfs.core.windows.net/p", "adlfs", "adlfs"),
        ("sftp://me@host/p", "sshfs", "sshfs"),
        ("oss://bucket/p", "ossfs", "ossfs"),
        ("az://container/p", "fsspec", "fsspec adlfs"),
    ],
)
def test_a_missing_driver_gives_the_line_that_installs_it(url, missing, line, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(UsageError, match=f"pip install {line}$"):
        Remote(url)


@pytest.mark.parametrize("url", ["zip://a/b", "tar://a/b", "simplecache://a/b"])
def test_a_driver_that_could_leave_half_a_file_is_refused(url):
    with pytest.raises(UsageError, match="neither renames files nor"):
        Remote(url)


class LaggingListings(MemoryFileSystem):
    def find(self, path):
        return vars(self).setdefault("listings", {}).setdefault(path, super().find(path))


class IgnoredRanges(MemoryFileSystem):
    def cat_file(self, path, start=None, end=None):
        return super().cat_file(path)


class ShortReads(MemoryFileSystem):
    def cat_file(self, path, start=None, end=None):
        return super().cat_file(path, start, end)[:-1]


class NoDeletes(MemoryFileSystem):
    def rm_file(self, path):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        (LaggingListings, "do not show a new file"),
        (IgnoredRanges, "wrong bytes"),
        (NoDeletes, "cannot write or delete"),
    ],
)
def test_a_file_system_that_cannot_keep_the_promises_is_refused_at_the_start(driver, reason, url_for, tmp_path):
    with pytest.raises(UsageError, match=reason):
        Run(tmp_path / "local", remotes=[url_for(driver)])


@pytest.mark.parametrize(
    "change",
    [
        lambda url, local: Store(url).gc(Keep(last=1)),
        lambda url, local: Store(url).rm(1),
        lambda url, local: Store(url).save(__file__, 3),
        lambda url, local: Store(local).push(url),
    ],
    ids=["gc", "rm", "save", "push"],
)
def test_no_command_changes_a_store_whose_listings_lag(change, url_for, tmp_path):
    class Lagging(LocalFileSystem):
        def ls(self, path, **options):
            return [entry for entry in super().ls(path, **options) if entry["name"] in at_first]

    save_steps(tmp_path / "local", [1, 2], remotes=[tmp_path / "remote"])
    at_first = {str(path) for path in tmp_path.rglob("*")}
    save_steps(tmp_path / "local", [3])
    before = files_in(tmp_path / "remote")
    with pytest.raises(UsageError, match="do not show a new file"):
        change(url_for(Lagging), tmp_path / "local")
    assert files_in(tmp_path / "remote") == before


def test_a_place_too_full_for_the_probe_can_be_emptied(url_for, tmp_path):
    class Full(LocalFileSystem):
        def size(self, path):
            raise OSError(errno.ENOSPC, "No space left on device")

    save_steps(tmp_path / "remote", [1])
    backend = open_backend(url_for(Full))
    backend.delete(backend.list("steps/"))
    assert backend.list("steps/") == []


def test_an_outage_fails_no_resume_that_has_its_bytes(url_for, tmp_path, monkeypatch, clock):
    class Failing(LocalFileSystem):
        def invalidate_cache(self, path=None):  # Every request begins with this.
            if is_down:
                raise ConnectionResetError("gone")

    def fetch_and_go_down(*arguments, pull=StepFetcher._pull):
        is_down.append(True)
        pull(*arguments)

    is_down, state = [], state_at(0)
    (tmp_path / "notes.txt").write_text("what the state does not need")
    with Run(tmp_path / "remote") as run:
        run.save(1, state_at(1), files={"notes.txt": tmp_path / "notes.txt"})
    monkeypatch.setattr(StepFetcher, "_pull", fetch_and_go_down)
    with heard() as warnings, Run(tmp_path / "local", remotes=[url_for(Failing)]) as run:
        assert (run.resume(state), flat(state)) == (1, flat(state_at(1)))
        assert "restored straight from the remote" in warnings()
        is_down.clear()
        run.save(2, state_at(2))
    assert resumed(tmp_path / "local") == resumed(tmp_path / "remote") == 2


@pytest.mark.parametrize("driver", [IgnoredRanges, ShortReads])
@pytest.mark.parametrize(("offset", "size"), [(2, 5), (2, None), (5, 100)])
def test_a_read_of_the_wrong_length_is_caught(driver, offset, size, url_for):
    backend = open_backend(url_for(driver))
    backend._put(PACK, [b"0123456789"])  # Past the probe, which would refuse it.
    with pytest.raises(TransientError, match="bytes for a range of"):
        backend.get(PACK, offset, size)


def test_a_write_that_silently_falls_short_leaves_no_object(url_for):
    class Forgetful(LocalFileSystem):
        def size(self, path):
            with open(path, "r+b") as file:
                return file.truncate(3 if PACK in path else 10)

    backend = open_backend(url_for(Forgetful))
    backend.create()
    with pytest.raises(TransientError, match="took 3 bytes of 10"):
        backend.put(PACK, [b"0123456789"])
    assert PACK not in backend.list("packs/")


def test_a_folder_that_cannot_be_listed_is_not_an_empty_one(url_for, tmp_path):
    class Forbidden(LocalFileSystem):
        def ls(self, path, **options):
            if path.endswith("steps/main"):
                raise PermissionError("no entry")
            return super().ls(path, **options)

    save_steps(tmp_path / "remote", [1])
    with heard(), pytest.raises(CasckptError, match="no entry"):
        resumed(tmp_path / "local", remotes=[url_for(Forbidden)])


def test_a_silent_driver_is_given_up_and_the_next_request_gets_a_new_connection(url_for, clock):
    class Hanging(MemoryFileSystem):
        def find(self, path):
            connections.append(self)
            while len(connections) == 1 and not given_up.wait(0.01):
                clock.advance(10)
            return super().find(path)

    connections, given_up = [], threading.Event()
    backend = open_backend(url_for(Hanging))
    with pytest.raises(TransientError, match="timed out"):
        backend.list("steps/")
    given_up.set()
    assert clock.elapsed >= 60
    assert backend.list("steps/") == backend.list("steps/") == []
    assert connections[0] is not connections[1] is connections[2]


def test_an_ssh_driver_is_told_to_check_the_hosts_key_even_where_none_is_known(tmp_path, monkeypatch):
    class SSHFileSystem(LocalFileSystem):
        __module__ = "sshfs.spec"

        def __init__(self, known_hosts=None, **settings):
            if known_hosts is not None:  # As in sshfs, None means that any host will do.
                raise OSError("Host key is not trusted for host lab")
            super().__init__()

    monkeypatch.setitem(sys.modules, "sshfs", SimpleNamespace(SSHFileSystem=SSHFileSystem))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"could be any machine.*ssh-keygen -F"):
        Run(tmp_path / "local", remotes=["sftp://me@lab/ckpt"])


def test_a_signed_address_in_a_drivers_error_reaches_no_traceback(url_for):
    address = "https://lab.invalid/c/p?sv=2024&sig=hush&sp=rw"

    class Unanswered(MemoryFileSystem):
        def find(self, path):
            raise OSError(f"Connection timeout to host {address}")

    with pytest.raises(TransientError, match="Connection timeout") as caught:
        open_backend(url_for(Unanswered)).list("steps/")
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_steps_behind_a_link_keep_their_packs(url_for, tmp_path):
    class AsOverSftp(LocalFileSystem):
        def ls(self, path, **options):
            return [entry | {"type": "link"} if entry["islink"] else entry for entry in super().ls(path, **options)]

    save_steps(tmp_path / "remote", [1])
    (tmp_path / "remote/steps/main").rename(tmp_path / "moved")
    (tmp_path / "remote/steps/main").symlink_to(tmp_path / "moved")
    with pytest.raises(CasckptError, match="steps/main is a link"):
        Store(url := url_for(AsOverSftp)).gc()
    assert flat(Store(url).load(run="main")) == flat(state_at(1))
