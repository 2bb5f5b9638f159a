"""An ordinary loop that overwrites one file."""

import os

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Dropout(), torch.nn.Linear(256, 16))
optimizer, start = torch.optim.AdamW(model.parameters()), 0
os.makedirs("out", exist_ok=True)
if os.path.exists("out/ckpt.pt"):
    saved = torch.load("out/ckpt.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["rng"])
    start = saved["iter_num"]
for step in range(start + 1, 33):
    batch = torch.randn(4, 16)
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
        torch.save(state | {"iter_num": step}, "out/ckpt.pt")
print("result", [tensor.double().sum().item() for tensor in model.parameters()])
