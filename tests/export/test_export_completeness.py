"""An export leaves nothing out without saying so."""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from casckpt import Publish, Run, Store
from tests.helpers.commands import contents_of
from tests.helpers.runs import flat, noise

pytestmark = pytest.mark.usefixtures("without_syncing")

COUNT = 1024


class Transition(NamedTuple):
    seen: np.ndarray
    reward: np.float32
    note: str


def arrays(seed):
    return [noise([seed, number], 6).reshape(2, 3) for number in range(COUNT)]


def by_index(items):
    return {str(number): item for number, item in enumerate(items)}


def test_the_arrays_of_a_long_list_are_exported_published_and_averaged(tmp_path):
    with Run(tmp_path / "s", remotes=Publish(tmp_path / "published")) as run:
        for step in (1, 2):
            run.save(step, {"model": arrays(step), "order": list(range(COUNT))})
    store = Store(tmp_path / "s")
    assert flat(load_file(tmp_path / "published/model.safetensors")) == flat(by_index(arrays(2)))
    assert store.export(1, tmp_path / "all").tensors == COUNT
    assert flat(load_file(tmp_path / "all/model.safetensors")) == flat(by_index(arrays(1)))
    store.export(1, tmp_path / "mean", only="model.7", average=2)
    mean = ((arrays(1)[7].astype("f8") + arrays(2)[7]) / 2).astype("f4")
    assert flat(load_file(tmp_path / "mean/model.safetensors")) == flat({"7": mean})


def test_packed_records_get_the_names_that_they_have_in_a_short_list(tmp_path):
    items = [Transition(seen, np.float32(number), "text") for number, seen in enumerate(arrays(0))]
    with Run(tmp_path / "s", precision={"buffer": "bf16"}) as run:
        run.save(1, {"buffer": items[:-1]})
        run.save(2, {"buffer": items})
    for step in (1, 2):
        Store(tmp_path / "s").export(step, tmp_path / str(step))
    short, long = (load_file(tmp_path / f"{step}/model.safetensors") for step in (1, 2))
    assert long.pop("1023.reward") == 1023 and long.pop("1023.seen").shape == (2, 3)
    assert flat(long) == flat(short)


def sentence_model(folder, seed, first=""):
    """The files that sentence-transformers writes. Its earlier versions have the first module in a folder too."""
    for module in (first, "1_Pooling", "2_Dense"):
        (folder / module).mkdir(parents=True, exist_ok=True)
        (folder / module / "config.json").write_text(json.dumps({"module": module}))
    (folder / "modules.json").write_text(json.dumps([{"path": path} for path in (first, "1_Pooling", "2_Dense")]))
    weights = {
        f"{first}/model.safetensors".lstrip("/"): {"embeddings.weight": noise([seed, 0])},
        "2_Dense/model.safetensors": {"linear.weight": noise([seed, 1])},
    }
    for path, tensors in weights.items():
        save_file(tensors, folder / path, {"format": "pt"})
    return weights


@pytest.mark.parametrize(("first", "only"), [("", None), ("", "model"), ("0_Transformer", "model")])
def test_modules_keep_their_folders_and_are_cast_and_averaged_too(tmp_path, first, only):
    store, models = Store(tmp_path / "s"), []
    for step in (1, 2):
        models.append(sentence_model(tmp_path / "in", step, first))
        store.save(tmp_path / "in", step)
    store.export(2, tmp_path / "out", only=only)
    assert contents_of(tmp_path / "out").keys() == contents_of(tmp_path / "in").keys()
    store.export(2, tmp_path / "mean", only=only, dtype="fp64", average=1)
    for path, tensors in models[1].items():
        assert flat(load_file(tmp_path / "out" / path)) == flat(tensors)
        mean = {name: (value.astype("f8") + models[0][path][name]) / 2 for name, value in tensors.items()}
        assert flat(load_file(tmp_path / "mean" / path)) == flat(mean)
    assert json.loads((tmp_path / "out/2_Dense/config.json").read_text()) == {"module": "2_Dense"}


@pytest.mark.parametrize("as_one_folder", [False, True])
def test_a_trainers_checkpoint_is_published_with_its_modules_and_without_its_state(tmp_path, as_one_folder):
    with Run(tmp_path / "s", remotes=Publish(tmp_path / "out")) as run:
        for step in (1, 2):
            weights = sentence_model(folder := tmp_path / f"checkpoint-{step}", step)
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
            wanted = set(contents_of(folder))
            (folder / "trainer_state.json").write_text("{}")
            (folder / "global_step").mkdir()
            save_file({"moment": noise(0)}, folder / "global_step/optimizer.safetensors")
            files = {"model": folder} if as_one_folder else {path.name: path for path in folder.iterdir()}
            run.save(step, {}, files=files)
            run.wait()
    assert {str(path) for path in set(contents_of(tmp_path / "out")) ^ wanted} == {"casckpt.json"}
    assert all(flat(load_file(tmp_path / "out" / path)) == flat(tensors) for path, tensors in weights.items())


def test_files_that_may_hold_tensors_are_left_out_only_on_request(tmp_path):
    (tmp_path / "in").mkdir()
    save_file({"w": noise(1)}, tmp_path / "in/model.safetensors")
    (tmp_path / "in/head.msgpack").write_bytes(b"\x81\xa1w\x01")
    (store := Store(tmp_path / "s")).save(tmp_path / "in", 1)
    for kind in ("safetensors", "torch"):
        with pytest.raises(ValueError, match=r"cannot read 'head\.msgpack'.*--only '\*'"):
            store.export(1, tmp_path / "out", format=kind)
    assert store.export(1, tmp_path / "out", only="*").tensors == 1


def test_a_mask_of_the_lowest_float_stays_finite_in_bfloat16(tmp_path):
    with Run(tmp_path / "s") as run:
        run.save(1, {"mask": np.array([0, np.finfo("f4").min, -np.inf], "f4")})
    Store(tmp_path / "s").export(1, tmp_path / "out", dtype="bf16")
    expected = np.array([0, ml_dtypes.finfo(ml_dtypes.bfloat16).min, -np.inf], ml_dtypes.bfloat16)
    assert (tmp_path / "out/model.safetensors").read_bytes().endswith(expected.tobytes())
