"""How format-3/ was made: `python -m tests.data.make_format_3 OUT`. Those stores are never to be made again.

OUT/store is an ordinary store, which a collector left half way. OUT/tables holds steps with a root. The two nodes of
OUT/parts hold steps in parts, and those of OUT/parts-with-tables such steps with a root. None has been pushed.
"""

import os
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

from casckpt import DamagedError, Keep, Remote, Run, Store, _files
from casckpt._distributed import save as rank_save
from casckpt._files.images import ImageScan
from casckpt._files.walk import Walk
from casckpt._store.gc.collector import Collector
from tests.data import format_2_values as shared
from tests.data import format_3_values as values
from tests.data.make_format_2 import save_flawed, save_scored, save_steps, seed_generators
from tests.helpers.launching import launch


def save_logged(out):
    with Run(out, "logged", keep=Keep(last=2), background=False) as run:
        for step in values.LOGGED_STEPS:
            run.save(step, {"step": step}, metrics={"loss": 1 / step}, tags={2: ["first", "moved"]}.get(step, ()))
    store = Store(out)
    store.tag(6, "moved", run="logged")
    store.tag(7, "deleted", run="logged")
    store.tag(7, "deleted", delete=True, run="logged")


def fork_and_rename(out):
    with Run(out, "first name", background=False) as run:
        run.save(run.resume({"step": 0}, "logged:first") + 1, {"step": 3})
    Store(out).rename("first name", "renamed")


def save_files(out, scratch):
    (folder := scratch / "files").mkdir()
    (folder / "empty").mkdir()
    for name, mode in values.MODES.items():
        (folder / name).write_bytes(values.file_bytes(name))
        (folder / name).chmod(mode)
        os.utime(folder / name, ns=(values.MTIME, values.MTIME))
    Store(out).save(folder, 1, run="files")
    (folder / "link").symlink_to("run.sh")
    with mock.patch.object(_files, "scan", lambda path, **_: ImageScan(path, Walk((), ()).image(path))):
        Store(out).save(folder, 2, run="files")


def leave_a_tombstone(out):
    save_steps(out, "doomed", {step: values.doomed(step) for step in range(1, 10)})
    with mock.patch.object(Collector, "_finish", lambda self, patience: False):
        Store(out).rm(*range(1, 9), run="doomed")


def save_on_a_rank(rank, out, scratch, name):
    if "tables" in name:
        rank_save.MOST_MERGED_SHARDS = 0
    place = f"{name}/node{rank}" if "parts" in name else name
    with Run(scratch / place, remotes=Remote(scratch / f"{name}-remote", every=1000), background=False) as run:
        for step in 1, 2:
            seed_generators()
            run.save(step, values.on_a_rank(rank, step))
        torch.distributed.barrier()
        # Now, because closing pushes the last step.
        if "parts" in name or not rank:
            shutil.copytree(scratch / place, out / place, ignore=shutil.ignore_patterns("writers", "remotes"))
        torch.distributed.barrier()


def make(out, scratch):
    store = out / "store"
    save_steps(store, "main", {step: shared.chains(step) for step in shared.CHAIN_STEPS})
    save_steps(store, "compact", {1: {"optimizer": shared.adam(1, True)}}, precision="compact")
    with suppress(DamagedError):  # Raised once the step with the cut file is stored.
        save_flawed(store, scratch)
    save_scored(store, scratch)
    save_logged(store)
    fork_and_rename(store)
    save_files(store, scratch)
    leave_a_tombstone(store)
    for name in "tables", "parts", "parts-with-tables":
        launch(2, save_on_a_rank, out, scratch, name)
    for folder in sorted(out.rglob("*"), reverse=True):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()  # As git will.


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*(is suspect|is cut short)")
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), Path(scratch))
