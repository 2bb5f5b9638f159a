"""The backends write their own requests, so they are compared with those of huggingface_hub's `HfApi`."""

import json

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from casckpt._backends.urls import open_backend

PACK = "packs/a/1.bin"
REPO = {"repo_id": "me/twin", "repo_type": "dataset"}


def record_writes(hub, work):
    """The requests of `work` that change something, less what differs from one repo to the next."""
    seen = []

    def record(request):
        lines = [json.loads(line) for line in request.body.splitlines()]
        for line in lines:
            line.pop("mtime", None), line.pop("contentType", None)
            if line.pop("private", False):  # As huggingface_hub 1 says it for a bucket.
                line["visibility"] = "private"
            if line.get("key") == "header":
                line["value"] = sorted(line["value"])
        lines = [line for line in lines if "purge/" not in str(line)]
        seen.append((request.target, request.headers["Content-Type"], lines))
        return hub.answer(request)

    hub.intercept(record, match="^POST (?!.*/preupload/)")
    work()
    hub.recover()
    hub.forget_everything()
    return seen


def test_repo_requests_are_those_of_the_official_client(hub, hub_api):
    def ours():
        backend = open_backend("hf://datasets/me/twin")
        backend.create()
        with backend.transaction("Push"):
            backend.put(PACK, [b"pack"])
            backend.put("steps/main/header", [])
        backend.delete([PACK])

    def theirs():
        hub_api.create_repo(private=True, **REPO)
        additions = [CommitOperationAdd(PACK, b"pack"), CommitOperationAdd("steps/main/header", b"")]
        for operations in (additions, [CommitOperationDelete(PACK)]):
            parent = hub_api.repo_info(**REPO).sha
            hub_api.create_commit(operations=operations, commit_message="x", parent_commit=parent, **REPO)
        files = list(hub_api.list_lfs_files(**REPO))
        hub_api.permanently_delete_lfs_files(lfs_files=files, rewrite_history=False, **REPO)

    assert record_writes(hub, ours) == record_writes(hub, theirs)


def test_bucket_requests_are_those_of_the_official_client(hub, hub_api):
    def ours():
        backend = open_backend("hf://buckets/me/twin")
        backend.create()
        backend.put(PACK, [b"pack"])
        assert [file.path for file in hub_api.list_bucket_tree("me/twin", recursive=True)] == [PACK]
        backend.delete([PACK])

    def theirs():
        hub_api.create_bucket("me/twin", private=True)
        hub_api.batch_bucket_files("me/twin", add=[(b"pack", PACK)])
        assert open_backend("hf://buckets/me/twin").get(PACK) == b"pack"
        hub_api.batch_bucket_files("me/twin", delete=[PACK])

    assert record_writes(hub, ours) == record_writes(hub, theirs)
