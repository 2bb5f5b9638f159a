"""The codec alone, on the reference run: `python -m bench.codec`.

Sizes are shares of the plain bytes. Rates are GB of plain bytes per second of one thread's CPU time.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator

import ml_dtypes
import numpy as np
from safetensors import safe_open

from bench.workloads import MOMENTS, REFERENCE
from casckpt import _codec as codec
from casckpt._format.contents import CHUNK_SIZE
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._store.repo.chunks import chunk_id

FIRST, *_ = STEPS = (60, 61, 70, 160)
SERIES = range(FIRST, 161, 10)
WORKLOADS = {
    "adamw-fp32": dict.fromkeys(("model", *MOMENTS), np.float32),
    "weights-bf16": {"model": ml_dtypes.bfloat16},
    "adamw-fp32, moments as bf16": {"model": np.float32, **dict.fromkeys(MOMENTS, ml_dtypes.bfloat16)},
}


def chunks(step: int, parts: dict[str, type], size: int) -> Iterator[tuple[memoryview, str]]:
    with safe_open(REFERENCE.path(step), "np") as file:
        for key in sorted(file.keys()):
            if dtype := parts.get(key.split(".")[0]):
                values = file.get_tensor(key).astype(dtype, copy=False).ravel()
                for start in range(0, values.nbytes, size):
                    yield values.view(np.uint8)[start : start + size].data, values.dtype.name


def measure(step: int, parts: dict[str, type], size: int) -> str:
    totals: Counter[str] = Counter()
    scratch = np.ones(size, np.uint8)
    for (plain, dtype), (base, _) in zip(chunks(step, parts, size), chunks(FIRST, parts, size), strict=True):
        out = scratch[: len(plain)]
        start = time.thread_time_ns()
        stored = codec.encode(plain, dtype) if step == FIRST else codec.encode_delta(plain, base, dtype)
        middle = time.thread_time_ns()
        codec.decode(stored, out.data, base)
        totals.update(decode=time.thread_time_ns() - middle, encode=middle - start)
        totals.update(plain=len(plain), stored=len(stored), elements=len(plain) // ITEM_SIZES[dtype])
        assert np.array_equal(out, plain)
    # A rounded state is compared with the file that it would be without rounding.
    unrounded = 4 * totals["elements"] if np.float32 in parts.values() else totals["plain"]
    rates = (totals["plain"] / totals[way] for way in ("encode", "decode"))
    return "{:.4f} | {:.2f} | {:.2f}".format(totals["stored"] / unrounded, *rates)


def hashing_rate(size: int) -> float:
    plain_bytes = nanoseconds = 0
    for plain, _ in chunks(FIRST, WORKLOADS["adamw-fp32"], size):
        start = time.thread_time_ns()
        chunk_id(plain)
        plain_bytes, nanoseconds = plain_bytes + len(plain), nanoseconds + time.thread_time_ns() - start
    return plain_bytes / nanoseconds


def series_share(parts: dict[str, type], size: int, margin: float) -> float:
    """All the saves ten steps apart, with a new base when a delta passes `margin` times the average cost."""
    stored_bytes = plain_bytes = 0
    for versions in zip(*(chunks(step, parts, size) for step in SERIES), strict=True):
        base, costs = None, []
        for plain, dtype in versions:
            cost = len(codec.encode_delta(plain, base, dtype)) if base else 0
            if not base or cost > margin * sum(costs) / len(costs):
                base, costs, cost = plain, [], len(codec.encode(plain, dtype))
            costs.append(cost)
            stored_bytes, plain_bytes = stored_bytes + cost, plain_bytes + len(plain)
    return stored_bytes / plain_bytes


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--chunk-kib", type=int, default=CHUNK_SIZE >> 10)
    size = options.parse_args().chunk_kib << 10
    REFERENCE.ensure()
    print(f"{'C kernels' if codec.NATIVE else 'numpy'}, chunks of {size >> 10} KiB\n")
    print("| State | Encoding | Size | Encode, GB/s | Decode, GB/s |\n| --- | --- | --- | --- | --- |")
    for name, parts in WORKLOADS.items():
        for step in STEPS:
            encoding = "standalone" if step == FIRST else f"delta, step +{step - FIRST}"
            print(f"| {name} | {encoding} | {measure(step, parts, size)} |", flush=True)
    print(f"\nHashing: {hashing_rate(size):.2f} GB/s")
    for margin in (1, 1.125):
        share = series_share(WORKLOADS["weights-bf16"], size, margin)
        print(f"All {len(SERIES)} weights-bf16 saves, new base past {margin}x the average cost: {share:.4f}")


if __name__ == "__main__":
    main()
