"""`python -m bench.plain_bytes`: what cutting by content costs a save, and what it shares once bytes have moved."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import casckpt
from casckpt._codec.cutting import first_cut
from casckpt._files import scanning

SIZE = 128 << 20
ROUNDS = 3


def _two_saves(data: bytes, cut: Callable[[memoryview], int]) -> tuple[float, float]:
    """The first save's CPU seconds for each GB, and what one with 32 more bytes in front adds, as a share of it."""
    with TemporaryDirectory() as folder, patch.object(scanning, "first_cut", cut):
        file = Path(folder, "file")
        with casckpt.Store(Path(folder, "store")) as store:
            file.write_bytes(data)
            start = time.process_time()
            first = store.save(file, 1).added_size
            seconds = time.process_time() - start
            file.write_bytes(bytes(32) + data)
            return seconds / len(data) * 1e9, store.save(file, 2).added_size / first


def main() -> None:
    generator = np.random.default_rng(0)
    samples = {
        "random bytes": generator.bytes(SIZE),
        "float32": generator.standard_normal(SIZE // 4, np.float32).tobytes(),
        "JSON numbers": json.dumps(generator.integers(1 << 60, size=SIZE // 80).tolist()).encode(),
    }
    print("| Bytes | Cut | CPU seconds for a GB | Added after a shift of 32 bytes |\n| --- | --- | --- | --- |")
    for name, data in samples.items():
        for how, cut in {"every 2 MiB": len, "by content": first_cut}.items():
            seconds, share = min(_two_saves(data, cut) for _ in range(ROUNDS))
            print(f"| {name}, {len(data) / 1e6:.0f} MB | {how} | {seconds:.2f} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
