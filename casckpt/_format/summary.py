"""The summary of a store with a long history. It is advisory: the store is whole without it."""

from dataclasses import dataclass, field

from casckpt._format.frame import Frame, list_of, map_of, text, typed

SUMMARY = Frame("summary", b"CASCKPTs", 16 << 20)


@dataclass
class Summary:
    """Tells a new process what has gone since the last collection, and spares it reading each record."""

    records: dict[str, bytes] = field(default_factory=dict)
    """By path, for each manifest since the last collection: its packed record, or no bytes if that is left out."""
    lone_packs: frozenset[str] = frozenset()
    """The packs that the last collection found live, though their writer had no manifest left."""


def seal_summary(summary: Summary, object_id: str) -> bytes:
    # The id makes the content unique, which matters where files are purged by their hash.
    return SUMMARY.seal([object_id, summary.records, sorted(summary.lone_packs)])


def parse_summary(data: bytes) -> Summary:
    def parse(value: object) -> Summary:
        _, records, packs = typed(value, list)
        return Summary(map_of(lambda record: typed(record, bytes), records), frozenset(list_of(text, packs)))

    return SUMMARY.open(data, parse)
