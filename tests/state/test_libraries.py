"""Libraries whose state is more than dicts of plain tensors: bitsandbytes, torchao, GaLore, Hydra and MMEngine."""

import bitsandbytes
import galore_torch
import hydra
import omegaconf
import pytest
import torch
import torchao.optim
from mmengine.logging import MessageHub
from torch import nn, optim
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import casckpt
from tests.helpers.resuming import assert_resumes_twice, resume, save, start, train


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(64, 4), nn.Linear(4, 64))

    def forward(self, inputs):
        with torch.no_grad():
            frozen = self.base(inputs)
        return frozen + self.adapter(inputs)


def under_lora(base):
    model = Lora(base)
    return {"model": model, "optimizer": optim.AdamW(model.adapter.parameters())}


def four_bit(pretrained_seed=0, **options):
    with torch.random.fork_rng():
        torch.manual_seed(pretrained_seed)
        return bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32, quant_type="nf4", **options).to("cpu")


@pytest.mark.parametrize("compress_statistics", [False, True])
def test_qlora(tmp_path, compress_statistics):
    assert_resumes_twice(tmp_path, lambda: under_lora(four_bit(compress_statistics=compress_statistics)))


def test_four_bit_weights_never_meet_the_scales_of_other_weights(tmp_path):
    """`Linear4bit` saves its scales, but its loader ignores them."""
    inputs, saved = torch.randn(4, 64), four_bit(compress_statistics=False)
    save(tmp_path / "plain", {"model": saved})
    assert torch.equal(
        resume(tmp_path / "plain", {"model": four_bit(1, compress_statistics=False)})["model"](inputs), saved(inputs)
    )
    # Compressed scales have an offset that cannot be written from outside.
    save(tmp_path / "compressed", {"model": four_bit()})
    other = four_bit(1)
    before = other(inputs)
    with pytest.raises(casckpt.CasckptError, match=r"(?s)nothing was restored.*same pretrained weights"):
        resume(tmp_path / "compressed", {"model": other})
    assert torch.equal(other(inputs), before)


def test_another_four_bit_base_is_refused_before_any_entry_changes(tmp_path):
    def build(seed):
        state = {"epoch": seed, "history": [seed], **under_lora(four_bit(seed))}
        # As in Transformers' models, whose hooks may adapt whatever else differs.
        state["model"]._register_load_state_dict_pre_hook(lambda *_: None)
        return state

    save(tmp_path, build(0))
    state, inputs = build(1), torch.randn(4, 64)
    before = state["model"](inputs)
    with pytest.raises(casckpt.CasckptError, match=r"(?s)nothing was restored.*same pretrained weights"):
        resume(tmp_path, state)
    assert (state["epoch"], state["history"]) == (1, [1]) and torch.equal(state["model"](inputs), before)


def with_galore(model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    projected = {"params": matrices, "rank": 2, "update_proj_gap": 4, "scale": 0.25, "proj_type": "std"}
    return galore_torch.GaLoreAdamW([projected], no_deprecation_warning=True)


OPTIMIZERS = {
    "torchao 8 bits": lambda model: torchao.optim.AdamW8bit(model.parameters()),
    "torchao 4 bits": lambda model: torchao.optim.AdamW4bit(model.parameters()),
    "bitsandbytes 8 bits": lambda model: bitsandbytes.optim.AdamW8bit(model.parameters()),
    "GaLore": with_galore,
}


def training(make_optimizer):
    model = network()
    return {"model": model, "optimizer": make_optimizer(model)}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_with_subclasses_or_helpers_in_its_state(tmp_path, make):
    assert_resumes_twice(tmp_path, lambda: training(make))


@pytest.mark.parametrize("name", ["torchao 8 bits", "GaLore"])
@pytest.mark.parametrize("way", ["load", "resume"])
def test_such_a_state_dict_taken_by_hand(tmp_path, name, way):
    def state_dicts(state):
        return {key: value.state_dict() for key, value in state.items()}

    original = start(lambda: training(OPTIMIZERS[name]), 0)
    train(original)
    save(tmp_path, state_dicts(original))
    fresh = training(OPTIMIZERS[name])
    loaded = casckpt.Store(tmp_path).load() if way == "load" else resume(tmp_path, state_dicts(fresh))
    for key, value in fresh.items():
        value.load_state_dict(loaded[key])
    assert start(lambda: train(fresh), 1) == start(lambda: train(original), 1)


def test_int8_weights(tmp_path):
    def build():
        base = nn.Sequential(nn.Linear(64, 64))
        quantize_(base, Int8WeightOnlyConfig())
        return under_lora(base)

    weight = assert_resumes_twice(tmp_path, build)["model"].base[0].weight
    assert type(weight).__module__.startswith("torchao")


def hydra_config(folder, *overrides):
    folder.mkdir(exist_ok=True)
    (folder / "job.yaml").write_text("lr: 0.1\nsizes: [1, 2]\ndata: {root: '???', rate: '${lr}'}\n")
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("job", overrides)


def test_a_hydra_config_in_the_state(tmp_path):
    save(tmp_path / "store", {"config": hydra_config(tmp_path / "conf", "lr=0.5", "sizes=[3,4,5]")})
    expected = {"lr": 0.5, "sizes": [3, 4, 5], "data": {"root": None, "rate": 0.5}}
    assert casckpt.Store(tmp_path / "store").load()["config"] == expected
    config = hydra_config(tmp_path / "conf")
    assert resume(tmp_path / "store", {"config": config})["config"] is config
    assert type(config) is omegaconf.DictConfig and omegaconf.OmegaConf.is_missing(config.data, "root")
    assert (config.lr, config.sizes, config.data.rate) == (0.5, [3, 4, 5], 0.5)


def test_a_hydra_config_as_the_config(tmp_path):
    save(tmp_path / "store", {"n": 1}, config=hydra_config(tmp_path / "conf"))
    with casckpt.Run(tmp_path / "store", config=hydra_config(tmp_path / "conf")) as run:
        assert run.resume({"n": 0}) == 1
    with casckpt.Run(tmp_path / "store", config=hydra_config(tmp_path / "conf", "lr=0.2")) as run:  # noqa: SIM117
        with pytest.raises(casckpt.CasckptError, match="lr"):
            run.resume({"n": 0})


def test_a_hydra_config_with_references_that_lead_nowhere(tmp_path):
    def build(rate):
        return omegaconf.OmegaConf.create({"rate": rate, "folder": "${paths.root}", "sizes": [1, "???"]})

    save(tmp_path, {"config": build(0.5)})
    config = resume(tmp_path, {"config": build(0.1)})["config"]
    assert omegaconf.OmegaConf.to_container(config) == omegaconf.OmegaConf.to_container(build(0.5))


def test_a_message_hub_goes_on_with_the_logs_that_it_gathered(tmp_path):
    for restarts in range(3):
        hub = MessageHub(f"start {restarts}")
        with casckpt.Run(tmp_path) as run:
            step = run.resume({"hub": hub}) + 1
            hub.update_scalar("train/loss", 1 / step, count=step)
            hub.update_info(f"seen at {step}", {"classes": ("cat", "dog")})
            run.save(step, {"hub": hub})
    losses = hub.get_scalar("train/loss")
    assert [each.tolist() for each in losses.data] == [[1, 1 / 2, 1 / 3], [1, 2, 3]]
    assert losses.statistics("min") == 1 / 3 and hub.get_info("seen at 1") == {"classes": ("cat", "dog")}
