"""A reader that follows docs/contributing/format.md, and shares only the decoder of format 1's chunks with casckpt."""

import hashlib
import math
import re
from typing import Any, NamedTuple

import ml_dtypes
import msgpack
import numpy as np
import xxhash
import zstandard
from blake3 import blake3

from casckpt._codec import decode

CHUNK = 2 << 20


class Manifest(NamedTuple):
    record: dict[str, Any]
    body: dict[str, Any]
    """Or a root, which second_reader_tables.py turns into a body."""


def unframe(data, letters):
    assert data[:7] == b"CASCKPT" and data[7] in letters and blake3(data[:-32]).digest() == data[-32:]
    stream = zstandard.ZstdDecompressor().decompressobj()
    packed = stream.decompress(data[8:-32])
    assert not any(stream.unused_data)
    return msgpack.unpackb(packed, unicode_errors="surrogatepass")


def read_manifest(path):
    sequence, step, author, variant, *tag_hash, own_id, record_size, size = path.stem.split("-")
    data = path.read_bytes()
    record = unframe(data[: int(record_size)], b"r")
    named = [int(sequence), int(step), author, variant, own_id]
    assert len(data) == int(size) and named == [record[key] for key in ("sequence", "step", "author", "variant", "id")]
    marks = sorted((tag, *mark) for tag, mark in record.setdefault("tags", {}).items())
    allowed = [hashlib.sha256(ascii(marks).encode()).hexdigest()[:8]] if marks else ["0", "00000000"]
    assert (tag_hash or ["0"])[0] in allowed
    body = unframe(data[int(record_size) :], b"BMmR")
    return Manifest(record, in_rows(body) if "layouts" in body else body)


def in_rows(body):
    """With a row for each tensor, as formats 1 and 2 have."""
    blobs = zip(body["names"], body["stored"], body["flaws"], strict=True)
    rows = []
    for number, meta in zip(body["tensors"], body["metas"], strict=True):
        dtype, shape, kind, boxes = body["layouts"][number]
        pieces = [
            [name, stored_dtype, stored, *box, *([flaws] if flaws else [])]
            for (stored_dtype, *box), (name, stored, flaws) in zip(boxes, blobs, strict=False)
        ]
        rows.append([dtype, shape, kind, meta, pieces])
    assert not list(blobs)
    return body | {"tensors": rows}


def decompressed(frame):
    return np.frombuffer(zstandard.decompress(frame), "u1")


def decoded(stored, size, base):
    """Sparse deltas, steps and stepped deltas go by docs/contributing/codec.md."""
    if stored[0] == 4:
        end = 6 + int.from_bytes(stored[2:6], "little")
        places = np.cumsum(decompressed(stored[6:end]).astype(int) + 1) - 1
        words = np.frombuffer(base, f"<u{stored[1]}").copy()
        listed = words[places].tobytes()
        words[places] = np.frombuffer(decoded(stored[end:], len(listed), listed), words.dtype)
        return words.tobytes()
    if stored[0] == 5:
        end = 6 + int.from_bytes(stored[2:6], "little")
        gaps, steps = decompressed(stored[end:]).reshape(2, -1)
        steps = steps.view("i1").astype(int)
        if stored[1] == 2:
            steps[steps == -128] = np.frombuffer(stored[6:end], "<u2")
        words = np.frombuffer(base, f"<u{stored[1]}").copy()
        words[np.cumsum(gaps.astype(int) + 1) - 1] += steps.astype(words.dtype)
        return words.tobytes()
    if stored[0] == 3 and stored[3] == 3:
        low, high = decompressed(stored[8:]).reshape(2, -1).astype(int)
        numbers = high << 8 | low
        return (np.frombuffer(base, "<u2") + (numbers << 6 | numbers >> 10) - 8192).astype("<u2").tobytes()
    plain = bytearray(size)
    decode(stored, memoryview(plain), base)
    return plain


def entries(node):
    """Of a dict in a tree."""
    return dict(zip(node[1::2], node[2::2], strict=True))


class SecondReader:
    def __init__(self, folder, *other_nodes):
        assert max(path.name for path in folder.glob("format/*")) in ("casckpt-1", "casckpt-2", "casckpt-3")
        self.folder, self.chunks, self.ids_in_pack = folder, {}, {}
        self.codes, self.kinds = set(), set()
        self.metas = set()
        """Each kind that had a `meta`, with one of its keys, or with the value if it is no dict."""
        for path in (path for store in (folder, *other_nodes) for path in store.glob("packs/*/*.bin")):
            data, offset = path.read_bytes(), 0
            start = int.from_bytes(data[-8:], "little")
            has_checksums = data[start + 7 : start + 8] == b"I"
            pack_id, rows = unframe(data[start:-8], b"I" if has_checksums else b"i")
            self.ids_in_pack["/".join(path.parts[-3:])] = [row[0] for row in rows]
            for chunk_id, size, length, *delta in rows:
                if has_checksums:
                    assert delta.pop(0) == xxhash.xxh3_64_intdigest(data[offset : offset + length])
                self.chunks[chunk_id] = data[offset : offset + length], size, delta[0] if delta else None
                offset += length
            assert path.stem == f"{pack_id}-{offset}-{len(data)}"

    def manifests(self, run):
        escaped = re.sub(rb"[^a-z0-9_-]", lambda match: b"=%02x" % match[0][0], run.encode()).decode()
        paths = list(self.folder.glob(f"steps/{escaped}/*/*.bin"))
        found = [read_manifest(path) for path in paths if "-score-" not in path.name]
        scores = {}
        for path in sorted((path for path in paths if "-score-" in path.name), key=lambda path: path.name[-45:]):
            sequence, step, author, _, _, own_id = path.stem.split("-")
            said_id, metrics = unframe(path.read_bytes(), b"c")
            assert said_id == own_id
            scores.setdefault((run, int(step), int(sequence), author), {}).update(metrics)
        for path in self.folder.glob(f"steps/{escaped}/*/*.tag"):
            sequence, _, author, digest, own_id = path.stem.split("-")
            said_id, tag, *mark = unframe(path.read_bytes(), b"g")
            assert (said_id, digest) == (own_id, hashlib.sha256(ascii((tag, *mark)).encode()).hexdigest()[:16])
            for record in (r for r, _ in found if (r["sequence"], r["author"]) == (int(sequence), author)):
                record["tags"][tag] = max(mark, record["tags"].get(tag, mark))
        for record, _ in found:
            own, parent = (run, record["step"], record["sequence"], record["author"]), tuple(record["parent"] or ())
            inherited = scores.get(parent, {}) if parent[:2] == own[:2] else {}
            record["metrics"] = inherited | record["metrics"] | scores.get(own, {})
        return sorted(found, key=lambda manifest: manifest.record["sequence"])

    def log(self, run):
        """For a run whose name needs no escapes."""
        rows = {}
        for path in self.folder.glob(f"steps/{run}/*.log"):
            own_id, listed = unframe(path.read_bytes(), b"l")
            assert path.stem == f"{listed[0]['sequence']}-{listed[-1]['sequence']}-{len(listed)}-{own_id}"
            for row in listed:
                key = row["sequence"], row["author"]
                scores = rows.get(key, {}).get("scores", {}) | row.get("scores", {})
                rows[key] = row | {"scores": scores} if scores else row
        return [rows[key] for key in sorted(rows)]

    def summary(self):
        """The records by their manifests' names, with None for those left out, and the packs."""
        path = max(self.folder.glob("summary/*.bin"))
        writer, records, packs = unframe(path.read_bytes(), b"s")
        assert writer == path.stem
        return {name: msgpack.unpackb(packed) if packed else None for name, packed in records.items()}, packs

    def tags(self, run):
        records = [manifest.record for manifest in self.manifests(run)]
        marks = sorted((*mark, tag, record["step"]) for record in records for tag, mark in record["tags"].items())
        highest = {tag: (present, step) for _, present, tag, step in marks}
        return {tag: step for tag, (present, step) in highest.items() if present}

    def best(self, run):
        records = [manifest.record for manifest in self.manifests(run)]
        (metric, mode), abandoned = records[-1]["best"], records[-1]["abandoned"]
        standing = [record for record in records if record["sequence"] < abandoned.get(record["author"], math.inf)]
        rated = [record for record in standing if not math.isnan(record["metrics"].get(metric, math.nan))]
        rated = [record for record in rated if not record.get("incomplete")]
        rated = [record for record in rated if not record.get("suspect")] or rated
        return {"min": min, "max": max}[mode](rated, key=lambda record: record["metrics"][metric])["step"]

    def chunk(self, chunk_id):
        stored, size, base = self.chunks[chunk_id]
        plain = decoded(stored, size, base and self.chunk(base))
        assert blake3(plain).digest() == chunk_id
        return plain

    def blob(self, stored, size):
        if size <= 64:
            return stored
        assert len(stored) == 32 * math.ceil(size / CHUNK)
        return b"".join(self.chunk(stored[at : at + 32]) for at in range(0, len(stored), 32))

    def note(self, kind, meta):
        self.kinds.add(kind)
        if isinstance(meta, list):
            self.metas.update((kind, key) for key in entries(meta))
        elif meta is not None:
            self.metas.add((kind, meta))

    def tensor(self, row):
        dtype, shape, kind, meta, pieces = row
        self.note(kind, meta)
        whole = np.empty(shape, getattr(ml_dtypes, dtype, dtype))
        for _, stored_dtype, stored, *box in pieces:
            start, extent = box[:2] if box[1:] else ([0] * len(shape), shape)
            narrow = np.dtype(getattr(ml_dtypes, stored_dtype, stored_dtype))
            values = np.frombuffer(self.blob(stored, math.prod(extent) * narrow.itemsize), narrow)
            whole[tuple(slice(a, a + n) for a, n in zip(start, extent, strict=True))] = values.reshape(extent)
        if bits := meta and entries(meta).get("mantissa_bits"):
            assert not (whole.astype(np.float32).view(np.uint32) << 9 + bits).any()
        return whole.tobytes() if kind == "bytes" else whole

    def tree(self, body, key="tree"):
        """Typed values come as their bare values, and those of the ranks as a list."""
        tensors = [self.tensor(row) for row in body["tensors"]]

        def column(node):
            """The values that the items of a packed container have in one place. See docs/contributing/format.md."""
            if node[0] == 7:
                if body["tensors"][node[1]][2] == "scalars":
                    return msgpack.unpackb(tensors[node[1]].tobytes(), unicode_errors="surrogatepass")
                return list(tensors[node[1]])
            _, kind, value, meta = node
            self.note(kind, meta)
            if kind == "records":
                return column(value)
            code, *parts = value
            if kind == "rows" and code == 4:
                rows = zip(*map(column, parts[1::2]), strict=True)
                return [dict(zip(parts[::2], row, strict=True)) for row in rows]
            if kind == "rows":
                return [(list, tuple)[code](row) for row in zip(*map(column, parts), strict=True)]
            numbers, *sources = map(column, parts)
            if kind == "picked":
                return [sources[0][number] for number in numbers]
            sources = list(map(iter, sources))
            if kind == "mixed":
                return [next(sources[number]) for number in numbers]
            assert kind == "runs"
            container = {"list": list, "tuple": tuple, "dict": dict}[meta]
            return [container([next(sources[0]) for _ in range(length)]) for length in numbers]

        def build(node):
            if not isinstance(node, list):
                return node
            code, *rest = node
            self.codes.add(code)
            match code:
                case 4:
                    return dict(zip(map(build, rest[::2]), map(build, rest[1::2]), strict=True))
                case 5:
                    return int.from_bytes(rest[0], "little", signed=True)
                case 6:
                    return complex(*rest)
                case 7:
                    return tensors[rest[0]]
                case 8 if rest[0] == "packed":
                    self.note(rest[0], rest[2])
                    first, *values = map(column, rest[1][1:])
                    kind = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}[rest[2]]
                    return kind(zip(first, *values, strict=True) if values else first)
                case 8:
                    self.note(rest[0], rest[2])
                    return build(rest[1])
            return {0: list, 1: tuple, 2: set, 3: frozenset, 9: list}[code](map(build, rest))

        return build(body[key])

    def files(self, body):
        found = {}
        for path, *about, spans in body["files"]:
            if "layouts" in body:
                _, _, link, _, blobs = about
            else:
                link, blobs = None, [about[1][1:]] if about[1] else []
            data = bytearray().join(self.blob(stored, size) for size, stored in blobs)
            found[path] = data if blobs else link
            for offset, _, number in spans:
                data[offset:offset] = self.tensor(body["tensors"][number]).tobytes()
        return found
