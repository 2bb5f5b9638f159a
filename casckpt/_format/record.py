"""The small first part of a manifest: what listing and rotation need to know about a step."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from casckpt._base.errors import DamagedError
from casckpt._format.frame import Frame, natural, pack, require, typed
from casckpt._format.legacy.tags import marks_in_record
from casckpt._format.names import ManifestName
from casckpt._format.tag import TagMark

RECORD = Frame("record", b"CASCKPTr", 16 << 20)


class Best(NamedTuple):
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
    run: str
    step: int
    sequence: int
    author: str
    """Random for each process that saves, and new after each resume. With `sequence`, the identity."""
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
    """The marks that come with it. A commit puts them beside the manifest, and leaves them out of the record."""
    revision: int = 0
    """Of several manifests of one variant, the one with the highest stays."""
    best: Best | None = None
    trainer_best: Best | None = None
    """The rule by which another program's trainer tags its best step. It serves only to compare runs."""
    ranks: int = 1
    precision: dict[str, str] = field(default_factory=dict)
    only: list[str] | None = None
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
        return self.sequence if author == self.author else self.seen.get(author, self.seen_floor)


def seal_record(record: Record, object_id: str) -> bytes:
    # Each is one above the highest in the store. Past the limit, the record could not be read back.
    if max(record.sequence, record.revision) >= 2**63:
        raise DamagedError(
            f"a step of run {record.run!r} has an impossible sequence number or tag version, which none can follow; "
            "remove that step, or use another run"
        )
    return RECORD.seal(_as_map(record, object_id))


def pack_record(record: Record, object_id: str) -> bytes:
    """Without a frame, for a summary."""
    return pack(_as_map(record, object_id))


def _as_map(record: Record, object_id: str) -> dict[str, object]:
    # The id makes the content unique, which matters where files are purged by their hash.
    values = {"id": object_id} | {item.name: getattr(record, item.name) for item in fields(record)}
    del values["tags"]
    return values | {"keep": record.keep and rules_as_map(record.keep)}


def rules_as_map(rules: Rules) -> dict[str, object]:
    return {key: value for key, value in rules._asdict().items() if value != Rules._field_defaults[key]}


def parse_rules(value: object) -> Rules:
    rules = Rules(**{key: item for key, item in typed(value, dict).items() if key in Rules._fields})
    counts = [rules.top, *(count for count in (rules.last, rules.every, rules.max_size) if count is not None)]
    require(all(map(natural, counts)) and type(rules.healthy) is bool, "its policy")
    require(rules.top == 1 if rules.best is None else typed(rules.best, str), "its policy's metric")
    require(rules.best_mode in (None, "min", "max"), "its policy's direction")
    return rules


def parse_record(name: ManifestName, data: bytes) -> Record:
    return RECORD.open(data, lambda value: _record(name, typed(value, dict)))


def unpack_record(name: ManifestName, packed: bytes) -> Record:
    return RECORD.open_packed(packed, lambda value: _record(name, typed(value, dict)))


def _record(name: ManifestName, value: dict[str, Any]) -> Record:
    def mapping(key: str, parse: Any) -> dict[str, Any]:
        return {typed(item, str): parse(entry) for item, entry in typed(value[key], dict).items()}

    def texts(key: str) -> list[str]:
        return [typed(text, str) for text in typed(value[key], list)]

    record = Record(
        run=typed(value["run"], str),
        step=natural(value["step"]),
        sequence=natural(value["sequence"]),
        author=typed(value["author"], str),
        time=parse_time(value["time"]),
        parent=parse_parent(value["parent"]),
        seen=mapping("seen", natural),
        seen_floor=natural(value["seen_floor"]),
        abandoned=mapping("abandoned", natural),
        metrics=parse_metrics(value["metrics"]),
        tags={tag: TagMark(version, present) for tag, version, present in marks_in_record(name.path, value)},
        revision=natural(value.get("revision", 0)),
        best=None if value["best"] is None else Best(*texts("best")),
        trainer_best=None if value.get("trainer_best") is None else Best(*texts("trainer_best")),
        ranks=natural(value["ranks"]),
        precision=mapping("precision", lambda dtype: typed(dtype, str)),
        only=None if value["only"] is None else texts("only"),
        variant=typed(value["variant"], str),
        plain_size=natural(value["plain_size"]),
        added_size=natural(value["added_size"]),
        packs=texts("packs"),
        suspect=None if value.get("suspect") is None else typed(value["suspect"], str),
        chunks_here=natural(value.get("chunks_here") or 0),
        in_parts=typed(value.get("in_parts", False), bool),
        incomplete=typed(value.get("incomplete", False), bool),
        interim=typed(value.get("interim", False), bool),
        usual_flaws=None if value.get("usual_flaws") is None else mapping("usual_flaws", natural),
        keep=None if value.get("keep") is None else parse_rules(value["keep"]),
        origin=parse_origin(value),
        commit=None if value.get("commit") is None else typed(value["commit"], str),
    )
    for rule in filter(None, (record.best, record.trainer_best)):
        require(rule.mode in ("min", "max"), "its rule for the best step")
    require(record.ranks and bool(record.only) == name.partial, "what it holds")
    said = (record.run, record.sequence, record.step, record.author, record.variant, value["id"])
    require(said == name[:6], "it belongs under another name")
    return record


def parse_metrics(value: object) -> dict[str, float]:
    return {
        typed(name, str): number if type(number) is int else typed(number, float)
        for name, number in typed(value, dict).items()
    }


def parse_time(value: object) -> float:
    seconds = typed(value, float)
    require(math.isfinite(seconds) and 0 <= seconds < 2**37, "its time")
    return seconds


def parse_origin(record: dict[str, Any]) -> Origin | None:
    """Of a record or a row. Where none is stated, the parent of a run's first save is one."""
    if record.get("origin") is not None:
        run, step, url = typed(record["origin"], list)
        return Origin(typed(run, str), natural(step), None if url is None else typed(url, str))
    parent = parse_parent(record["parent"]) if record["sequence"] == 1 else None
    return parent and Origin(parent.run, parent.step, None)


def parse_parent(value: object) -> Parent | None:
    if value is None:
        return None
    run, step, sequence, author = typed(value, list)
    return Parent(typed(run, str), natural(step), natural(sequence), typed(author, str))
