"""Folders as real trainers lay them out. Each resumes under `casckpt run` as it does alone, on its disk or a new one.

A trainer is a generator that yields wherever it pauses. It is killed at its end, and then asked where it would resume.
"""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from casckpt import Keep, Store
from casckpt._watch.watcher import TrainerStatus
from tests.helpers.runs import noise, steps_in
from tests.watch.watching import needs_posix, quickly, state_of, watching  # noqa: F401

pytestmark = [
    needs_posix,
    pytest.mark.usefixtures("without_syncing"),
    pytest.mark.filterwarnings("ignore:.* is not stored", "ignore:.* is replaced"),
]
LAYOUTS = {}


def layout(resume, expected, steps=None):
    """`resume(out)` has to give `expected`. `steps` are those that the store is left with."""
    return lambda train: LAYOUTS.setdefault(train.__name__, (train, resume, expected, steps))


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def pickled(seed, **entries):
    torch.save({"w": torch.tensor(noise(seed)), **entries}, buffer := io.BytesIO())
    return buffer.getvalue()


def weights(path, value):
    save_file({"w": np.full(500, value, np.float32)}, put(path, b""))


def value_in(path):
    return int(load_file(path)["w"][0])


def newest(pattern):
    return lambda out: max(path.name for path in out.rglob(pattern))


@layout(lambda out: torch.load(out / "checkpoint.tar")["epoch"], 3, [2, 3])
def one_overwritten_tar(out):
    for epoch in (1, 2, 3):
        put(out / "checkpoint.tar", pickled(epoch, epoch=epoch))
        yield


@layout(lambda out: [newest(f"{net}_*")(out) for net in ("g", "do")], ["g_015000", "do_015000"], [10000, 15000])
def no_extension(out):
    put(out / "config.json", "{}")
    for step in (5000, 10000, 15000):
        for net in ("g", "do"):
            put(out / f"{net}_{step:06}", pickled(step))
        yield


@layout(newest("*.zip"), "agent_300_steps.zip", [200, 300])
def zip_archives(out):
    for step in (100, 200, 300):
        with zipfile.ZipFile(out / f"agent_{step}_steps.zip", "w") as archive:
            archive.writestr("policy.pth", pickled(step))
        yield


@layout(lambda out: (out / f"meta_{newest('model_*')(out)[6:9]}.json").read_text(), '{"step": 300}', [200, 300])
def position_in_json(out):
    for step in (100, 200, 300):
        put(out / f"model_{step}.pt", pickled(step))
        put(out / f"meta_{step}.json", json.dumps({"step": step}))
        yield


@layout(newest("model_*"), "model_200.pt")
def torn_optimizer_beside_a_whole_model(out):
    for step in (100, 200, 300):
        put(out / f"model_{step}.pt", pickled(step))
        put(out / f"optim_{step}.pt", pickled(step)[: 2000 if step == 300 else None])
        yield


@layout(lambda out: max(path.read_text() for path in out.glob("CKPT+*/counter.ckpt")), "4", [3, 4])
def dated_folders_with_a_tiny_file(out):
    for epoch in (1, 2, 3, 4):
        put(out / f"CKPT+2025-10-17+10-{7 * epoch:02}-00+00/model.ckpt", pickled(epoch))
        put(out / f"CKPT+2025-10-17+10-{7 * epoch:02}-00+00/counter.ckpt", str(epoch))
        yield


@layout(lambda out: (os.readlink(out / "last"), value_in(out / "last/policy/model.safetensors")), ("0300", 300))
def link_to_the_last(out):
    for step in (100, 200, 300):
        weights(out / f"{step:04}/policy/model.safetensors", step)
        (out / "last").unlink(missing_ok=True)
        (out / "last").symlink_to(f"{step:04}")
        yield


@layout(lambda out: (out / f"global_step_{(out / 'tracker.txt').read_text()}/actor/model.pt").exists(), True, [40, 50])
def tracker_that_lags(out):
    for step in (10, 20, 30, 40, 50):
        put(out / f"global_step_{step}/actor/model.pt", pickled(step))
        if step <= 20:
            put(out / "tracker.txt", str(step))
        yield


@layout(lambda out: (out / newest("D_*")(out).replace("D", "G")).exists(), True)
def half_a_pair(out):
    for step in (1000, 2000, 3000, 4000):
        for net in "GD"[: 1 if step == 4000 else 2]:
            put(out / f"{net}_{step}.pth", pickled(step))
        yield


@layout(lambda out: max(int(np.load(path).min()) for path in out.glob("*.npy")), 20)
def half_filled_memmap(out):
    for step in (10, 20, 30):
        array = np.lib.format.open_memmap(out / f"step_{step}.npy", "w+", np.float32, (4000,))
        array[: 100 if step == 30 else None] = step
        array.flush()
        yield


@layout(lambda out: max(path.parent.name for path in out.glob("*/commit_success.txt")), "3")
def commit_file_written_last(out):
    for step in (1, 2, 3, 4):
        put(out / f"{step}/_CHECKPOINT_METADATA", "{}")
        yield
        put(out / f"{step}/default/d/{step:x}f00", os.urandom(5000))
        if step < 4:
            put(out / f"{step}/commit_success.txt", "done")
        yield


@layout(lambda out: max(path.parent.name for path in out.glob("*/meta.pt")), "step=20.ckpt")
def one_more_file_after_the_metadata(out):
    for step in (10, 20, 30):
        put(out / f"step={step}.ckpt/shard", os.urandom(5000))
        put(out / f"step={step}.ckpt/.metadata", b"\x80\x04N.")
        if step < 30:
            put(out / f"step={step}.ckpt/meta.pt", pickled(step))
        yield


@layout(lambda out: ((out / "last_checkpoint").read_text(), newest("best_*")(out)), ("epoch_4.pth", "best_epoch_1.pth"))
def numbered_best(out):
    for epoch in (1, 2, 3, 4):
        put(out / f"epoch_{epoch}.pth", pickled(epoch))
        put(out / "last_checkpoint", f"epoch_{epoch}.pth")
        if epoch == 1:
            put(out / "best_epoch_1.pth", pickled(0))
        yield


@layout(lambda out: [value_in(path) for path in sorted(out.glob("model_*"))], [20, 21, 22, 23])
def shards_that_are_written_slowly(out):
    for step in (10, 20):
        for shard in range(4):
            weights(out / f"model_{shard}.safetensors", step + shard)
            yield


@layout(lambda out: [value_in(out / f"{name}.safetensors") for name in ("last", "best")], [2, 2], [1, 2])
def best_with_a_copied_mtime(out):
    for epoch in (1, 2):
        weights(out / "last.safetensors", epoch)
        os.utime(out / "last.safetensors", (1000, 1000))
        yield
        shutil.copy2(out / "last.safetensors", out / "best.safetensors")
        yield


@layout(newest("*.ckpt"), "epoch=2-step=27.ckpt", [18, 27])
def further_down_and_then_starts_that_saved_nothing(out):
    for epoch in (0, 1, 2):
        put(out / f"logs/version_0/checkpoints/epoch={epoch}-step={9 * epoch + 9}.ckpt", pickled(epoch))
        yield
    for version in (1, 2):
        yield from [None] * 31
        put(out / f"logs/version_{version}/hparams.yaml", "lr: 1")


@layout(newest("clip_*"), "clip_temp0.07_step2.safetensors", [1, 2])
def temperature_in_the_name(out):
    for step in (1, 2):
        weights(out / f"clip_temp0.07_step{step}.safetensors", step)
        yield


@layout(lambda out: torch.load(out / "checkpoint.pth")["epoch"], 2, [1, 2])
def cut_while_overwriting(out):
    for epoch in (1, 2, 3):
        put(out / "checkpoint.pth", pickled(epoch, epoch=epoch)[: 5000 if epoch == 3 else None])
        yield


@layout(lambda out: (out / "state.json").read_text(), '{"round": 3}')
def nothing_but_text(out):
    for number in (1, 2, 3):
        put(out / "state.json", json.dumps({"round": number}))
        yield


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_resumes(name):
    train, resume, expected, steps = LAYOUTS[name]
    with watching(Keep(last=2), deletes=True, remote="remote", restarts=True) as look:
        for _ in train(Path("out")):
            look.wait(2)
        look(TrainerStatus.FAILED)
    shutil.copytree("remote", "new/remote")
    before = state_of("out")
    for disk in (".", "new"):
        with watching(Keep(last=2), disk=disk, remote=f"{disk}/remote", restarts=True):
            assert resume(Path(disk, "out")) == expected
    assert (state_of("out") == before) != name.startswith(("torn", "cut", "commit"))
    assert steps in (None, steps_in("remote")) and not Store("remote").verify().damaged
