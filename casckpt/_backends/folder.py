"""A folder as a backend. It needs no locks, hard links or folder renames, so cloud mounts serve too."""

import errno
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from casckpt._backends import base
from casckpt._backends.base import TEMPORARY_SUFFIX, Backend, Buffer, checked_name, is_valid_name
from casckpt._backends.modes import withheld_by, withhold
from casckpt._backends.uncached import write_uncached
from casckpt._base import system
from casckpt._base.errors import AccessError, NoSpaceError, NotFoundError, TransientError, UnreadableError, UsageError

_Write = Callable[[int, Sequence[Buffer]], None]

_CANNOT_RENAME = system.UNSUPPORTED | {errno.EPERM, errno.EXDEV}
# Collection must work on a full disk, where an empty file can still be made but a folder cannot.
_MADE_AHEAD = ("writers", "doomed")
_SMALLEST_UNCACHED = 4 << 20
_ONLY_FOR_DRIVES = ("/media/", "/run/media/", "/Volumes/", "/content/drive/", "/content/gdrive/")
# Containers often have ordinary folders under /mnt, which will do for a run's own store.
_WHERE_DRIVES_GO = ("/mnt/", *_ONLY_FOR_DRIVES)
_FOLDERS_OF_STEPS = ("packs", "steps")


class NotMountedError(UsageError, AccessError):
    """A new store would land on this machine's disk, where a drive was meant."""


class FolderBackend(Backend):
    """Keeps each object as a file, which is written under a temporary name, synced, and then renamed."""

    cheap_reads = True
    retry_delays = (0.02, 0.1)
    read_threads = None
    put_threads = 2
    most_reads = 16
    read_batch = 2 << 20

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.url = self.folder = os.path.abspath(os.path.expanduser(path))
        self._durable_folders: set[str] = set()
        self._listed: dict[str, dict[str, str]] = {}
        """By folder, the entries that were files when it was last listed, each with its object's name."""
        self._is_mount_point = False

    def create(self, *, own: bool = False) -> None:
        above = os.path.dirname(self.url)
        with self._explained():
            if _lacks_its_drive(self.url, _ONLY_FOR_DRIVES if own else _WHERE_DRIVES_GO):
                raise NotMountedError(
                    f"{self.url} would lie on this machine's own disk, as no drive is mounted there; mount the drive "
                    "first. If that disk is meant, create the folder and put any file in it"
                )
            if own and not os.path.lexists(above):
                FolderBackend(above).create(own=True)
            if not os.path.isdir(above):
                # Making it could put the "remote" on this machine's disk, under an unused mount point.
                raise NotMountedError(
                    f"{self.url}: the folder above it does not exist; mount its drive, or create that folder"
                )
            if not os.path.isdir(self.url):
                with suppress(FileExistsError):
                    os.mkdir(self.url)
            self._require_root()
            self._is_mount_point = os.path.ismount(self.url)
            # Even if it was there: whoever made it may have died before this.
            with suppress(PermissionError):
                system.sync_folder(above)

    def _entries(self, folder: str) -> Sequence[str]:
        with suppress(OSError), os.scandir(os.path.join(self.url, folder)) as entries:
            return [entry.name + ("/" if entry.is_dir() else "") for entry in islice(entries, base.MOST_PEEKED)]
        return []

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        self._put(name, parts, system.write_all)

    def put_uncached(self, name: str, parts: Sequence[Buffer]) -> None:
        if sum(map(len, parts)) < _SMALLEST_UNCACHED:
            self.put(name, parts)
        else:
            self._put(name, parts, write_uncached)

    def _put(self, name: str, parts: Sequence[Buffer], write: _Write) -> None:
        path = self._path(name)
        with self._explained():
            self._refuse_links(name)
            if not self._durable_folders:
                for folder in _MADE_AHEAD:
                    self._make_folder(os.path.join(self.url, folder))
            self._make_folder(os.path.dirname(path))
            if not parts:
                os.close(system.open_for_writing(path))
            else:
                try:
                    _write_file(path + TEMPORARY_SUFFIX, parts, write)
                    self._inherit_restriction(name, path + TEMPORARY_SUFFIX)
                    self._rename(path + TEMPORARY_SUFFIX, path)
                except (OSError, AccessError):
                    with suppress(OSError):
                        system.remove_file(path + TEMPORARY_SUFFIX)
                    raise
            system.sync_folder(os.path.dirname(path))

    def _inherit_restriction(self, name: str, path: str) -> None:
        """Makes a file as private as its top folder, for a copy of the store that keeps only the modes of files."""
        top = name.partition("/")[0]
        if top in _FOLDERS_OF_STEPS and (withheld := withheld_by(os.stat(self._path(top)).st_mode)):
            withhold(path, withheld)

    def _rename(self, source: str, target: str) -> None:
        try:
            system.replace_file(source, target)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            raise AccessError(
                f"{self.url}: this mount cannot rename files ({error.strerror}), which casckpt needs so that no file "
                "is ever seen half written; if it is a bucket, use its s3:// or gs:// URL, or else use another folder"
            ) from error

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        with self._explained():
            try:
                descriptor = system.open_for_reading(self._path(name))
            except FileNotFoundError:
                self._require_root()
                raise NotFoundError(f"{self.url}: {name} does not exist") from None
            try:
                # Offsets and sizes come from stored names and indexes, which may claim anything.
                there = max(0, os.fstat(descriptor).st_size - offset)
                return system.read_at(descriptor, offset, there if size is None else min(size, there))
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                raise UnreadableError(
                    f"{self.url}: {name} cannot be read ({error.strerror}); check the disk"
                ) from error
            finally:
                os.close(descriptor)

    def list(self, prefix: str) -> list[str]:
        names: list[str] = []
        folders = [prefix]
        with self._explained():
            self._refuse_links(prefix)
            while folders:
                folder = folders.pop()
                try:
                    entries = set(os.listdir(os.path.join(self.url, folder)))
                except FileNotFoundError:
                    self._require_root()
                    continue
                # A long history is listed several times a save, so each file is looked at only once.
                files = dict(self._listed.get(folder, ()))
                for entry in files.keys() - entries:
                    del files[entry]
                for entry in filter(is_valid_name, entries - files.keys()):
                    if os.path.isdir(os.path.join(self.url, folder, entry)):
                        self._refuse_links(f"{folder}{entry}/")
                        folders.append(f"{folder}{entry}/")
                    else:
                        files[entry] = folder + entry
                self._listed[folder] = files
                names += files.values()
        return names

    def delete(self, names: Sequence[str]) -> None:
        paths = [self._path(name) for name in names]
        with self._explained():
            for path in paths:
                with suppress(FileNotFoundError):
                    system.remove_file(path)
            # A manifest that came back after a power loss would lack its packs.
            _sync_existing({os.path.dirname(path) for path in paths})

    def flush(self, names: Sequence[str]) -> None:
        folders = {name.rpartition("/")[0] for name in names}
        above = {folder.rsplit("/", up)[0] for folder in folders for up in range(folder.count("/") + 1)}
        with self._explained():
            _sync_existing([self.url, *map(self._path, above)])

    def restrict(self, withheld: int) -> None:
        # Closing the top folders covers the chunks that are there already, and whatever is repacked.
        if not withheld:
            return
        with self._explained():
            for name in _FOLDERS_OF_STEPS:
                self._refuse_links(f"{name}/")
                self._make_folder(folder := self._path(name))
                if os.stat(folder).st_mode & withheld:
                    self._refuse_if_shared()
                    withhold(folder, withheld)

    def _refuse_if_shared(self) -> None:
        """Raises if other users save to this store, since closing its folders would stop their runs."""
        folders = [self._path(name) for name in _FOLDERS_OF_STEPS]
        folders += glob.glob(os.path.join(glob.escape(self._path("steps")), "*"))
        # Some mounts give all files one owner, so only a new file tells who this user is there.
        self.put(probe := base.probe_name(), [])
        owners = set()
        for path in (self._path(probe), *folders):
            with suppress(FileNotFoundError):
                owners.add(os.stat(path).st_uid)
        self.delete([probe])
        if len(owners) > 1:
            raise UsageError(
                f"the step has a file that others may not read, but other users save to {self.url}; "
                "use a store of your own, or let them read the file (chmod go+r)"
            )

    def free_bytes(self) -> int | None:
        return system.free_disk_space(self.url)

    def _path(self, name: str) -> str:
        return os.path.join(self.url, checked_name(name))

    def _refuse_links(self, name: str) -> None:
        """Raises if a folder above `name` is a link, behind which objects would be hidden from a collector."""
        path = self.url
        for folder in name.split("/")[:-1]:
            if os.path.islink(path := os.path.join(path, folder)):
                raise AccessError(f"{path} is a link; put the folder itself there, or link the whole store instead")

    def _require_root(self) -> None:
        if not os.path.isdir(self.url):
            raise AccessError(f"{self.url} is not a folder; check the path, and that its drive is mounted")
        if self._is_mount_point and not os.path.ismount(self.url):
            raise AccessError(f"{self.url} is no longer mounted; mount its drive again")

    def _make_folder(self, folder: str) -> None:
        """Makes a folder inside the store, and those above it, so that they outlast a power loss."""
        if folder == self.url:
            self._require_root()
        elif folder not in self._durable_folders or not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            with suppress(FileExistsError):
                os.mkdir(folder)
            system.sync_folder(os.path.dirname(folder))
            self._durable_folders.add(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns the operating system's errors into casckpt's."""
        try:
            yield
        except OSError as error:
            cause = f"{self.url}: {error.strerror or error}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise NoSpaceError(f"{cause}; free some space, or keep fewer steps") from error
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise AccessError(f"{cause}; use a folder that you may read and write") from error
            raise TransientError(f"{cause}; check the disk or the mount") from error


def _write_file(path: str, parts: Sequence[Buffer], write: _Write) -> None:
    """Makes a file, fills it with `write`, and syncs it."""
    try:
        with open(system.open_for_writing(path), "wb", buffering=0) as file:
            write(file.fileno(), parts)
            system.sync_file(file.fileno())
    except OSError as error:
        # Some file systems grant direct writes and then refuse them, or cannot shorten a file.
        if write is not write_uncached or error.errno not in system.UNSUPPORTED:
            raise
        _write_file(path, parts, system.write_all)


def _lacks_its_drive(path: str, mount_folders: Sequence[str]) -> bool:
    """Returns whether `path` is missing or empty, and under one of `mount_folders` with no mount on the way."""
    path = os.path.realpath(path)
    mount_folder = next((folder for folder in mount_folders if f"{path}/".startswith(folder)), None)
    if not mount_folder or (os.path.isdir(path) and os.listdir(path)):
        return False
    return _device(path) == _device(os.path.dirname(mount_folder.rstrip("/")))


def _device(path: str) -> int:
    """Returns the file system that `path` is on, or would be made on."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.stat(path).st_dev


def _sync_existing(folders: Iterable[str]) -> None:
    for folder in folders:
        with suppress(FileNotFoundError):
            system.sync_folder(folder)
