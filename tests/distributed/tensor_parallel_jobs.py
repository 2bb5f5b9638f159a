"""Llama 4 under transformers' tensor parallelism. For `tests.helpers.warm`, whose process has imported transformers."""

import os

import torch
import torch.distributed.checkpoint as dcp
import transformers

from casckpt import Run, Store
from casckpt.integrations.dcp import StoreReader, StoreWriter
from tests.helpers.launching import assert_same, launch


def llama4(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "intermediate_size_mlp": 24, "head_dim": 4, "vocab_size": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2}
    return transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes, **counts))


def _on_rank(rank):
    os.environ["LOCAL_RANK"] = str(rank)
    saved, resumed, loaded = (
        transformers.Llama4ForCausalLM.from_pretrained(name, tp_size=2) for name in ("saved", "other", "other")
    )
    assert saved.model.layers[0].feed_forward.experts.gate_up_proj.placements[0].split_factor == 2
    with Run("run") as run:
        run.save(1, {"model": saved})
        run.resume({"model": resumed})
    dcp.save({"model": saved}, storage_writer=StoreWriter("dcp", 1))
    dcp.load({"model": loaded}, storage_reader=StoreReader("dcp"))
    with torch.no_grad():
        first, *others = (model(torch.arange(6)[None]).logits for model in (saved, resumed, loaded))
    assert_same(others, [first, first])


def save_and_resume():
    whole = llama4(0)
    whole.save_pretrained("saved")
    llama4(1).save_pretrained("other")
    launch(2, _on_rank, forks=True)
    for store in "run", "dcp":
        assert_same(dict(Store(store).load()["model"]), dict(whole.state_dict()))
