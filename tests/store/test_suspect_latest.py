"""No reader serves a suspect step to somebody who did not name it."""

import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from casckpt import CasckptError, Keep, Run, Store
from tests.helpers.commands import invoke
from tests.helpers.runs import noise

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore:.*suspect")]


@pytest.fixture
def store(tmp_path):
    """Step 1 is healthy, and steps 2 and 3 have NaN."""
    (tmp_path / "notes.txt").write_text("a file")
    with Run(tmp_path / "ckpt") as run:
        for step, value in enumerate([1, math.nan, math.nan], 1):
            run.save(step, {"model": {"w": np.full(30, value, "f4")}}, files={"notes.txt": tmp_path / "notes.txt"})
    return Store(tmp_path / "ckpt")


@pytest.mark.filterwarnings("ignore:.*tensors that are in no file")
def test_every_reader_refuses_a_suspect_latest_but_takes_its_number(store, tmp_path):
    readers = [
        store.load,
        store.open,
        lambda ref: store.load_into({"model": {"w": np.zeros(30, "f4")}}, ref),
        lambda ref: store.restore(ref, tmp_path / "restored", overwrite=True),
        lambda ref: Run(tmp_path / "ckpt").restore_files(tmp_path / "restored", ref, overwrite=True),
    ]
    for read in [*readers, lambda ref: store.export(ref, tmp_path / "exported")]:
        with pytest.raises(CasckptError, match=r"step 3, the latest .* 'model.w' holds NaN.*'healthy'.*rewind.*ref 3"):
            read("latest")
        with pytest.raises(CasckptError, match=r"step 2, the latest~1 .* is suspect"):
            read("latest~1")
    assert [path.name for path in tmp_path.iterdir() if path.name in ("restored", "exported")] == []
    for read in readers:
        read(3)
        read("healthy")
    assert np.isnan(store.load(3)["model"]["w"]).all()


def test_a_suspect_latest_can_still_be_looked_at_copied_accepted_and_removed(store, tmp_path):
    path = tmp_path / "ckpt"
    assert store.info().suspect and store.show().info.step == 3
    store.tag("latest", "exploded")
    assert np.isnan(store.load("exploded")["model"]["w"]).all()
    assert [info.step for info in store.push(tmp_path / "copy", "latest").steps] == [3]
    assert [info.step for info in store.rm("latest").removed] == [3]
    invoke("rewind", path, "latest")
    assert np.isnan(store.load()["model"]["w"]).all()


def test_a_follower_skips_suspect_steps(store, tmp_path):
    seen = []
    for info in store.follow(timeout=0):
        seen.append(info.step)
        if info.step == 1:
            with Run(tmp_path / "ckpt") as run:
                run.save(4, {"model": {"w": noise(4, 30)}})
                run.save(5, {"model": {"w": np.full(30, math.nan, "f4")}})
    assert seen == [1, 4]


def test_a_follower_that_ends_without_a_healthy_step_raises(store):
    store.rm(1)
    with pytest.raises(CasckptError, match="no healthy step"):
        next(store.follow(timeout=0))


@pytest.mark.parametrize("value", [math.inf, -math.inf])
def test_a_scalar_parameter_that_becomes_inf_is_suspect(tmp_path, value):
    torch = pytest.importorskip("torch")
    model, bare = torch.nn.Module(), torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    model.scale = torch.nn.Parameter(torch.tensor(1.0))
    model.register_buffer("best_loss", torch.tensor(1.0))
    state = {"net": model, "alpha": bare, "lowest": torch.tensor(1.0)}
    with Run(tmp_path, keep=Keep(last=1)) as run:
        run.save(1, state)
        problems = []
        for step, changed in enumerate([state["lowest"], model.best_loss, bare, model.scale], 2):
            changed.data.fill_(value)
            run.save(step, state)
            problems.append(run.info().suspect)
    assert problems == [None, None, "'alpha' holds inf", "'net.scale' holds inf, and 1 more tensor has gone bad"]
    assert [info.step for info in Store(tmp_path).ls()] == [3, 5]


def test_a_scalar_in_a_models_file_that_becomes_inf_is_suspect(tmp_path):
    for step, value in enumerate([1, math.inf], 1):
        save_file({"logit_scale": np.array(value, "f4")}, tmp_path / "model.safetensors")
        info = Store(tmp_path / "ckpt").save(tmp_path / "model.safetensors", step)
    assert info.suspect == "'model.safetensors:logit_scale' holds inf"
