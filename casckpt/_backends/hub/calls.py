"""What casckpt asks of huggingface_hub. These run in the helper process, and take and return plain values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hf  # It loads its parts at first use, so the parent does not pay for them.
import msgpack


class HubCall(NamedTuple):
    """The first argument of each function here: the client, and the repo or bucket that the call is about."""

    api: hf.HfApi
    body: bytes
    """The content that came with the call."""
    kind: str
    name: str
    branch: str


def stored_token(call: HubCall) -> str | None:
    """Returns the token of `hf auth login`, renewed if need be."""
    return hf.utils.get_token_to_send(None)


def create(call: HubCall) -> bool:
    """Makes the repo or bucket, and returns whether it is private."""
    if call.kind == "bucket":
        call.api.create_bucket(call.name, private=True)
    else:
        call.api.create_repo(call.name, repo_type=call.kind, private=True)
    return is_private(call)


def is_private(call: HubCall) -> bool:
    info = (
        call.api.bucket_info(call.name) if call.kind == "bucket" else call.api.repo_info(call.name, repo_type=call.kind)
    )
    return bool(info.private)


def create_branch(call: HubCall) -> None:
    # Starting from main's head would take over its checkpoints, and keep them billed for good.
    first = call.api.list_repo_commits(call.name, repo_type=call.kind)[-1].commit_id
    call.api.create_branch(call.name, repo_type=call.kind, branch=call.branch, revision=first)


def head(call: HubCall) -> str:
    """Returns the branch's latest commit."""
    return call.api.repo_info(call.name, repo_type=call.kind, revision=call.branch, expand="sha").sha or ""


def tree(call: HubCall, revision: str, root: str) -> Mapping[str, tuple[int, str | None]]:
    """Returns the size of each file under `root`, and its oid if it is in LFS storage."""
    items = call.api.list_repo_tree(call.name, root.rstrip("/"), repo_type=call.kind, revision=revision, recursive=True)
    files: dict[str, tuple[int, str | None]] = {}
    try:
        for item in items:
            if isinstance(item, hf.hf_api.RepoFile):
                files[item.path] = item.size, item.lfs.sha256 if item.lfs else None
    except hf.errors.EntryNotFoundError:  # Git has no empty folders.
        if files:
            raise
    return files


def upload(call: HubCall, key: str, path: str | None) -> tuple[str | None, bytes]:
    """Sends the file or the body ahead of its commit. Returns its oid if it went to LFS, and a receipt for `commit`."""
    addition = hf.CommitOperationAdd(key, path or call.body)
    call.api.preupload_lfs_files(call.name, [addition], repo_type=call.kind, revision=call.branch)
    oid = addition.upload_info.sha256.hex()
    if path and addition.path_or_fileobj:  # The client kept it, so it is small and travels in the commit itself.
        addition.path_or_fileobj = Path(path).read_bytes()
    return None if addition.path_or_fileobj else oid, msgpack.packb(addition, default=vars)


def commit(
    call: HubCall, parent: str, title: str, mark: str, added: Mapping[str, tuple[bytes, bytes]], deleted: Sequence[str]
) -> str:
    """Commits on top of `parent`, and returns the new head. Each addition has a receipt, or else its content."""
    additions = [hf.CommitOperationAdd(key, content) for key, (_, content) in added.items()]
    for addition, (receipt, _) in zip(additions, added.values(), strict=True):
        if receipt:  # Restores the object as `upload` left it, perhaps in an earlier helper.
            fields = msgpack.unpackb(receipt)
            vars(addition.upload_info).update(fields.pop("upload_info"))
            vars(addition).update(fields)
    return call.api.create_commit(
        call.name,
        [*additions, *map(hf.CommitOperationDelete, deleted)],
        repo_type=call.kind,
        revision=call.branch,
        parent_commit=parent,
        commit_message=title,
        commit_description=f"casckpt {mark}",
    ).oid


def find_commit(call: HubCall, parent: str, mark: str) -> str | None:
    """Returns the commit with `mark`; `parent` if no such one has followed it; None if the history cannot tell."""
    if head(call) == parent:
        return parent
    commits = call.api.list_repo_commits(call.name, repo_type=call.kind, revision=call.branch)
    return next((item.commit_id for item in commits if mark in item.message or item.commit_id == parent), None)


def squash(call: HubCall) -> None:
    message = "Squash the history of checkpoints"
    call.api.super_squash_history(call.name, repo_type=call.kind, branch=call.branch, commit_message=message)


def referenced_commits(call: HubCall) -> Sequence[str]:
    """Returns the commit of each branch and tag."""
    refs = call.api.list_repo_refs(call.name, repo_type=call.kind)
    return [ref.target_commit for ref in (*refs.branches, *refs.tags)]


def stored_oids(call: HubCall) -> Sequence[str]:
    return [file.file_oid for file in call.api.list_lfs_files(call.name, repo_type=call.kind)]


def purge(call: HubCall, oids: Sequence[str]) -> None:
    dead = set(oids)
    files = [file for file in call.api.list_lfs_files(call.name, repo_type=call.kind) if file.file_oid in dead]
    call.api.permanently_delete_lfs_files(call.name, files, repo_type=call.kind, rewrite_history=False)


def list_bucket(call: HubCall, folder: str) -> Sequence[str]:
    return [item.path for item in call.api.list_bucket_tree(call.name, folder, recursive=True) if item.type == "file"]


def bucket_entries(call: HubCall, folder: str, most: int) -> Sequence[str]:
    """Returns the files and folders right under `folder`. The paths of folders end in `/`."""
    items = islice(call.api.list_bucket_tree(call.name, folder, recursive=False), most)
    return [item.path + ("" if item.type == "file" else "/") for item in items]


def add_to_bucket(call: HubCall, key: str, path: str | None) -> None:
    call.api.batch_bucket_files(call.name, add=[(path or call.body, key)])


def delete_from_bucket(call: HubCall, keys: Sequence[str]) -> None:
    call.api.batch_bucket_files(call.name, delete=list(keys))


def hash_in_bucket(call: HubCall, key: str) -> str | None:
    return next((file.xet_hash for file in call.api.get_bucket_paths_info(call.name, [key])), None)


def found_in_bucket(call: HubCall, keys: Sequence[str]) -> Sequence[str]:
    return [file.path for file in call.api.get_bucket_paths_info(call.name, keys)]
