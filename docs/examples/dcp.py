"""torch.distributed.checkpoint on a store that all ranks see: torchrun --nproc-per-node 2 dcp.py STORE"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import casckpt
from casckpt.integrations.dcp import StoreReader, StoreWriter

(store,) = sys.argv[1:]
total = 20

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
for_saves = dist.new_group(backend="gloo")  # async_save talks to the other ranks while training goes on

torch.manual_seed(0)
data = torch.randn(total + 1, 24, 64)
model = nn.Sequential(nn.Linear(64, 500), nn.Tanh(), nn.Linear(500, 64))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.AdamW(model.parameters())


def current_state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


try:
    reader = StoreReader(store)
except casckpt.NotFoundError:
    start = 0
else:
    start, state = reader.step, current_state()
    dcp.load(state, storage_reader=reader)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

saving = None
for step in range(start + 1, total + 1):
    batch = data[step, rank::ranks]
    loss = nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 0:
        if saving:
            saving.result()
        writer = StoreWriter(store, step, keep=casckpt.Keep(last=2), metrics={"loss": loss})
        saving = dcp.async_save(current_state(), storage_writer=writer, process_group=for_saves)

if saving:
    saving.result()
dist.destroy_process_group()
