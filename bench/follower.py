"""A follower of weights-bf16 on MinIO, against a safetensors file for each step; and what a slice costs.

Bytes are counted by a proxy, outside casckpt. Times are taken without the proxy, while the trainer is idle.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, median

import boto3
import numpy as np
import safetensors.torch
import torch
from blake3 import blake3

import casckpt
from bench.harness import Options, Results, folder_bytes, in_turn, isolated, log, raw, require_same, scratch, seconds
from bench.remote import pointed_at
from bench.tables import Target, megabytes, number, spread, table, targets_table
from bench.workloads import WEIGHTS_BF16, State, Workload, flatten, plain_bytes, unflatten
from casckpt._backends.urls import open_backend
from casckpt._format.contents import CHUNK_SIZE
from casckpt._store.repo.repo import Repository
from tests import hosts
from tests.servers.buckets import BUCKET, S3Server
from tests.servers.loopback import Proxy

STEPS = range(60, 81)
CAPPED_STEPS, CAPPED_RATE = range(60, 65), 125_000_000
LOOPBACK, CAPPED = "loopback", "capped at 1 Gbit/s"
EMBEDDING = "transformer.wte.weight"
SLICES = {
    "one row": np.s_[7],
    "1,000 rows": np.s_[2000:3000],
    "the first and last row": np.s_[[0, -1]],
    "one column": np.s_[:, 5],
}
KEY = "plain/model.safetensors"


def _blank(state: State) -> State:
    return unflatten((key, torch.zeros_like(tensor)) for key, tensor in flatten(state))


class Follower:
    name = "casckpt: follow and load_into"

    def __init__(self, url: str, folder: Path, state: State) -> None:
        self.live, self._store = state, casckpt.Store(url, cache=folder)
        self._steps = self._store.follow()

    def update(self) -> None:
        self._store.load_into(self.live, next(self._steps).ref)


class ThroughFile:
    """It is told that the file is there, so it lists nothing."""

    name = "safetensors: download_file and load_file"

    def __init__(self, url: str, folder: Path, state: State) -> None:
        self.live, self._client, self._path = state, boto3.Session().client("s3"), folder

    def read(self) -> dict[str, torch.Tensor]:
        self._client.download_file(BUCKET, KEY, str(self._path))
        loaded = safetensors.torch.load_file(self._path)
        self._path.unlink()  # Replacing it would make the file system write the next one out at once.
        return loaded

    def update(self) -> None:
        loaded = self.read()
        for key, tensor in flatten(self.live):
            tensor.copy_(loaded[key])


class InMemory(ThroughFile):
    name = "safetensors: get_object and load"

    def read(self) -> dict[str, torch.Tensor]:
        return safetensors.torch.load(self._client.get_object(Bucket=BUCKET, Key=KEY)["Body"].read())


def _pushed(workload: Workload, steps: Sequence[int], folder: Path, url: str) -> Iterator[State]:
    """The state of each step, once the remote has it."""
    state = workload.load(steps[0])
    with casckpt.Run(folder / "trainer", keep=casckpt.Keep(last=2), remotes=[url]) as run:
        for step in steps:
            run.save(step, workload.advance(state, step))
            run.wait()
            yield state


def _times(workload: Workload, steps: Sequence[int], samples: int, url: str) -> Results:
    """For each way and step. A follower's time depends on the step, so it is the median over several followers."""
    with scratch() as folder:
        first, client = workload.load(steps[0]), boto3.Session().client("s3")
        ways = {
            way.name: [way(url, folder / f"{way.__name__}-{sample}", _blank(first)) for sample in range(count)]
            for way, count in ((Follower, samples), (ThroughFile, 1), (InMemory, 1))
        }
        times: Results = {name: [] for name in ways}
        for turn, state in enumerate(_pushed(workload, steps, folder, url)):
            client.put_object(Bucket=BUCKET, Key=KEY, Body=safetensors.torch.save(dict(flatten(state))))
            for name in in_turn([*ways], turn):
                times[name].append(median(seconds(receiver.update) for receiver in ways[name]))
                for receiver in ways[name]:
                    require_same(state, receiver.live)
    return times


def _capped_times(workload: Workload) -> Results:
    with scratch() as folder, hosts.Cluster(folder) as cluster:
        url = cluster.add_minio().new_url()
        return cluster.add(rate=CAPPED_RATE).call(_times, workload, CAPPED_STEPS, 1, url)


def _slice(proxy: Proxy, url: str, tensor: torch.Tensor, index: object) -> Results:
    """In a new `Store`. What it needs is worked out from the tensor itself, and from the packs' own indexes."""
    bits, repo = raw(tensor).view("u2").reshape(tensor.shape), Repository(open_backend(url), 0)
    repo.refresh()
    repo.read_indexes()
    numbers = np.unique(np.arange(bits.size, dtype="u4").reshape(bits.shape)[index] // (CHUNK_SIZE // 2))
    ids = (blake3(raw(tensor)[start : start + CHUNK_SIZE].data).digest() for start in numbers * CHUNK_SIZE)
    needed = sum(entry.length for entry in {entry for chunk in ids for entry in repo.index.delta_chain(chunk)})
    with casckpt.Store(url) as store:
        proxy.reset_counts()
        lazy = store.open()[f"model.{EMBEDDING}"]
        if not np.array_equal(lazy[index].view("u2"), bits[index]):
            raise ValueError("the slice is unlike what was saved")
        first = proxy.bytes_down
        lazy = store.open()[f"model.{EMBEDDING}"]
        proxy.reset_counts()
        lazy[index]
    return {"chunks": len(numbers), "needed": needed, "first": first, "later": proxy.bytes_down}


def _traffic(proxy: Proxy, workload: Workload) -> Results:
    url, shares, held = proxy.new_url(), [], []
    with scratch() as folder:
        follower = Follower(url, folder / "cache", _blank(workload.load(STEPS[0])))
        for state in _pushed(workload, STEPS, folder, url):
            proxy.reset_counts()
            follower.update()
            require_same(state, follower.live)
            shares.append((proxy.bytes_up + proxy.bytes_down) / plain_bytes(state))
            held.append(folder_bytes(folder / "cache") / plain_bytes(state))
            requests = proxy.count()
    slices = {name: _slice(proxy, url, state["model"][EMBEDDING], index) for name, index in SLICES.items()}
    return {"shares": shares, "held": max(held), "requests": requests, "slices": slices}


def measure(options: Options) -> Results:
    workload = options.sized(WEIGHTS_BF16)
    with S3Server("minio") as server:
        log(f"follower: times on {LOOPBACK}")
        with pointed_at(server):
            times = {LOOPBACK: _times(workload, STEPS, options.samples, server.new_url())}
        log("follower: bytes")
        with Proxy(server) as proxy, pointed_at(proxy):
            traffic = _traffic(proxy, workload)
    log(f"follower: times {CAPPED}: {hosts.obstacle() or 'starting test hosts'}")
    if not hosts.obstacle():
        # The job is a fork, and torch's threads would not survive one.
        times[CAPPED] = isolated(_capped_times, workload)
    return {"times": times, "traffic": traffic}


def report(results: Results) -> Iterator[str]:
    traffic, times = results["traffic"], results["times"]
    cold, *later = traffic["shares"]
    yield table(
        "Seconds until a step is in the live model: weights-bf16, saved at every step under Keep(last=2)",
        ["Link", "Way", "Steps", "The first", "Later ones"],
        (
            [link, name, len(samples), number(samples[0]), spread(samples[1:])]
            for link, ways in times.items()
            for name, samples in ways.items()
        ),
        "Counted from a look at the store that finds the step. Pauses between looks are not included.",
    )
    rows = [
        ["Fetched for the first step, with an empty cache", number(cold)],
        ["Fetched for each later step", spread(later)],
        ["The most that the cache held", number(traffic["held"])],
        ["Requests for the last step", traffic["requests"]],
    ]
    yield table("The follower's bytes, as shares of plain", ["Measure", "Figure"], rows)
    slices = traffic["slices"]
    yield table(
        f"Slices of the embedding at step {STEPS[-1]}",
        ["Slice", "Chunks", "Stored, with their links", "Fetched", "By a new Store, with open and the indexes"],
        (
            [name, each["chunks"], *(megabytes(each[key]) for key in ("needed", "later", "first"))]
            for name, each in slices.items()
        ),
    )
    targets = [Target("Fetched for a later step, on average", mean(later), 0.033)]
    for link in (LOOPBACK, CAPPED):
        ways = dict(times.get(link, {}))
        own = ways.pop(Follower.name, [])
        ratios = [ours / min(median(theirs[1:]) for theirs in ways.values()) for ours in own[1:]]
        for what, pick in (("median", median), ("slowest", max)):
            measure = f"{link}: the {what} later step, over the median of the faster way with safetensors"
            targets.append(Target(measure, pick(ratios) if ratios else None, 1, "x", "under"))
    worst = max(each["later"] / each["needed"] for each in slices.values())
    targets.append(Target("A slice, over the chunks that it touches and their links", worst, 1.02, "x"))
    yield targets_table("Follower targets", targets)
