"""Resuming from S3 and pushing to it, beside the fastest ways with a plain file. It is MinIO, behind a relay."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import boto3
import safetensors.torch
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

import casckpt
from bench.harness import Options, Results, blank, in_turn, log, require_same, scratch, seconds, warm
from bench.link import far_away
from bench.tables import Target, ratio, spread, table, targets_table
from bench.tools.loaders import RUNAI, Loader, described, grid, runai_stream
from bench.workloads import ADAMW_FP32, State, flatten
from tests.servers.buckets import BUCKET, S3Server, find_minio

DELAY, CONNECTION_RATE = 0.03, 40e6
UNLIMITED = "No limit on the link"
LINKS = {UNLIMITED: math.inf, "2 Gbit/s": 250e6}
KEY, URL = "plain/state.safetensors", f"s3://{BUCKET}/store"


def pointed_at(server: Any) -> AbstractContextManager[object]:
    """None of the user's own AWS settings remain, so no request can reach a real bucket."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    no_files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    return mock.patch.dict(os.environ, environment | no_files | server.environment, clear=True)


def _resume(live: State, folder: Path) -> casckpt.Run:
    """Returns the run, which a script would close only after training."""
    run = casckpt.Run(folder, remotes=[URL])
    run.resume(live)
    return run


def _load_into(live: State, folder: Path) -> None:
    with casckpt.Store(URL) as store:
        store.load_into(live)


def _stream(live: State, folder: Path, **settings: Any) -> None:
    targets = dict(flatten(live))
    for key, tensor in runai_stream(f"s3://{BUCKET}/{KEY}", owned=False, s3_use_virtual_addressing=0, **settings):
        targets[key].copy_(tensor)


def _transfer(method: str, *arguments: str, max_concurrency: int = 48) -> None:
    client = boto3.Session().client("s3", config=Config(max_pool_connections=max_concurrency))
    config = TransferConfig(max_concurrency=max_concurrency, io_chunksize=1 << 20, preferred_transfer_client="classic")
    getattr(client, method)(*arguments, Config=config)


def _download(live: State, folder: Path, **settings: Any) -> None:
    _transfer("download_file", BUCKET, KEY, str(folder / "state"), **settings)
    loaded = safetensors.torch.load_file(folder / "state")
    for key, tensor in flatten(live):
        tensor.copy_(loaded[key])


RESUME = Loader("casckpt: resume, which leaves the step on the disk", _resume)
OURS = (RESUME, Loader("casckpt: load_into", _load_into))
PEERS = (
    Loader(RUNAI, _stream, grid(obj_concurrency=(8, 32), chunk_bytesize=(8 << 20, 16 << 20))),
    Loader("boto3's download_file, and safetensors", _download, grid(max_concurrency=(24, 48))),
)
PUSH, UPLOAD = "casckpt: push", "boto3's upload_file, on 48 connections"


def _time(way: Loader, settings: dict[str, Any], state: State) -> tuple[float, float]:
    """The seconds that it takes, and those of this process's CPU."""
    live = blank(state)
    with scratch() as folder:
        start, cpu = time.perf_counter(), time.process_time()
        run = way.load(live, folder, **settings)
        spent = time.perf_counter() - start, time.process_time() - cpu
        if run:
            run.close()
    require_same(state, live)
    return spent


def _pushes(folder: Path, samples: int) -> Results:
    senders = {
        PUSH: lambda turn: casckpt.Store(folder / "store").push(f"{URL}-{turn}"),
        UPLOAD: lambda turn: _transfer("upload_file", str(folder / "plain"), BUCKET, f"{KEY}-{turn}"),
    }
    times: Results = {label: [] for label in senders}
    for turn in range(samples):
        for label in in_turn([*senders], turn):
            warm(folder)
            times[label].append(seconds(senders[label], turn))
    return times


def measure(options: Options) -> Results:
    if not find_minio():
        raise FileNotFoundError("this part needs `minio` on the PATH or in .venv/minio/bin")
    workload = options.sized(ADAMW_FP32)
    state = workload.load(workload.steps[0])
    times: Results = {link: {} for link in LINKS}
    cpu: Results = {}
    best = {way.label: way.settings[0] for way in (*OURS, *PEERS)}
    with S3Server("minio") as server, scratch() as folder:
        with pointed_at(server), casckpt.Run(folder / "store", remotes=[URL]) as run:
            run.save(1, state)
            safetensors.torch.save_file(dict(flatten(state)), folder / "plain")
            _transfer("upload_file", str(folder / "plain"), BUCKET, KEY)
        for link, rate in LINKS.items():
            log(f"remote: {link}")
            ways = [*OURS, *PEERS]
            with far_away(server, DELAY, CONNECTION_RATE, rate) as relay, pointed_at(relay):
                if link == UNLIMITED:
                    for way in PEERS:
                        _time(way, way.settings[0], state)  # For its imports.
                        best[way.label] = min(way.settings, key=lambda settings: _time(way, settings, state))
                else:
                    ways = [RESUME, min(PEERS, key=lambda way: median(times[UNLIMITED][way.label]))]
                for turn in range(options.samples):
                    for way in in_turn(ways, turn):
                        elapsed, spent = _time(way, best[way.label], state)
                        times[link].setdefault(way.label, []).append(elapsed)
                        cpu.setdefault(way.label, []).append(spent)
                if link == UNLIMITED:
                    times[link] |= _pushes(folder, min(options.samples, 2))
    return {"times": times, "cpu": cpu, "settings": best}


def report(results: Results) -> Iterator[str]:
    times, targets = results["times"], []
    columns = times | {"The client's CPU": results["cpu"]}
    rows = ([way, *(spread(own[way]) if way in own else "" for own in columns.values())] for way in times[UNLIMITED])
    settings = "; ".join(f"{way.label}: {described(results['settings'][way.label])}" for way in PEERS)
    title = (
        f"Seconds for adamw-fp32, with {DELAY * 1000:.0f} ms of delay and {CONNECTION_RATE / 1e6:.0f} MB/s a connection"
    )
    yield table(title, ["Way", *columns], rows, f"The best settings: {settings}.")
    for link, own in times.items():
        fastest = min((way.label for way in PEERS if way.label in own), key=lambda label: median(own[label]))
        figure = ratio(own[RESUME.label], own[fastest])
        targets.append(Target(f"{link}: resume, over the fastest peer ({fastest})", figure, 0.9, "x"))
    yield targets_table("Bucket targets", targets)
