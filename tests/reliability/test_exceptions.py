"""`KeyboardInterrupt`, `MemoryError` and `OSError` at the function entries of a save, a prune, a push and a resume.

After each, the script changes its state and goes on with the same `Run` or `Store`. Every listed step must load with
its own values, `verify` must find nothing, later calls must work and return, space must be freed, and threads must end.

A site is one of casckpt's functions, with the line that calls it and the thread's name. By default a few seeded sites
of each scenario are tried. `CASCKPT_FULL_SWEEP=1` tries every site once: at its first, its last or a seeded entry, with
one of the errors. With 3, each site gets each of these entries and each error, and with 9 every pair of them.
`python -m tests.reliability.exceptions SCENARIO --rounds 9 --match TEXT` repeats a point that failed.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.reliability.exceptions.scenarios import SCENARIOS

ROUNDS = os.environ.get("CASCKPT_FULL_SWEEP")


@pytest.mark.timeout(0 if ROUNDS else 300)
def test_after_an_exception_anywhere_the_same_run_or_store_goes_on():
    command = [
        sys.executable,
        "-m",
        "tests.reliability.exceptions",
        *(["--rounds", ROUNDS] if ROUNDS else ["--sample", "4"]),
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = [(int(points), int(struck)) for points, struck in re.findall(r"(\d+) points, (\d+) struck", done.stdout)]
    assert len(counts) == len(SCENARIOS)
    assert all(struck for _, struck in counts)
    assert sum(struck for _, struck in counts) > sum(points for points, _ in counts) / 2
