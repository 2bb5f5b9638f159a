"""Stand-ins for all the ranks but the first, with the shards of a 70B model and its AdamW moments.

They answer rank 0 as real ones do, with made-up chunk ids. Their packs are sparse files that hold only an index.
"""

import hashlib
import itertools
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import msgpack

from casckpt._distributed.indexes import split_ids
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, INLINE_SIZE, Blob, Contents, Piece, Tensor
from casckpt._format.names import PackName
from casckpt._format.pack import PACK_SIZE, Encoded, build_pack, index_range, index_rows, parse_index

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
_ZEROS = memoryview(bytes(CHUNK_SIZE))


def shapes(layers: int) -> dict[str, tuple[int, ...]]:
    """With 80 layers, those of Llama 3 70B."""
    weights = {f"layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in _LAYER.items()}
    weights |= {"embed_tokens.weight": (_VOCABULARY, _WIDTH), "lm_head.weight": (_VOCABULARY, _WIDTH)}
    weights["norm.weight"] = (_WIDTH,)
    forms = ("model.{}", "optimizer.state.{}.exp_avg", "optimizer.state.{}.exp_avg_sq")
    return {form.format(name): shape for form in forms for name, shape in weights.items()}


def shard(layers: int, rank: int, ranks: int, step: int) -> Contents:
    """Rank 0 has no rows, so that all its work is for the others."""
    tensors = {}
    for name, (rows, *rest) in shapes(layers).items():
        first, end = (rows * max(0, bound) // (ranks - 1) for bound in (rank - 1, rank))
        start, size = (first, *[0] * len(rest)), 4 * (end - first) * (rest[0] if rest else 1)
        length = size if size <= INLINE_SIZE else -(-size // CHUNK_SIZE) * ID_SIZE
        stored = hashlib.shake_128(f"{name} {rank} {step}".encode()).digest(length)
        piece = Piece(start, (end - first, *rest), Blob(f"{name}@{start}", "float32", size, stored=stored))
        tensors[name] = Tensor("float32", (rows, *rest), "torch", [piece] * bool(size), {"sharded": True})
    return Contents(dict(tensors))


class OtherRanks:
    def __init__(self, layers: int, ranks: int, remote: str) -> None:
        self._layers, self._ranks, self._remote = layers, ranks, remote
        self._mail: defaultdict[tuple[str, int], deque[bytes]] = defaultdict(deque)
        self._ids: dict[int, bytes] = {}
        self._serials = itertools.count(1_000_000)

    def tell(self, channel: str, rank: int, message: bytes) -> None:
        question, arguments = msgpack.unpackb(message)
        if question:
            answer = getattr(self, f"_{question}", lambda *_: None)(rank, *arguments)
            self._mail[channel, rank].append(msgpack.packb([answer]))

    def hear(self, channel: str, rank: int) -> bytes | None:
        return self._mail[channel, rank].popleft() if self._mail[channel, rank] else None

    def _mark(self, rank: int, survey: str) -> list[str]:
        return [self._remote]

    def _look(self, rank: int, survey: str) -> int:
        return rank - (rank - 1) % RANKS_PER_NODE

    def _store_part(self, rank: int, sequence: int, author: str) -> tuple[bytes, int]:
        part = shard(self._layers, rank, self._ranks, sequence)
        self._ids[rank] = b"".join(chunk for blob in part.blobs() for chunk in blob.ids)
        return seal_body(part), round(sum(blob.size for blob in part.blobs()) * _STORED_SHARE)

    def _held(self, rank: int, *step: Any) -> bytes:
        return b"".join(self._ids.get(neighbour, b"") for neighbour in range(rank, rank + RANKS_PER_NODE))

    def _send(self, rank: int, leader: str, packs: list[str], body: bytes, *rest: Any) -> Any:
        blobs, indexes, chunks, size = parse_body(body).blobs(), [], [], 0
        for blob in blobs:
            for chunk, _, plain in blob.chunks():
                chunks.append(Encoded(chunk, plain, _ZEROS[: round(plain * _STORED_SHARE)]))
                if (size := size + len(chunks[-1].data)) >= PACK_SIZE:
                    indexes.append(self._put_pack(leader, chunks))
                    chunks, size = [], 0
        indexes += [self._put_pack(leader, chunks)] if chunks else []
        return [indexes, []], [[(blob.dtype, blob.size, blob.stored, None) for blob in blobs]]

    def _put_pack(self, leader: str, chunks: list[Encoded]) -> Any:
        name, parts, entries = build_pack(f"{leader}.{next(self._serials)}", chunks)
        (path := Path(self._remote, name.path)).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.seek(name.index_offset)
            file.writelines(parts[-2:])
        return name.path, index_rows(entries)

    def _locate(self, rank: int, places: list[Any]) -> int:
        return 0

    def _read_indexes(self, rank: int, paths: list[str]) -> Any:
        def rows(pack: PackName) -> Any:
            offset, size = index_range(pack)
            with Path(self._remote, pack.path).open("rb") as file:
                file.seek(offset)
                return index_rows(parse_index(pack, file.read(size)))

        return [(path, rows(PackName.parse(path))) for path in paths]

    def _needs(self, rank: int) -> bytes:
        return self._ids[rank]

    def _use(self, rank: int, indexes: list[Any]) -> None:
        if not {row[0] for _, rows in indexes for row in rows}.issuperset(split_ids(self._ids[rank])):
            raise ValueError(f"rank {rank} was not told where all its chunks are")

    def _pull(self, rank: int, is_first_round: bool) -> bool:
        return True
