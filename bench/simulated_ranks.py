"""Stand-ins for all the ranks but the first, with the shards of a 70B model and its AdamW moments.

They answer rank 0 as real ones do, with made-up chunk ids. Their packs are sparse files of the right sizes, which would
not pass for packs if rank 0 read them. Only rank 1's table, which rank 0 does need, is real.
"""

import functools
import hashlib
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Generator
from pathlib import Path
from typing import Any

import msgpack
from blake3 import blake3

from casckpt import _codec as codec
from casckpt._distributed.outline import MODULUS, box_hash, outline_of, path_hash
from casckpt._format.body import seal_body
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, INLINE_SIZE, Blob, Contents, Piece, Tensor
from casckpt._format.names import PackName
from casckpt._format.pack import PACK_SIZE, Encoded, build_pack
from casckpt._format.tables import Extent, Table, parse_table_row, table_row

Script = Generator[None, Any, None]
"""What one rank does on one channel. Each `yield` receives a message from rank 0."""

_VALUE, _END = 0, 2
RANKS_PER_NODE = 8
_STORED_SHARE = 0.83
_WIDTH, _KEY_WIDTH, _INNER_WIDTH, _VOCABULARY = 8192, 1024, 28672, 128256
_LAYER = {
    **{f"self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qo"},
    **{f"self_attn.{name}_proj": (_KEY_WIDTH, _WIDTH) for name in "kv"},
    **{f"mlp.{name}_proj": (_INNER_WIDTH, _WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (_WIDTH, _INNER_WIDTH),
    **{name: (_WIDTH,) for name in ("input_layernorm", "post_attention_layernorm")},
}


@functools.cache
def shapes(layers: int) -> dict[str, tuple[int, ...]]:
    """With 80 layers, those of Llama 3 70B."""
    weights = {f"layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in _LAYER.items()}
    weights |= {"embed_tokens.weight": (_VOCABULARY, _WIDTH), "lm_head.weight": (_VOCABULARY, _WIDTH)}
    weights["norm.weight"] = (_WIDTH,)
    forms = ("model.{}", "optimizer.state.{}.exp_avg", "optimizer.state.{}.exp_avg_sq")
    return {form.format(name): shape for form in forms for name, shape in weights.items()}


def _extent(whole: tuple[int, ...], rank: int, ranks: int) -> Extent:
    """Rank 0 has no rows, so that all its work is for the others."""
    first, end = (whole[0] * max(0, bound) // (ranks - 1) for bound in (rank - 1, rank))
    return Extent(whole, (first, *[0] * len(whole[1:])), (end - first, *whole[1:]))


def shard(layers: int, rank: int, ranks: int, step: int) -> Contents:
    tensors = {}
    for name, whole in shapes(layers).items():
        _, start, shape = _extent(whole, rank, ranks)
        size = 4 * math.prod(shape)
        length = size if size <= INLINE_SIZE else -(-size // CHUNK_SIZE) * ID_SIZE
        stored = hashlib.shake_128(f"{name} {rank} {step}".encode()).digest(length)
        pieces = [Piece(start, shape, Blob(f"{name}@{start}", "float32", size, stored=stored))] if size else []
        tensors[name] = Tensor("float32", whole, "torch", pieces, {"sharded": True})
    return Contents(dict(tensors))


class OtherRanks:
    def __init__(self, layers: int, ranks: int, remote: str) -> None:
        self._layers, self._ranks, self._remote = layers, ranks, remote
        self._mail: defaultdict[tuple[str, int], deque[bytes]] = defaultdict(deque)
        self._scripts: dict[tuple[str, int], Script] = {}
        self._serials = itertools.count(1_000_000)
        self._tables: dict[int, Table] = {}
        self._sample = shard(layers, 1, ranks, 0)
        self._structure, self._table_size = outline_of(self._sample).structure, len(seal_body(self._sample))
        # Tensors of one shape have the same boxes, so each rank's sums take a few terms.
        self._counts, self._weights = Counter(shapes(layers).values()), Counter[tuple[int, ...]]()
        for name, whole in shapes(layers).items():
            self._weights[whole] += path_hash((name,))

    def tell(self, channel: str, rank: int, message: bytes) -> None:
        self._script(channel, rank).send(msgpack.unpackb(message))

    def hear(self, channel: str, rank: int) -> bytes:
        self._script(channel, rank)
        return self._mail[channel, rank].popleft()

    def _script(self, channel: str, rank: int) -> Script:
        if (channel, rank) not in self._scripts:
            script = {"calls": self._calls, "saves": self._saves}.get(channel, self._answers)
            self._scripts[channel, rank] = script(
                rank, lambda *sent: self._mail[channel, rank].append(msgpack.packb(sent))
            )
            next(self._scripts[channel, rank])
        return self._scripts[channel, rank]

    def _calls(self, rank: int, send: Any) -> Script:
        """Each job finds out its topology, and then resumes."""
        while True:
            yield
            send(_VALUE, [self._remote])
            yield
            send(_VALUE, rank - (rank - 1) % RANKS_PER_NODE)
            yield
            for vote in None, ["resume(main:latest)", [], None]:
                send(_END, [vote])
                yield
            while question := (yield)[1][0]:
                send(_VALUE, [{"locate": 0, "pull": True}.get(question)])
            send(_END, [None])
            yield

    def _saves(self, rank: int, send: Any) -> Script:
        extents = [_extent(whole, rank, self._ranks) for whole in self._counts]
        held = [extent for extent in extents if extent.shape[0]]
        sizes = [(4 * math.prod(extent.shape), self._counts[extent.whole]) for extent in held]
        plain_size, shards = sum(size * count for size, count in sizes), sum(count for _, count in sizes)
        chunks = sum(-(-size // CHUNK_SIZE) * count for size, count in sizes)
        coverage = sum(self._weights[extent.whole] * box_hash(extent.start, extent.shape) for extent in held) % MODULUS
        while True:
            send(_VALUE, [f"{rank:020x}", shards, chunks, []])
            _, (_, has_tables, lease) = yield
            assert has_tables
            stored = round(plain_size * _STORED_SHARE)
            packs = [self._name(lease, min(PACK_SIZE, stored - at)) for at in range(0, stored, PACK_SIZE)]
            table = Table(rank, self._name(lease, self._table_size), (bytes(ID_SIZE),), tuple(packs), tuple(held))
            self._tables[rank] = table
            send(_VALUE, [stored, table_row(table), [self._structure, coverage], [], plain_size])
            while question := (yield)[1][0]:
                send(_VALUE, [seal_body(shard(self._layers, rank, self._ranks, 0)) if question == "body" else None])
            send(_END, [None])
            yield

    def _answers(self, rank: int, send: Any) -> Script:
        """For the pushes and the rotation."""
        while True:
            _, (question, arguments) = yield
            if question == "tables":
                on_node = range(rank, min(rank + RANKS_PER_NODE, self._ranks))
                send(_VALUE, [[table_row(self._tables[each]) for each in on_node]])
            else:
                send(_VALUE, [self._send_table(*arguments[3:]) if question == "send_as_guest" else None])

    def _send_table(self, lease: str, relied_on: list[str], jobs: list[Any], precision: Any) -> Any:
        ((row, _),) = jobs
        table = parse_table_row(row)
        packs = [self._put_sparse(self._name(lease, pack.index_offset)) for pack in table.packs]
        if table.rank == 1:
            body = seal_body(self._sample)
            chunk = Encoded(blake3(body).digest(), len(body), codec.encode(body, "uint8"))
            own, parts, _ = build_pack(f"{lease}.{next(self._serials)}", [chunk])
            self._path(own).write_bytes(b"".join(parts))
            table = table._replace(chunks=(chunk.id,))
        else:
            own = self._put_sparse(self._name(lease, self._table_size))
        sent = table._replace(pack=own, packs=tuple(packs))
        return [pack.path for pack in (own, *packs)], [], [[[table_row(sent), {}]]]

    def _name(self, lease: str, size: int) -> PackName:
        return PackName.make(f"{lease}.{next(self._serials)}", size, size + 2000)

    def _path(self, pack: PackName) -> Path:
        (path := Path(self._remote, pack.path)).parent.mkdir(parents=True, exist_ok=True)
        return path

    def _put_sparse(self, pack: PackName) -> PackName:
        with self._path(pack).open("wb") as file:
            file.truncate(pack.size)
        return pack
