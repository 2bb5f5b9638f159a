"""Xet storage for the Hub stand-in: the real hf_xet, writing to a folder in place of a server."""

import os
import struct
import tempfile
from pathlib import Path

_RECORD = 48
_HAS_VERIFICATION, _HAS_SHA256 = 1 << 31, 1 << 30


def _files(shard):
    """The Xet hash and the SHA-256, if any, of each file that a shard describes."""
    offset = _RECORD
    while shard[offset : offset + 32] != b"\xff" * 32:
        xet_hash = _hex(shard, offset)
        flags, terms = struct.unpack_from("<II", shard, offset + 32)
        offset += _RECORD * (1 + terms * (2 if flags & _HAS_VERIFICATION else 1))
        yield xet_hash, _hex(shard, offset) if flags & _HAS_SHA256 else None
        offset += _RECORD if flags & _HAS_SHA256 else 0


def _hex(shard, offset):
    return "".join(f"{word:016x}" for word in struct.unpack_from("<4Q", shard, offset))


class XetFolders:
    """hf_xet locks its folder, so each writer gets its own, and reading is done from a linked copy."""

    def __init__(self, parent):
        self._parent = parent
        self._folders = []
        self._seen = set()

    def grant(self):
        self._folders.append(Path(tempfile.mkdtemp(dir=self._parent)))
        return f"local://{self._folders[-1]}/writer"

    def arrivals(self):
        """The Xet hash, SHA-256 and content of each file that was uploaded since the last call."""
        for folder in self._folders:
            shards = sorted(set(folder.glob("writer/xet/xorbs/shards/*.mdb")) - self._seen)
            if not shards:
                continue
            blocks = set(folder.glob("writer/xet/xorbs/xorbs/default.*")) - self._seen
            for path in (*blocks, *shards):
                link = folder / "reader" / path.relative_to(folder / "writer")
                link.parent.mkdir(parents=True, exist_ok=True)
                os.link(path, link)
                self._seen.add(path)
            import hf_xet  # Late, so that it sees the test environment.

            reader = hf_xet.XetSession().new_download_stream_group(endpoint=f"local://{folder}/reader")
            for shard in shards:
                for xet_hash, sha256 in _files(shard.read_bytes()):
                    yield xet_hash, sha256, b"".join(reader.download_stream(hf_xet.XetFileInfo(xet_hash)))
