"""Llama 4 under transformers' tensor parallelism. For `tests.helpers.warm`, whose process has imported transformers."""

import multiprocessing
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

from casckpt import Run, Store
from casckpt.integrations.dcp import StoreReader, StoreWriter
from tests.helpers.launching import LOOPBACK, assert_same, free_port


def llama4(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "intermediate_size_mlp": 24, "head_dim": 4, "vocab_size": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2}
    return transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes, **counts))


def _on_rank(rank, environment):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    dist.init_process_group("gloo")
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
    environment = LOOPBACK | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [multiprocessing.get_context("fork").Process(target=_on_rank, args=(rank, environment)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(150)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    for store in "run", "dcp":
        assert_same(dict(Store(store).load()["model"]), dict(whole.state_dict()))
