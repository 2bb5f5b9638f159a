"""Writes and reads the ranks' tables. A table's pack is read whole, so that no listing and no other index is needed."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from blake3 import blake3

from casckpt._base.errors import DamagedError, NotFoundError, UsageError
from casckpt._base.pool import Pool
from casckpt._format.body import BODY, check_body, parse_body, seal_body
from casckpt._format.contents import CHUNK_SIZE, Contents
from casckpt._format.merge import merge_ranks
from casckpt._format.names import ManifestName
from casckpt._format.pack import Encoded, index_range, parse_index
from casckpt._format.tables import Root, Table, extents_of

if TYPE_CHECKING:
    from casckpt._store.repo.repo import Repository
    from casckpt._store.repo.writer import WriteSession


def put_table(writer: "WriteSession", rank: int, contents: Contents) -> Table:
    """Stores one rank's contents as its table, if a reader would take them. Their chunks have to be in the store."""
    from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

    writer.flush()
    body = seal_body(contents)
    try:
        check_body(body, one_rank=True)
    except DamagedError as error:
        raise UsageError(f"the step could never be read back, as {error}. Save that value in a plainer form") from None
    packs = tuple(writer.repo.index.packs[pack_id] for pack_id in writer.packs_holding(contents))
    slices = (body[at : at + CHUNK_SIZE] for at in range(0, len(body), CHUNK_SIZE))
    chunks = [Encoded(blake3(plain).digest(), len(plain), codec.encode(plain, "uint8")) for plain in slices]
    ids = tuple(chunk.id for chunk in chunks)
    return Table(rank, writer.put_pack(chunks), ids, packs, extents_of(contents))


def read_table(repo: "Repository", table: Table) -> Contents:
    """Reads one rank's contents."""
    return parse_body(read_table_body(repo, table), one_rank=True)


def read_table_body(repo: "Repository", table: Table) -> bytes:
    """Reads a table's bytes and checks their hash, but does not parse them."""
    from casckpt import _codec as codec

    offset, size = index_range(table.pack)
    BODY.check_size(table.pack.size)
    data = repo.get(table.pack.path, 0, table.pack.size)
    entries = parse_index(table.pack, data[offset : offset + size])
    BODY.check_size(sum(entry.size for entry in entries))
    slices = [bytearray(entry.size) for entry in entries]
    for entry, plain in zip(entries, slices, strict=True):
        codec.decode(memoryview(data)[entry.offset :][: entry.length], memoryview(plain), None)
    if tuple(blake3(plain).digest() for plain in slices) != table.chunks:
        raise DamagedError(f"the table of rank {table.rank} fails its hash")
    return b"".join(slices)


def newest_root(repo: "Repository", run: str) -> Root | None:
    """Returns the root of the run's newest listed step, if that has tables and can be read."""
    with suppress(DamagedError, NotFoundError):
        if names := [name for name in repo.manifests.values() if name.run == run]:
            return repo.root(max(names))
    return None


def merge_tables(repo: "Repository", name: ManifestName, root: Root) -> Contents:
    """Reads all the tables of a manifest, and returns the step's contents."""
    if len(root.tables) < root.ranks:
        raise DamagedError(
            f"step {name.step} of run {name.run!r} is spread over several nodes, and {repo.url} has only a part of it; "
            "read it from the run's remote, once it has been pushed"
        )
    tables = read_tables(repo, name, root.tables)
    try:
        return merge_ranks(tables)
    except UsageError as error:
        raise repo.explain(name, DamagedError(f"its tables do not fit together: {error}")) from None


def read_tables(repo: "Repository", name: ManifestName, tables: Sequence[Table]) -> list[Contents]:
    """Reads some of the tables of a manifest."""
    found = list(_read_each(repo, name, tables))
    if missing := [table.rank for table, contents in zip(tables, found, strict=True) if not contents]:
        repo.body(name)  # This raises if the step has been removed, which is no damage.
        raise repo.explain(name, DamagedError(f"the table of rank {missing[0]} is missing"))
    return list(filter(None, found))


def chunks_of_tables(repo: "Repository", name: ManifestName, root: Root) -> Iterator[bytes]:
    """Yields the tables' own chunks and those that they name. A missing table shows as a missing chunk."""
    yield from (chunk for table in root.tables for chunk in table.chunks)
    for contents in filter(None, _read_each(repo, name, root.tables)):
        yield from (chunk for blob in contents.blobs() for chunk in blob.ids)


def pins_its_packs(repo: "Repository", root: Root) -> bool:
    """Returns whether the packs that the root names are listed and have no tombstone, so that its chunks are held."""
    return repo.index.packs.keys() >= root.pack_ids and root.pack_ids.isdisjoint(repo.index.tombstoned)


def _read_each(repo: "Repository", name: ManifestName, tables: Sequence[Table]) -> Iterator[Contents | None]:
    """Yields each table's contents, or None if its pack is missing."""

    def read(table: Table) -> bytes | None:
        with suppress(NotFoundError):
            return read_table_body(repo, table)
        return None

    # Threads of its own, as the caller may be one of the repository's workers.
    with closing(Pool(repo.workers.size if tables[1:] else 0)) as pool:
        try:
            for body in pool.map(read, tables):
                yield parse_body(body, one_rank=True) if body else None
        except DamagedError as error:
            raise repo.explain(name, error) from None
