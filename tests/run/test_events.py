"""What a run tells `on_event` and the log, and that neither can harm it."""

import copy
import json
import logging
import threading

import pytest

from casckpt import CasckptError, Keep, NoSpaceError, NotFoundError, Publish, Remote, Run, Store
from casckpt._backends.folder import FolderBackend
from casckpt._base.events import CALLBACK_PATIENCE
from tests.helpers.runs import PATIENCE, heard, resumed, save_steps, size_of, stalled, state_at, steps_in
from tests.helpers.scripts import output_of
from tests.run.jobs import timeout_of_the_push

pytestmark = pytest.mark.usefixtures("without_syncing")


def of(seen, kind, url=None):
    return [event for event in seen if event.kind == kind and (url is None or event.url == str(url))]


def steps(seen, kind, url=None):
    return [event.step for event in of(seen, kind, url)]


def test_each_save_push_removal_and_resume_is_told_once_with_its_bytes(tmp_path, caplog):
    local, remote, other, seen = tmp_path / "local", tmp_path / "remote", tmp_path / "other", []
    caplog.set_level(logging.INFO, "casckpt")
    save_steps(local, [1, 2, 3], size=50_000, keep=Keep(last=2), remotes=[remote], on_event=seen.append)
    assert resumed_from_remote(other, remote, seen) == 3
    assert steps(seen, "saved", local) == steps(seen, "pushed", remote) == [1, 2, 3]
    assert steps(seen, "removed", local) == steps(seen, "removed", remote) == [1]
    assert steps(seen, "resumed", remote) == [3] and len(seen) == 9
    for store, kind in ((local, "saved"), (remote, "pushed")):
        balance = sum(e.size for e in of(seen, kind)) - sum(e.size for e in of(seen, "removed", store))
        assert balance == pytest.approx(size_of(store), rel=0.01)
    assert seen[-1].size == pytest.approx(size_of(other), rel=0.02)
    assert all(0 < event.seconds < PATIENCE for event in seen)
    assert sorted(caplog.messages) == sorted(map(str, seen))
    assert {record.event for record in caplog.records} == set(seen)
    assert caplog.messages[0].startswith(f"saved step 1 to {local}: ")


def test_a_log_record_can_be_written_as_json_and_copied(tmp_path, caplog):
    caplog.set_level(logging.INFO, "casckpt")
    save_steps(tmp_path, [1])
    (record,) = caplog.records
    assert json.loads(json.dumps(vars(record)))["event"] == record.getMessage()
    assert copy.deepcopy(record.event) == record.event and record.event.step == 1


def resumed_from_remote(path, remote, seen):
    with Run(path, remotes=[remote], on_event=seen.append) as run:
        return run.resume(state_at(0, 50_000))


def test_wait_returns_once_the_callback_has_seen_all(tmp_path):
    seen = []
    with Run(tmp_path / "a", remotes=[Publish(tmp_path / "p")], on_event=seen.append) as run:
        run.save(1, state_at(1))
        run.wait()
        assert [(event.kind, event.url) for event in seen] == [
            ("saved", str(tmp_path / "a")),
            ("pushed", str(tmp_path / "p")),
        ]
    assert seen[1].size == 8000 and len(seen) == 2


def test_failures_are_told_with_their_cause_and_no_token(tmp_path, monkeypatch, caplog):
    token, seen, put = "hf_" + "a1" * 17, [], FolderBackend.put
    local, remote = tmp_path / f"local\n{token}", tmp_path / "remote"
    full = {str(remote)}

    def failing_put(backend, name, parts):
        if backend.url in full and name.startswith("packs"):
            raise NoSpaceError(f"no room for {token}")
        put(backend, name, parts)

    monkeypatch.setattr(FolderBackend, "put", failing_put)
    caplog.set_level(logging.INFO, "casckpt")
    with heard(), Run(local, remotes=[Remote(remote, required=False)], on_event=seen.append) as run:
        with pytest.raises(NotFoundError):
            run.resume({}, 7)
        run.save(1, state_at(1))
        run.wait()
        full.add(str(local))
        run.save(2, state_at(2))
        with pytest.raises(NoSpaceError):
            run.wait()
        assert token not in repr(run)
    assert set(steps(seen, "failed", remote)) == {1} and not of(seen, "pushed") and steps(seen, "saved") == [1]
    not_resumed, not_saved = (event for event in of(seen, "failed") if event.url != str(remote))
    assert (not_resumed.step, not_saved.step) == (None, 2) and "no room for <token>" in str(not_saved)
    assert token not in caplog.text + repr(seen) and not any("\n" in line for line in caplog.messages)


def test_a_remote_that_hangs_is_a_failure_too(tmp_path, monkeypatch, clock):
    seen = []
    with Run(tmp_path / "a", remotes=[tmp_path / "b"], on_event=seen.append) as run:
        with stalled(monkeypatch, tmp_path / "b") as waiting:
            run.save(1, state_at(1))
            assert waiting.wait(PATIENCE)
            with pytest.raises(CasckptError):
                run.wait(timeout_of_the_push(clock))
        run.wait()
    assert [(event.kind, event.step) for event in seen] == [("saved", 1), ("failed", 1), ("pushed", 1)]


@pytest.mark.parametrize("error", [ValueError("oops"), SystemExit("oops"), KeyboardInterrupt("oops")])
def test_a_callback_that_raises_is_warned_of_once_and_called_again(tmp_path, error):
    seen = []

    def on_event(event):
        seen.append(event)
        raise error

    with heard() as warnings:
        save_steps(tmp_path, [1, 2, 3], on_event=on_event)
    assert steps(seen, "saved") == steps_in(tmp_path) == [1, 2, 3]
    assert warnings().count("oops") == 1


def test_a_callback_that_never_returns_holds_up_nothing(tmp_path, clock):
    released = threading.Event()

    def never_return(event):
        while not released.wait(0.01):
            if clock.longest_wait == CALLBACK_PATIENCE:
                clock.advance(CALLBACK_PATIENCE)

    with heard() as warnings:
        save_steps(tmp_path / "a", [1, 2, 3], remotes=[tmp_path / "b"], on_event=never_return)
    released.set()
    assert resumed(tmp_path / "b") == 3 and warnings().count("on_event has not returned") == 1


@pytest.mark.parametrize("through_log", [False, True])
def test_calling_back_into_the_run_is_refused_but_a_store_works(tmp_path, caplog, through_log):
    found = []

    def on_event(event):
        for call in (run.wait, run.close, run.steps, run.info, lambda: run.save(9, {}), lambda: run.resume({})):
            with pytest.raises(CasckptError, match="cannot be used from its on_event"):
                call()
        found.append(Store(event.url).info(event.step).step)

    if through_log:
        caplog.set_level(logging.INFO, "casckpt")
        logging.getLogger("casckpt").addFilter(lambda record: on_event(record.event))
    try:
        with Run(tmp_path, on_event=None if through_log else on_event) as run:
            for step in (1, 2):
                run.save(step, state_at(step))
    finally:
        logging.getLogger("casckpt").filters.clear()
    assert found == steps_in(tmp_path) == [1, 2]


def test_on_event_has_to_be_a_plain_function(tmp_path):
    async def later(event):
        pass

    for wrong in ("print", [print], later):
        with pytest.raises(ValueError, match="on_event is a plain function"):
            Run(tmp_path, on_event=wrong)


def test_a_run_that_is_never_closed_still_tells_of_its_last_push(tmp_path):
    script = """
        import sys, casckpt
        run = casckpt.Run(sys.argv[1], remotes=[casckpt.Remote(sys.argv[2], every=9)], on_event=lambda e: print(e.kind))
        run.save(1, {"a": 1})
    """
    assert output_of(script, tmp_path / "a", tmp_path / "b").split() == ["saved", "pushed"]


def test_a_commit_that_does_not_land_tells_of_no_push_or_removal(tmp_path, hub, hub_repo_url):
    seen = []
    with Run(tmp_path, keep=Keep(last=1), remotes=[hub_repo_url], on_event=seen.append) as run:
        run.save(1, state_at(1))
        run.wait()
        hub.fail(403, match="POST .*/commit/")
        with heard(), pytest.raises(CasckptError):
            run.save(2, state_at(2))
            run.wait()
        assert steps(seen, "pushed") == [1] and not of(seen, "removed", hub_repo_url)
        hub.recover()
    assert steps(seen, "pushed") == [1, 2] and steps(seen, "removed", hub_repo_url) == [1]
    assert set(steps(seen, "failed", hub_repo_url)) == {2}
