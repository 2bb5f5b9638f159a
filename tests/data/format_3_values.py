"""What the stores in format-3/ hold, beside what they share with format-2/. It must never change."""

import numpy as np
import torch

from casckpt import PerRank
from tests.data.format_2_values import finite_words, noise, sharded

MTIME = 1_500_000_000_123_456_789
MODES = {"run.sh": 0o755, "private.txt": 0o600, "cut.bin": 0o644}
LOGGED_STEPS = range(1, 8)


def file_bytes(name):
    """`cut.bin` is long enough to be cut, and repeats so that it packs small."""
    return noise(name, 500, "u1").tobytes() * (6000 if name == "cut.bin" else 1)


def doomed(number):
    return {f"words {number}": noise(f"doomed {number}", 40, "u4")}


def on_a_rank(rank, step):
    """One of two ranks' states. Steps 1 and 2 were saved, and 0 gives a template."""
    from tests.helpers.dtensors import DTensor, Shard

    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    weight = DTensor.from_local(sharded(step).chunk(2)[rank], mesh, [Shard(0)], run_check=False)
    return {"weight": weight, "replica": replica(step), "position": PerRank([rank, step])}


def replica(step):
    return torch.from_numpy((finite_words("replica", 100) + np.uint32(step)).view("f4"))
