"""A life on sound machines, where the user changes policies and remotes, rewinds, tags and collects."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import ml_dtypes
import numpy as np

from casckpt import Keep, Remote, Run, Store
from tests.helpers.runs import flat, size_of

POLICIES = (
    None,
    Keep(last=1),
    Keep(last=2, best="loss"),
    Keep(every=3),
    Keep(best="loss", top=2),
    Keep(max_size=10**6),
)
REDUCTIONS = ({"only": "model"}, {"precision": {"optimizer": "bf16"}})


@contextmanager
def collectors_at_work(folders):
    stop = threading.Event()

    def collect():
        while not stop.wait(0.02):
            for folder in folders:
                Store(folder).gc()

    with ThreadPoolExecutor(1) as thread:
        collecting = thread.submit(collect)
        try:
            yield
        finally:
            stop.set()
    collecting.result()


class CalmLife:
    def __init__(self, folder, seed):
        self.random, self.draw = random.Random(seed), np.random.default_rng(seed)
        self.local, self.remote, self.reduced = folder / "local", folder / "remote", folder / "reduced"
        self.state = {
            "model": {
                "wide": self.draw.normal(size=self.random.choice([100, 100_000, 600_000])).astype("float32"),
                "narrow": self.draw.normal(size=100_000).astype(ml_dtypes.bfloat16),
                "frozen": self.draw.normal(size=50_000).astype("float32"),
            },
            "optimizer": {"moment": self.draw.normal(size=30_000)},
        }
        self.saved, self.tags, self.had_cap = [], {}, False

    def train(self):
        for part, name in (("model", "wide"), ("model", "narrow"), ("optimizer", "moment")):
            values = self.state[part][name]
            change = self.draw.normal(size=values.size) * self.random.choice([0, 1e-6, 1e-4, 1])
            self.state[part][name] = (values.astype("float64") + change).astype(values.dtype)

    def script(self):
        """One start of the training script, under new settings and perhaps on a new disk or from an old step."""
        choice, chance = self.random.choice, self.random.random
        if self.saved and chance() < 0.35:
            shutil.rmtree(self.local)
        self.local.mkdir(exist_ok=True)
        remotes = [Remote(self.remote, every=choice([None, 3]), keep=choice(POLICIES))]
        remotes += [Remote(self.reduced, **choice(REDUCTIONS))] * (chance() < 0.4)
        rewind = choice(Store(self.remote).ls()) if self.saved and chance() < 0.3 else None
        keep = choice(POLICIES)
        self.had_cap |= bool(keep and keep.max_size)
        with (
            Run(self.local, keep=keep, remotes=remotes, background=chance() < 0.7) as run,
            collectors_at_work([self.local, self.remote]) if self.saved and chance() < 0.4 else nullcontext(),
        ):
            step = run.resume(self.state, rewind.ref if rewind else "latest")
            if self.saved:
                assert flat(self.state) == self.saved[rewind.metrics["number"] if rewind else -1]
            for _ in range(self.random.randint(1, 6)):
                step += self.random.randint(1, 2)
                self.train()
                tags = [choice("xy")] * (chance() < 0.2)
                run.save(step, self.state, metrics={"loss": chance(), "number": len(self.saved)}, tags=tags)
                self.tags |= dict.fromkeys(tags, len(self.saved))
                self.saved.append(flat(self.state))

    def check(self):
        for folder in (self.local, self.remote):
            store = Store(folder)
            store.gc(self.random.choice(POLICIES) if self.random.random() < 0.3 else None)
            assert flat(store.load()) == self.saved[-1]
            listed = store.ls()
            for info in listed:
                assert flat(store.load(info.ref)) == self.saved[info.metrics["number"]]
            assert not store.verify().damaged
            assert size_of(folder) <= 1.01 * sum(info.plain_size for info in listed) + 10**6
        for tag, number in self.tags.items():
            assert flat(Store(self.remote).load(tag)) == self.saved[number]
