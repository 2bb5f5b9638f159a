"""The bodies of formats 1 and 2: a row for each tensor, one blob for a file's plain bytes, and masked strings."""

from typing import Any

from casckpt._format.frame import Frame, natural, pack, typed

FRAMES = {magic: Frame("manifest", magic, 256 << 20) for magic in (b"CASCKPTm", b"CASCKPTM")}


def upgrade_body(body: dict[str, Any]) -> dict[str, Any]:
    """Returns the body as format 3 has it. Checking the values is left to that format's parser."""
    layouts: list[object] = []
    numbers: dict[bytes, int] = {}
    columns: dict[str, list[object]] = {key: [] for key in ("tensors", "metas", "names", "stored", "flaws")}
    for row in typed(body["tensors"], list):
        dtype, shape, kind, meta, pieces = typed(row, list)
        boxes = []
        for name, stored_dtype, stored, *box in typed(pieces, list):
            columns["flaws"].append(box.pop() if len(box) % 2 else None)
            columns["names"].append(name)
            columns["stored"].append(stored)
            boxes.append([stored_dtype, *box])
        layout = [dtype, shape, kind, boxes]
        number = numbers.setdefault(pack(layout), len(layouts))
        if number == len(layouts):
            layouts.append(layout)
        columns["tensors"].append(number)
        columns["metas"].append(meta)
    rows = typed(body["files"], list)
    withheld = typed(body["withheld"], list) if "withheld" in body else [0] * len(rows)
    files = [_file_row(row, natural(bits)) for row, bits in zip(rows, withheld, strict=True)]
    return body | columns | {"layouts": layouts, "files": files}


def _file_row(row: object, withheld: int) -> list[object]:
    path, executable, rest, spans = typed(row, list)
    mode = (0o777 if typed(executable, bool) or rest is None else 0o666) & ~(withheld & 0o077)
    name, blobs = ("", []) if rest is None else (rest[0], [rest[1:3]])
    return [path, mode, None, None, name, blobs, spans]


def is_masked(saved: str, own: str) -> bool:
    """Whether `saved` is `own` with `<token>` for parts of it, as format 1 stored a string with an access token."""
    first, *others = saved.split("<token>")
    if not others or not own.startswith(first) or not own.endswith(others[-1]):
        return False
    rest = own[len(first) :]
    for part in filter(None, others):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return len(own) >= len(saved)
