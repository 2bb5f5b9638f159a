"""`Publish`: plain files that follow a run."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load

from casckpt import CasckptError, Keep, Publish, Run, Store, UnreachableError
from casckpt._backends.urls import open_backend
from tests.helpers.runs import flat, heard, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def note(url="model"):
    return json.loads(open_backend(url).get("casckpt.json"))


def published(url="model"):
    """The step there, having checked its weights."""
    step = note(url)["step"]
    assert flat(load(open_backend(url).get("model.safetensors"))) == flat(state_at(step)["model"])
    return step


def train(steps, *remotes, tags=(), **options):
    """What was published after each save."""
    seen = []
    with Run("ckpt", remotes=remotes, **options) as run:
        run.resume(state_at(0))
        for step in steps:
            run.save(step, state_at(step), metrics={"loss": 1 / step}, tags=dict(tags).get(step, ()))
            run.wait()
            seen.append(published() if os.path.exists("model/casckpt.json") else None)
    return seen


def test_every_kind_of_place(remote_url):
    train([1, 2], Publish(remote_url), keep=Keep(last=1))
    assert published(remote_url) == 2
    assert note(remote_url)["metrics"] == {"loss": 0.5}


@pytest.mark.parametrize(
    ("options", "seen", "last"),
    [
        ({}, [1, 2, 3, 4, 5], 5),
        ({"every": 2}, [None, 2, 2, 4, 4], 5),
        ({"every": "1h"}, [1, 1, 1, 1, 1], 5),
        ({"tags": "release"}, [None, None, 3, 3, 3], 3),
        ({"tags": ["release"], "every": 4}, [None, None, 3, 4, 4], 5),
    ],
)
def test_when_it_publishes(options, seen, last):
    assert train(range(1, 6), Publish("model", **options), tags={1: "other", 3: "release"}) == seen
    assert published() == last
    assert sorted(os.listdir("model")) == ["casckpt.json", "model.safetensors"]


def test_a_tag_that_moves_back_takes_the_model_with_it():
    with Run("ckpt", remotes=Publish("model", tags="release")) as run:
        for step in (1, 2):
            run.save(step, state_at(step), tags="release")
            run.wait()
        Store("ckpt").tag(1, "release")
    assert published() == 1


def test_a_restart_publishes_what_is_missing_and_nothing_twice():
    train([1], "remote")
    shutil.rmtree("ckpt")
    train([], "remote", Publish("model"))
    written = os.stat("model/model.safetensors")
    train([], "remote", Publish("model"))
    assert published() == 1 and os.stat("model/model.safetensors").st_ino == written.st_ino


def test_a_hub_repo_gets_one_commit_a_step_and_pays_for_one_model(hub, hub_api):
    url = hub.new_url("models")
    hub_api.upload_file(path_or_fileobj=b"mine", path_in_repo="notes.bin", repo_id=url.removeprefix("hf://"))
    before = hub[url].commits
    train([1, 2], Publish(url))
    train([4], Publish(url))
    titles = [commit.title for commit in hub[url].branches["main"].history()][: hub[url].commits - before]
    assert titles == ["Publish step 4, loss=0.25", "Publish step 2, loss=0.5", "Publish step 1, loss=1"]
    assert set(hub[url].lfs.values()) == {b"mine", open_backend(url).get("model.safetensors")}


def test_weights_that_are_not_its_own_stay_and_the_run_hears_of_it():
    os.mkdir("model")
    with open("model/model.safetensors", "w") as file:
        file.write("mine")
    with pytest.raises(CasckptError, match="did not publish"):
        train([1], Publish("model"))
    with heard(), pytest.raises(CasckptError, match="did not publish"), Run("ckpt", remotes=Publish("model")) as run:
        run.save(1, state_at(1))
    assert os.listdir("model") == ["model.safetensors"] and steps_in("ckpt") == [1]


def test_a_place_that_is_down_holds_up_no_resume_and_gets_its_step_later():
    os.mkdir("drive")
    with heard(), Run("ckpt", keep=Keep(last=1), remotes=Publish("drive/model", every=2)) as run:
        os.rename("drive", "unmounted")
        assert run.resume(state_at(0)) == 0
        for step in (2, 3):
            run.save(step, state_at(step))
        with pytest.raises(UnreachableError, match="step 2"):
            run.wait()
        os.rename("unmounted", "drive")
        run.wait()
        assert published("drive/model") == 2


@pytest.mark.parametrize("options", [{"format": "onnx"}, {"dtype": "int8"}, {"every": "soon"}, {"tags": "latest"}])
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(ValueError):
        Publish("model", **options)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_libraries_load_what_it_publishes():
    import torch
    from peft import PeftModel

    from tests.helpers.models import adapted, gpt2, logits

    (model := gpt2(3)).config.save_pretrained("hf")
    for step, kind in enumerate(["safetensors", "torch"]):
        with Run("ckpt", remotes=Publish("model", dtype="bf16", format=kind)) as run:
            run.save(step, {"model": model, "other": np.ones(3)}, files={"hf": "hf"})
        assert torch.equal(logits(type(model).from_pretrained("model", dtype="auto")), logits(gpt2(3).bfloat16()))
    assert "model.safetensors" not in os.listdir("model")
    with Run("ckpt", remotes=Publish("adapter", format="peft")) as run:
        run.save(2, {"model": adapted()})
    assert torch.equal(logits(PeftModel.from_pretrained(gpt2(), "adapter")), logits(adapted()))
