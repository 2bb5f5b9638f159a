"""Forks from another store, and removals from several runs or stores."""

import io
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

from casckpt import Keep, Remote, Run, Store
from casckpt._base.errors import NotFoundError, UsageError
from tests.helpers import warm
from tests.helpers.commands import failure, invoke
from tests.helpers.runs import files_in, flat, resumed, save_steps, size_of, state_at, steps_in
from tests.servers.fixtures import drop_credentials, point_at, publish

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def theirs(tmp_path):
    save_steps(tmp_path / "theirs", [1, 2, 3], losses=[3, 1, 2], size=50_000, keep=Keep(last=3, best="loss"))
    return tmp_path / "theirs"


@pytest.mark.parametrize(
    ("name", "ref"), [("main", 2), ("fork", "best"), ("fork", "main:latest~1"), ("main", "*:best")]
)
def test_a_fork_reads_one_step_of_another_store_and_writes_nothing_there(tmp_path, theirs, name, ref):
    ckpt, remote, before, state = tmp_path / "ckpt", tmp_path / "remote", files_in(theirs), state_at(0, 50_000)
    with Run(ckpt, name, keep=Keep(last=1), remotes=[remote]) as run:
        assert (run.resume(state) or run.resume(state, ref, source=theirs)) == 2
        assert flat(state) == flat(state_at(2, 50_000)) and run.steps() == []
        assert run._checkpointer.finder.elsewhere(str(theirs)).received < size_of(theirs) / 2
        run.save(2, state)
        run.save(3, state_at(9, 50_000))
    assert files_in(theirs) == before
    rows = Store(remote).history()
    assert [(row.run, row.step, row.metrics) for row in rows] == [(name, 2, {}), (name, 3, {})]
    assert all("main:2" in row.origin and str(theirs) in row.origin for row in rows)
    with Run(tmp_path / "empty", name, remotes=[remote]) as run:
        with pytest.raises(UsageError, match=r"already has steps.*source="):
            run.resume(state, ref, source=theirs)
        assert (run.resume(state) or run.resume(state, ref, source=tmp_path / "gone")) == 3
    assert flat(state) == flat(state_at(9, 50_000))


def test_a_source_that_lacks_the_step_never_means_a_fresh_start(tmp_path, theirs):
    (tmp_path / "bare").mkdir()
    with Run(tmp_path / "ckpt") as run:
        for source, ref in ((tmp_path / "typo", "latest"), (tmp_path / "bare", "latest"), (theirs, "x:1"), (theirs, 9)):
            with pytest.raises(NotFoundError):
                run.resume(state_at(0, 50_000), ref, source=source)
        assert run.resume(state_at(0, 50_000), source=Remote(theirs)) == 3
    assert not (tmp_path / "typo").exists() and not files_in(tmp_path / "bare")


def test_a_second_fork_takes_from_its_own_disk_what_the_first_has_kept(tmp_path, theirs):
    for name in ("first", "second"):
        with Run(tmp_path / "ckpt", name) as run:
            run.save(run.resume(state := state_at(0, 50_000), source=theirs), state)
            received = run._checkpointer.finder.elsewhere(str(theirs)).received
    assert received < 10_000 and flat(state) == flat(state_at(3, 50_000))


@pytest.fixture
def sweep(tmp_path):
    for name, losses in {"lr-1": [3, 2, 4], "lr-2": [1, 3, 2], "other": [0, 0, 0]}.items():
        save_steps(tmp_path / "ckpt", [1, 2, 3], losses=losses, name=name, keep=Keep(last=3, best="loss"))
    return tmp_path / "ckpt"


def test_a_fork_starts_from_the_best_of_a_sweep_that_only_a_remote_has(tmp_path, sweep):
    assert resumed(tmp_path / "empty", "lr-*:best", name="next", remotes=[Remote(sweep, read_only=True)]) == 1
    with Run(tmp_path / "empty", "next", remotes=[Remote(sweep, read_only=True)]) as run:
        assert run.info("lr-*:best").run == "lr-2"


@pytest.fixture
def answer(monkeypatch):
    """Puts the command on a terminal, at which the user types that."""

    class Keyboard(io.BytesIO):
        def isatty(self):
            return True

    def type_in(text):
        monkeypatch.setattr("click.testing.make_input_stream", lambda *_: Keyboard(text.encode()))

    return type_in


def test_gc_lists_what_a_glob_would_lose_and_asks(sweep, answer):
    command, before = ["gc", sweep, "--run", "lr-*", "--keep-last", 1], files_in(sweep)
    assert "lr-1:1, lr-2:2" in invoke(*command, "--dry-run").stdout
    answer("n\n")
    assert "lr-1: 1 step to remove (1)\nlr-2: 1 step to remove (2)" in failure(*command, code=1)
    assert files_in(sweep) == before
    answer("y\n")
    invoke(*command)
    assert [steps_in(sweep, run) for run in ("lr-1", "lr-2", "other")] == [[2, 3], [1, 3], [1, 2, 3]]


def test_gc_checks_every_run_before_any_step_goes(sweep):
    save_steps(sweep, [1, 2], name="lr-3")
    with pytest.raises(UsageError, match="no step of run 'lr-3' has the metric"):
        Store(sweep).gc(Keep(last=1, best="loss"), run="lr-*")
    with pytest.raises(NotFoundError):
        Store(sweep).gc(Keep(last=1), run="typo-*")
    with pytest.raises(NotFoundError):
        Store(sweep).rm(run="lr-*", all=True)
    assert len(steps_in(sweep)) == 11


@pytest.mark.parametrize("node", ["format-2/node1", "format-3/parts/node1", "format-3/parts-with-tables/node1"])
def test_no_rule_takes_the_part_of_a_step_that_another_node_may_have_tagged(tmp_path, node):
    store = shutil.copytree(Path(__file__).parents[1] / "data" / node, tmp_path / "node")
    assert "spread over several nodes" in failure("gc", store, "--run", "*", "--keep-last", 1, code=2)
    invoke("gc", store)
    assert steps_in(store) == [1, 2]


def test_a_run_starts_over_only_once_it_is_removed_everywhere(tmp_path, answer):
    ckpt, remote, archive = tmp_path / "ckpt", tmp_path / "remote", tmp_path / "archive"
    options = {"keep": Keep(last=1), "remotes": [remote, Remote(archive, keep=None)]}
    save_steps(ckpt, [1, 2], **options)
    save_steps(ckpt, [7], name="other", **options)
    command = ["rm", ckpt, "--run", "main", "--all", "--everywhere"]
    archive.rename(tmp_path / "away")
    assert "nothing is removed" in failure(*command, code=3)
    (tmp_path / "away").rename(archive)
    answer("n\n")
    assert f"{remote}: 1 step to remove (2)\n{archive}: 2 steps to remove (1, 2)" in failure(*command, code=1)
    assert resumed(ckpt, **options) == 2
    answer("y\n")
    assert "Removed 2 steps (1, 2)" in invoke(*command).stdout
    assert all(Store(url).runs() == ["other"] for url in (ckpt, remote, archive))
    assert resumed(ckpt, **options) == 0
    assert "has no run 'main'" in failure(*command, code=3)


def test_everywhere_is_refused_by_a_store_that_knows_of_no_remote(tmp_path):
    save_steps(tmp_path / "ckpt", [1], remotes=[tmp_path / "remote"])
    copy = shutil.copytree(tmp_path / "ckpt", tmp_path / "copy")
    assert "casckpt rm URL --run main --all" in failure("rm", copy, "--run", "main", "--all", "--everywhere", code=2)
    with pytest.raises(UsageError, match="knows of no remote"):
        Store(copy).rm(run="main", all=True, everywhere=True)
    assert steps_in(copy) == steps_in(tmp_path / "remote") == [1]


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_removed_run_does_not_leave_its_remotes_to_the_next_of_that_name(tmp_path, everywhere):
    store, remote = Store(tmp_path / "ckpt"), tmp_path / "remote"
    save_steps(tmp_path / "ckpt", [1], remotes=[remote])
    assert [info.step for info in store.rm(run="main", all=True, everywhere=everywhere).removed] == [1]
    save_steps(tmp_path / "colleague", [7])
    store.pull(tmp_path / "colleague")
    before = files_in(remote)
    store.tag(7, "theirs")
    assert files_in(remote) == before


def test_rewind_in_python_reaches_the_remote(tmp_path):
    save_steps(tmp_path / "ckpt", [1, 2], remotes=[tmp_path / "remote"])
    assert Store(tmp_path / "ckpt").rewind(1).step == resumed(tmp_path / "empty", remotes=[tmp_path / "remote"]) == 1


def test_the_details_that_rewind_returns_have_the_steps_tags(tmp_path):
    save_steps(tmp_path, [1, 2])
    Store(tmp_path).tag(1, "good")
    assert Store(tmp_path).rewind(1).tags == ("good",)


def test_a_public_bucket_is_forked_without_credentials(tmp_path, s3_proxy, s3_url, monkeypatch):
    save_steps(tmp_path / "theirs", [1, 2], remotes=[s3_url])
    publish(s3_proxy, s3_url)
    drop_credentials(monkeypatch)
    with Run(tmp_path / "ckpt") as run:
        assert run.resume(state := state_at(0), 1, source=s3_url) == 1
    assert flat(state) == flat(state_at(1))


@pytest.mark.slow
def test_lightning_forks_from_another_store_and_goes_on_after_a_rename(tmp_path):
    theirs, fork = (
        tmp_path / "theirs",
        partial(warm.call, "tests.store.sweep_jobs.fork_with_lightning", tmp_path / "ours"),
    )
    plain = warm.call("tests.integrations.lightning_jobs.fit", tmp_path / "colleague", remote=theirs, epochs=2)["rates"]
    before = files_in(theirs)
    rates = fork(name="main", ref="latest", source=theirs, epochs=3)
    assert list(rates) == [8, 9, 10, 11] and rates[8] > 2 * plain[7] and files_in(theirs) == before
    store = Store(tmp_path / "ours" / "ckpt")
    store.rename("main", "tuned")
    assert list(fork(name="tuned", ref="latest", source=tmp_path / "gone", epochs=4)) == [12, 13, 14, 15]
    assert [(row.step, "main:8" in row.origin) for row in store.history()] == [(12, True), (16, True)]


@pytest.mark.slow
def test_the_manuals_sweep(tmp_path, s3_server, monkeypatch):
    point_at(s3_server, monkeypatch)
    client, disk = s3_server.client(), tmp_path / "ours"
    for bucket in ("colleague", "team", "handover"):
        client.create_bucket(Bucket=bucket)
    python = partial(warm.call, "tests.store.sweep_jobs.example", environment=s3_server.environment)
    python(tmp_path / "colleague", script="trainer.py", argv=["s3://colleague/ckpt"])
    theirs = client.list_objects_v2(Bucket="colleague")["Contents"]
    disk.mkdir()
    monkeypatch.chdir(disk)

    page = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text("utf-8")
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        program, first, *rest = shlex.split(line, comments=True)
        print("$", line)
        print(python(disk, script=first, argv=rest) if program == "python" else invoke(first, *rest).output)

    assert client.list_objects_v2(Bucket="colleague")["Contents"] == theirs
    for store in map(Store, ("ckpt", "s3://team/ckpt")):
        assert [(info.run, info.step) for info in store.ls()] == [("lr-0.001", 80), ("tuned", 80)]
    winner, rival = Store("s3://handover/ckpt").info("release"), Store("ckpt").info("lr-0.001:best")
    assert (winner.run, winner.config) == ("tuned", {"lr": 0.01})
    assert winner.metrics["eval_loss"] < rival.metrics["eval_loss"]
    rows = Store("s3://handover/ckpt").history()
    assert [row.step for row in rows] == [50, 60, 70, 80]
    assert all("main:40" in row.origin and "s3://colleague/ckpt" in row.origin for row in rows)
    assert {"config.json", "model.safetensors"} <= {path.name for path in (disk / "winner").iterdir()}
