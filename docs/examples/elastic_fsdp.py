"""FSDP2 that torchrun can restart, on nodes with a STORE each: torchrun ... elastic_fsdp.py STORE REMOTE"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import casckpt

store, remote = sys.argv[1:]
total = 20

# torchrun keeps its key-value store through a restart, so each attempt needs keys of its own.
keys, rank, ranks = next(dist.rendezvous("env://"))
attempt = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), keys)
dist.init_process_group("gloo", store=attempt, rank=rank, world_size=ranks)

torch.manual_seed(0)
data = torch.randn(total + 1, 24, 64)
model = nn.Sequential(nn.Linear(64, 500), nn.Dropout(0.1), nn.Linear(500, 64))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)

state = {"model": model, "optimizer": optimizer}
with casckpt.Run(store, keep=casckpt.Keep(last=2), remotes=[remote], every=5) as run:
    for step in range(run.resume(state) + 1, total + 1):
        batch = data[step, rank::ranks]
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if run.due(step) or step == total:
            run.save(step, state, metrics={"loss": loss})
        if run.should_stop:
            break

dist.destroy_process_group()
