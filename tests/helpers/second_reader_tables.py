"""The second reader's roots and tables. It follows docs/contributing/format.md, and shares no code with casckpt."""

from tests.helpers.second_reader import entries, in_rows, unframe

LIST, TUPLE, DICT, TENSOR, TYPED, RANKS = 0, 1, 4, 7, 8, 9
ABSENT = [TYPED, "absent", None, None]


def joined_tables(reader, *roots):
    """Returns the body that a root stands for. For a step in parts, give the root of each node."""
    listed = sorted(table for root in roots for table in root["tables"])
    assert [rank for rank, *_ in listed] == list(range(roots[0]["ranks"]))
    tables = [read_table(reader, *table) for table in listed]
    trees, states = ([with_rows(table[key], table["tensors"]) for table in tables] for key in ("tree", "rng"))
    rows, files = [], {}
    for rank, table in enumerate(tables):
        for path, *about, spans in table["files"]:
            file = [*about, [[at, name, with_rows([TENSOR, number], table["tensors"])] for at, name, number in spans]]
            is_another = path in files and files[path][-2:] != file[-2:]
            files.setdefault(f"{path}.casckpt-rank-{rank}" if is_another else path, file)
    return tables[0] | {
        "tree": with_numbers(merged(trees, is_top=True), rows),
        "rng": with_numbers(states[0] if are_same(states) else [RANKS, *states], rows),
        "files": [
            [path, *about, [[at, name, with_numbers(tensor, rows)[1]] for at, name, tensor in spans]]
            for path, (*about, spans) in files.items()
        ],
        "tensors": rows,
    }


def read_table(reader, rank, pack, ids, packs, extents):
    """Reads a table, and checks what the root says of it."""
    own = [ids[at : at + 32] for at in range(0, len(ids), 32)]
    assert reader.ids_in_pack[pack] == own and all(reader.chunks[chunk][2] is None for chunk in own)
    table = in_rows(unframe(b"".join(map(reader.chunk, own)), b"B"))
    boxes = [
        [shape, *(box[:2] if box[1:] else ([0] * len(shape), shape))]
        for _, shape, _, meta, pieces in table["tensors"]
        if meta and "sharded" in entries(meta)
        for _, _, _, *box in pieces
    ]
    assert sorted(extents) == sorted(box for at, box in enumerate(boxes) if box not in boxes[:at])
    return table


def is_node(node, *codes):
    return isinstance(node, list) and node[0] in codes


def is_typed(node, kind):
    return is_node(node, TYPED) and node[1] == kind


def is_sharded(node):
    return is_node(node, TENSOR) and bool(node[1][3]) and "sharded" in entries(node[1][3])


def with_rows(node, rows):
    """With each tensor's row in place of its number, and no names on the pieces, as those do not count."""
    if is_node(node, TENSOR):
        *about, pieces = rows[node[1]]
        return [TENSOR, (*about, [["", *piece[1:]] for piece in pieces])]
    return [with_rows(item, rows) for item in node] if isinstance(node, list) else node


def with_numbers(node, rows):
    if is_node(node, TENSOR):
        rows.append(node[1])
        return [TENSOR, len(rows) - 1]
    return [with_numbers(item, rows) for item in node] if isinstance(node, list) else node


def are_same(values):
    return len(set(map(repr, values))) == 1


def needs_others(node):
    if is_sharded(node) or is_typed(node, "on rank 0"):
        return True
    return isinstance(node, list) and any(map(needs_others, node[1:]))


def merged(values, is_top=False):
    present = [value for value in values if value != ABSENT]
    first, is_shared = present[0], any(map(needs_others, values))
    if not is_shared and are_same(values):
        return first
    if any(is_typed(value, "on rank 0") for value in values):
        return values[0]
    if all(map(is_sharded, present)):
        wholes = whole_tensors([value[1] for value in present])
        own = iter(wholes)
        return wholes[0] if are_same(wholes) else [RANKS, *(ABSENT if v == ABSENT else next(own) for v in values)]
    if all(is_node(value, DICT) for value in (present if is_shared else values)):
        dicts = [
            {} if value == ABSENT else dict(zip(map(repr, value[1::2]), value[2::2], strict=True)) for value in values
        ]
        keys = {repr(key): key for value in present for key in value[1::2]}
        pairs = ((key, merged([each.get(text, ABSENT) for each in dicts])) for text, key in keys.items())
        return [DICT, *(item for pair in pairs for item in pair)]
    if is_node(first, TYPED) and (is_shared or (is_top and is_node(first[2], DICT, TYPED))):
        return [TYPED, first[1], merged([value[2] for value in values], is_top), first[3]]
    if is_node(first, LIST, TUPLE) and is_shared:
        return [first[0], *(merged(list(items)) for items in zip(*(value[1:] for value in values), strict=True))]
    return [RANKS, *values]


def whole_tensors(rows):
    """Returns for each rank the first set of pieces that had room for its own."""
    sets, chosen = [], []
    for *_, pieces in rows:
        by_start = {tuple(piece[3]) if piece[4:] else (): piece for piece in pieces}
        if (found := next((each for each in sets if each.keys().isdisjoint(by_start)), None)) is None:
            sets.append(found := {})
        found.update(by_start)
        chosen.append(found)
    return [[TENSOR, (*rows[0][:-1], [pieces[start] for start in sorted(pieces)])] for pieces in chosen]
