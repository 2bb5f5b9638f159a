"""Trains a small language model on Python's own source, kills it, and resumes it on an empty disk.

    python demo.py [--steps N]

It works offline, in a temporary folder. `train` is the part to copy.
"""

import argparse
import hashlib
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import casckpt

CONTEXT, WIDTH, BATCH, SAVES = 64, 128, 8, 8


class ByteTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text):
        hidden = self.bytes(text) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, nn.Transformer.generate_square_subsequent_mask(CONTEXT), is_causal=True)
        return self.head(hidden)


def train(store, remotes, total, after_step=lambda run, step: None):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    text = torch.tensor(list(Path(argparse.__file__).read_bytes())).unfold(0, CONTEXT + 1, 1)
    model = ByteTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with casckpt.Run(store, remotes=remotes, every=total // SAVES) as run:
        for step in range(run.resume(state) + 1, total + 1):
            batch = text[torch.randint(len(text), (BATCH,))]
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if run.due(step) or step == total:
                run.save(step, state, metrics={"loss": loss})
                print(f"   step {step:3}  loss {loss.item():.3f}  saved", flush=True)
            after_step(run, step)
            if run.should_stop:
                break
    return state


def train_until_killed(store, remote, total, halfway):
    def tell(run, step):
        if step == total // 2:
            run.wait()  # So that the remote has a step, however slow this machine is.
            halfway.send(step)

    train(store, [remote], total, tell)


def fingerprint(state):
    moments = [tensor for entry in state["optimizer"].state.values() for _, tensor in sorted(entry.items())]
    tensors = [*state["model"].state_dict().values(), *moments]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


def main(folder, total):
    disk, remote = folder / "disk", folder / "remote"

    print("1. Training, with a folder as the remote")
    processes = multiprocessing.get_context("spawn")
    heard, halfway = processes.Pipe(duplex=False)
    process = processes.Process(target=train_until_killed, args=(disk, remote, total, halfway))
    process.start()
    halfway.close()
    heard.recv()
    process.kill()
    process.join()
    shutil.rmtree(disk)
    print("   killed with SIGKILL, and its disk erased")

    print(f"2. Resuming on an empty disk, from step {casckpt.Store(remote).info().step} of the remote")
    resumed = fingerprint(train(disk, [remote], total))

    print("3. The same training, unbroken")
    state = train(folder / "unbroken", [], total)
    print(f"\nWeights and optimizer state: resumed {resumed}, unbroken {fingerprint(state)}")
    if resumed != fingerprint(state):
        sys.exit("They differ.")
    print("They are bit-identical.")

    torch.save({name: part.state_dict() for name, part in state.items()}, folder / "plain.pt")
    count = len(casckpt.Store(remote).ls())
    plain = count * (folder / "plain.pt").stat().st_size
    stored = sum(file.stat().st_size for file in remote.rglob("*") if file.is_file())
    print(f"\n{count} checkpoints as torch.save files: {plain:>12,} bytes")
    print(f"{count} checkpoints in the remote:       {stored:>12,} bytes ({stored / plain:.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=120)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), max(parser.parse_args().steps, SAVES))
