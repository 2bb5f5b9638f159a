"""How format-2/ was made: `python -m tests.data.make_format_2 OUT`. Those stores are never to be made again.

OUT/store is an ordinary store. OUT/node0 and OUT/node1 hold a run in parts, none of which has been pushed.
"""

import random
import shutil
import sys
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from casckpt import Keep, PerRank, Remote, Run, Store
from casckpt._store.repo import summary
from casckpt.integrations.dcp import StoreWriter
from tests.data import format_2_values as values
from tests.helpers.launching import launch


class OnADevice(torch.Tensor):
    device, is_cpu = torch.device("xla", 0), False


def seed_generators():
    random.setstate((3, (*range(5, 629), 5), None))
    np.random.set_state(("MT19937", range(6, 630), 6))
    torch.manual_seed(7)


def save_steps(out, name, states, **options):
    with Run(out, name, **options) as run:
        for step, state in states.items():
            seed_generators()
            run.save(step, state)


def save_compact(out, scratch):
    save_steps(out, "compact", {step: {"optimizer": values.adam(step, True)} for step in (1, 2)}, precision="compact")
    remote = Remote(out, precision="compact")
    save_steps(scratch / "local", "compact-copy", {3: {"optimizer": values.adam(3, True)}}, remotes=remote)
    torch.save(values.in_a_file(4, exact=True), scratch / "optimizer.pt")
    Store(out).save(scratch / "optimizer.pt", 4, run="compact-file", precision="compact")
    writer = StoreWriter(out, 5, run="compact-dcp", precision="compact")
    dcp.save({"optimizer": values.adam(5, exact=True)}, storage_writer=writer, no_dist=True)


def save_flawed(out, scratch):
    (cut := scratch / "state.json").write_text('{"step": ')
    with Run(out, "flawed", keep=Keep(last=9, best="loss")) as run:
        for step in 1, 2, 3:
            run.save(step, values.flawed(step), metrics={"loss": 4 - step})
        run.save(4, values.flawed(2), metrics={"loss": 0}, files={cut.name: cut})


def save_scored(out, scratch):
    with Run(out, "scored", keep=Keep(last=9, best="loss"), background=False) as run:
        run.save(1, {"step": 1}, metrics={"loss": 3.0, "kept": 1})
        Store(out).set_metrics(1, {"loss": 0.25, "added": 2}, run="scored")
        Store(out).set_metrics(1, {"loss": 0.5}, run="scored")
        run.save(2, {"step": 2})
        Store(out).set_metrics(2, {"loss": 0.125, "late": 4}, run="scored")
        # This score arrives only after its step has been saved again.
        (score,) = out.glob("steps/scored/*/2-*-score-*")
        shutil.move(score, scratch / "score")
        run.save(2, {"step": 2}, metrics={"loss": 2.0})
    shutil.move(scratch / "score", score)


def save_objects(out):
    state = values.objects(2)
    state["from a device"] = state["from a device"].as_subclass(OnADevice)
    with mock.patch.dict(sys.modules, peft=types.ModuleType("peft")):
        save_steps(out, "objects", {1: state})


def on_a_rank(rank, out, scratch):
    values.pass_for_deepspeed()
    node, own = scratch / f"node{rank}", scratch / f"own-{rank}.dat"
    with Run(node, remotes=Remote(scratch / "remote", every=1000), precision="compact", background=False) as run:
        for step in 1, 2:
            state = values.on_a_node(rank, step, exact=True)
            own.write_bytes(values.own_file(rank, step))
            seed_generators()
            run.save(step, state, files={own.name: PerRank(own)})
        torch.distributed.barrier()
        # Now, because closing pushes the last step.
        assert not list(scratch.glob("remote/packs/*/*"))
        shutil.copytree(node, out / node.name, ignore=shutil.ignore_patterns("writers", "remotes"))
        torch.distributed.barrier()


def make(out, scratch):
    store = out / "store"
    save_steps(store, "main", {step: values.chains(step) for step in values.CHAIN_STEPS})
    save_steps(store, "deep", {step: values.deep(step) for step in range(1, 34)})
    save_compact(store, scratch)
    save_flawed(store, scratch)
    save_scored(store, scratch)
    with mock.patch.object(summary, "LONG_HISTORY", 1):
        Store(store).rm(2, 3, 4, run="deep")
    # The next summary does not know this step's record, and the steps after that one are not in it at all.
    save_steps(store, "packed", {1: values.packed()})
    save_steps(scratch / "local", "pushed", {step: {"step": step} for step in (1, 2)})
    with mock.patch.object(summary, "LONG_HISTORY", 1):
        Store(scratch / "local").push(store, 1, 2, run="pushed")
    save_steps(store, "flax", {1: {"optimizer": values.flax_optimizer(2)}})
    save_objects(store)
    launch(2, on_a_rank, out, scratch)
    for folder in sorted(out.rglob("*"), reverse=True):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()  # As git will.


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*(is suspect|is cut short|is a Cursor|in a single process)")
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), Path(scratch))
