"""A remote that lists a step but does not give its packs."""

import threading
from functools import partial

import pytest

from casckpt import CasckptError, Remote, Run
from casckpt._backends import retry
from casckpt._store.repo.repo import SILENCE
from tests.helpers.runs import eventually, flat, resumed, save_steps, state_at

pytestmark = pytest.mark.usefixtures("without_syncing")

PACKS = "^GET [^?]*/packs/"


@pytest.fixture
def bucket(s3_proxy, monkeypatch):
    monkeypatch.setattr(retry, "pause", lambda seconds: None)
    return s3_proxy.new_url()


@pytest.fixture
def fall_silent(s3_proxy, clock):
    """Has the bucket leave requests for packs unanswered, and minutes pass while the first is waited for."""
    released, first = threading.Event(), threading.Lock()

    def hang(request):
        if first.acquire(blocking=False):  # A later jump might make another remote look silent.
            eventually(lambda: clock.longest_wait >= SILENCE)
            clock.advance(600)
        released.wait()

    yield partial(s3_proxy.intercept, hang, match=PACKS)
    released.set()


@pytest.mark.filterwarnings("ignore:step 1 is restored straight from the remote")
@pytest.mark.parametrize(
    ("read", "fault"), [("resume", "503"), ("resume", "silence"), ("part", "503"), ("load", "silence")]
)
def test_another_remote_stands_in(tmp_path, s3_proxy, bucket, fall_silent, fault, read):
    save_steps(tmp_path / "a", [1], remotes=[bucket, tmp_path / "good"])
    if fault == "503":
        s3_proxy.fail(503, match=PACKS)
    else:
        fall_silent()
    state = state_at(0)
    with Run(tmp_path / "b", remotes=[Remote(bucket, required=False, read_only=True), tmp_path / "good"]) as run:
        if read == "load":
            state = run.load()
        else:
            assert run.resume(state, only="model" if read == "part" else None) == 1
    assert flat(state["model"]) == flat(state_at(1)["model"])
    assert 0 < s3_proxy.count(PACKS) <= 10


def test_a_slow_remote_is_waited_for_if_no_other_has_the_step(tmp_path, bucket, fall_silent):
    save_steps(tmp_path / "a", [1], remotes=[bucket])
    fall_silent(times=1)
    assert resumed(tmp_path / "b", remotes=[bucket, tmp_path / "empty"]) == 1


def test_an_outage_is_no_reason_to_take_a_rounded_copy_or_an_older_step(tmp_path, s3_proxy, bucket):
    rounded = Remote(tmp_path / "rounded", precision={"model": "bf16"})
    save_steps(tmp_path / "a", [1], remotes=[tmp_path / "old"])
    save_steps(tmp_path / "a", [2], remotes=[bucket, rounded])
    s3_proxy.fail(503, match=PACKS)
    with pytest.raises(CasckptError, match="503"):
        resumed(tmp_path / "b", remotes=[Remote(bucket, required=False), rounded, tmp_path / "old"])


def test_a_remote_that_falls_silent_does_not_hold_a_resume_past_the_time_limit(tmp_path, s3_proxy, bucket, fall_silent):
    save_steps(tmp_path / "a", [1], remotes=[bucket])
    fall_silent()
    state = state_at(0)
    with Run(tmp_path / "b", remotes=[bucket], time_limit="5m") as run:
        with pytest.raises(CasckptError, match="gave no answer in time"):
            run.resume(state)
        assert s3_proxy.count(PACKS) <= 2  # No request was waited out and made again.
    assert flat(state) == flat(state_at(0))
