"""How settings, results and long waits show at a prompt and in a notebook."""

import importlib
import io
import json
import pickle
import re
import time
from xml.etree import ElementTree

import numpy as np
import pytest

from casckpt import Keep, Publish, Remote, Run, Store
from casckpt._backends.folder import FolderBackend
from tests.helpers.runs import eventually, save_steps, state_at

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


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


def resume_and_push(folder, monkeypatch, screen, meanwhile):
    """Runs a job on that screen. Each read or write of a pack on its remote first calls `meanwhile(label)`."""

    def held_up(call, label):
        def request(backend, name, *rest):
            if backend.url == str(folder / "remote") and name.startswith("packs") and label in phase:
                meanwhile(label)
            return call(backend, name, *rest)

        return request

    save_steps(folder / "remote", [1])
    phase = ["Resuming"]
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(FolderBackend, "get", held_up(FolderBackend.get, "Resuming"))
    monkeypatch.setattr(FolderBackend, "put", held_up(FolderBackend.put, "Pushing"))
    with Run(folder / "local", remotes=[folder / "remote"]) as run:
        assert run.resume(state_at(0)) == 1
        phase[:] = ["Pushing"]
        run.save(2, state_at(2))


def test_a_long_wait_on_a_terminal_draws_a_bar_and_leaves_nothing(tmp_path, monkeypatch, clock):
    def wait_for_a_redraw(label):
        drawn = screen.getvalue().count(label)
        eventually(lambda: clock.advance(0.25) and screen.getvalue().count(label) > drawn + 1)

    importlib.import_module("tqdm")  # Or the clock would race ahead while that loads.
    resume_and_push(tmp_path, monkeypatch, screen := Screen(is_terminal=True), wait_for_a_redraw)
    shown = screen.getvalue()
    assert re.search(r"Resuming[^\r]*/\d+\.\dk", shown) and "Pushing" in shown
    assert shown.endswith(" \r") and "\n" not in shown


@pytest.mark.parametrize(("is_terminal", "seconds"), [(False, 3), (True, 0)])
def test_no_bar_is_drawn_in_a_log_or_for_a_short_wait(tmp_path, monkeypatch, clock, is_terminal, seconds):
    def take_that_long(label):
        clock.advance(seconds)
        time.sleep(0.02)  # A bar would have time to appear.

    importlib.import_module("tqdm")
    clock.set_speed(0)
    resume_and_push(tmp_path, monkeypatch, screen := Screen(is_terminal), take_that_long)
    assert screen.getvalue() == ""
