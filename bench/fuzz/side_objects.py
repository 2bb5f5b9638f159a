"""Fuzzes tag marks and the segments of a log: `python -m bench.fuzz.side_objects -max_total_time=N`. Needs atheris.

An input is what stands inside the frame. The parsers may refuse it only with `DamagedError`, and what they accept has
to come back the same after it is sealed again, as a copy to another store does.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["casckpt._format"]):
    from casckpt._base.errors import DamagedError
    from casckpt._format.frame import pack
    from casckpt._format.log import SegmentName, parse_segment, rows_of, seal_segment
    from casckpt._format.record import Parent, Record
    from casckpt._format.tag import MarkName, TagMark, mark_digest, parse_mark, seal_mark
    from tests.helpers.forgery import seal

OBJECT_ID, AUTHOR = "f" * 20 + ".0", "a" * 12
ROWS = rows_of(
    [
        Record("main", 10, 1, AUTHOR, metrics={"loss": 1.5}),
        Record("main", 20, 2, AUTHOR, parent=Parent("main", 10, 1, AUTHOR), suspect="NaN", incomplete=True),
    ]
)
SEGMENT = SegmentName.of("main", ROWS, OBJECT_ID)
MARK = MarkName("main", 1, 10, AUTHOR, mark_digest("good", TagMark(5, True)), OBJECT_ID)


def check(data: bytes) -> None:
    with suppress(DamagedError):
        sealed = seal_segment(SEGMENT, parse_segment(SEGMENT, seal(b"l", data)))
        assert seal_segment(SEGMENT, parse_segment(SEGMENT, sealed)) == sealed
    with suppress(DamagedError):
        found = parse_mark(MARK, seal(b"g", data))
        assert parse_mark(MARK, seal_mark(MARK, *found)) == found


def main() -> None:
    corpus = Path(tempfile.gettempdir(), "casckpt-fuzz-side-objects")
    corpus.mkdir(exist_ok=True)
    (corpus / "segment").write_bytes(pack([OBJECT_ID, list(ROWS.values())]))
    (corpus / "mark").write_bytes(pack([OBJECT_ID, "good", 5, True]))
    atheris.Setup([*sys.argv, "-max_len=4096", str(corpus)], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
