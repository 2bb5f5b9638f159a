"""Xet storage for the Hub stand-in: the real hf_xet writes to a folder in place of a server."""

import struct
import tempfile
from pathlib import Path

ENVIRONMENT = {
    "HF_XET_XORB_COMPRESSION_POLICY": "none",
    "HF_XET_TELEMETRY_ENABLED": "false",
    "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0",  # Its retries take minutes.
}

_RECORD = 48
_HAS_VERIFICATION, _HAS_SHA256 = 1 << 31, 1 << 30


def _hex(shard, offset):
    return "".join(f"{word:016x}" for word in struct.unpack_from("<4Q", shard, offset))


def _chunks(block, first, end):
    offset = 0
    for number in range(end):
        size, compression = int.from_bytes(block[offset + 1 : offset + 4], "little"), block[offset + 4]
        assert not compression, "the client must run with the stand-in's environment"
        if number >= first:
            yield block[offset + 8 : offset + 8 + size]
        offset += 8 + size


def _files(path):
    """A shard describes each file as runs of chunks in blocks."""
    shard, offset = path.read_bytes(), _RECORD
    while shard[offset : offset + 32] != b"\xff" * 32:
        xet_hash, chunks = _hex(shard, offset), []
        flags, runs = struct.unpack_from("<II", shard, offset + 32)
        for run in range(offset + _RECORD, offset + _RECORD * (runs + 1), _RECORD):
            block = (path.parent.parent / "xorbs" / f"default.{_hex(shard, run)}").read_bytes()
            chunks += _chunks(block, *struct.unpack_from("<II", shard, run + 40))
        offset += _RECORD * (1 + runs * (2 if flags & _HAS_VERIFICATION else 1))
        yield xet_hash, _hex(shard, offset) if flags & _HAS_SHA256 else None, b"".join(chunks)
        offset += _RECORD if flags & _HAS_SHA256 else 0


class XetFolders:
    """hf_xet locks its folder, so each writer gets its own."""

    def __init__(self, parent):
        self._folder = Path(tempfile.mkdtemp(dir=parent))
        self._seen = set()

    def grant(self):
        return f"local://{tempfile.mkdtemp(dir=self._folder)}"

    def arrivals(self):
        """The Xet hash, SHA-256 and content of each file that was uploaded since the last call."""
        for shard in set(self._folder.glob("*/xet/xorbs/shards/[0-9a-f]*.mdb")) - self._seen:
            self._seen.add(shard)
            yield from _files(shard)
