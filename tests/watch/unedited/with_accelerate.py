"""An ordinary Accelerate loop."""

from pathlib import Path

import torch
from accelerate import Accelerator

torch.manual_seed(0)
accelerator = Accelerator(cpu=True)
model = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Dropout(), torch.nn.Linear(256, 16))
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, scheduler = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 10))
start = max((int(path.name.removeprefix("step_")) for path in Path("out").glob("step_*")), default=0)
if start:
    accelerator.load_state(f"out/step_{start}")
for step in range(start + 1, 33):
    batch = torch.randn(4, 16)
    accelerator.backward((model(batch) - batch).square().mean())
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        accelerator.save_state(f"out/step_{step}")
print("result", [tensor.double().sum().item() for tensor in model.parameters()])
