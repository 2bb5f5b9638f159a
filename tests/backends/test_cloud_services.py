"""What cloud services do now and then: credentials that expire or are slow to come, and limits on requests."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.credentials import Credentials, InstanceMetadataProvider
from botocore.exceptions import CredentialRetrievalError

from casckpt import CasckptError, Keep, Remote, Run, Store
from casckpt._backends.urls import open_backend
from casckpt._base.errors import AccessError, TransientError
from tests.helpers.runs import heard, resumed, save_steps, state_at, steps_in
from tests.servers.fixtures import drop_credentials, point_at
from tests.servers.loopback import Proxy, Reply

pytestmark = pytest.mark.usefixtures("without_syncing", "clock")
EXPIRED = Reply(400, b"<Error><Code>ExpiredToken</Code><Message>The token has expired</Message></Error>")


def refuse_signed_by(proxy, name, reply):
    proxy.intercept(
        lambda request: reply if name in request.headers.get("Authorization", "") else proxy.answer(request)
    )


def test_renewed_s3_credentials_are_picked_up(moto_server, tmp_path, monkeypatch):
    def renew(name):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={name}\naws_secret_access_key=secret\n")

    with Proxy(moto_server) as proxy:
        url = point_at(proxy, monkeypatch).new_url()
        drop_credentials(monkeypatch)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        renew("MORNING")
        with heard() as warnings, Run(tmp_path / "a", remotes=[url]) as run:
            run.save(1, state_at(1))
            run.wait()
            renew("EVENING")
            refuse_signed_by(proxy, "MORNING", EXPIRED)
            run.save(2, state_at(2))
        assert (steps_in(url), warnings()) == ([1, 2], "")

        # Until they are renewed, it takes the user.
        backend = open_backend(url)
        backend.list("steps/")
        proxy.recover()
        refuse_signed_by(proxy, "EVENING", EXPIRED)
        for kind in (TransientError, AccessError, AccessError):
            with pytest.raises(kind, match="ExpiredToken"):
                backend.list("steps/")
        renew("NIGHT")
        assert backend.list("steps/")


def test_renewed_gcs_credentials_are_picked_up(gcs_proxy, tmp_path, monkeypatch):
    from google.oauth2 import credentials

    def renew(name):
        user = {"type": "authorized_user", "refresh_token": name, "client_id": "id", "client_secret": "secret"}
        (tmp_path / "key.json").write_text(json.dumps(user))

    def grant(request):
        name = re.search(r"refresh_token=(\w+)", request.body.decode())[1]
        reply = {"error": "invalid_grant"} if name in revoked else {"access_token": name, "expires_in": 3600}
        return Reply(400 if name in revoked else 200, json.dumps(reply).encode())

    url, revoked = gcs_proxy.new_url(), set()
    drop_credentials(monkeypatch)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project")
    monkeypatch.setattr(credentials, "_GOOGLE_OAUTH2_TOKEN_ENDPOINT", f"{gcs_proxy.endpoint}/token")
    gcs_proxy.intercept(grant, match="^POST /token")
    renew("morning")
    backend = open_backend(url)
    backend.put("steps/a", [b"1"])
    renew("evening")
    revoked.add("morning")
    refuse_signed_by(gcs_proxy, "morning", Reply(401))
    with pytest.raises(TransientError, match="credentials failed"):
        backend.list("steps/")
    assert backend.list("steps/") == ["steps/a"]


@pytest.mark.parametrize("failure", [None, CredentialRetrievalError(provider="role", error_msg="busy")])
def test_a_failed_search_for_credentials_is_repeated(failure, minio_server, tmp_path, monkeypatch):
    url, asked = point_at(minio_server, monkeypatch).new_url(), set()
    save_steps(tmp_path / "a", [1], remotes=[url])

    def load(provider):
        """An instance role that fails the first time that each thread asks."""
        if threading.current_thread() in asked:
            return Credentials("testkey", "testsecret")
        asked.add(threading.current_thread())
        if failure:
            raise failure

    drop_credentials(monkeypatch)
    monkeypatch.setattr(InstanceMetadataProvider, "load", load)
    for read_only in (False, True):
        asked.clear()
        with heard() as warnings:
            assert resumed(tmp_path / f"{read_only=}", remotes=[Remote(url, read_only=read_only)]) == 1
        assert warnings() == ""


@pytest.mark.parametrize("status", [404, 410])
def test_a_gcs_upload_that_is_dropped_starts_again(status, gcs_proxy, tmp_path):
    url = gcs_proxy.new_url()
    with heard() as warnings, Run(tmp_path, remotes=[url]) as run:
        run.save(1, state_at(1))
        run.wait()
        gcs_proxy.fail(status, match="^PUT .*upload_id=", times=2)
        run.save(2, state_at(2))
    assert (steps_in(url), warnings()) == ([1, 2], "")


def test_runs_start_together_where_a_name_takes_one_write(s3_proxy, tmp_path):
    url, written, lock, together = s3_proxy.new_url(), set(), threading.Lock(), threading.Barrier(4)
    refused = threading.Event()

    def once(request):
        with lock:
            is_taken = request.target in written
            written.add(request.target)
        if "/format/" in request.target and not is_taken:
            refused.wait(0.3)  # So that the others have not seen it either.
        if is_taken:
            refused.set()
            return Reply(429, b"<Error><Code>SlowDown</Code></Error>")
        return s3_proxy.answer(request)

    def train(name):
        with Run(tmp_path / name, name, remotes=[url]) as run:
            run.resume(state_at(0))
            together.wait(60)
            run.save(1, state_at(1))

    s3_proxy.intercept(once, match="^PUT")
    with heard() as warnings, ThreadPoolExecutor(4) as threads:
        list(threads.map(train, "abcd"))
    assert (steps_in(url), warnings()) == ([1] * 4, "")


@pytest.mark.slow
@pytest.mark.parametrize("remote_url", ["hub_repo", "hub_bucket"], indirect=True)
def test_a_follower_takes_a_tenth_of_the_hubs_allowance_at_most(remote_url, hub, tmp_path, clock):
    """Five minutes pass, with a step every ten seconds."""

    def sleep(seconds):
        if (step := int(clock.advance(seconds) // 10)) > steps[-1] and threading.current_thread() is follower:
            steps.append(step)
            before = len(hub.requests)
            run.save(steps[-1], state_at(steps[-1]))
            run.wait()
            del hub.requests[before:]

    steps, followed, follower = [0], [], threading.current_thread()
    clock.set_speed(0)
    clock.sleep = sleep
    with Run(tmp_path, remotes=[remote_url]) as run, Store(remote_url) as store:
        run.save(0, state_at(0))
        run.wait()
        hub.reset_counts()
        for info in store.follow():
            followed.append(store.load_into(state_at(0), info.ref))
            if clock.elapsed >= 300:
                break
        assert hub.count("/api/") <= 100 and len(followed) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("remote_url", ["hub_repo", "hub_bucket"], indirect=True)
class TestOverTheHubsQuota:
    @pytest.fixture(autouse=True)
    def filled(self, remote_url, hub, tmp_path):
        save_steps(tmp_path / "a", [1, 2, 3], remotes=[remote_url])
        hub.quota = hub.billed_bytes - 1

    def test_a_run_resumes_and_steps_can_be_removed(self, remote_url, hub, tmp_path):
        with heard():
            assert resumed(tmp_path / "a", remotes=[remote_url]) == resumed(tmp_path / "b", remotes=[remote_url]) == 3
            Store(remote_url).gc(Keep(last=1))
        save_steps(tmp_path / "b", [4], remotes=[remote_url])
        assert steps_in(remote_url) == [3, 4]

    def test_without_reads_a_run_resumes_from_its_disk(self, remote_url, hub, tmp_path):
        hub.refuses_reads_over_quota = True
        steps = []
        with heard(), pytest.raises(CasckptError, match="not pushed"), Run(tmp_path / "a", remotes=[remote_url]) as run:
            steps.append(run.resume(state_at(0)))
        assert steps == [3]
        Store(tmp_path / "a").rm(3)
        for disk in "ab":
            with heard(), pytest.raises(CasckptError, match=r"may hold later steps .offline=True.*out of space"):
                resumed(tmp_path / disk, remotes=[remote_url])

    def test_without_reads_space_can_be_freed(self, remote_url, hub, tmp_path):
        hub.refuses_reads_over_quota = True
        with pytest.raises(CasckptError, match="casckpt rm --all"):
            Store(remote_url).gc(Keep(last=1))
        with heard():
            assert Store(remote_url).rm(run="main", all=True).freed_size > 40_000
        assert hub.billed_bytes == 0
        Store(tmp_path / "a").push(remote_url, 3)
        assert steps_in(remote_url) == [3]
