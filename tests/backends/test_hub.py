"""What is special about the Hub: commits, their rations, and storage that only a purge frees."""

import os
import weakref

import pytest

from casckpt import Store
from casckpt._backends.urls import open_backend
from casckpt._base.errors import (
    AccessError,
    CasckptWarning,
    ConflictError,
    NoSpaceError,
    NotFoundError,
    TransientError,
    UsageError,
)
from tests.helpers.runs import flat, save_steps, state_at
from tests.servers.fixtures import require_hub_buckets
from tests.servers.hub import READ_TOKEN, WRITE_TOKEN
from tests.servers.loopback import Proxy, Reply

pytestmark = [
    pytest.mark.usefixtures("without_syncing", "clock"),
    pytest.mark.filterwarnings("error::casckpt.CasckptWarning"),
]

PACK_SIZE, MANIFEST_SIZE = 10_000, 100
STEP_SIZE = PACK_SIZE + MANIFEST_SIZE
COMMIT, PURGE = "^POST .*/commit/", "^POST .*/lfs-files/batch"


@pytest.fixture
def url(hub_repo_url):
    return hub_repo_url


@pytest.fixture(params=["lfs", "xet"])
def either_transfer(request, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", request.param == "lfs")


@pytest.fixture
def kind(request):
    if request.param == "buckets":
        require_hub_buckets()
    return request.param


def dataset(url):
    return {"repo_id": url.removeprefix("hf://datasets/"), "repo_type": "dataset"}


def names(step):
    return [f"packs/a/{step}.bin", f"steps/main/{step}/m.bin"]


def add(backend, step):
    for name, size in zip(names(step), (PACK_SIZE, MANIFEST_SIZE), strict=True):
        backend.put(name, [os.urandom(size)])


def push(backend, step, drop=None):
    with backend.transaction(f"Push step {step}"):
        backend.put("writers/w", [])
        add(backend, step)
        backend.delete([*([] if drop is None else names(drop)), "writers/w"])


def steps(url):
    """The steps there, having read each in full."""
    backend = open_backend(url)
    found = sorted(int(name.split("/")[2]) for name in backend.list("steps/"))
    for step in found:
        assert sum(len(backend.get(name)) for name in names(step)) == STEP_SIZE
    return found


@pytest.mark.parametrize("kind", ["models", "datasets", "buckets"], indirect=True)
def test_create_makes_it_private(hub, kind):
    url = hub.new_url(kind, create=False)
    for _ in range(2):
        open_backend(url).create()
    open_backend(url).check_writable()
    assert hub[url].private and hub[url].commits == 0
    push(open_backend(url), 1)
    assert steps(url) == [1]


@pytest.mark.parametrize("kind", ["datasets", "buckets"], indirect=True)
def test_create_without_the_right(hub, kind, monkeypatch):
    with pytest.raises(AccessError, match="owner's name"):
        open_backend(f"hf://{kind}/somebody/else").create()
    for token, words in [(READ_TOKEN, "neither see nor create"), ("", "needs a token")]:
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(AccessError, match=words):
            open_backend(hub.new_url(kind, create=False)).create()


def test_a_public_repo_is_read_without_a_token(hub, url, monkeypatch):
    push(open_backend(url), 1)
    hub[url].private = False
    monkeypatch.delenv("HF_TOKEN")
    open_backend(url).create()
    assert steps(url) == [1]


def test_a_new_branch_starts_empty(hub, url):
    hub.page_size = 1
    push(open_backend(url), 1)
    branch = open_backend(f"{url}@try%2Fit")
    for call in (branch.list, lambda prefix: branch.get(f"{prefix}x")):
        with pytest.raises(AccessError, match="branch does not exist"):
            call("steps/")
    branch.create()
    push(branch, 2)
    assert (steps(url), steps(branch.url)) == ([1], [2])
    assert "try/it" in hub[url].branches


def test_a_transaction_is_one_commit_of_its_net_change(hub, url):
    backend = open_backend(url)
    with backend.transaction("Push"):
        with backend.transaction("Nested"):
            push(backend, 1)
        assert backend.list("steps/") == names(1)[1:] and len(backend.get(names(1)[1], 10, 20)) == 20
        assert steps(url) == []
    assert set(hub[url].files) == {".gitattributes", *names(1)}
    backend.put("format/casckpt-3", [])
    with backend.transaction("Nothing"):
        backend.put("format/casckpt-3", [])
        backend.put("writers/w", [])
        backend.delete(["writers/w"])
    assert hub[url].commits == 2


def test_packs_are_sent_as_they_come_and_let_go(hub, url):
    class Pack(bytearray):
        pass

    backend, pack = open_backend(url), Pack(os.urandom(PACK_SIZE))
    with backend.transaction("Push"):
        backend.put(names(1)[0], [pack])
        alive = weakref.ref(pack)
        del pack
        assert hub[url].billed_bytes == PACK_SIZE and alive() is None
        with pytest.raises(NotFoundError, match="before it is committed"):
            backend.get(names(1)[0])


def test_reads_see_one_revision(url):
    reader, writer = open_backend(url), open_backend(url)
    push(writer, 1)
    with reader.transaction("Read"):
        push(writer, 2)
        assert reader.list("packs/") == names(1)[:1] and len(reader.get(names(1)[0])) == PACK_SIZE
        push(writer, 3, drop=1)
        with pytest.raises(ConflictError):
            reader.get(names(1)[0])


@pytest.mark.parametrize("remote_url", ["hub_repo", "hub_bucket"], indirect=True)
def test_listings_are_paged_and_reads_cost_no_api_call(hub, remote_url):
    hub.page_size = 2
    backend = open_backend(remote_url)
    for step in range(5):
        push(backend, step)
    assert steps(remote_url) == list(range(5))
    hub.reset_counts()
    for offset in range(10):
        backend.get(names(1)[0], offset, 5)
    assert (hub.count("/resolve/"), hub.count("/api/"), hub.bytes_down) == (10, 0, 50)


@pytest.mark.parametrize("remote_url", ["hub_repo", "hub_bucket"], indirect=True)
def test_an_expired_download_link_is_renewed_and_the_token_is_not_blamed(hub, remote_url, tmp_path):
    save_steps(tmp_path, [1], remotes=[remote_url])
    hub.link_lifetime = 0
    backend = open_backend(remote_url)
    with pytest.raises(TransientError, match=r"storage host refused a link \(403.*expired") as caught:
        backend.get(backend.list("packs/")[0])
    assert "token" not in str(caught.value).lower()

    def expire_the_first_link(request):
        hub.link_lifetime = 3600
        return hub.answer(request)

    hub.intercept(expire_the_first_link, match="/download/")
    assert flat(Store(remote_url).load()) == flat(state_at(1))


def test_an_expired_upload_link_is_worth_another_attempt(hub, url):
    hub.fail(403, match="^PUT /storage/")
    with pytest.raises(TransientError, match="storage host refused a link"):
        push(open_backend(url), 1)


def test_a_spent_download_allowance_is_named(hub, url):
    hub.fail(402, match="/resolve/")
    with pytest.raises(AccessError, match="download allowance"):
        open_backend(url).get(names(1)[0])


def test_reads_go_through_the_proxy_of_the_environment(hub, url, monkeypatch):
    push(open_backend(url), 1)
    with Proxy(hub) as proxy:
        monkeypatch.setenv("http_proxy", proxy.endpoint)
        monkeypatch.setenv("no_proxy", "")
        assert len(open_backend(url).get(names(1)[0])) == PACK_SIZE
        assert (proxy.count("/resolve/"), proxy.count("/download/")) == (1, 1)


def test_a_failure_inside_a_buckets_batch_is_not_taken_for_success(hub, hub_bucket_url):
    backend = open_backend(hub_bucket_url)
    backend.put(names(1)[0], [b"pack"])
    hub.intercept(lambda request: Reply(200, b'{"failed": [{"path": "x", "error": "locked"}]}'), match="/batch")
    for change in (lambda: backend.put(names(2)[0], [b"pack"]), lambda: backend.delete(names(1))):
        with pytest.raises(TransientError, match="locked"):
            change()


def test_a_client_without_buckets_says_which_has_them(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.__dir__", list)
    with pytest.raises(UsageError, match=r"is a bucket.*huggingface_hub>=1\.27"):
        Store("hf://buckets/me/ckpt")


def test_the_format_object_is_there_when_another_commit_beats_the_first(hub, url, hub_api, tmp_path):
    def beat_it(request):
        hub_api.upload_file(path_or_fileobj=b"Notes", path_in_repo="notes.txt", **dataset(url))
        return hub.answer(request)

    hub.intercept(beat_it, match=COMMIT, times=1)
    save_steps(tmp_path, [1], remotes=[url])
    assert {"notes.txt", "format/casckpt-3", "steps/main/header"} <= hub[url].files.keys()
    assert flat(Store(url).load()) == flat(state_at(1))


def test_a_conflict_keeps_the_uploaded_packs(hub, url, either_transfer):
    backend, other = open_backend(url), open_backend(url)
    push(other, 1)
    with pytest.raises(ConflictError), backend.transaction("Push"):
        add(backend, 3)
        push(other, 2, drop=1)  # Purges while the packs of step 3 are in no tree.
    assert steps(url) == [2]
    with backend.transaction("Push again"):
        assert names(3)[0] in backend.list("packs/") and names(3)[1] not in backend.list("steps/")
        backend.put("steps/main/3/n.bin", [os.urandom(MANIFEST_SIZE)])
    assert len(open_backend(url).get(names(3)[0])) == PACK_SIZE
    assert hub[url].billed_bytes == 2 * STEP_SIZE


def test_uploads_that_found_no_use_are_purged(hub, url):
    backend = open_backend(url)
    with pytest.raises(KeyError), backend.transaction("Push"):
        add(backend, 1)
        raise KeyError
    with backend.transaction("Collect"):
        backend.delete(names(1))
    push(backend, 2)
    assert hub[url].billed_bytes == STEP_SIZE


def test_an_upload_that_the_hub_lost_is_not_offered_again(hub, url):
    backend = open_backend(url)
    with pytest.raises(TransientError, match="lost an upload"), backend.transaction("Push"):
        add(backend, 1)
        hub[url].lfs.clear()
    push(backend, 2)
    assert backend.list("packs/") == names(2)[:1]


def test_a_commit_whose_reply_is_lost_has_landed(hub, url):
    backend = open_backend(url)
    push(backend, 1)
    hub.drop_reply(match=COMMIT)
    push(backend, 2, drop=1)
    assert (steps(url), hub[url].commits, hub[url].billed_bytes) == ([2], 2, STEP_SIZE)


def test_another_machines_commit_is_not_taken_for_a_lost_one(hub, url):
    hub.intercept(lambda request: push(open_backend(url), 2), match=COMMIT, times=1)
    with pytest.raises(TransientError):
        push(open_backend(url), 1)
    assert steps(url) == [2]


@pytest.mark.parametrize("squash", [False, True])
def test_packs_of_a_commit_that_landed_late_are_not_brought_back(hub, url, squash):
    backend, other, held = open_backend(url), open_backend(url), []
    hub.intercept(held.append, match=COMMIT, times=1)
    with pytest.raises(TransientError):
        push(backend, 1)
    hub.answer(held[0])
    push(other, 2, drop=1)
    if squash:
        other.squash_history()
    push(backend, 3)
    assert sorted(backend.list("packs/")) == [names(2)[0], names(3)[0]]


def test_rotating_pushes_stay_level_in_space_and_in_requests(hub, url, either_transfer):
    counts, first_commit = [], hub[url].branches["main"].id
    for step in range(9):
        hub.reset_counts()
        push(open_backend(url), step, drop=step - 2)
        counts.append(hub.count("/api/"))
        assert hub[url].billed_bytes <= 2 * STEP_SIZE
    assert (steps(url), hub[url].commits) == ([7, 8], 9)
    assert max(counts) == counts[5] <= 16
    assert sum(len(file) for file in hub[url].files.values() if isinstance(file, bytes)) < 200
    assert hub[url].find(first_commit), "history was rewritten"


@pytest.mark.parametrize("failing", [PURGE, "/lfs-files$", "/refs$"])
def test_a_later_push_makes_up_a_missed_purge(hub, url, failing):
    push(open_backend(url), 1)
    hub.fail(503, match=failing)
    with pytest.warns(CasckptWarning, match="quota"):
        push(open_backend(url), 2, drop=1)
    hub.recover()
    assert (steps(url), hub[url].billed_bytes) == ([2], 2 * STEP_SIZE)
    push(open_backend(url), 3)
    assert hub[url].billed_bytes == 2 * STEP_SIZE
    push(open_backend(url), 4)
    assert set(hub[url].files) == {".gitattributes", *names(2), *names(3), *names(4)}


def test_a_missed_purge_does_not_keep_the_quota_full(hub, url):
    backend = open_backend(url)
    push(backend, 1)
    hub.fail(503, match=PURGE, times=1)
    with pytest.warns(CasckptWarning):
        push(backend, 2, drop=1)
    hub.quota = 2 * STEP_SIZE
    with pytest.raises(NoSpaceError):
        push(backend, 3)
    push(backend, 3)
    assert steps(url) == [2, 3]


@pytest.mark.parametrize("holder", ["branches", "tags"])
def test_what_another_ref_has_is_purged_only_after_it(hub, url, holder):
    backend, repo = open_backend(url), hub[url]
    push(backend, 1)
    getattr(repo, holder)["keep"] = repo.branches["main"]
    push(backend, 2, drop=1)
    assert steps(f"{url}@keep") == [1]
    del getattr(repo, holder)["keep"]
    push(backend, 3, drop=2)
    assert repo.billed_bytes == STEP_SIZE


def test_other_files_are_never_touched(hub, url, hub_api):
    backend = open_backend(f"{url}/sub")
    push(backend, 1)
    copy = backend.get(names(1)[0])
    for path, content in [("old.bin", b"only in history"), ("backup/1.bin", copy), ("sub/Notes.txt", b"hi")]:
        hub_api.upload_file(path_or_fileobj=content, path_in_repo=path, **dataset(url))
    hub_api.delete_file("old.bin", **dataset(url))
    push(backend, 2, drop=1)
    assert open_backend(url).get("backup/1.bin") == copy
    assert hub[url].files["sub/Notes.txt"] == b"hi" and b"only in history" in hub[url].lfs.values()


def test_an_ignore_rule_cannot_drop_a_checkpoint(url, hub_api):
    hub_api.upload_file(path_or_fileobj=b"*.bin", path_in_repo=".gitignore", **dataset(url))
    with pytest.raises(AccessError, match="gitignore"):
        push(open_backend(url), 1)


def test_the_rations(hub, url):
    backend = open_backend(url)
    assert 3600 / backend.push_interval < 60
    hub.commits_per_hour = 1
    push(backend, 1)
    with pytest.raises(TransientError, match="commits") as caught:
        push(backend, 2)
    assert 3000 < caught.value.retry_after <= 3600
    hub.api_calls_per_window = 1
    with pytest.raises(TransientError, match="429") as caught:
        backend.list("steps/")
    assert 0 < caught.value.retry_after <= 300


def test_too_many_files_in_a_folder(hub, url):
    hub.files_per_folder = 3
    backend = open_backend(url)
    with pytest.raises(AccessError, match="too many files"):
        for step in range(4):
            push(backend, step)
    assert steps(url) == [0, 1, 2]


def test_commit_messages_are_inert(hub, url):
    backend = open_backend(url)
    with backend.transaction(f"é\n<b>@all</b> [x](http://x) #1 \x1b[0m {WRITE_TOKEN}" + "y" * 999):
        add(backend, 1)
    title = hub[url].branches["main"].title
    assert title.startswith("é") and len(title) <= 200 and WRITE_TOKEN not in title
    assert not set(title) & set("\n<>@[]/#\x1b")


def test_squash(hub, url):
    backend = open_backend(url)
    push(backend, 1)
    backend.squash_history()
    assert hub[url].branches["main"].parent is None
    push(backend, 2, drop=1)
    assert (steps(url), hub[url].billed_bytes) == ([2], STEP_SIZE)


def test_an_export_is_one_commit(hub, url, tmp_path, either_transfer, capfd):
    hub.lfs_part_size = 1000
    backend, weights = open_backend(url), os.urandom(2500)
    with backend.transaction("Export"):
        for name, content in [("model.safetensors", weights), ("README.md", b"# Model")]:
            (tmp_path / name).write_bytes(content)
            backend.upload_file(name, tmp_path / name)
            (tmp_path / name).unlink()
    assert (hub[url].commits, hub[url].files["README.md"]) == (1, b"# Model")
    assert list(hub[url].lfs.values()) == [weights]
    assert capfd.readouterr() == ("", "")
