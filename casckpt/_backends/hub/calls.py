"""What casckpt asks of huggingface_hub. These run in the helper process, and take and return plain values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hf  # It loads its parts at first use, so the parent does not pay for them.
import msgpack


class Place(NamedTuple):
    api: hf.HfApi
    body: bytes
    """The content that came with the call."""
    kind: str
    name: str
    branch: str


def stored_token(at: Place) -> str | None:
    return hf.utils.get_token_to_send(None)


def create(at: Place) -> bool:
    """Makes the repo or bucket, and returns whether it is private."""
    if at.kind == "bucket":
        at.api.create_bucket(at.name, private=True)
    else:
        at.api.create_repo(at.name, repo_type=at.kind, private=True)
    return is_private(at)


def is_private(at: Place) -> bool:
    info = at.api.bucket_info(at.name) if at.kind == "bucket" else at.api.repo_info(at.name, repo_type=at.kind)
    return bool(info.private)


def create_branch(at: Place) -> None:
    # Starting from main's head would take over its checkpoints, and keep them billed for good.
    first = at.api.list_repo_commits(at.name, repo_type=at.kind)[-1].commit_id
    at.api.create_branch(at.name, repo_type=at.kind, branch=at.branch, revision=first)


def head(at: Place) -> str:
    return at.api.repo_info(at.name, repo_type=at.kind, revision=at.branch, expand="sha").sha or ""


def tree(at: Place, revision: str, root: str) -> Mapping[str, tuple[int, str | None]]:
    """The size of each file, and its oid if it is in LFS storage."""
    items = at.api.list_repo_tree(at.name, root.rstrip("/"), repo_type=at.kind, revision=revision, recursive=True)
    files: dict[str, tuple[int, str | None]] = {}
    try:
        for item in items:
            if isinstance(item, hf.hf_api.RepoFile):
                files[item.path] = item.size, item.lfs.sha256 if item.lfs else None
    except hf.errors.EntryNotFoundError:  # Git has no empty folders.
        if files:
            raise
    return files


def upload(at: Place, key: str, path: str | None) -> tuple[str | None, bytes]:
    """Sends the file or the body ahead of its commit. Returns its oid if it went to LFS, and a receipt for `commit`."""
    addition = hf.CommitOperationAdd(key, path or at.body)
    at.api.preupload_lfs_files(at.name, [addition], repo_type=at.kind, revision=at.branch)
    oid = addition.upload_info.sha256.hex()
    if path and addition.path_or_fileobj:  # The client kept it, so it is small and travels in the commit itself.
        addition.path_or_fileobj = Path(path).read_bytes()
    return None if addition.path_or_fileobj else oid, msgpack.packb(addition, default=vars)


def commit(
    at: Place, parent: str, title: str, mark: str, added: Mapping[str, tuple[bytes, bytes]], deleted: Sequence[str]
) -> str:
    """Each addition has a receipt, or else its content. Returns the new head."""
    additions = [hf.CommitOperationAdd(key, content) for key, (_, content) in added.items()]
    for addition, (receipt, _) in zip(additions, added.values(), strict=True):
        if receipt:  # Restores the object as `upload` left it, perhaps in an earlier helper.
            fields = msgpack.unpackb(receipt)
            vars(addition.upload_info).update(fields.pop("upload_info"))
            vars(addition).update(fields)
    return at.api.create_commit(
        at.name,
        [*additions, *map(hf.CommitOperationDelete, deleted)],
        repo_type=at.kind,
        revision=at.branch,
        parent_commit=parent,
        commit_message=title,
        commit_description=f"casckpt {mark}",
    ).oid


def find_commit(at: Place, parent: str, mark: str) -> str | None:
    """The commit with `mark`, or `parent` if none has followed that. None if the history no longer tells."""
    if head(at) == parent:
        return parent
    commits = at.api.list_repo_commits(at.name, repo_type=at.kind, revision=at.branch)
    return next((item.commit_id for item in commits if mark in item.message or item.commit_id == parent), None)


def squash(at: Place) -> None:
    message = "Squash the history of checkpoints"
    at.api.super_squash_history(at.name, repo_type=at.kind, branch=at.branch, commit_message=message)


def referenced_commits(at: Place) -> Sequence[str]:
    refs = at.api.list_repo_refs(at.name, repo_type=at.kind)
    return [ref.target_commit for ref in (*refs.branches, *refs.tags)]


def stored_oids(at: Place) -> Sequence[str]:
    return [file.file_oid for file in at.api.list_lfs_files(at.name, repo_type=at.kind)]


def purge(at: Place, oids: Sequence[str]) -> None:
    dead = set(oids)
    files = [file for file in at.api.list_lfs_files(at.name, repo_type=at.kind) if file.file_oid in dead]
    at.api.permanently_delete_lfs_files(at.name, files, repo_type=at.kind, rewrite_history=False)


def list_bucket(at: Place, folder: str) -> Sequence[str]:
    return [item.path for item in at.api.list_bucket_tree(at.name, folder, recursive=True) if item.type == "file"]


def bucket_entries(at: Place, folder: str, most: int) -> Sequence[str]:
    """The files and folders right under `folder`. The paths of folders end in `/`."""
    items = islice(at.api.list_bucket_tree(at.name, folder, recursive=False), most)
    return [item.path + ("" if item.type == "file" else "/") for item in items]


def add_to_bucket(at: Place, key: str, path: str | None) -> None:
    at.api.batch_bucket_files(at.name, add=[(path or at.body, key)])


def delete_from_bucket(at: Place, keys: Sequence[str]) -> None:
    at.api.batch_bucket_files(at.name, delete=list(keys))


def hash_in_bucket(at: Place, key: str) -> str | None:
    return next((file.xet_hash for file in at.api.get_bucket_paths_info(at.name, [key])), None)


def found_in_bucket(at: Place, keys: Sequence[str]) -> Sequence[str]:
    return [file.path for file in at.api.get_bucket_paths_info(at.name, keys)]
