"""Collection beside writers and readers. `bench/soak_interleavings.py` runs many more seeds."""

import inspect
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from casckpt import _store
from tests.reliability.interleaving import schedules
from tests.reliability.interleaving.chance import interleave
from tests.reliability.interleaving.mutants import RULES
from tests.reliability.interleaving.oracle import ViolationError
from tests.reliability.interleaving.scene import Process, Scene, staged

pytestmark = pytest.mark.filterwarnings("ignore:some stored bytes")

SCHEDULES = {
    name: function
    for name, function in inspect.getmembers(schedules, inspect.isfunction)
    if function.__module__ == schedules.__name__ and not name.startswith("_")
}


@pytest.fixture(autouse=True)
def simulation():
    with staged():
        yield


def test_random_interleavings_lose_and_leak_nothing():
    counts = Counter()
    for seed in range(500):
        scene, error = interleave(seed)
        if error:
            print(f"seed {seed}:\n{scene.world.story()}")
            raise error
        counts.update(scene.oracle.counts)
    faults = ("crashes", "lapses", "faults: lands late", "torn commits of writers that were given up")
    changes = ("deltas stored", "links stored", "deltas made standalone", "packs deleted")
    for what in (*faults, *changes, "told that a step was removed"):
        assert counts[what], what


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_directed_schedule_loses_and_leaks_nothing(name):
    SCHEDULES[name]().conclude()


@pytest.mark.parametrize("name", RULES)
def test_a_schedule_goes_wrong_without_the_rule_that(name):
    rule = RULES[name]
    assert rule.schedule in SCHEDULES.values()
    rule.schedule().conclude()  # This also caches the steps that it starts from, as the intact code writes them.
    with rule.removed(), pytest.raises(ViolationError, match=f"^{rule.harm}"):
        rule.schedule().conclude()


@pytest.mark.parametrize(
    "name", ["a writer checks its lease", "a collector waits for the writers", "a sweep lists the manifests afresh"]
)
def test_random_interleavings_go_wrong_without_the_rule_that(name):
    with RULES[name].removed():
        assert any(isinstance(interleave(seed)[1], ViolationError) for seed in range(2000))


def test_a_seed_decides_every_request():
    script = """
import ast
from tests.reliability.interleaving.chance import interleave
from tests.reliability.interleaving.scene import staged
with staged():
    print({seed: interleave(seed)[0].world.story() for seed in SEEDS} == ast.literal_eval(input()))
"""
    stories = {seed: interleave(seed)[0].world.story() for seed in range(12)}
    result = subprocess.run(
        [sys.executable, "-c", script.replace("SEEDS", "reversed(range(12))")],
        input=repr(stories),
        env=os.environ | {"PYTHONHASHSEED": "random"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "True", result.stderr


@pytest.mark.parametrize("has_torn_step", [False, True])
def test_a_save_and_its_rotation_do_not_visit_the_chunks_of_a_long_history(has_torn_step):
    def lines_run(chunks_per_step):
        scene = Scene()
        scene.world.watch = lambda name, data: None
        scene.oracle.check = lambda: None
        process = Process(scene)
        for step in range(4):
            process.save(" ".join(f"x{step}.{place}" for place in range(chunks_per_step)))
            process.tag(-1, f"tag{step}")
        if has_torn_step:
            process.save("c0", "torn")
            del scene.world.objects[max(scene.world.under("packs/"), key=os.path.basename)]
        for state in ("a0 b0", "a0 d0"):
            process.save(state)
            process.gc()
        lines, store_code = 0, os.path.dirname(_store.__file__)

        def count(frame, event, argument):
            nonlocal lines
            lines += 1
            return count

        before = sys.gettrace()
        sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(store_code) else None)
        try:
            process.save("a0 e0")
            process.gc()
        finally:
            sys.settrace(before)
        return lines

    assert 0 < lines_run(40) < 1.1 * lines_run(4)
