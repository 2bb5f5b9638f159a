"""What rank 0 does for a 70B model on many nodes: its CPU time, memory and requests.

Rank 0 is the real code, in a process of its own. The other ranks are stand-ins, and the remote is a folder that
declares and is counted what a bucket would.
"""

import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgpack

from bench.harness import MemoryGauge, Options, Results, Worker, isolated, log, scratch
from bench.simulated_ranks import OtherRanks, shard
from bench.tables import Target, megabytes, number, table, targets_table
from casckpt import Keep, Run
from casckpt._backends.folder import FolderBackend
from casckpt._distributed.rendezvous import Rendezvous
from casckpt._store.gc.prune import prune
from casckpt._store.history.commit import Draft

_RANKS, _LAYERS, _QUICK_LAYERS = (512, 4096), 80, 4
_MOST_SECONDS, _MOST_MEMORY, _MOST_DELETING = {512: 15, 4096: 60}, 1e9, 100
_PAGE = 1000
_PHASES = ("save", "push and rotate", "resume")
_COSTS = {"seconds": "CPU seconds", "memory": "Peak memory", "requests": "Requests to the remote"}
_COSTS |= {"messages": "Messages", "message_bytes": "Bytes of messages"}
_COSTS |= {"deleting": "Of those, for the remote's rotation", "pack_reads": "Packs read"}

_counts: Counter[str] = Counter()


class _Bucket(FolderBackend):
    cheap_reads = False

    def put(self, name: str, parts: Sequence[Any]) -> None:
        _counts["requests"] += 1
        super().put(name, parts)

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        _counts.update(requests=1, pack_reads=name.startswith("packs/"))
        return super().get(name, offset, size)

    def list(self, prefix: str) -> list[str]:
        names = super().list(prefix)
        _counts["requests"] += len(names) // _PAGE + 1
        return names

    def delete(self, names: Sequence[str]) -> None:
        _counts["requests"] += math.ceil(len(names) / _PAGE)
        super().delete(names)


class _Link:
    """Stands in for rank 0's `Connection`."""

    rank, joined = 0, True

    def __init__(self, others: Worker, size: int) -> None:
        self._others, self.size, self.peers = others, size, list(range(1, size))

    def send(self, channel: str, rank: int, value: Any) -> None:
        message = msgpack.packb(value)
        _counts.update(messages=1, message_bytes=len(message))
        self._others.call("tell", channel, rank, message)

    def receive(self, channel: str, rank: int, remind: bool = False) -> Any:
        message = self._others.call("hear", channel, rank)
        _counts.update(messages=1, message_bytes=len(message))
        return msgpack.unpackb(message)

    def join(self, *arguments: Any) -> None:
        pass

    leave = repeat = post = join


def _open(url: str) -> FolderBackend:
    return _Bucket(url) if url.endswith("remote") else FolderBackend(url)


def _counted_prune(*arguments: Any, **options: Any) -> Any:
    before = _counts["requests"]
    history = prune(*arguments, **options)
    _counts["deleting"] += _counts["requests"] - before
    return history


def _measure_rank_0(folder: Path, layers: int, ranks: int) -> Results:
    costs, gauge, remote = {}, MemoryGauge(), str(folder / "remote")

    def timed(phase: str, work: Callable[[], object]) -> None:
        _counts.clear()
        start = time.process_time()
        work()
        costs[phase] = {**_counts, "seconds": time.process_time() - start, "memory": gauge.extra()}
        log(f"ranks: {ranks}, {phase}: {costs[phase]}")

    def start(disk: str) -> Run:
        return Run(folder / disk, remotes=[remote], keep=Keep(last=1), group=Rendezvous(0, list(range(ranks)), dict))

    with (
        Worker() as others,
        patch("casckpt._distributed.ranks.Connection", lambda *_: link),
        patch("casckpt._run.push.destination.open_backend", _open),
        patch("casckpt._run.push.sync.prune", _counted_prune),
        patch("casckpt._run.finder.open_backend", _open),
    ):
        others.create(OtherRanks, layers, ranks, remote)
        link = _Link(others, ranks)
        run = start("disk")
        run.resume({})
        pipeline = run._checkpointer.pipeline
        for step in 1, 2:
            draft = Draft(step, shard(layers, 0, ranks, step), ranks=ranks, in_parts=True)
            timed("save", lambda: pipeline._write(draft, True, 0))  # noqa: B023
            timed("push and rotate", lambda: (pipeline._push_and_rotate(final=False), run.wait()))
        (manifest,) = folder.glob("remote/steps/main/0/*.bin")
        size = pipeline.latest.plain_size
        pipeline.stop()
        run = start("empty disk")
        run._checkpointer.pipeline.offer = lambda final: (
            None
        )  # What follows a resume is a push, and that has been measured.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "not restored")  # It has no shards to restore.
            timed("resume", lambda: run.resume({}))
        run._checkpointer.pipeline.stop()
    return {"costs": costs, "manifest": manifest.stat().st_size, "plain": size}


def measure(options: Options) -> Results:
    results = {}
    for ranks in _RANKS[:1] if options.quick else _RANKS:
        with scratch() as folder:
            results[str(ranks)] = isolated(_measure_rank_0, folder, _QUICK_LAYERS if options.quick else _LAYERS, ranks)
    return results


def report(results: Results) -> list[str]:
    rows, targets = [["Manifest", *(megabytes(each["manifest"]) for each in results.values())]], []
    for cost, label in _COSTS.items():
        show = megabytes if cost in ("memory", "message_bytes") else number
        phases = _PHASES[1:2] if cost == "memory" else _PHASES
        figures = [[each["costs"][phase].get(cost, 0) for phase in phases] for each in results.values()]
        rows.append([label, *("; ".join(map(show, each)) for each in figures)])
    for ranks, each in results.items():
        save, push = (each["costs"][phase] for phase in _PHASES[:2])
        seconds = save["seconds"] + push["seconds"]
        targets += [
            Target(f"CPU to save, push and rotate, {ranks} ranks", seconds, _MOST_SECONDS[int(ranks)], " s"),
            Target(f"Peak memory, {ranks} ranks", push["memory"] / 1e6, _MOST_MEMORY / 1e6, " MB"),
            Target(f"Requests to delete a step, {ranks} ranks", push["deleting"], _MOST_DELETING, ""),
        ]
    note = f"{megabytes(each['plain'])} of plain state. Three figures are for: {'; '.join(_PHASES)}."
    return [
        table("Rank 0", ["", *(f"{ranks} ranks" for ranks in results)], rows, note),
        targets_table("Targets", targets),
    ]
