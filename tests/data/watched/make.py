"""Writes `out`, and `store` with the `casckpt watch` of commit 2e3026c: python make.py CHECKOUT_OF_THAT_COMMIT"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

here = Path(__file__).parent.resolve()
for step in (10, 20, 30):
    (folder := here / "out" / f"checkpoint-{step}").mkdir(parents=True)
    save_file({"w": np.full(2000, step, np.float32)}, folder / "model.safetensors")
    state = {"global_step": step, "best_model_checkpoint": "out/checkpoint-10"}
    (folder / "trainer_state.json").write_text(json.dumps(state))
(here / "out" / "config.json").write_text("{}")
command = [sys.executable, "-m", "casckpt", "watch", here / "out", here / "store", "--once", "--keep-last", "1"]
subprocess.run(command, cwd=sys.argv[1], env=os.environ | {"PYTHONPATH": sys.argv[1]}, check=True)
