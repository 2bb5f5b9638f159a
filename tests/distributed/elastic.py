"""FSDP2 under torchrun, on test hosts that share only MinIO. This file is also the training script."""

import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import run as torchrun
from torch.distributed.fsdp import fully_shard

import casckpt
from tests.helpers.hosts import Cluster, on_ranks, results
from tests.helpers.runs import eventually

HOSTS, STEPS, EVERY, PORT = 4, 24, 2, 29400
_STEP_SECONDS = 0.2
_FIRST_SEED = 2  # This one picks the first host, which has rank 0.


def _build():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 250), nn.Dropout(0.1), nn.Linear(250, 64))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    torch.manual_seed(1 + dist.get_rank())
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def _step(state):
    batch = torch.randn(8, 64)
    nn.functional.mse_loss(state["model"](batch), batch).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def _digest(state):
    """Of the whole weights and moments, so it does not depend on the number of ranks."""
    tensors = [
        tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        for parameter in state["model"].parameters()
        for tensor in (parameter.detach(), *(value for _, value in sorted(state["optimizer"].state[parameter].items())))
    ]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def _note(**facts):
    with open("notes", "a") as notes:
        print(json.dumps(facts), file=notes)


def _noted(host, key):
    lines = (host.disk / "notes").read_text().split("\n")[:-1] if (host.disk / "notes").exists() else []
    return [facts[key] for facts in map(json.loads, lines) if key in facts]


def train(remote):
    state = _build()
    with casckpt.Run("ckpt", remotes=[remote], keep=casckpt.Keep(last=2), every=EVERY) as run:
        start = run.resume(state)
        _note(start=start, rank=dist.get_rank())
        for step in range(start + 1, STEPS + 1):
            _step(state)
            _note(step=step)
            time.sleep(_STEP_SECONDS)
            if run.due(step):
                run.save(step, state)
            if step == EVERY:  # So that there is a step to resume, however slow the machine.
                run.wait()
    _note(digest=_digest(state))


def _unbroken(rank):
    state = _build()
    for _ in range(STEPS):
        _step(state)
    return _digest(state)


def _resumed(rank, remote):
    state = _build()
    with casckpt.Run("ckpt", remotes=[remote]) as run:
        return run.resume(state), _digest(state)


def _serve_rendezvous():
    _store = dist.TCPStore("localhost", PORT, is_master=True, wait_for_workers=False)
    time.sleep(3600)


def _torchrun(rendezvous, remote):
    # Otherwise the agents that survive keep the address of their first store, and a newcomer never learns it.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    options = {
        "nnodes": HOSTS,
        "max-restarts": 5,
        "rdzv-backend": "c10d",
        "rdzv-endpoint": f"{rendezvous}:{PORT}",
        "rdzv-id": "test",
        "rdzv-conf": "is_host=0,keep_alive_interval=2,keep_alive_max_attempt=5",
        # Forked workers need not import torch again.
        "start-method": "fork",
    }
    torchrun.main([*(f"--{name}={value}" for name, value in options.items()), "--run-path", __file__, remote])


def _inspect(remote):
    store = casckpt.Store(remote)
    return [info.step for info in store.ls()], not store.verify().damaged


def _pushed(remote):
    return max((info.step for info in casckpt.Store(remote).ls()), default=0)


def lose_a_host(seed):
    """Kills one host at a random moment, and gives torchrun an empty one in its place."""
    signal.alarm(600)  # Longer than other jobs get: torchrun alone waits 40 s for the lost host and its peers.
    chance = random.Random(seed + _FIRST_SEED)
    with Cluster(Path.cwd()) as cluster:
        remote, rendezvous = cluster.add_minio().new_url(), cluster.add()
        rendezvous.start(_serve_rendezvous)
        agents = {
            host: host.start(_torchrun, rendezvous.name, remote) for host in [cluster.add() for _ in range(HOSTS)]
        }
        victim, step = chance.choice([*agents]), chance.randrange(3 * EVERY, STEPS - 2 * EVERY)
        eventually(lambda: step in _noted(victim, "step"))
        time.sleep(chance.uniform(0, EVERY * _STEP_SECONDS))
        victim.kill()
        del agents[victim]
        pushed = rendezvous.call(_pushed, remote)
        newcomer = cluster.add()
        agents[newcomer] = newcomer.start(_torchrun, rendezvous.name, remote)
        results([*agents.values()], timeout=400)
        steps, is_intact = rendezvous.call(_inspect, remote)
        return dict(
            lost_rank=_noted(victim, "rank")[-1],
            lost_at=_noted(victim, "step")[-1],
            pushed=pushed,
            resumed_from=_noted(newcomer, "start"),
            digests=[digest for host in agents for digest in _noted(host, "digest")],
            steps=steps,
            is_intact=is_intact,
            unbroken=on_ranks([rendezvous] * HOSTS, _unbroken)[0],
            # The two have a part of the step on their disks.
            on_fewer=[
                on_ranks(hosts, _resumed, remote)
                for hosts in ([cluster.add()], [*agents][1:3], [cluster.add() for _ in range(3)])
            ],
        )


if __name__ == "__main__":
    train(*sys.argv[1:])
