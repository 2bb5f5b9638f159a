"""What the Hub stand-in stores."""

import hashlib
import secrets
from dataclasses import dataclass, field

from tests.servers.xet import XetFolders


@dataclass(frozen=True)
class Lfs:
    oid: str
    size: int


@dataclass
class Commit:
    title: str
    message: str
    tree: dict  # From a path to its bytes, or to an `Lfs` pointer.
    parent: "Commit | None" = field(repr=False)
    id: str = field(default_factory=lambda: secrets.token_hex(20))

    def history(self):
        commit = self
        while commit:
            yield commit
            commit = commit.parent


class Repo:
    def __init__(self, private, scratch):
        self.private = private
        self.branches = {"main": Commit("initial commit", "", {".gitattributes": b"*.bin filter=lfs\n"}, None)}
        self.tags = {}
        self.commit_times = []
        self.lfs = {}  # From an oid to its bytes, committed or not. Only a purge takes any out.
        self.lfs_names = {}
        self.xet = XetFolders(scratch)

    @property
    def files(self):
        return self.branches["main"].tree

    @property
    def commits(self):
        return len(self.commit_times)

    @property
    def billed_bytes(self):
        return sum(map(len, self.lfs.values()))

    def find(self, revision):
        refs = {**self.tags, **self.branches}
        by_id = (commit for head in refs.values() for commit in head.history() if commit.id == revision)
        return refs.get(revision) or next(by_id, None)

    def absorb_uploads(self):
        for _, sha256, content in self.xet.arrivals():
            if sha256 == hashlib.sha256(content).hexdigest():
                self.lfs[sha256] = content


class Bucket:
    commits = 0

    def __init__(self, private, scratch):
        self.private = private
        self.files = {}
        self.uploads = {"0" * 64: b""}
        self.xet = XetFolders(scratch)

    @property
    def billed_bytes(self):
        return sum(map(len, self.files.values()))

    def absorb_uploads(self):
        self.uploads.update((xet_hash, content) for xet_hash, _, content in self.xet.arrivals())
