"""How settings, results and long waits show at a prompt and in a notebook."""

import json
import os
import pickle
import subprocess
from contextlib import suppress
from xml.etree import ElementTree

import numpy as np
import pytest

from casckpt import Keep, Publish, Remote, Run, Store
from tests.helpers.runs import command, save_steps, state_at

pytestmark = pytest.mark.usefixtures("without_syncing")

TOKEN = "hf_" + "a1" * 17
HOSTILE = "<script>alert('&')</script>$x$"


def tables(result):
    root = ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    assert {node.tag for node in root.iter()} <= {"div", "table", "caption", "thead", "tbody", "tr", "th", "td", "span"}
    return [[["".join(cell.itertext()) for cell in row] for row in table.iter("tr")] for table in root]


def test_settings_show_as_the_call_that_makes_them(tmp_path):
    for call in (
        "Keep(last=2, best='loss')",
        "Remote('s3://bucket/a', every='10m', keep=Keep(last=1), required=False)",
        "Remote('backup', keep=None)",
        "Publish('out', tags=('best-so-far',), dtype='bf16')",
        f"Store({str(tmp_path)!r})",
    ):
        assert repr(eval(call, {kind.__name__: kind for kind in (Keep, Remote, Publish, Store)})) == call
    assert not any(TOKEN in repr(kind(tmp_path / TOKEN)) for kind in (Remote, Publish, Store))


def test_a_run_says_where_it_is(tmp_path):
    with Run(tmp_path / "a", "trial", keep=Keep(last=2), remotes=[tmp_path / "b"]) as run:
        run.save(5, state_at(5))
    places = f"in {str(tmp_path / 'a')!r}, at step 5, keep=Keep(last=2), remotes={[str(tmp_path / 'b')]}"
    assert repr(run) == f"<Run 'trial' {places}, closed>"


def test_steps_are_a_list_and_a_table_in_which_text_stays_text(tmp_path):
    with Run(tmp_path, HOSTILE) as run:
        run.save(0, state_at(0), metrics={"loss": 0.123456789})
        run.save(1, state_at(1), metrics={HOSTILE: 2}, tags=[HOSTILE, "a\x1b[2J"])
    steps = Store(tmp_path).ls()
    assert isinstance(steps, list) and pickle.loads(pickle.dumps(steps)) == steps == list(steps)
    assert json.dumps(Store(tmp_path / "..").ls()) == "[]"
    ((titles, *rows),) = tables(steps)
    first, second = (dict(zip(titles, row, strict=True)) for row in rows)
    assert (first["step"], first["metrics.loss"], first["run"]) == ("0", "0.12346", HOSTILE)
    assert (second[f"metrics.{HOSTILE}"], second["tags"]) == ("2", rf"{HOSTILE}, a\x1b[2J")
    assert "step=0, " in repr(steps[0]) and "metrics={'loss': 0.12346}" in repr(steps[0])
    assert repr(steps).isprintable() and "damaged" not in repr(steps)


def test_every_result_is_brief_and_has_a_table(tmp_path):
    with Run(tmp_path / "a") as run:
        for step in (1, 2):
            run.save(step, {"model": [np.full(2, step + at, "f4") for at in range(300)]})
    store = Store(tmp_path / "a")
    np.save(tmp_path / "w.npy", np.ones(9))
    results = [store.info(), store.show(), store.du(), store.diff(1, 2), store.export(1, tmp_path / "out")]
    results += [store.push(tmp_path / "b"), store.verify(), store.rm(1), Store.estimate(tmp_path / "w.npy")]
    for result in results:
        assert len(repr(result)) < 500 and 0 < sum(map(len, tables(result))) < 220
    assert (
        repr(results[5]).startswith("<Copied steps=[1, 2], sent_size=") and repr(results[6]) == "<Verified checked=2>"
    )
    assert ["... 100 more"] in tables(results[1])[1]


SLOW_JOB = """
    import sys, time
    from casckpt import Run
    from casckpt._backends.folder import FolderBackend
    from casckpt._base import progress
    from tests.helpers.runs import state_at

    def slowly(call):
        def slowed(backend, name, *rest):
            time.sleep(0.3 * (backend.url == sys.argv[2] and name.startswith("packs")))
            return call(backend, name, *rest)
        return slowed

    if sys.argv[3] == "slow":
        progress.QUIET_SECONDS = 0.01
        FolderBackend.put, FolderBackend.get = slowly(FolderBackend.put), slowly(FolderBackend.get)
    with Run(sys.argv[1], remotes=[sys.argv[2]]) as run:
        run.save(run.resume(state_at(0)) + 1, state_at(2))
"""


@pytest.mark.skipif(os.name == "nt", reason="there is no pty")
@pytest.mark.parametrize(("speed", "on_terminal"), [("slow", True), ("slow", False), ("quick", True)])
def test_only_a_long_wait_on_a_terminal_draws_a_bar(tmp_path, speed, on_terminal):
    save_steps(tmp_path / "remote", [1])
    ours, theirs = os.openpty() if on_terminal else os.pipe()
    if on_terminal:
        subprocess.run(["stty", "rows", "24", "cols", "80"], stdin=theirs, check=True)
    job = command(SLOW_JOB, tmp_path / "local", tmp_path / "remote", speed)
    with subprocess.Popen(job, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # That is how a pty ends.
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert process.returncode == 0
    if speed == "slow" and on_terminal:
        assert b"Resuming" in shown and b"/16." in shown and b"Pushing" in shown
        assert shown.endswith(b" \r") and b"\n" not in shown
    else:
        assert shown == b""
