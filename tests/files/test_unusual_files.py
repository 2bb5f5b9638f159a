"""Files of particular libraries that need more than their format's plain reading."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from casckpt import CasckptWarning, Run, Store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch, without_syncing):
    monkeypatch.chdir(tmp_path)


def test_a_second_adapter_in_a_folder_of_its_own_resumes():
    peft = pytest.importorskip("peft")

    def with_two_adapters(seed):
        torch.manual_seed(0)
        base = torch.nn.Sequential(torch.nn.Linear(8, 8))
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        model.add_adapter("ref", config)
        return model

    saved, model = with_two_adapters(1), with_two_adapters(2)
    saved.save_pretrained("old")
    Store("ckpt").save("old", 1)
    with Run("ckpt") as run:
        assert run.resume({"model": model}) == 1
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_pickled_modules_plain_attributes_are_not_exported():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    model.stride = model[0].anchors = torch.ones(40)
    torch.save({"model": model}, "last.pt")
    Store("ckpt").save("last.pt", 1)
    Store("ckpt").export(1, "out", only="model")
    assert load_file("out/model.safetensors").keys() == model.state_dict().keys()


def test_hydras_containers_load_as_lists_and_dicts():
    omegaconf = pytest.importorskip("omegaconf")
    settings = {"sizes": [1, 2, [3]], "net": {"name": "a", "dropout": None}}
    torch.save({"w": torch.ones(2), "hyper_parameters": omegaconf.OmegaConf.create(settings)}, "last.ckpt")
    Store("ckpt").save("last.ckpt", 1)
    assert Store("ckpt").load()["hyper_parameters"] == settings


def test_one_tensor_of_four_bit_floats_does_not_hide_the_others(tmp_path):
    values = np.arange(40, dtype=np.float32)
    entries = {
        "packed": {"dtype": "F4", "shape": [16], "data_offsets": [0, 8]},
        "w": {"dtype": "F32", "shape": [40], "data_offsets": [8, 168]},
    }
    header = json.dumps(entries).encode()
    (tmp_path / "m.safetensors").write_bytes(
        data := len(header).to_bytes(8, "little") + header + b"4" * 8 + values.tobytes()
    )
    (store := Store("ckpt")).save("m.safetensors", 1)
    with pytest.warns(CasckptWarning, match="F4"):
        assert np.array_equal(store.load()["w"], values)
    with pytest.raises(ValueError, match="packed"):
        store.export(1, "out")
    assert store.export(1, "out", only="w").tensors == 1
    store.restore(1, "back")
    assert (tmp_path / "back" / "m.safetensors").read_bytes() == data
