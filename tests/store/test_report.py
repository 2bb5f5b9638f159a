"""The HTML report. The slow test opens it in Chromium, in a network namespace of its own."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from casckpt import Keep, Run, Store
from tests.helpers.commands import failure, invoke
from tests.helpers.runs import state_at

pytest.importorskip("plotly")
pytestmark = pytest.mark.usefixtures("without_syncing")

MARKUP = "</script><i id=leak>$data' é"

# Points at each of the first chart's marks as plotly would, and writes down what the panel then says.
PROBE = """<script>
setTimeout(() => {
  const plot = document.querySelector(".plot"), said = {};
  for (const trace of plot.data) trace.x.forEach((x, pointNumber) => {
    if (x === null) return;
    plot.emit("plotly_hover", { points: [{ data: trace, pointIndex: pointNumber }] });
    said[byId("ref").textContent] = byId("command").textContent;
  });
  const lines = plot.data.filter((trace) => trace.line).map((trace) => trace.x.filter((x) => x !== null));
  const symbols = plot.data.map((trace) => trace.marker.symbol).filter(Boolean);
  const found = { said, lines, symbols, leak: Boolean(byId("leak")), title: document.querySelector("h2").textContent };
  document.documentElement.textContent = JSON.stringify(found);
}, 3000);
</script>"""


@pytest.fixture
def store(tmp_path):
    keep = Keep(last=1, best=MARKUP, best_mode="min")
    with Run(tmp_path / "store", "base", keep=keep, config={MARKUP: 1}, remotes=[tmp_path / "remote"]) as run:
        for step, value in ((1, 3), (2, 2), (3, np.nan)):
            run.save(step, state_at(step), metrics={MARKUP: value})
            run.wait()
    with Run(tmp_path / "store", MARKUP, keep=keep, config={MARKUP: MARKUP}) as run:
        run.resume(state_at(0), "base:2", allow_changes="*")
        run.save(4, state_at(4), metrics={MARKUP: 1}, tags=MARKUP)
    return tmp_path / "store"


def test_the_page_has_every_save_and_needs_no_pack(store, tmp_path):
    for pack in store.glob("packs/*/*"):
        pack.write_bytes(b"")
    invoke("report", store, tmp_path / "new folder" / "out.html")
    page = (tmp_path / "new folder" / "out.html").read_text("utf-8")
    fork, base = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])["runs"]
    assert (base["steps"], base["metrics"], base["best"]) == ([1, 2, 3], {"0": [3, 2, "nan"]}, 1)
    assert (fork["name"], fork["winner"], fork["branches"]) == (MARKUP, True, {"0": [1, 1]})
    assert "<i id=leak>" not in page and page.count(html.escape(MARKUP)) == 5 and "default-src 'none'" in page


def test_a_notebook_gets_the_page_in_a_frame(tmp_path):
    shown = Store(tmp_path).report()
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', shown._repr_html_())[1]) == shown.html
    assert "Runs: 0." in shown.html and len(repr(shown)) < 50 and not list(tmp_path.iterdir())


def test_the_largest_float_is_a_metric_like_any_other(tmp_path):
    with Run(tmp_path) as run:
        run.save(1, state_at(1), metrics={"best_loss": sys.float_info.max})
    assert "1.7976931348623157e+308" in Store(tmp_path).report().html


def test_no_secret_in_a_config_is_passed_on_whole_or_in_part(tmp_path, monkeypatch):
    for name in "ab":
        config = {"wandb": {"api_key": name * 40}, "data": f"https://example.org/?key={name * 5}XYZ{'0' * 30}"}
        with Run(tmp_path, name, config=config) as run:
            run.save(1, state_at(1))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"aaaaaXYZ{'0' * 30}")
    table = re.search(r"<table>.*</table>", Store(tmp_path).report().html)[0]
    assert "wandb.api_key" in table and "a" * 10 not in table and table.count("0" * 30) == 1


def test_no_other_kind_of_file_is_overwritten(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"weights")
    assert "ends in .html" in failure("report", tmp_path, tmp_path / "model.pt", code=2)
    assert (tmp_path / "model.pt").read_bytes() == b"weights"


@pytest.mark.slow
def test_in_a_browser_forks_branch_and_each_step_has_its_command(store, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not all(map(shutil.which, ("chromium", "unshare"))) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs Chromium, and a network namespace for it")
    (tmp_path / "out.html").write_text(Store(store).report().html + PROBE, "utf-8")
    # It is root in the namespace, and as root it starts only without its sandbox.
    options = "--headless --no-sandbox --disable-gpu --disable-background-networking --virtual-time-budget=9000"
    command = [*isolated, "chromium", *options.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    dom = subprocess.check_output([*command, tmp_path / "out.html"], text=True, timeout=120)
    found = json.loads(html.unescape(re.search(r"\{.*\}", dom)[0]))
    assert (found["title"], found["leak"], found["lines"]) == (MARKUP, False, [[1, 2], [2, 4]])
    assert found["symbols"] == ["circle", "square-open", "diamond-open", "star", "triangle-up", "circle", "square-open"]
    assert list(found["said"]) == ["base:1", "base:2", f"{MARKUP}:4", "base:3"] and not found["said"]["base:1"]
    invoke(*shlex.split(found["said"][f"{MARKUP}:4"])[1:-1], tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]
