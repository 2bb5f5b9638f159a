"""DDP, with or without a shared disk: torchrun --nproc-per-node 2 ddp.py STORE REMOTE"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import casckpt

store, remote = sys.argv[1:]
total = 20

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
data = torch.randn(2048, 64)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 512), nn.Dropout(0.1), nn.Linear(512, 64)))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)
loader = StatefulDataLoader(data[rank::ranks], batch_size=16, shuffle=True)

# The model and optimizer are stored once; the loader and the random number generators for each rank.
state = {"model": model, "optimizer": optimizer, "loader": loader}
with casckpt.Run(store, keep=casckpt.Keep(last=2), remotes=[remote], every=5) as run:
    start = run.resume(state)
    for step, batch in zip(range(start + 1, total + 1), loader, strict=False):
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if run.due(step) or step == total:
            run.save(step, state, metrics={"loss": loss})
        if run.should_stop:
            break

dist.destroy_process_group()
