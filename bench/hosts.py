"""One host against four, each behind a slow link of its own: pushing a step to MinIO, and resuming it on empty disks.

The kernel counts the bytes, at each host's network interface. They include all that the ranks send one another.
"""

import gc
import importlib
import random
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from blake3 import blake3
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import casckpt
from bench.harness import Options, Results, isolated, log, raw, scratch
from bench.remote import pointed_at
from bench.tables import Target, megabytes, number, table, targets_table
from tests.hosts import Cluster, obstacle, on_ranks
from tests.servers.buckets import BUCKET, S3Server

RATE = 1_000_000
"""Bytes a second, each way. So low that the links are the limit, and not the CPUs that all the hosts share."""
HOSTS, WIDTH = 4, 512
KINDS = ("sharded", "replicated")


def _state(kind: str, layers: int, seed: int) -> dict:
    """Weights and AdamW's moments. Replicas start equal from the seed, as DDP would make them."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    if kind == "sharded":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = (parameter.detach() * 1e4).sin()
    optimizer.step()
    # With equal generators, any number of ranks can resume without a warning.
    random.seed(seed)
    np.random.seed(seed)
    return {"model": model, "optimizer": optimizer}


def _digest(state: dict) -> str:
    digest = blake3()
    for parameter, moments in state["optimizer"].state.items():
        for tensor in (parameter.detach(), moments["exp_avg"], moments["exp_avg_sq"]):
            digest.update(raw(tensor.to_local() if isinstance(tensor, DTensor) else tensor).data)
    return digest.hexdigest()


def _until_all_are_done(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def _push(rank: int, url: str, kind: str, layers: int) -> tuple[float, str]:
    state = _state(kind, layers, seed=0)
    with casckpt.Run("ckpt", remotes=[url]) as run:
        run.resume(state)
        return _until_all_are_done(lambda: (run.save(1, state), run.wait())), _digest(state)


def _resume(rank: int, url: str, kind: str, layers: int) -> tuple[float, str]:
    state = _state(kind, layers, seed=1)
    with casckpt.Run("ckpt", remotes=[url]) as run:
        return _until_all_are_done(lambda: run.resume(state)), _digest(state)


def _stored_bytes(server: S3Server, url: str) -> int:
    listing = server.client().list_objects_v2(Bucket=BUCKET, Prefix=url.rpartition("/")[2] + "/")
    return sum(entry["Size"] for entry in listing["Contents"])


def _needs_all(kind: str, phase: str) -> bool:
    return (kind, phase) == ("replicated", "resume")


def _on_hosts(cluster: Cluster, server: S3Server, count: int, kind: str, layers: int) -> Results:
    url, results, digests = server.new_url(), {}, []
    for phase, work in (("push", _push), ("resume", _resume)):
        log(f"hosts: {phase} of {kind} state on {count}")
        hosts = [cluster.add(RATE) for _ in range(count)]
        # Two ranks that need the same bytes show whether their host fetches them once.
        each = 2 if _needs_all(kind, phase) else 1
        ranks = on_ranks([host for host in hosts for _ in range(each)], work, url, kind, layers)
        results[phase] = {"seconds": ranks[0][0], "moved": [sum(host.traffic()) for host in hosts]}
        digests.append(list(dict.fromkeys(digest for _, digest in ranks)))
    if digests[0] != digests[1]:
        raise ValueError(f"{kind} state resumed unlike what was saved")
    return results | {"stored": cluster.add().call(_stored_bytes, server, url)}


def _measure(layers: int) -> Results:
    # The ranks are forks, so this spares each of them seconds of imports.
    for module in ("boto3", "torch._dynamo"):
        importlib.import_module(module)
    gc.freeze()  # Or each fork would scan, and so copy, all that was imported.
    with scratch() as folder, Cluster(folder) as cluster:
        server = cluster.add_minio()
        with pointed_at(server):
            return {kind: [_on_hosts(cluster, server, count, kind, layers) for count in (1, HOSTS)] for kind in KINDS}


def measure(options: Options) -> Results:
    if reason := obstacle():
        raise OSError(reason)
    # The ranks are forks, so their parent must have no threads and no casckpt state.
    return isolated(_measure, 2 if options.quick else 8)


def report(results: Results) -> Iterator[str]:
    rows, targets = [], []
    for kind, (one, many) in results.items():
        for phase in ("push", "resume"):
            name, times = f"{phase.capitalize()}, {kind}", (one[phase]["seconds"], many[phase]["seconds"])
            needs_all = _needs_all(kind, phase)
            share, busiest = many["stored"] / (1 if needs_all else HOSTS), max(many[phase]["moved"])
            rows.append([name, *map(number, times), *map(megabytes, (many["stored"], share, busiest))])
            if not needs_all:
                targets.append(Target(f"{name}: {HOSTS} hosts against one", times[0] / times[1], 3, "x", "at least"))
            targets.append(Target(f"{name}: the busiest host, against its share", busiest / share, 1.2, "x"))
    yield table(
        f"One step, with {RATE / 1e6:g} MB/s each way for each host",
        ["Measure", "One host (s)", f"{HOSTS} hosts (s)", "Stored", "A host's share", "Moved by the busiest"],
        rows,
        "One sample each. A push is `save` and `wait`. Every host needs all of a replicated state, so that is its "
        "share of a resume, and more hosts cannot make that faster. There each host has two ranks, and elsewhere one.",
    )
    yield targets_table("Targets for several hosts", targets)
