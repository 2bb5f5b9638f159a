"""What must be true of the stored objects. It sees every change, and shares only the parsers with the store."""

from collections import Counter
from functools import lru_cache

from casckpt import _codec
from casckpt._format.body import parse_body
from casckpt._format.log import SegmentName, parse_segment
from casckpt._format.names import LeaseName, ManifestName, PackName, writer_of
from casckpt._format.pack import index_range, parse_index
from casckpt._format.record import parse_record
from casckpt._format.tables import is_root, parse_root
from casckpt._format.tag import MarkName, parse_mark
from casckpt._format.tombstone import read_tombstones


class ViolationError(AssertionError):
    pass


def require(condition, problem):
    if not condition:
        raise ViolationError(problem)


def key_of(name):
    """A checkpoint's identity, which sorts in the order of saving."""
    return name.run, name.sequence, name.author, name.step


@lru_cache(256)
def _rows(path, data):
    """Each chunk of a pack, with its base or None."""
    pack = PackName.parse(path)
    start, size = index_range(pack)
    return [(entry.id, entry.delta and entry.delta.base) for entry in parse_index(pack, data[start : start + size])]


@lru_cache(4096)
def _needs(body):
    return frozenset(chunk for blob in parse_body(body).blobs() for chunk in blob.ids)


def _table_needs(table, pack):
    if pack is None:
        return frozenset(table.chunks)
    start, size = index_range(table.pack)
    (entry,) = parse_index(table.pack, pack[start : start + size])
    _codec.decode(memoryview(pack)[: entry.length], memoryview(body := bytearray(entry.size)), None)
    return _needs(bytes(body)).union(table.chunks)


@lru_cache(256)
def _record(name, data):
    return parse_record(name, data[: name.record_size])


def _manifest(path, objects):
    if not (name := ManifestName.parse(path)):
        return None
    record, body = _record(name, objects[path]), objects[path][name.record_size :]
    if not is_root(body):
        return name, record, _needs(body)
    (table,) = parse_root(body).tables
    return name, record, _table_needs(table, objects.get(table.pack.path))


class Oracle:
    def __init__(self, world, last):
        """`last` is how many steps the rotations keep. The steps already there count as acknowledged."""
        self._world, self._last = world, last
        self.packs, self.manifests, self.records, self.marks = {}, {}, {}, {}
        self.segments, self.logged = {}, set()
        """The saves in each segment of a log, and those that have ever been in one."""
        self.whole = set()
        """The checkpoints that can be decoded now."""
        self.acknowledged, self.tags = set(), {}
        self.rotated = set()
        """Those that a rotation has set out to remove."""
        self.spoilt = set()
        """Those that at some time were gone or torn."""
        self.counts = Counter()
        for path, data in world.objects.items():
            self._note(path, data)
        self.check()
        self.spoilt.clear()
        self.acknowledged |= self.whole
        world.watch = self._watch

    def _note(self, path, data):
        if segment := SegmentName.parse(path):
            rows = parse_segment(segment, data) if data else {}
            self.segments[path] = {(segment.run, *key, row["step"]) for key, row in rows.items()}
            self.logged |= self.segments[path]
            require(self.logged <= set().union(*self.segments.values()), "lost: a row of the log")
        if data is None:
            return self.packs.pop(path, None) or self.manifests.pop(path, None) or self.marks.pop(path, None)
        if path.startswith("packs/"):
            self.packs[path] = _rows(path, data)
        elif name := MarkName.parse(path):
            self.marks[path] = key_of(name), *parse_mark(name, data)
        elif path.startswith("steps/") and (found := _manifest(path, self._world.objects)):
            self.manifests[path], self.records[key_of(found[0])] = found, found[1]
        return path in self.packs or path in self.manifests

    def _watch(self, path, data):
        if data is not None and path.startswith("packs/"):
            as_delta = {chunk for rows in self.packs.values() for chunk, base in rows if base}
            self.counts["links stored"] += sum(base in as_delta for _, base in _rows(path, data))
            self.counts["deltas stored"] += sum(bool(base) for _, base in _rows(path, data))
            self.counts["deltas made standalone"] += sum(not base and c in as_delta for c, base in _rows(path, data))
        if self._note(path, data):
            self.counts["packs deleted"] += data is None and path.startswith("packs/")
            self.check()
            if data is not None and path in self.manifests:
                self._check_commit(self.manifests[path][0])

    def _check_commit(self, name):
        if key_of(name) not in self.whole:
            self.counts["torn commits of writers that were given up"] += 1
            leases = filter(None, map(LeaseName.parse, self._world.under(f"writers/{writer_of(name.id)}")))
            require(not any(leases), f"torn: step {name.step} of {name.run}, though its writer's lease stands")

    def _decodable(self):
        rows = [row for pack in self.packs.values() for row in pack]
        found = {chunk for chunk, base in rows if not base}
        while more := {chunk for chunk, base in rows if base in found} - found:
            found |= more
        return found

    def _with_bases(self, chunks):
        rows = [row for pack in self.packs.values() for row in pack]
        while more := {base for chunk, base in rows if base and chunk in chunks} - chunks:
            chunks = chunks | more
        return chunks

    def rot(self, path):
        """Flips a bit in the pack's first chunk. The steps that this spoils are acknowledged no longer."""
        data = self._world.objects[path]
        self._world.objects[path] = data[:50] + bytes([data[50] ^ 1]) + data[51:]
        self.packs[path] = self.packs[path][1:]
        acknowledged, self.acknowledged = self.acknowledged, set()
        self.check()
        self.acknowledged = acknowledged & self.whole

    def acknowledge(self, key):
        self.acknowledged.add(key)
        self.check()

    def acknowledge_tag(self, run, tag, version):
        self.tags[run, tag] = max(version, self.tags.get((run, tag), 0))
        self.check()

    def check(self):
        decodable = self._decodable()
        whole = [(name, record) for name, record, needs in self.manifests.values() if needs <= decodable]
        self.whole = {key_of(name) for name, _ in whole}
        self.spoilt |= self.records.keys() - self.whole
        for key in sorted(self.acknowledged - self.whole):
            run, sequence, author, step = key
            require(key in self.rotated, f"lost: step {step} of {run} was acknowledged, and nobody removed it")
            newer = [other for other in self.whole if other[0] == run and other > key]
            require(len(newer) >= self._last, f"lost: step {step} of {run} is gone, and too few later ones are whole")
            later = [record for other, record in self.records.items() if other[0] == run and other > key]
            require(
                any(record.highest_seen(author) >= sequence for record in later),
                f"lost: step {step} of {run} went for the sake of a writer that never saw it",
            )
        for (run, tag), version in self.tags.items():
            standing = [(key[0], name, mark) for key, name, mark in self.marks.values() if key in self.whole]
            marks = [mark.version for *named, mark in standing if named == [run, tag]]
            require(max(marks, default=0) >= version, f"lost: the acknowledged tag {tag} of {run}")

    def check_no_debris(self):
        """Each needed chunk is stored once, and nothing else, but for packs with half of a torn step's chunk."""
        needed = {chunk for _, _, needs in self.manifests.values() for chunk in needs}
        lost = needed - self._decodable()
        lost, needed = self._with_bases(lost), self._with_bases(needed)
        spared = {path for path, rows in self.packs.items() if any(chunk in lost for chunk, _ in rows)}
        stored = Counter(chunk for path, rows in self.packs.items() if path not in spared for chunk, _ in rows)
        require(stored.keys() <= needed, "leak: a chunk that nothing needs")
        require(max(stored.values(), default=1) == 1, "leak: a chunk is stored twice")
        require(not self._world.under("writers/"), "leak: a lease or a heartbeat")
        spared_ids = {PackName.parse(path).id for path in spared}
        listed = self._world.under("doomed/")
        for tombstone in read_tombstones(listed, {}, lambda path, *_: self._world.objects[path]).values():
            require(tombstone.among(spared_ids), "leak: a tombstone")
        twins = Counter(name[:5] for name, _, _ in self.manifests.values() if key_of(name) in self.whole)
        require(max(twins.values(), default=1) == 1, "leak: a manifest is stored twice")
        stored = {key_of(name) for name, _, _ in self.manifests.values()}
        marks = Counter((key, tag) for key, tag, _ in self.marks.values())
        require(all(key in stored and count == 1 for (key, _), count in marks.items()), "leak: a tag mark")
