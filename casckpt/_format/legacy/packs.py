"""The pack index of formats 1 and 2, whose rows have no checksum."""

from typing import Any

from casckpt._format.frame import Frame, typed

INDEX = Frame("index", b"CASCKPTi", 16 << 20)


def upgrade_index(value: Any) -> list[Any]:
    """Returns the index as format 3 has it, with nil for each checksum."""
    pack_id, rows = typed(value, list)
    return [pack_id, [[*typed(row, list)[:3], None, *row[3:]] for row in typed(rows, list)]]
