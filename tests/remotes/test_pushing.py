"""Remotes that are slow, down, full or wrong."""

import threading
from contextlib import ExitStack

import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store, UnreachableError
from casckpt._backends.folder import FolderBackend
from tests.helpers.runs import (
    PATIENCE,
    chunks_stored_twice,
    eventually,
    files_in,
    flat,
    heard,
    index_of,
    manifests_of,
    noise,
    resumed,
    save_steps,
    size_of,
    stalled,
    state_at,
    steps_in,
)
from tests.run.jobs import timeout_of_the_push
from tests.servers.hub import READ_TOKEN
from tests.servers.loopback import Reply, free_port

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture(autouse=True)
def said(monkeypatch):
    monkeypatch.setattr("casckpt._backends.base.Backend.retry_delays", (0.001,))
    monkeypatch.setattr("casckpt._run.push.uploads.LAST_PUSH_PATIENCE", 0.001)
    monkeypatch.setattr("casckpt._run.push.uploader._FIRST_BACKOFF", 0.01)
    with heard() as said:
        yield said


def one_line(attempt, match):
    with pytest.raises(CasckptError, match=match) as caught:
        attempt()
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 500


def test_a_remote_has_its_own_cadence_and_gets_the_last_step_at_close(tmp_path):
    remotes = [Remote(tmp_path / "steps", every=10), Remote(tmp_path / "time", every="1h")]
    save_steps(tmp_path / "store", range(4, 29, 4), remotes=remotes)
    assert (steps_in(tmp_path / "steps"), steps_in(tmp_path / "time")) == ([12, 20, 28], [4, 28])


def test_close_sees_a_push_through_even_if_the_local_store_cannot_be_listed(tmp_path, monkeypatch):
    remote, real_list = tmp_path / "remote", FolderBackend.list
    run = Run(tmp_path / "store", remotes=[remote])

    def failing_list(backend, prefix):
        if threading.current_thread() is threading.main_thread() and backend.url != str(remote):
            stall.close()
            raise UnreachableError("the disk is gone")
        return real_list(backend, prefix)

    with ExitStack() as stall:
        waiting = stall.enter_context(stalled(monkeypatch, remote))
        run.save(1, state_at(1, size=10**6))
        assert waiting.wait(PATIENCE)
        monkeypatch.setattr(FolderBackend, "list", failing_list)
        one_line(run.close, "the disk is gone")
    assert steps_in(remote) == [1]


def test_a_busy_uploader_drops_only_what_its_policy_would_and_holds_up_nothing(tmp_path, monkeypatch):
    slow, quick = tmp_path / "slow", tmp_path / "quick"
    remotes = [Remote(slow, keep=Keep(last=2, best="loss", every=6)), quick]
    with Run(tmp_path / "store", keep=Keep(last=1), remotes=remotes) as run:
        with stalled(monkeypatch, slow) as waiting:
            for step in range(1, 10):
                run.save(step, state_at(step), metrics={"loss": abs(step - 3)}, tags="x" if step == 4 else ())
                assert waiting.wait(PATIENCE)
            eventually(lambda: 9 in steps_in(quick))
            assert {*run.steps()} >= {1, 3, 4, 6, 9}
        run.wait()
        assert run.steps() == [4, 9]
    assert [resumed(slow, step) for step in steps_in(slow)] == [3, 4, 6, 8, 9]


@pytest.mark.parametrize("served", ["gs", "hub_bucket"], indirect=True)
def test_pushes_resume_by_themselves_when_the_remote_recovers(tmp_path, served, said):
    url, server = served
    server.fail(503)
    with Run(tmp_path, remotes=[url]) as run:
        assert "503" in said()
        run.save(1, state_at(1))
        eventually(lambda: "a push failed" in said())
        server.recover()
        eventually(lambda: Store(tmp_path).info().remotes)
    assert steps_in(url) == [1]


def test_an_outage_is_reported_once_however_many_attempts_fail(tmp_path, hub, hub_repo_url, said):
    hub.intercept(lambda request: Reply(503, b"request %d failed" % hub.count()))
    with Run(tmp_path, remotes=[hub_repo_url]) as run:
        run.save(1, state_at(1))
        for _ in range(3):
            one_line(run.wait, "503")
        hub.recover()
    assert said().count("a push failed") == 1


@pytest.mark.parametrize("served", ["s3", "hub_repo"], indirect=True)
def test_wait_gives_up_on_a_hanging_transfer_and_names_the_steps(tmp_path, served, clock):
    url, server = served
    with Run(tmp_path, remotes=[url]) as run:
        server.hang()
        run.save(1, state_at(1), tags="x")
        run.save(2, state_at(2))
        assert run.steps() == [1, 2]
        with pytest.raises(UnreachableError, match="step 1, 2: no answer in time"):
            run.wait(timeout=timeout_of_the_push(clock))
        server.recover()
    assert steps_in(url) == [1, 2]


@pytest.mark.parametrize(
    ("served", "fault"),
    [("s3", "did not answer"), ("gs", 403), ("hub_repo", 401), ("hub_bucket", 503)],
    indirect=["served"],
)
def test_a_remote_that_cannot_answer_is_never_taken_for_empty(tmp_path, monkeypatch, served, fault):
    url, server = served
    save_steps(tmp_path / "a", [1], remotes=[url])
    if fault == "did not answer":
        monkeypatch.setattr("casckpt._backends.cloud.TIMEOUT", 0.05)
        server.hang()
    else:
        server.fail(fault)
    for disk, local_step in (("a", 1), ("b", 0)):
        with Run(tmp_path / disk, remotes=[url]) as run:
            one_line(lambda run=run: run.resume(state_at(0)), f"offline=True.*({fault}|credentials)")
            if not local_step:
                assert run.resume(state_at(0), offline=True) == 0


def test_offline_goes_on_from_the_local_step_and_pushes_later(tmp_path, hub, hub_repo_url):
    save_steps(tmp_path, [1], remotes=[hub_repo_url])
    hub.fail(503)
    with Run(tmp_path, remotes=[hub_repo_url]) as run:
        assert run.resume(state_at(0), offline=True) == 1
        run.save(2, state_at(2))
        hub.recover()
    assert steps_in(hub_repo_url) == [1, 2]


def test_strict_raises_at_the_start_and_at_the_next_save(tmp_path, hub, hub_repo_url, said):
    remotes = [Remote(hub_repo_url, strict=True)]
    hub.fail(403)
    one_line(lambda: Run(tmp_path, remotes=remotes), "403")
    hub.recover()
    with Run(tmp_path, remotes=remotes) as run:
        hub.fail(403)
        run.save(1, state_at(1))
        eventually(lambda: "a push failed" in said())
        one_line(lambda: run.save(2, state_at(2)), "step 2 is saved locally.*403")
        hub.recover()
    assert steps_in(hub_repo_url)[-1] == 2


def test_one_hiccup_at_the_start_is_not_reported(tmp_path, hub, hub_repo_url, said):
    hub.fail(503, times=1)
    save_steps(tmp_path, [1], remotes=[Remote(hub_repo_url, strict=True)])
    assert (steps_in(hub_repo_url), said()) == ([1], "")


@pytest.mark.parametrize("kind", ["s3", "hub_repo", "hub_bucket"])
def test_a_commit_whose_reply_is_lost_lands_once(tmp_path, request, kind, said):
    server = request.getfixturevalue("s3_proxy" if kind == "s3" else "hub")
    url = request.getfixturevalue(f"{kind}_url")
    lost = []

    def lose_the_manifests_reply(request):
        reply = server.answer(request)
        if lost or b"steps/main/0/2-" not in request.target.encode() + request.body:
            return reply
        return lost.append(request)

    server.intercept(lose_the_manifests_reply, match="PUT .*/steps/|/commit/|/batch")
    save_steps(tmp_path, [1, 2], keep=Keep(last=1), remotes=[url])
    assert (len(lost), said(), steps_in(url)) == (1, "", [2])
    assert len(manifests_of(url)) == 1
    assert Store(url).verify().damaged == ()
    assert kind != "hub_repo" or server[url].commits == 2


class TestInterruptedCopy:
    STATE = tuple(noise(seed, 1 << 18) for seed in range(12))

    @pytest.fixture(autouse=True)
    def source(self, tmp_path, monkeypatch):
        monkeypatch.setattr("casckpt._store.repo.writer.PACK_SIZE", 1 << 19)
        with Run(tmp_path / "a") as run:
            run.save(1, dict(enumerate(self.STATE)))

    @pytest.mark.parametrize("kind", ["s3", "hub_repo"])
    def test_a_push_goes_on_from_the_packs_that_arrived(self, tmp_path, request, kind):
        server = request.getfixturevalue("s3_proxy" if kind == "s3" else "hub")
        url = request.getfixturevalue(f"{kind}_url")
        server.intercept(server.answer, match="PUT .*/(packs|storage)/", times=8)
        server.fail(503, match="PUT .*/(packs|storage)/")
        one_line(lambda: Store(tmp_path / "a").push(url), "503")
        server.recover()
        server.reset_counts()
        Store(tmp_path / "a").push(url)
        assert server.bytes_up < 0.5 * size_of(tmp_path / "a")
        assert chunks_stored_twice(url) == []
        assert flat(Store(url).load()) == flat(dict(enumerate(self.STATE)))

    def test_a_pull_goes_on_from_the_packs_that_arrived(self, tmp_path, s3_proxy):
        url = s3_proxy.new_url()
        Store(tmp_path / "a").push(url)
        last = max(index_of(url).packs.values(), key=lambda pack: int(pack.id.partition(".")[2]))

        def fail_on_data(request):
            return Reply(503) if request.headers["Range"].startswith("bytes=0-") else s3_proxy.answer(request)

        s3_proxy.intercept(fail_on_data, match=f"GET .*{last.path}")
        one_line(lambda: Store(tmp_path / "b").pull(url), "503")
        s3_proxy.recover()
        s3_proxy.reset_counts()
        Store(tmp_path / "b").pull(url)
        assert s3_proxy.bytes_down < 0.6 * size_of(tmp_path / "a")
        assert flat(Store(tmp_path / "b").load()) == flat(dict(enumerate(self.STATE)))


class TestOneClearLine:
    @pytest.fixture(autouse=True)
    def store(self, tmp_path):
        save_steps(tmp_path, [1])
        before = files_in(tmp_path / "packs") | files_in(tmp_path / "steps")
        yield Store(tmp_path)
        assert files_in(tmp_path / "packs") | files_in(tmp_path / "steps") == before

    def fails(self, tmp_path, url, match):
        one_line(lambda: Store(tmp_path).push(url), match)
        one_line(lambda: resumed(tmp_path, remotes=[url]), match)

    def test_no_credentials(self, tmp_path, monkeypatch, s3_url, hub_repo_url, said):
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"):
            monkeypatch.delenv(name)
        self.fails(tmp_path, s3_url, "AWS_ACCESS_KEY_ID")
        self.fails(tmp_path, hub_repo_url, "HF_TOKEN")
        monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
        self.fails(tmp_path, hub_repo_url, "write access")
        assert "write access" in said()

    def test_a_wrong_url(self, tmp_path):
        self.fails(tmp_path, "s4://bucket/x", "s3://BUCKET")
        self.fails(tmp_path, tmp_path / "unmounted" / "drive", "unmounted")

    def test_a_missing_bucket(self, tmp_path, s3_url, gs_url):
        for url in (s3_url, gs_url):
            self.fails(tmp_path, url.replace("checkpoints", "absent"), "bucket does not exist")

    def test_an_outage(self, tmp_path, monkeypatch):
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
        self.fails(tmp_path, "s3://checkpoints/x", "did not answer")


@pytest.mark.parametrize("kind", ["datasets", "buckets"])
def test_a_full_quota_is_one_line_and_deletes_no_step_to_make_room(tmp_path, hub, kind):
    url = hub.new_url(kind)
    options = {"keep": Keep(last=1), "remotes": [url]}
    save_steps(tmp_path / "a", [1], **options)
    hub.quota = hub.billed_bytes + 5000
    one_line(lambda: save_steps(tmp_path / "a", [2], **options), "not pushed.*step 2.*out of space")
    assert flat(Store(url).load()) == flat(state_at(1))
    hub.quota *= 10
    assert resumed(tmp_path / "a", **options) == resumed(tmp_path / "b", **options) == 2
