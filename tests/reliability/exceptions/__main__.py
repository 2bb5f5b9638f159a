"""Sweeps scenarios, in a process of its own: a trial that hangs leaves threads behind that nothing can stop."""

import argparse
import gc
import os
import random
import shutil
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path

from casckpt import CasckptWarning
from tests.reliability.exceptions.injection import Injector, Point, Site
from tests.reliability.exceptions.scenarios import NEW_BYTES, SCENARIOS, prepare

ERRORS = (KeyboardInterrupt, MemoryError, OSError)
STATELESS = ("_format/", "_codec/")
"""Calls made inside these packages are swept only in the first scenario that makes them."""
EXTENDS = {"run-push": "background-save", "rm": "gc"}
"""These are swept only at the sites that they enter more often than the scenario that they extend."""

_OF_FAILURES = ".*(was not saved|not pushed|a push failed|cannot be pushed|could not be|no space was freed)"


class Trial:
    """One scenario with at most one injection. `problem` says what went wrong, if anything did."""

    def __init__(self, scenario, prepared, point, patience):
        self.problem = self._closed_run = None
        folder = Path(shutil.copytree(prepared, tempfile.mkdtemp(dir=prepared.parent), dirs_exist_ok=True))
        before = set(threading.enumerate())
        self.injector = Injector(point)
        caller = threading.Thread(target=self._play, args=(SCENARIOS[scenario], folder), daemon=True)
        caller.start()
        caller.join(patience)
        if caller.is_alive():
            self.problem = f"hangs at {_where(traceback.extract_stack(sys._current_frames()[caller.ident]))}"
        elif not self.problem:
            # A `Store` keeps its threads until it is dropped, and the exception refers to it.
            self.injector.raised = None
            gc.collect()
            deadline = time.monotonic() + patience
            for thread in set(threading.enumerate()) - before:
                thread.join(max(0, deadline - time.monotonic()))
                if thread.is_alive():
                    self.problem = f"the thread {thread.name} is left running"
        self.size = sum(path.stat().st_size for path in folder.glob("*/packs/*/*"))
        shutil.rmtree(folder, ignore_errors=True)

    def _play(self, scenario, folder):
        try:
            self._closed_run = scenario(folder, self.injector)
        except BaseException as error:
            self.problem = f"{error!r:.300} at {_where(traceback.extract_tb(error.__traceback__))}"


def _where(stack):
    """The scenario's line, and the innermost ones."""
    frames = [frame for frame in stack if frame.filename.endswith("scenarios.py")][:1] + stack[-3:]
    return " > ".join(dict.fromkeys(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames))


def points(entries, rounds, seed):
    """A point for each site and round: its first entry, its last or a seeded one, with one of the errors.

    Three rounds take each of these entries and each error once, and nine take every pair.
    """
    for site, count in sorted(entries.items()):
        draw = random.Random(f"{seed} {site}")
        places, errors = draw.sample([1, count, draw.randint(1, count)], 3), draw.sample(ERRORS, 3)
        yield from dict.fromkeys(Point(site, places[n % 3], errors[(n + n // 3) % 3]) for n in range(rounds))


class Sweep:
    def __init__(self, prepared, options):
        self.prepared, self.options, self.problems = prepared, options, 0
        self._undisturbed, self._stateless_calls = {}, set()

    def undisturbed(self, scenario):
        if scenario not in self._undisturbed:
            # The first pass imports modules and fills caches, which no later one does again. Its point is never met.
            for point in (Point(Site("", "no function", ""), 1, OSError), None):
                trial = self._undisturbed[scenario] = Trial(scenario, self.prepared, point, self.options.patience)
                assert not trial.problem, f"{scenario} fails with no injection: {trial.problem}"
            gc.freeze()  # Or each trial's collection would go through the new modules.
        return self._undisturbed[scenario]

    def entries(self, scenario):
        """How often the scenario enters each site, without the sites that another scenario covers."""
        entries = self.undisturbed(scenario).injector.entries
        added = entries - self.undisturbed(EXTENDS[scenario]).injector.entries if scenario in EXTENDS else entries
        sites = [site for site in added if (site.function, site.called_from) not in self._stateless_calls]
        self._stateless_calls |= {(s.function, s.called_from) for s in sites if s.called_from.startswith(STATELESS)}
        return {site: entries[site] for site in sites}

    def run(self, scenario):
        """Prints each problem, and then a summary."""
        options, entries = self.options, self.entries(scenario)
        chosen = [point for point in points(entries, options.rounds, options.seed) if options.match in str(point)]
        random.Random(options.seed).shuffle(chosen)
        chosen, struck = chosen[: options.sample], 0
        for point in chosen:
            trial = Trial(scenario, self.prepared, point, options.patience)
            if not trial.problem and (extra := trial.size - self.undisturbed(scenario).size) > NEW_BYTES / 2:
                trial.problem = f"{extra} bytes are not freed"
            # Threads do not share out their work in the same way each time, so a point may be missed.
            struck += trial.injector.struck
            if trial.problem:
                self.problems += 1
                print(f"{scenario}: {point}: {trial.problem}", flush=True)
        print(f"{scenario}: {len(entries)} sites, {len(chosen)} points, {struck} struck", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m tests.reliability.exceptions", description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS, help=", ".join(SCENARIOS))
    parser.add_argument("--rounds", type=int, default=1, help="points for each site, up to 9")
    parser.add_argument("--sample", type=int, help="take only this many points of each scenario")
    parser.add_argument("--match", default="", help="take only points whose description has this text")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=30, help="seconds after which a trial counts as hung")
    options = parser.parse_args()

    os.fsync = lambda descriptor: None
    threading.excepthook = lambda death: print(f"{death.thread.name} died of {death.exc_value!r}", file=sys.stderr)
    warnings.filterwarnings("ignore", _OF_FAILURES, CasckptWarning)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        prepared = Path(root, "prepared")
        prepared.mkdir()
        prepare(prepared)
        # A collection in the middle of a trial would run finalizers there. Frozen objects are not looked at again.
        gc.disable()
        gc.freeze()
        sweep = Sweep(prepared, options)
        for scenario in options.scenarios:
            sweep.run(scenario)
    # An ordinary exit would wait for the runs of failed trials.
    os._exit(bool(sweep.problems))


main()
