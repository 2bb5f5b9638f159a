"""The names of stored objects. They say enough that most work needs only a listing."""

import hashlib
import re
import secrets
import unicodedata
from typing import NamedTuple

from casckpt._base.errors import UsageError

FORMAT_VERSION = 3
FORMAT_NAME = f"format/casckpt-{FORMAT_VERSION}"
MAX_RUN_NAME_BYTES = 80
WRITER_SIZE = 20
_NO_MARKS, _MARKS_BESIDE = "0", "00000000"

# Patterns for the fields of a name. docs/contributing/format.md lists the names.
WRITER = rf"[0-9a-f]{{{WRITER_SIZE}}}"
OBJECT_ID = rf"{WRITER}\.[0-9]{{1,9}}"
COUNT = r"(0|[1-9][0-9]{0,18})"
RUN = r"((?:[a-z0-9_-]|=[0-9a-f]{2})+)"
CHECKPOINT = rf"steps/{RUN}/[0-9]+/{COUNT}-{COUNT}-([0-9a-f]{{12}})"
"""The start of the name of a manifest, tag mark or score. Its groups are the run, sequence, step and author."""

_FORMAT = re.compile(rf"format/casckpt-{COUNT}")
_PACK = re.compile(rf"packs/[0-9a-f]/({OBJECT_ID})-{COUNT}-{COUNT}\.bin")
_MANIFEST = re.compile(rf"{CHECKPOINT}-(w|[rp][0-9a-f]{{8}})-(?:0|[0-9a-f]{{8}})-({OBJECT_ID})-{COUNT}-{COUNT}\.bin")
_HEADER = re.compile(rf"steps/{RUN}/header")
_NOTICE = re.compile(rf"steps/{RUN}/(from|to)/{RUN}/({WRITER})")
_LEASE = re.compile(rf"writers/({WRITER})-([0-9a-f]{{12}})-([1-9][0-9]{{0,8}})")
_HEARTBEAT = re.compile(rf"writers/({WRITER})-beat-{COUNT}")
_WATCH = re.compile(rf"writers/watch-{WRITER}")
_SUMMARY = re.compile(rf"summary/{WRITER}\.bin")
_TEMPORARY = re.compile(rf"(?:packs|steps)/.*[/-]({WRITER})\.[0-9]+(?:-[0-9]+-[0-9]+\.bin|\.tag|\.log)\.tmp")


def short_hash(value: object, length: int = 8) -> str:
    """Returns so many hex digits of a hash of the value, the same in every process."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:length]


def format_version(name: str) -> int:
    """Returns the version that a format marker names, or 0 for any other object."""
    match = _FORMAT.fullmatch(name)
    return int(match[1]) if match else 0


def clean_run_name(run: object) -> str:
    """Returns a run's name as it is stored, or raises if the user's text is none."""
    if not isinstance(run, str) or not run.strip():
        raise UsageError(f"a run's name must be some text, not {run!r}")
    clean = unicodedata.normalize("NFC", run.strip())
    if len(clean.encode(errors="surrogatepass")) > MAX_RUN_NAME_BYTES:
        raise UsageError(f"a run's name may have {MAX_RUN_NAME_BYTES} bytes at most; shorten {clean[:100]!r}")
    return clean


def run_prefix(run: str) -> str:
    return f"steps/{_escaped_run(run)}/"


def step_folder(run: str, sequence: int) -> str:
    """Returns the folder of a checkpoint's manifests and side objects. Each holds a thousand saves."""
    return f"{run_prefix(run)}{sequence // 1000}/"


def _escaped_run(run: str) -> str:
    """Writes a run's name in characters that every store takes. Capitals are escaped too, as some ignore case."""
    return re.sub(rb"[^a-z0-9_-]", lambda match: b"=%02x" % match[0][0], run.encode(errors="surrogatepass")).decode()


def unescaped_run(text: str) -> str | None:
    """Returns the run's name that `RUN` matched, or None if it is no text."""
    raw = re.sub(rb"=(..)", lambda match: bytes.fromhex(match[1].decode()), text.encode())
    try:
        return raw.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return None


def header_name(run: str) -> str:
    """Returns the name of the empty object which says that the run has had steps."""
    return run_prefix(run) + "header"


def run_of_header(name: str) -> str | None:
    match = _HEADER.fullmatch(name)
    return unescaped_run(match[1]) if match else None


def summary_name(object_id: str) -> str:
    return f"summary/{object_id}.bin"


def is_summary(name: str) -> bool:
    return _SUMMARY.fullmatch(name) is not None


def watch_name(writer: str) -> str:
    return f"writers/watch-{writer}"


def is_watch(name: str) -> bool:
    return _WATCH.fullmatch(name) is not None


def is_sign_of(writer: str, name: str) -> bool:
    """Whether the object is that writer's lease, or one of its heartbeats."""
    return name.startswith(f"writers/{writer}-")


def new_writer_id(now: float) -> str:
    """Returns a new id. It starts with the time, so that ids sort by age and a lease needs no content."""
    return f"{int(now * 1000):011x}{secrets.randbits(36):09x}"


def time_of(writer: str) -> float:
    """Returns the Unix time at which that id was made."""
    return int(writer[:11], 16) / 1000


def writer_of(object_id: str) -> str:
    return object_id.partition(".")[0]


def writer_of_temporary(name: str) -> str | None:
    """Returns the writer of a put that has not finished, or None for any other object."""
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else None


class PackName(NamedTuple):
    """The name of a pack, which tells its size and where its index starts."""

    id: str
    index_offset: int
    size: int
    path: str

    @classmethod
    def make(cls, pack_id: str, index_offset: int, size: int) -> "PackName":
        # Sixteen folders keep a Hub repo under its limit of files in one.
        writer, _, serial = pack_id.partition(".")
        folder = (int(writer[-1], 16) + int(serial) // 256) % 16
        return cls(pack_id, index_offset, size, f"packs/{folder:x}/{pack_id}-{index_offset}-{size}.bin")

    @classmethod
    def parse(cls, path: str) -> "PackName | None":
        match = _PACK.fullmatch(path)
        return cls(match[1], int(match[2]), int(match[3]), path) if match else None


class ManifestName(NamedTuple):
    """The name of a manifest, which tells the checkpoint that it belongs to and the sizes of its parts."""

    run: str
    sequence: int
    step: int
    author: str
    variant: str
    """`w` for the checkpoint as saved; `r` (rounded) or `p` (partial) and a hash for a reduced copy."""
    id: str
    record_size: int
    size: int
    path: str = ""

    def with_path(self, *, has_marks: bool = False) -> "ManifestName":
        """Returns it with its `path` set. Pass `has_marks` if it is put with a tag mark, or again for one."""
        # An older release that is still running needs this field: without it, it would not see the manifest and free
        # its packs. It takes `_MARKS_BESIDE` for tags that it cannot read, and keeps the step.
        tags = _MARKS_BESIDE if has_marks else _NO_MARKS
        parts = (self.sequence, self.step, self.author, self.variant, tags, self.id, self.record_size, self.size)
        return self._replace(path=f"{step_folder(self.run, self.sequence)}{'-'.join(map(str, parts))}.bin")

    @classmethod
    def parse(cls, path: str) -> "ManifestName | None":
        match = _MANIFEST.fullmatch(path)
        if not match or (run := unescaped_run(match[1])) is None:
            return None
        sequence, step, record_size, size = map(int, match.group(2, 3, 7, 8))
        return cls(run, sequence, step, match[4], match[5], match[6], record_size, size, path)

    @property
    def partial(self) -> bool:
        return self.variant[0] == "p"

    @property
    def marks_digest(self) -> str | None:
        """The hash of the tag marks in its record, where formats 1 and 2 kept them. None if the record has none."""
        field = self.path.rsplit("-", 4)[1] if self.path else _NO_MARKS
        return None if field in (_NO_MARKS, _MARKS_BESIDE) else field

    def is_twin_of(self, other: "ManifestName") -> bool:
        """Whether both are the same variant of one checkpoint, and so name the same chunks."""
        return self[:5] == other[:5]


class RenameNotice(NamedTuple):
    """The name of a notice that `run` was renamed "to" `other`, or that its steps are still arriving "from" there."""

    run: str
    direction: str
    other: str
    id: str

    @property
    def path(self) -> str:
        return f"{run_prefix(self.run)}{self.direction}/{_escaped_run(self.other)}/{self.id}"

    @classmethod
    def parse(cls, path: str) -> "RenameNotice | None":
        if not (match := _NOTICE.fullmatch(path)):
            return None
        notice = cls(unescaped_run(match[1]) or "", match[2], unescaped_run(match[3]) or "", match[4])
        return notice if notice.path == path else None


class LeaseName(NamedTuple):
    """The name of a lease: the empty object which says that a writer is at work, and in which process."""

    writer: str
    host: str
    pid: int

    @property
    def path(self) -> str:
        return f"writers/{self.writer}-{self.host}-{self.pid}"

    @property
    def time(self) -> float:
        return time_of(self.writer)

    @classmethod
    def parse(cls, path: str) -> "LeaseName | None":
        match = _LEASE.fullmatch(path)
        return cls(match[1], match[2], int(match[3])) if match else None


class HeartbeatName(NamedTuple):
    """The name of the empty object which says that a writer was still at work at that Unix time."""

    writer: str
    time: int

    @property
    def path(self) -> str:
        return f"writers/{self.writer}-beat-{self.time}"

    @classmethod
    def parse(cls, path: str) -> "HeartbeatName | None":
        match = _HEARTBEAT.fullmatch(path)
        return cls(match[1], int(match[2])) if match else None
