"""Bytes, requests and time for pushing to MinIO on loopback and resuming from it.

Bytes and requests are counted by a proxy, outside casckpt. Times are taken without the proxy.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

from blake3 import blake3
from safetensors.torch import save_file

import casckpt
from bench.harness import (
    Options,
    Results,
    files_in,
    folder_bytes,
    in_turn,
    log,
    raw,
    require_same,
    scratch,
    seconds,
    warm,
)
from bench.scale import tiny_state
from bench.tables import Target, megabytes, ratio, spread, table, targets_table
from bench.workloads import ADAMW_FP32, State, flatten, unflatten
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE
from casckpt._format.names import PackName
from casckpt._format.pack import PackedChunk, index_range, parse_index
from tests.servers.buckets import BUCKET, S3Server, find_minio
from tests.servers.loopback import Proxy, Reply, Request

PUSHED_STEPS = 3
LATENCY = 0.1


def pointed_at(server: S3Server | Proxy) -> AbstractContextManager[object]:
    """None of the user's own AWS settings remain, so no request can reach a real bucket."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    no_files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    return mock.patch.dict(os.environ, environment | no_files | server.environment, clear=True)


def _bytes_needed(store: Path, state: State) -> int:
    """The stored size of the state's chunks and of their bases, from the packs' own indexes."""
    stored: dict[bytes, PackedChunk] = {}
    for path in files_in(store):
        if pack := PackName.parse(path.relative_to(store).as_posix()):
            offset, size = index_range(pack)
            with path.open("rb") as file:
                file.seek(offset)
                stored |= {entry.id: entry for entry in parse_index(pack, file.read(size))}
    ids = {
        blake3(raw(tensor)[offset : offset + CHUNK_SIZE].data).digest(ID_SIZE)
        for _, tensor in flatten(state)
        for offset in range(0, tensor.nbytes, CHUNK_SIZE)
    }
    ids &= stored.keys()  # The smallest tensors are in the manifest instead.
    while bases := {base for chunk_id in ids for base in stored[chunk_id].dependencies} - ids:
        ids |= bases
    return sum(stored[chunk_id].length for chunk_id in ids)


def _resume_cold(proxy: Proxy, url: str, folder: Path, saved: State) -> None:
    """Leaves the proxy holding the counts of a resume on an empty disk."""
    state = unflatten((key, tensor.new_zeros(tensor.shape)) for key, tensor in flatten(saved))
    proxy.reset_counts()
    with casckpt.Run(folder, remotes=[url]) as run:
        run.resume(state)
    require_same(saved, state)


def _traffic(proxy: Proxy, options: Options) -> Results:
    log("remote: bytes sent and fetched")
    workload, url = options.sized(ADAMW_FP32), proxy.new_url()
    state = workload.load(workload.steps[0])
    with scratch() as folder:
        local = folder / "local"
        proxy.reset_counts()
        with casckpt.Run(local, remotes=[url]) as run:
            for step in workload.steps[:PUSHED_STEPS]:
                run.save(step, workload.advance(state, step))
                run.wait()
        results = {
            "added": folder_bytes(local),
            "sent": proxy.bytes_up,
            "needed": _bytes_needed(local, state),
        }
        proxy.reset_counts()
        casckpt.Store(local).push(url)
        results["sent_again"] = proxy.bytes_up
        _resume_cold(proxy, url, folder / "cold", state)
        return results | {"fetched": proxy.bytes_down}


def _requests(proxy: Proxy, history: int) -> dict[str, int]:
    log(f"remote: requests after {history} steps")
    url = proxy.new_url()
    with scratch() as folder:
        local = folder / "local"
        with casckpt.Run(local) as run:
            for step in range(1, history + 1):
                run.save(step, tiny_state(step))
            run.wait()
            casckpt.Store(local).push(url)
            run.save(history + 1, tiny_state(history + 1))
        proxy.reset_counts()
        casckpt.Store(local).push(url)
        counts = {"one push": proxy.count()}
        _resume_cold(proxy, url, folder / "cold", tiny_state(history + 1))
        counts["one cold resume"] = proxy.count()
        if (found := len(casckpt.Store(url).ls())) != history + 1:
            raise ValueError(f"the remote holds {found} steps, not {history + 1}")
        with casckpt.Run(folder / "cold", keep=casckpt.Keep(last=history), remotes=[url]) as run:
            step = run.resume(tiny_state(0))
            for what in ("the first rotating push of a process", "a later rotating push"):
                step += 1
                proxy.reset_counts()
                run.save(step, tiny_state(step))
                run.wait()
                counts[what] = proxy.count()
        return counts


def _in_series(proxy: Proxy, work: Callable[[], object]) -> dict[str, int]:
    """The longest series of requests in which each began after the one before had its reply, which is held back."""
    longest, lock = 0, threading.Lock()

    def answer_slowly(request: Request) -> Reply:
        nonlocal longest
        position = longest + 1
        time.sleep(LATENCY)
        reply = proxy.answer(request)
        with lock:
            longest = max(longest, position)
        return reply

    proxy.reset_counts()
    proxy.intercept(answer_slowly)
    try:
        work()
    finally:
        proxy.recover()
    return {"in series": longest, "in all": proxy.count()}


def _round_trips(proxy: Proxy, runs: int) -> Results:
    log("remote: requests in series")
    with scratch() as folder:
        with casckpt.Run(folder / "one", keep=casckpt.Keep(last=2), remotes=[proxy.new_url()]) as run:
            for step in range(1, 5):
                rotating = _in_series(proxy, lambda step=step: (run.save(step, tiny_state(step)), run.wait()))
        for number in range(runs):
            with casckpt.Run(folder / "many", f"run {number}") as run:
                run.save(1, tiny_state(number))
        casckpt.Store(folder / "many").push(url := proxy.new_url())
        idle = _in_series(proxy, lambda: casckpt.Store(folder / "many").push(url))
    return {"a rotating push that frees a pack": rotating, f"a push of {runs} runs with nothing new": idle}


def _push_times(server: S3Server, options: Options) -> Results:
    """A first push, with nothing to skip and no delta: the most that a push has to send."""
    log("remote: push against upload_file")
    workload = options.sized(ADAMW_FP32)
    state = workload.load(workload.steps[0])
    with scratch() as folder:
        local, plain = folder / "local", folder / "plain.safetensors"
        save_file(dict(flatten(state)), plain)
        with casckpt.Run(local) as run:
            run.save(1, state)
        # Each makes its own client, inside the time.
        senders = {
            "casckpt push": lambda turn: casckpt.Store(local).push(server.new_url()),
            "boto3 upload_file": lambda turn: server.client().upload_file(str(plain), BUCKET, f"plain-{turn}"),
        }
        times: Results = {name: [] for name in senders}
        for turn in range(options.samples):
            for name in in_turn([*senders], turn):
                warm(folder)
                os.sync()
                times[name].append(seconds(senders[name], turn))
    return times


def measure(options: Options) -> Results:
    if not find_minio():
        raise FileNotFoundError("this part needs `minio` on the PATH or in .venv/minio/bin")
    with S3Server("minio") as server:
        with pointed_at(server):
            times = _push_times(server, options)
        with Proxy(server) as proxy, pointed_at(proxy):
            histories = (10, 100 if options.quick else 1000)
            requests = {f"{history:,}": _requests(proxy, history) for history in histories}
            trips = _round_trips(proxy, 100)
            return {"times": times, "traffic": _traffic(proxy, options), "requests": requests, "round trips": trips}


def report(results: Results) -> Iterator[str]:
    traffic, times, trips = results["traffic"], results["times"], results["round trips"]
    (short, few), (long, many) = results["requests"].items()
    rows = [
        [f"Added to the local store by {PUSHED_STEPS} saves", megabytes(traffic["added"])],
        ["Sent, pushing each", megabytes(traffic["sent"])],
        ["Needed by the last step: its chunks and their bases", megabytes(traffic["needed"])],
        ["Fetched by a cold resume", megabytes(traffic["fetched"])],
        *([f"{name}, one whole checkpoint (s)", spread(samples)] for name, samples in times.items()),
        *(
            [f"Requests for {what}, after {short} and {long} tiny steps", f"{few[what]} and {many[what]}"]
            for what in few
        ),
        *([f"Requests for {what}", f"{n['in all']}, {n['in series']} in series"] for what, n in trips.items()),
    ]
    yield table("MinIO on loopback, adamw-fp32, keeping everything", ["Measure", "Figure"], rows)
    targets = [
        Target("Bytes sent, against bytes added", traffic["sent"] / traffic["added"], 1.02, "x"),
        Target("Sent by a repeated push", traffic["sent_again"], 0, " bytes"),
        Target("Cold resume, against the bytes needed", traffic["fetched"] / traffic["needed"], 1.1, "x"),
        Target("Push time, against upload_file", ratio(*times.values()), 1, "x"),
        *(Target(f"Requests for {what}, {long} steps against {short}", many[what] / few[what], 2, "x") for what in few),
        *(Target(f"Requests in series for {what}", counts["in series"], 10) for what, counts in trips.items()),
    ]
    yield targets_table("Remote targets", targets)
