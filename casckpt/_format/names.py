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

_WRITER = rf"[0-9a-f]{{{WRITER_SIZE}}}"
OBJECT_ID = rf"{_WRITER}\.[0-9]{{1,9}}"
COUNT = r"(0|[1-9][0-9]{0,18})"
_RUN = r"((?:[a-z0-9_-]|=[0-9a-f]{2})+)"
_FORMAT = re.compile(rf"format/casckpt-{COUNT}")
_PACK = re.compile(rf"packs/[0-9a-f]/({OBJECT_ID})-{COUNT}-{COUNT}\.bin")
_STEP = re.compile(
    rf"steps/{_RUN}/[0-9]+/{COUNT}-{COUNT}-([0-9a-f]{{12}})-(w|[rp][0-9a-f]{{8}})-(?:0|[0-9a-f]{{8}})"
    rf"-({OBJECT_ID})-{COUNT}-{COUNT}\.bin"
)
_HEADER = re.compile(rf"steps/{_RUN}/header")
_NOTICE = re.compile(rf"steps/{_RUN}/(from|to)/{_RUN}/({_WRITER})")
_LEASE = re.compile(rf"writers/({_WRITER})-([0-9a-f]{{12}})-([1-9][0-9]{{0,8}})")
_HEARTBEAT = re.compile(rf"writers/({_WRITER})-beat-{COUNT}")
_WATCH = re.compile(rf"writers/watch-{_WRITER}")
_SUMMARY = re.compile(rf"summary/{_WRITER}\.bin")
_TEMPORARY = re.compile(rf"(?:packs|steps)/.*[/-]({_WRITER})\.[0-9]+(?:-[0-9]+-[0-9]+\.bin|\.tag|\.log)\.tmp")


def short_hash(value: object, length: int = 8) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:length]


def format_version(name: str) -> int:
    match = _FORMAT.fullmatch(name)
    return int(match[1]) if match else 0


def clean_run_name(run: object) -> str:
    if not isinstance(run, str) or not run.strip():
        raise UsageError(f"a run's name must be some text, not {run!r}")
    clean = unicodedata.normalize("NFC", run.strip())
    if len(clean.encode(errors="surrogatepass")) > MAX_RUN_NAME_BYTES:
        raise UsageError(f"a run's name may have {MAX_RUN_NAME_BYTES} bytes at most; shorten {clean[:100]!r}")
    return clean


def run_prefix(run: str) -> str:
    return f"steps/{_escaped_run(run)}/"


def step_folder(run: str, sequence: int) -> str:
    return f"{run_prefix(run)}{sequence // 1000}/"


def _escaped_run(run: str) -> str:
    """Capitals are escaped too, as some file systems ignore case."""
    return re.sub(rb"[^a-z0-9_-]", lambda match: b"=%02x" % match[0][0], run.encode(errors="surrogatepass")).decode()


def _unescaped_run(text: str) -> str | None:
    raw = re.sub(rb"=(..)", lambda match: bytes.fromhex(match[1].decode()), text.encode())
    try:
        return raw.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return None


def header_name(run: str) -> str:
    return run_prefix(run) + "header"


def run_of_header(name: str) -> str | None:
    match = _HEADER.fullmatch(name)
    return _unescaped_run(match[1]) if match else None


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
    """Starts with the time, so that ids sort by age and a lease needs no content."""
    return f"{int(now * 1000):011x}{secrets.randbits(36):09x}"


def time_of(writer: str) -> float:
    return int(writer[:11], 16) / 1000


def writer_of(object_id: str) -> str:
    return object_id.partition(".")[0]


def writer_of_temporary(name: str) -> str | None:
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else None


class PackName(NamedTuple):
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
        # Without this field, an older release that is already running would not see the manifest, and free its packs.
        tags = _MARKS_BESIDE if has_marks else _NO_MARKS
        parts = (self.sequence, self.step, self.author, self.variant, tags, self.id, self.record_size, self.size)
        return self._replace(path=f"{step_folder(self.run, self.sequence)}{'-'.join(map(str, parts))}.bin")

    @classmethod
    def parse(cls, path: str) -> "ManifestName | None":
        match = _STEP.fullmatch(path)
        if not match or (run := _unescaped_run(match[1])) is None:
            return None
        sequence, step, record_size, size = map(int, match.group(2, 3, 7, 8))
        return cls(run, sequence, step, match[4], match[5], match[6], record_size, size, path)

    @property
    def partial(self) -> bool:
        return self.variant[0] == "p"

    @property
    def marks_digest(self) -> str | None:
        """A hash of the tag marks in its record, where formats 1 and 2 kept them. None if the record has none."""
        fields = self.path.rsplit("-", 4)
        return fields[1] if self.path and fields[1] not in (_NO_MARKS, _MARKS_BESIDE) else None

    def is_twin_of(self, other: "ManifestName") -> bool:
        """Whether both are the same variant of one checkpoint, and so name the same chunks."""
        return self[:5] == other[:5]


class RenameNotice(NamedTuple):
    """Says that `run` was renamed "to" the `other` name, or that its steps are still arriving "from" there."""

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
        notice = cls(_unescaped_run(match[1]) or "", match[2], _unescaped_run(match[3]) or "", match[4])
        return notice if notice.path == path else None


class LeaseName(NamedTuple):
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
    writer: str
    time: int

    @property
    def path(self) -> str:
        return f"writers/{self.writer}-beat-{self.time}"

    @classmethod
    def parse(cls, path: str) -> "HeartbeatName | None":
        match = _HEARTBEAT.fullmatch(path)
        return cls(match[1], int(match[2])) if match else None
