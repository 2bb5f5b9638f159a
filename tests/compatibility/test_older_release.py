"""The code that wrote each older format, taken from the git history, beside today's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from casckpt import Keep, Run, Store
from casckpt._store.gc.collector import Collector
from tests.helpers.runs import files_in, flat
from tests.store.test_chains import depths, training

RELEASES = {"format 1": "1c96951", "format 2": "2e3026c"}
# It imports the release once, and forks for each test. A test sends its folder, lines to run, and an empty line.
SERVER = """
import os, sys, numpy, casckpt, casckpt._codec
casckpt.Run, casckpt.Store
os.fsync = lambda descriptor: None
print(casckpt.__file__, flush=True)
while folder := sys.stdin.readline().strip():
    if os.fork():
        os.wait()
        print("ended", flush=True)
        continue
    os.chdir(folder)
    print("started", flush=True)
    while line := sys.stdin.readline().strip():
        try:
            exec(line)
            print("done", flush=True)
        except casckpt.CasckptError as error:
            print(error, flush=True)
        except Exception as error:
            print("crashed with", repr(error), flush=True)
    os._exit(0)
"""

pytestmark = [
    pytest.mark.usefixtures("without_syncing"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the older release is forked"),
]


@pytest.fixture(scope="module", params=RELEASES)
def server(tmp_path_factory, request):
    """Sends a line to a process that has imported the older release, and returns its answer."""
    archive = subprocess.run(
        ["git", "archive", RELEASES[request.param], "casckpt"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this checkout has no history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], cwd=folder, text=True, **pipes) as process:
        assert Path(process.stdout.readline().strip()).is_relative_to(folder)

        def ask(line):
            print(line, file=process.stdin, flush=True)
            answer = process.stdout.readline().strip()
            assert not answer.startswith("crashed"), answer
            return answer

        yield ask


@pytest.fixture
def older(server, tmp_path):
    """Runs a line in the test's own long-lived process of the older release, and returns its error or "done"."""
    assert server(tmp_path) == "started"
    yield server
    assert server("") == "ended"


def save_old_steps(older):
    assert older("run = casckpt.Run('store', 'old', keep=casckpt.Keep(last=2))") == "done"
    assert older("save = lambda step: (run.save(step, {'w': numpy.full(999, step)}), run.wait())") == "done"
    assert older("save(1), save(2)") == "done"


def test_reading_and_collecting_leave_a_store_to_the_older_release(tmp_path, older):
    save_old_steps(older)
    store = Store(tmp_path / "store")
    assert store.load()["w"][0] == 2
    assert store.verify().damaged == () and store.gc(Keep(last=1), run="old").freed_size
    assert older("assert casckpt.Store('store').load()['w'][0] == 2") == "done"


def test_the_older_release_heeds_the_tombstones_in_its_store(tmp_path, older, monkeypatch):
    steps = range(1, 10)
    assert older("run, state = casckpt.Run('store'), lambda step: {f'w{step}': numpy.full(999, step)}") == "done"
    assert older(f"[run.save(step, state(step)) for step in {steps}], run.close()") == "done"
    monkeypatch.setattr(Collector, "_finish", lambda self, patience: False)
    Store(tmp_path / "store").rm(*steps[:-1])
    # The first pack also has the generators' state, which the last step shares.
    doomed = sorted(tmp_path.glob("store/packs/*/*"), key=lambda pack: pack.name)[1:-1]
    assert len(doomed) == 7
    # It saves what only a doomed pack holds, and then the collector wakes up.
    assert older("run = casckpt.Run('store', 'again'); run.save(5, state(5)); run.close()") == "done"
    for pack in doomed:
        pack.unlink(missing_ok=True)
    assert Store(tmp_path / "store").load(run="again")["w5"][0] == 5


def test_the_older_release_refuses_a_newer_store_and_frees_nothing_though_it_was_running(tmp_path, older):
    save_old_steps(older)
    assert older("store = casckpt.Store('store'); store.ls()") == "done"
    with Run(folder := tmp_path / "store", keep=Keep(last=2)) as run:
        for step, state in training(5):
            run.save(step, state)
    assert max(depths(folder)) == 4
    before = files_in(folder)
    for line in ("casckpt.Store('store').gc()", "casckpt.Run('store')", "casckpt.Store('store').rm(4)"):
        assert "upgrade casckpt" in older(line)
    assert "no space was freed" in older("store.gc(casckpt.Keep(last=1))")
    assert files_in(folder) == before
    older("save(3), save(4), run.close()")
    # All that it can still remove is the manifests of its own steps, as its policy says.
    assert {path.relative_to(folder).parts[:2] for path in before.keys() - files_in(folder).keys()} <= {
        ("steps", "old")
    }
    assert not list(folder.glob("doomed/*"))
    assert flat(Store(folder).load(5)) == flat(state) and Store(folder).verify().damaged == ()


def test_a_repair_replaces_an_older_manifest_whose_tags_have_rotted(tmp_path, older):
    assert older("run, state = casckpt.Run('store'), lambda step: {'w': numpy.full(999, step)}") == "done"
    assert older("run.save(1, state(1), tags=['a', 'b']), run.save(2, state(2)), run.close()") == "done"
    assert older("casckpt.Store('store').push('copy')") == "done"
    (manifest,) = tmp_path.glob("store/steps/main/0/1-1-*")
    manifest.write_bytes(bytes(manifest.stat().st_size))
    store = Store(tmp_path / "store")
    assert store.verify(repair_from=tmp_path / "copy").damaged == ()
    assert store.load("a")["w"][0] == store.load("b")["w"][0] == 1
    assert store.gc().removed == () and not manifest.exists()


def test_a_rotted_older_manifest_whose_tags_have_changed_does_not_stop_collection(tmp_path, older):
    assert older("run, state = casckpt.Run('store'), lambda step: {'w': numpy.arange(9999) ** step}") == "done"
    assert older("run.save(1, state(1), tags='a'), run.save(2, state(2)), run.save(3, state(3)), run.close()") == "done"
    assert older("casckpt.Store('store').push('copy'), casckpt.Store('copy').tag(1, 'b')") == "done"
    (manifest,) = tmp_path.glob("store/steps/main/0/1-1-*")
    manifest.write_bytes(bytes(manifest.stat().st_size))
    store = Store(tmp_path / "store")
    # Nothing tells that the copy has all the tags that the rotted record had.
    assert [damage.problem for damage in store.verify(repair_from=tmp_path / "copy").damaged] == [
        "one of its tags cannot be read"
    ]
    assert store.gc(Keep(last=1)).freed_size > 5000 and [info.step for info in store.ls()] == [1, 3]
    store.tag(1, "a")
    assert not manifest.exists() and store.verify().damaged == ()
    assert store.load("a")["w"][2] == store.load("b")["w"][2] == 2


def test_a_step_that_is_tagged_outlasts_the_rotation_of_an_older_job(tmp_path, older):
    save_old_steps(older)
    Store(tmp_path / "store").tag(1, "good", run="old")
    older("save(3), save(4), save(5), run.close()")
    assert Store(tmp_path / "store").load("good", run="old")["w"][0] == 1
