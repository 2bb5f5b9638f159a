"""A trainer that knows nothing of casckpt. It resumes from the newest file in its folder: python train.py OUT"""

import sys
from pathlib import Path

import numpy as np

out = Path(sys.argv[1])
out.mkdir(exist_ok=True)
start = max((int(path.stem.removeprefix("step-")) for path in out.glob("step-*.npy")), default=0)
weights = np.load(out / f"step-{start}.npy") if start else np.zeros(1000)
print(f"starting after step {start}")

for step in range(start + 1, 31):
    weights += 0.1 * (1 - weights)
    if step % 10 == 0:
        np.save(out / f"step-{step}.npy", weights)
