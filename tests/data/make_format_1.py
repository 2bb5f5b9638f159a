"""How format-1/ was made: `python -m tests.data.make_format_1 OUT`. That store is never to be made again."""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.distributed import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from casckpt import Keep, Remote, Run, Store
from tests.data import format_1_values as values
from tests.helpers.launching import launch


def on_a_rank(rank, out):
    shards = distribute_tensor(torch.from_numpy(values.sharded()), init_device_mesh("cpu", (2,)), [Shard(1)])
    with Run(out, "ranks") as run:
        run.save(1, {"sharded": shards, "own": {"rank": rank} | ({"extra": "one"} if rank else {})})


def make(out, scratch):
    random.setstate((3, (*values.twister(5), 5), None))
    np.random.set_state(("MT19937", values.twister(6), 6))
    torch.manual_seed(7)
    with Run(out, config=values.CONFIG) as run:
        for step, loss in ((10, 3.0), (20, 2.0), (30, 1.0)):
            run.save(step, values.state(step), metrics={"loss": loss}, tags=["moved", f"was-{step}"])
    Store(out).tag(20, "was-20", delete=True)
    with Run(out, config=values.CONFIG, keep=Keep(last=9, best="loss")) as run:
        run.resume(values.state(0), 20)
        run.save(25, values.state(25), metrics={"loss": float("nan")}, tags="moved")
    with Run(out, values.FORK, config=values.CONFIG) as run:
        run.resume(values.state(0), "main:best")
        run.save(21, {"step": 21})
    with Run(out, "objects") as run:
        run.save(1, values.objects(2))
    for name, reduction in (("rounded", {"precision": {"moments": "bf16"}}), ("partial", {"only": "moments"})):
        with Run(scratch / "local", name, remotes=Remote(out, **reduction)) as run:
            run.save(1, {"moments": values.moments(exact=True), "step": 1})
    for name, data in values.files().items():
        path = scratch / "files" / name
        (path if data is None else path.parent).mkdir(parents=True, exist_ok=True)
        if data is not None:
            path.write_bytes(data)
            path.chmod(0o755 if name.endswith(".sh") else 0o644)
    Store(out).save(scratch / "files", 1, run="files")
    launch(2, on_a_rank, out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), Path(scratch))
