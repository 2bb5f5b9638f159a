"""Fuzzes roots, tables and tombstones: `python -m bench.fuzz.tables --seconds N`. Needs `pip install atheris`.

An input is what stands inside a frame, and is given to each parser. They may refuse it only with `DamagedError`. What
passes for a table is also merged with an honest one. A failing input is written to the current folder as `crash-*`.
"""

import argparse
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import msgpack

with atheris.instrument_imports(include=["casckpt._format"]):
    from casckpt._base.errors import DamagedError, UsageError
    from casckpt._format.body import parse_body, seal_body
    from casckpt._format.contents import Blob, Contents, Piece, Tensor, Typed
    from casckpt._format.merge import ON_RANK_0, SHARDED, merge_ranks
    from casckpt._format.names import PackName
    from casckpt._format.tables import Root, Table, extents_of, parse_root, seal_root
    from casckpt._format.tombstone import parse_tombstone, seal_tombstone

from bench.fuzz.store import mutate
from tests.helpers import forgery

PACK_IDS = [f"{'a' * 20}.{serial}" for serial in range(8)]
TOMBSTONE, (TOMBSTONE_FRAME,) = seal_tombstone(PACK_IDS)


def table_of(rank: int) -> Contents:
    piece = Piece((2 * rank, 0), (2, 2), Blob("w", "uint8", 4, stored=bytes(4)))
    shard = Tensor("uint8", (4, 2), "torch", [piece], {SHARDED: True})
    return Contents({"w": [shard], "head": Typed(ON_RANK_0, None) if rank else 1, "position": rank})


def seeds() -> list[bytes]:
    packs = [PackName.make(pack_id, 10, 100) for pack_id in PACK_IDS]
    tables = (Table(rank, packs[rank], (bytes(32),), tuple(packs[2:]), extents_of(table_of(rank))) for rank in (0, 1))
    frames = [seal_root(Root(2, tuple(tables), (0, 1), 8)), seal_body(table_of(1)), TOMBSTONE_FRAME]
    return [msgpack.packb(forgery.unseal(frame)) for frame in frames]


def check(data: bytes) -> None:
    with suppress(DamagedError):
        parse_tombstone(TOMBSTONE.path, forgery.seal(b"d", data)).among(PACK_IDS)
    with suppress(DamagedError):
        root = parse_root(forgery.seal(b"R", data))
        assert parse_root(seal_root(root)) == root
        root.ranks_holding(extents_of(table_of(0)))
    with suppress(DamagedError):
        table = parse_body(forgery.seal(b"B", data), one_rank=True)
        for tables in [table_of(0), table], [table, table_of(1)]:
            with suppress(UsageError):  # Which a reader reports as damage.
                merge_ranks(tables)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seconds", type=int, default=60)
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, f"seed-{number}").write_bytes(seed)
        limits = [f"-max_total_time={args.seconds}", "-timeout=120", "-rss_limit_mb=1024", "-max_len=32768"]
        atheris.Setup([sys.argv[0], *limits, corpus], check, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
