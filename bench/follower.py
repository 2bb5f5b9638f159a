"""A follower of weights-bf16 on MinIO, against a safetensors file for each step.

Bytes are counted by a proxy, outside casckpt. Times are taken without the proxy, while the trainer is idle.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median

import boto3
import safetensors.torch
import torch

import casckpt
from bench.harness import Options, Results, blank, in_turn, log, require_same, scratch, seconds
from bench.remote import pointed_at
from bench.tables import Target, number, ratio, spread, table, targets_table
from bench.workloads import WEIGHTS_BF16, State, flatten, plain_bytes
from tests.servers.buckets import BUCKET, S3Server
from tests.servers.loopback import Proxy

FIRST_STEP = 60
# The steps, and the tensors that they change.
PHASES = {"All tensors change": (range(61, 71), ""), "One layer changes": (range(71, 76), ".h.5.")}
KEY = "plain/model.safetensors"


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


def measure(options: Options) -> Results:
    workload = options.sized(WEIGHTS_BF16)
    state = workload.load(FIRST_STEP)
    results: Results = {phase: {"fetched": [], "times": {}} for phase in PHASES}
    with S3Server("minio") as server, Proxy(server) as proxy, pointed_at(server), scratch() as folder:
        url, client = server.new_url(), server.client()
        ways = [way(url, folder / way.__name__, blank(state)) for way in (Follower, ThroughFile, InMemory)]
        counted = Follower(url, folder / "counted", blank(state))

        def save_and_follow(step: int, figures: Results) -> None:
            run.save(step, state)
            run.wait()
            client.put_object(Bucket=BUCKET, Key=KEY, Body=safetensors.torch.save(dict(flatten(state))))
            for way in in_turn(ways, step):
                figures["times"].setdefault(way.name, []).append(seconds(way.update))
                require_same(state, way.live)
            proxy.reset_counts()
            with pointed_at(proxy):
                counted.update()
            figures["fetched"].append(proxy.bytes_down / plain_bytes(state))

        with casckpt.Run(folder / "trainer", keep=casckpt.Keep(last=2), remotes=[url]) as run:
            save_and_follow(FIRST_STEP, {"fetched": [], "times": {}})
            for phase, (steps, changing) in PHASES.items():
                log(f"follower: {phase}")
                for step in steps:
                    trained = workload.load(step)["model"]
                    state["model"] |= {name: tensor for name, tensor in trained.items() if changing in name}
                    save_and_follow(step, results[phase])
    return results


def report(results: Results) -> Iterator[str]:
    phases = results.values()
    rows = [
        [way.name, *(spread(phase["times"][way.name]) for phase in phases)] for way in (Follower, ThroughFile, InMemory)
    ]
    rows.append(["Bytes that the follower fetches, of plain", *(number(mean(phase["fetched"])) for phase in phases)])
    yield table("Seconds until the next step of weights-bf16 is in the live model", ["Way", *results], rows)
    targets = []
    for title, phase in results.items():
        times = phase["times"]
        figure = ratio(times[Follower.name], min(times[ThroughFile.name], times[InMemory.name], key=median))
        targets.append(Target(f"{title}: over the faster way with safetensors", figure, 1, "x", "under"))
    yield targets_table("Follower targets", targets)
