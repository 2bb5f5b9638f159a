"""The small first part of a manifest: what listing and rotation need to know about a step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from casckpt._base.errors import DamagedError
from casckpt._format.frame import Frame, list_of, map_of, natural, pack, require, text, typed
from casckpt._format.legacy.tags import marks_in_record
from casckpt._format.names import ManifestName
from casckpt._format.tag import TagMark

RECORD = Frame("record", b"CASCKPTr", 16 << 20)


class Best(NamedTuple):
    """The rule for a run's best step."""

    metric: str
    mode: str
    """Either "min" or "max". Outside a record it is empty while the direction is open."""


class Rules(NamedTuple):
    """The fields of a `Keep`. With none set, they keep everything."""

    last: int | None = None
    best: str | None = None
    best_mode: str | None = None
    top: int = 1
    every: int | None = None
    max_size: int | None = None
    healthy: bool = True


class Parent(NamedTuple):
    """The checkpoint that a save followed from."""

    run: str
    step: int
    sequence: int
    author: str


class Origin(NamedTuple):
    """The step that a run forked from, by the names of that day."""

    run: str
    step: int
    url: str | None
    """Its store, if that was another."""

    def __str__(self) -> str:
        return f"{self.run}:{self.step} in {self.url}" if self.url else f"{self.run}:{self.step}"


@dataclass(frozen=True)
class Record:
    """Describes one save of a step, without its contents."""

    run: str
    step: int
    sequence: int
    """Above that of every save of the run that this one has seen. It orders the saves, whatever their steps."""
    author: str
    """Random for each process that saves, and new after each resume. With `sequence`, it identifies the checkpoint."""
    time: float = 0.0
    parent: Parent | None = None
    seen: dict[str, int] = field(default_factory=dict)
    """For each earlier author, the highest sequence number that this one knew of when it began."""
    seen_floor: int = 0
    """The same for every author that `seen` has no room for."""
    abandoned: dict[str, int] = field(default_factory=dict)
    """For each author that was rewound, the first sequence number left behind."""
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, TagMark] = field(default_factory=dict)
    """The tag marks that come with it. A commit puts them beside the manifest, and leaves them out of the record."""
    revision: int = 0
    """Of several manifests of one variant, the one with the highest stays."""
    best: Best | None = None
    trainer_best: Best | None = None
    """The rule by which another program's trainer tags its best step. It serves only to compare runs."""
    ranks: int = 1
    precision: dict[str, str] = field(default_factory=dict)
    only: list[str] | None = None
    """The paths that a partial copy holds."""
    variant: str = "w"
    plain_size: int = 0
    added_size: int = 0
    packs: list[str] = field(default_factory=list)
    """Where its chunks were when it was written. Only a hint."""
    suspect: str | None = None
    """Why it may be of no use, such as NaN in a tensor, or a file that is cut short."""
    incomplete: bool = False
    """Whether it is suspect for what its files lack. Such a step takes the place of no other."""
    usual_flaws: dict[str, int] | None = None
    """The flaws that are no alarm in the next step, by the hash of a tensor's name. None if nobody has looked."""
    chunks_here: int = 0
    """Of a step in parts that has no tables: how many of its chunks this node's store held at the commit."""
    in_parts: bool = False
    """Whether its chunks are spread over several nodes' stores, each of which holds on to those that it has."""
    keep: Rules | None = None
    """The policy under which it came into this store. None if that is not known."""
    origin: Origin | None = None
    commit: str | None = None
    """The git commit of the script that saved it."""
    interim: bool = False
    """Whether it is an image that was put together for a missed checkpoint, and that no folder may have held."""

    def highest_seen(self, author: str) -> int:
        """Returns the highest sequence number of that author's saves which this save knew of."""
        return self.sequence if author == self.author else self.seen.get(author, self.seen_floor)


def seal_record(record: Record, object_id: str) -> bytes:
    """Returns the record's frame, for the manifest with that id."""
    # Each is one above the highest in the store. Past the limit, the record could not be read back.
    if max(record.sequence, record.revision) >= 2**63:
        raise DamagedError(
            f"a step of run {record.run!r} has an impossible sequence number or tag version, which none can follow; "
            "remove that step, or use another run"
        )
    return RECORD.seal(_as_map(record, object_id))


def pack_record(record: Record, object_id: str) -> bytes:
    """Encodes the record without a frame, for a summary or a message."""
    return pack(_as_map(record, object_id))


def _as_map(record: Record, object_id: str) -> dict[str, object]:
    # The id makes the content unique, which matters where files are purged by their hash.
    values = {"id": object_id} | {item.name: getattr(record, item.name) for item in fields(record)}
    del values["tags"]
    return values | {"keep": record.keep and rules_as_map(record.keep)}


def parse_record(name: ManifestName, data: bytes) -> Record:
    """Undoes `seal_record`. Raises `DamagedError` unless the record is sound and belongs under that name."""
    return RECORD.open(data, partial(_record, name))


def unpack_record(name: ManifestName, packed: bytes) -> Record:
    """Undoes `pack_record`, with the checks of `parse_record`."""
    return RECORD.open_packed(packed, partial(_record, name))


def _record(name: ManifestName, value: object) -> Record:
    stored = typed(value, dict)
    values = parse_fields(stored, _REQUIRED_FIELDS, _OPTIONAL_FIELDS)
    if name.marks_digest or "tags" in stored:
        values["tags"] = marks_in_record(name, stored)
    record = Record(**values, origin=parse_origin(stored))
    require(record.ranks and bool(record.only) == name.partial, "what it holds")
    identity = (record.run, record.sequence, record.step, record.author, record.variant, stored["id"])
    require(identity == name[:6], "it belongs under another name")
    return record


def parse_fields(stored: dict[str, Any], required: Iterable[str], optional: Iterable[str]) -> dict[str, Any]:
    """Checks and returns those fields of a record or a log's row. An optional one may be missing or nil."""
    present = [key for key in optional if stored.get(key) is not None]
    return {key: _PARSERS[key](stored[key]) for key in (*required, *present)}


def rules_as_map(rules: Rules) -> dict[str, object]:
    """Returns the rules that are not at their default."""
    return {key: value for key, value in rules._asdict().items() if value != Rules._field_defaults[key]}


def parse_rules(value: object) -> Rules:
    """Undoes `rules_as_map`."""
    rules = Rules(**{key: item for key, item in typed(value, dict).items() if key in Rules._fields})
    counts = [rules.top, *(count for count in (rules.last, rules.every, rules.max_size) if count is not None)]
    require(all(map(natural, counts)) and type(rules.healthy) is bool, "its policy")
    require(rules.top == 1 if rules.best is None else text(rules.best), "its policy's metric")
    require(rules.best_mode in (None, "min", "max"), "its policy's direction")
    return rules


def parse_metrics(value: object) -> dict[str, float]:
    return map_of(lambda number: number if type(number) is int else typed(number, float), value)


def parse_origin(stored: dict[str, Any]) -> Origin | None:
    """Returns the origin of a record or a log's row. Where none is stated, the parent of a run's first save is one."""
    if stored.get("origin") is not None:
        run, step, url = typed(stored["origin"], list)
        return Origin(text(run), natural(step), None if url is None else text(url))
    parent = parse_parent(stored["parent"]) if stored["sequence"] == 1 else None
    return parent and Origin(parent.run, parent.step, None)


def parse_parent(value: object) -> Parent | None:
    if value is None:
        return None
    run, step, sequence, author = typed(value, list)
    return Parent(text(run), natural(step), natural(sequence), text(author))


def _parse_best(value: object) -> Best | None:
    best = None if value is None else Best(*list_of(text, value))
    require(not best or best.mode in ("min", "max"), "its rule for the best step")
    return best


def _parse_time(value: object) -> float:
    seconds = typed(value, float)
    require(0 <= seconds < 2**37, "its time")
    return seconds


_REQUIRED_FIELDS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("run", "author", "variant"), text),
    **dict.fromkeys(("step", "sequence", "seen_floor", "ranks", "plain_size", "added_size"), natural),
    **dict.fromkeys(("seen", "abandoned"), partial(map_of, natural)),
    "time": _parse_time,
    "parent": parse_parent,
    "metrics": parse_metrics,
    "best": _parse_best,
    "precision": partial(map_of, text),
    "only": lambda value: None if value is None else list_of(text, value),
    "packs": partial(list_of, text),
}
"""The parser of each field that every format has stored. A new field of `Record` goes among the optional ones."""
_OPTIONAL_FIELDS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("suspect", "commit"), text),
    **dict.fromkeys(("revision", "chunks_here"), natural),
    **dict.fromkeys(("incomplete", "in_parts", "interim"), partial(typed, kind=bool)),
    "trainer_best": _parse_best,
    "usual_flaws": partial(map_of, natural),
    "keep": parse_rules,
}
_PARSERS = _REQUIRED_FIELDS | _OPTIONAL_FIELDS
