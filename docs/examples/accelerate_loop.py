"""A loop under Accelerate, with gradient accumulation. Killed and run again, it ends with the same bits.

python accelerate_loop.py REMOTE      or: accelerate launch accelerate_loop.py REMOTE
"""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration

import casckpt

TOTAL = 60

loading = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)
accelerator = Accelerator(gradient_accumulation_steps=2, dataloader_config=loading)
torch.manual_seed(0)
inputs = torch.randn(200, 16)
data = torch.utils.data.TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TOTAL * accelerator.num_processes)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
state = {"accelerator": accelerator}


def updates():
    """Yields a loss after each update of the weights, when no gradients are left to save."""
    while True:
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = torch.nn.functional.mse_loss(model(x), y)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                yield loss


with casckpt.Run("ckpt", keep=casckpt.Keep(last=2), remotes=[sys.argv[1]], every=10) as run:
    for step, loss in zip(range(run.resume(state) + 1, TOTAL + 1), updates(), strict=False):
        accelerator.print(f"step {step}: loss {loss.item():.4f}")
        if run.due(step) or step == TOTAL:
            run.save(step, state)
        if run.should_stop:
            break
