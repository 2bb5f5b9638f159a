"""Ranks on nodes that share nothing but a remote. Each node is a folder; tests/helpers/hosts.py has real ones."""

import os
from collections import Counter

import torch
import torch.distributed as dist
from torch import nn

from casckpt._backends.folder import FolderBackend
from casckpt._distributed.connection import Connection
from tests.helpers.dtensors import Shard, distribute_tensor

ROWS = 12
SIZE = 4 * ROWS * 4 * 10_000
"""Of all four tensors."""


def whole(step):
    """A few of the values change from step to step."""
    values = torch.randn(4, ROWS, 10_000, generator=torch.Generator().manual_seed(0))
    values[..., :step] += 1
    return {f"w{number}": tensor for number, tensor in enumerate(values)}


def noisy(step):
    values = torch.randn(4, ROWS, 10_000, generator=torch.Generator().manual_seed(step))
    return {f"w{number}": tensor for number, tensor in enumerate(values)}


def sharded(tensors, mesh=None, placements=(Shard(0),)):  # noqa: B008
    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return {name: distribute_tensor(tensor, mesh, placements) for name, tensor in tensors.items()}


def gathered(state):
    return {name: tensor.full_tensor() for name, tensor in state.items()}


def replica(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(200, 200) for _ in range(12)))


def traffic(remote):
    """From now on, counts the bytes of packs that this process puts and gets there, and of its messages."""
    counts, put, get, send = Counter(), FolderBackend.put, FolderBackend.get, Connection.send

    def counted_put(self, name, parts):
        if self.url == os.fspath(remote) and name.startswith("packs/"):
            counts["put"] += sum(memoryview(part).nbytes for part in parts)
        put(self, name, parts)

    def counted_get(self, name, *span):
        data = get(self, name, *span)
        if self.url == os.fspath(remote) and name.startswith("packs/"):
            counts.update(got=len(data), indexes=data.startswith(b"CASCKPTi"))
        return data

    def counted_send(self, channel, rank, value):
        counts["told"] += len(repr(value))
        send(self, channel, rank, value)

    FolderBackend.put, FolderBackend.get, Connection.send = counted_put, counted_get, counted_send
    return counts


def of_each_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def before_each_put(url, action):
    put = FolderBackend.put

    def patched(self, name, parts):
        if self.url == os.fspath(url) and name.startswith("packs/"):
            action()
        put(self, name, parts)

    FolderBackend.put = patched
