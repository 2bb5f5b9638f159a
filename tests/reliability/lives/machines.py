"""Folders that behave like users' disks and mounts, and kills that leave them as a real kill would."""

import errno
import os
import shutil
import threading
import time

from casckpt._backends.folder import FolderBackend
from casckpt._store.repo import repo
from tests.helpers.runs import size_of

_SLOW_REQUEST = 0.003
_NOTICED_SILENCE, _LONGEST_SILENCE = 0.5, 30


class Volume:
    """A store's folder, on a drive of its own."""

    def __init__(self, mount_point, lock):
        self.path, self._lock = mount_point / "store", lock
        self._unmounted = mount_point.with_suffix(".unmounted")
        self.path.mkdir(parents=True)
        self.capacity = None
        self.is_read_only = self.is_slow = False
        self.answers = threading.Event()
        """While this is clear, requests hang."""
        self.answers.set()
        self.was_waited_out = False

    def holds(self, path):
        return f"{path}{os.sep}".startswith(f"{self.path}{os.sep}")

    def used(self):
        with self._lock:
            return size_of(self.path)

    def delay(self):
        if self.is_slow:
            time.sleep(_SLOW_REQUEST)
        if not self.answers.wait(_LONGEST_SILENCE):
            # A call is ignoring its deadline. Let it finish, so that the test can say so.
            self.was_waited_out = True
            self.answers.set()

    def empty(self):
        with self._lock:
            for entry in self.path.iterdir():
                shutil.rmtree(entry)

    def unmount(self):
        with self._lock:
            self.path.rename(self._unmounted)

    def recover(self):
        self.is_read_only = self.is_slow = False
        self.answers.set()
        with self._lock:
            if self._unmounted.exists():
                assert not self.path.exists(), "the store was made again on the bare mount point"
                self._unmounted.rename(self.path)

    def copy_to(self, folder):
        with self._lock:
            shutil.rmtree(folder, ignore_errors=True)
            return shutil.copytree(self.path, folder)

    def replace_with(self, folder):
        shutil.rmtree(self.path)
        shutil.copytree(folder, self.path)

    def rot(self, draw):
        with self._lock:
            pack = draw.choice(sorted(self.path.glob("packs/*/*.bin")))
            with open(pack, "r+b") as file:
                at = draw.randrange(pack.stat().st_size)
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 0xFF]), at)

    def make_leases_foreign(self, draw):
        """To a new container or host, the dead process's leases carry another machine's hash."""
        host = f"{draw.getrandbits(48):012x}"
        for lease in self.path.glob("writers/" + "?" * 20 + "-" + "?" * 12 + "-*"):
            writer, _, pid = lease.name.split("-")
            lease.rename(lease.with_name(f"{writer}-{host}-{pid}"))


class Machines:
    """The local disk and two remotes. Their troubles come from the `os` calls, so casckpt meets real error codes.

    A kill is a copy of the volumes, taken between two changes. The run then ends as usual, and the copy replaces
    whatever it has done since.
    """

    def __init__(self, folder, monkeypatch):
        self._lock = threading.RLock()
        self._volumes = [Volume(folder / name, self._lock) for name in ("local", "remote", "spare")]
        self.local, self.remote, self.spare = self._volumes
        self._victim, self._changes_left, self._at_death = None, 0, []
        for name in ("open", "mkdir", "replace", "unlink"):
            monkeypatch.setattr(os, name, self._changing(name, getattr(os, name)))
        for name in ("put", "get", "list", "delete"):
            monkeypatch.setattr(FolderBackend, name, self._delayed(getattr(FolderBackend, name)))
        monkeypatch.setattr(repo, "SILENCE", _NOTICED_SILENCE)
        monkeypatch.setattr(os, "statvfs", self._with_capacity(os.statvfs))

    def kill_after(self, changes, volume):
        self._victim, self._changes_left = volume, changes

    def kill(self):
        with self._lock:
            self._at_death = self._at_death or [v.copy_to(v.path.parent.with_suffix(".killed")) for v in self._volumes]

    @property
    def is_killed(self):
        with self._lock:
            return bool(self._at_death)

    def reboot(self):
        """Call it once the run's threads have ended. The next `Run` knows as little as one in a new process."""
        for volume in self._volumes:
            repo._findings.pop(str(volume.path), None)
        images, self._at_death, self._victim = self._at_death, [], None
        for volume, image in zip(self._volumes, images, strict=False):
            volume.replace_with(image)

    def recover(self):
        for volume in self._volumes:
            volume.recover()

    def _volume_of(self, path):
        return next((volume for volume in self._volumes if volume.holds(path)), None)

    def _changing(self, name, call):
        def change(path, *arguments, **options):
            volume = self._volume_of(path)
            if not volume or (name == "open" and not arguments[0] & os.O_CREAT):
                return call(path, *arguments, **options)
            with self._lock:
                if volume.is_read_only and not (name == "mkdir" and os.path.isdir(path)):
                    raise OSError(errno.EROFS, os.strerror(errno.EROFS))
                if name == "replace" and volume.capacity and volume.used() > volume.capacity:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                if volume is self._victim and name != "mkdir":
                    self._changes_left -= 1
                    if self._changes_left < 0:
                        self.kill()
                return call(path, *arguments, **options)

        return change

    def _delayed(self, method):
        def request(backend, *arguments, **options):
            if volume := self._volume_of(backend.url):
                volume.delay()
            return method(backend, *arguments, **options)

        return request

    def _with_capacity(self, statvfs):
        def measure(path):
            volume = self._volume_of(path)
            if not volume or not volume.capacity:
                return statvfs(path)
            free = max(0, volume.capacity - volume.used())
            return os.statvfs_result((1, 1, volume.capacity, free, free, *statvfs(path)[5:]))

        return measure
