"""A plain torch loop. Kill it at any point and run it again: it ends with the same bits.

python plain_loop.py REMOTE      a folder, s3://..., gs://... or hf://...
"""

import sys

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import casckpt

TOTAL = 60

torch.manual_seed(0)
inputs = torch.randn(200, 16)
data = torch.utils.data.TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
loader = StatefulDataLoader(data, batch_size=8, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TOTAL)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}


def batches():
    while True:
        yield from loader


with casckpt.Run("ckpt", keep=casckpt.Keep(last=2, best="loss"), remotes=[sys.argv[1]], every=10) as run:
    steps = range(run.resume(state) + 1, TOTAL + 1)
    for step, (x, y) in zip(steps, batches(), strict=False):
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")
        if run.due(step) or step == TOTAL:
            run.save(step, state, metrics={"loss": loss})
        if run.should_stop:
            break
