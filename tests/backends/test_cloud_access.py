"""Cloud remotes that are public, that may only be read, or that hold something other than this run."""

import pytest

from casckpt import CasckptError, Remote, Run, Store
from casckpt._backends.urls import open_backend
from tests.helpers.runs import flat, heard, resumed, save_steps, state_at, steps_in
from tests.servers.fixtures import drop_credentials, point_at, publish
from tests.servers.hub import READ_TOKEN

pytestmark = pytest.mark.usefixtures("without_syncing", "clock")


def upload(url, names):
    backend = open_backend(url)
    with backend.transaction("Upload"):
        for name in names:
            backend.upload_file(name, __file__)


def test_a_start_at_0_is_refused_for_what_the_remote_holds(served, tmp_path):
    url, _ = served
    upload(url, ["a/checkpoint-500/optimizer.bin", "a/Ré sumé/x/last.pt", "b/inner/format/casckpt-1", "cd/other.pt"])
    upload(url, ["b/inner/steps/main/header", "c/Notes.txt", "c/steps/epoch1/header", "c/empty/format/casckpt-1"])
    told = {}
    for folder in "ab":
        with pytest.raises(CasckptError) as caught:
            resumed(tmp_path / folder, remotes=[f"{url}/{folder}"])
        told[folder] = str(caught.value)
    assert "'checkpoint-500/'" in told["a"] and "'Ré sumé/x/last.pt'" in told["a"]
    assert f"use '{url}/b/inner'" in told["b"]
    assert resumed(tmp_path / "c", remotes=[f"{url}/c"]) == 0


def test_looking_into_a_crowded_place_takes_few_requests(served):
    url, server = served
    upload(url, [f"{number:02}/data" for number in range(12)])
    server.reset_counts()
    assert {f"{number:02}/" for number in range(12)} < set(open_backend(url).peek())
    assert server.count() <= 11


@pytest.mark.parametrize(
    ("served", "how"),
    [("s3", "read-only"), ("gs", "anonymous"), ("hub_repo", "read-only"), ("hub_bucket", "anonymous")],
    indirect=["served"],
)
def test_a_remote_that_may_only_be_read_is_resumed_from_and_refused_if_empty(served, how, tmp_path, monkeypatch):
    url, server = served
    save_steps(tmp_path / "first", [1], remotes=[url])
    if how == "anonymous":
        publish(server, url)
        drop_credentials(monkeypatch)
    elif url.startswith("hf"):
        monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    else:
        server.fail(403, match="^(PUT|POST|DELETE)")
    with heard(), pytest.raises(CasckptError, match="cannot be written, and has no steps"):
        resumed(tmp_path / "before it trains", remotes=[f"{url}/empty"])
    refused = pytest.raises(CasckptError, match=r"step 2 is saved locally.*read_only=True")
    with heard(), refused, Run(tmp_path / "second", remotes=[url]) as run:
        assert run.resume(state_at(0)) == 1
        run.save(2, state_at(2))
    with heard() as warnings:
        save_steps(tmp_path / "third", [2], remotes=[Remote(url, read_only=True), tmp_path / "own"])
    assert warnings() == ""
    assert steps_in(url) == [1] and steps_in(tmp_path / "own")[-1] == 2


def test_a_public_store_loads_and_takes_no_push(served, tmp_path, monkeypatch):
    url, server = served
    save_steps(tmp_path / "a", [1], remotes=[url])
    save_steps(tmp_path / "a", [2])
    publish(server, url)
    drop_credentials(monkeypatch)
    signed = []
    server.intercept(lambda request: signed.append("Authorization" in request.headers) or server.answer(request))
    Store(tmp_path / "b").pull(url)
    assert flat(Store(url).load()) == flat(Store(tmp_path / "b").load()) == flat(state_at(1))
    with pytest.raises(CasckptError, match=r"needs (credentials|a token)"):
        Store(tmp_path / "a").push(url, public=True)
    assert signed and not any(signed)
    assert [info.step for info in Store(url).ls()] == [1]


def test_credentials_that_turn_up_later_are_used(minio_server, monkeypatch):
    backend = open_backend(point_at(minio_server, monkeypatch).new_url())
    with monkeypatch.context() as patch, pytest.raises(CasckptError, match="needs credentials"):
        drop_credentials(patch)
        backend.list("steps/")
    assert backend.list("steps/") == []
