"""Fuzzes packs or manifests: `python -m bench.fuzz.store pack|manifest --seconds N`. Needs `pip install atheris`.

An input is what stands inside the frames. It is sealed with the right hash, since a wrong one would hide the parsers.
They may refuse it only with `DamagedError`. Some of what they accept goes into a real store, where each command may
raise only a `CasckptError`, and an honest run must go on loading exactly. A failing input is written to the current
folder as `crash-*`; `--replay FILE` runs it again. Keep it as a case in tests/format/test_forged_stores.py.
"""

import argparse
import random
import shutil
import sys
import tempfile
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import atheris
import msgpack

with atheris.instrument_imports(include=["casckpt._format", "casckpt._state", "casckpt._store"]):
    from casckpt._base.errors import DamagedError
    from casckpt._format.body import parse_body, seal_body
    from casckpt._format.names import PackName
    from casckpt._format.pack import parse_index
    from casckpt._format.record import parse_record
    from tests.helpers import forgery

# Going through a store takes a hundred times as long as parsing.
ONE_IN = 8


def split(data: bytes) -> tuple[bytes, bytes]:
    """An input is one msgpack value, the record or the index, and then the body or the chunks."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    try:
        unpacker.skip()
    except (ValueError, msgpack.UnpackException):
        return data, b""
    return data[: unpacker.tell()], data[unpacker.tell() :]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Half of the time a whole value is replaced, since blind changes seldom leave msgpack well formed."""
    rng, parts = random.Random(seed), list(split(data))
    which = rng.randrange(2)
    try:
        value = msgpack.unpackb(parts[which])
    except (ValueError, msgpack.UnpackException):
        value = None
    if not isinstance(value, list | dict) or not value or rng.random() < 0.5:
        return atheris.Mutate(data, max_size)
    parts[which] = msgpack.packb(forgery.mutated(value, rng))
    return b"".join(parts)[:max_size]


class Target:
    def __init__(self, kind: str, folder: Path, one_in: int) -> None:
        self.kind, self.folder, self.one_in = kind, folder, one_in
        self.original = folder / "store"
        if not self.original.exists():
            forgery.make_original(folder)
        self.name = forgery.only_manifest(self.original)[1]

    def seeds(self) -> list[bytes]:
        if self.kind == "manifest":
            record, body = forgery.read_manifest(self.original)
            return [msgpack.packb(record) + msgpack.packb(each) for each in (body, forgery.as_format_2(body))]
        packs = forgery.read_packs(self.original)
        return [msgpack.packb([forgery.FORGED_ID, rows]) + chunks for _, chunks, (_, rows) in packs]

    def check(self, data: bytes) -> None:
        first, rest = split(data)
        try:
            if self.kind == "pack":
                with suppress(DamagedError):  # The rows of formats 1 and 2 have a parser of their own.
                    parse_index(PackName.make(forgery.FORGED_ID, len(rest), len(data)), forgery.seal(b"i", first))
                forge, parts = forgery.add_pack, (rest, forgery.seal(b"I", first))
                parse_index(PackName.make(forgery.FORGED_ID, len(rest), len(data)), parts[1])
            else:
                letter = b"B" if b"layouts" in rest else b"M"
                forge, parts = forgery.replace_manifest, (forgery.seal(b"r", first), forgery.seal(letter, rest))
                parse_record(self.name, parts[0])
                contents = parse_body(parts[1])
        except DamagedError:
            return
        if self.kind == "manifest":
            parse_body(seal_body(replace(contents)))  # A copy, which has to be encoded anew.
        if zlib.crc32(data) % self.one_in == 0:
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                store = shutil.copytree(self.original, Path(scratch, "store"))
                forge(store, *parts)
                forgery.use_every_way(store, scratch)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("kind", choices=["pack", "manifest"])
    options.add_argument("--seconds", type=int, default=60)
    options.add_argument("--replay", type=Path)
    args = options.parse_args()
    # libFuzzer ends the process itself, so the corpus is kept, and the next run continues from it.
    folder = Path(tempfile.gettempdir(), f"casckpt-fuzz-{args.kind}")
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    target = Target(args.kind, folder, 1 if args.replay else ONE_IN)
    if args.replay:
        return target.check(args.replay.read_bytes())
    for number, seed in enumerate(target.seeds()):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    limits = [f"-max_total_time={args.seconds}", "-timeout=120", "-rss_limit_mb=1024", "-max_len=32768"]
    atheris.Setup([sys.argv[0], *limits, str(folder / "corpus")], target.check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
