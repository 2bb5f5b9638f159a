"""A branch of a Hub repo as git sees it: revisions, trees and commits."""

import base64
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from casckpt._backends import cloud
from casckpt._backends.hub_client import HubClient, MissingBranchError, MissingRepoError
from casckpt._base.errors import AccessError, TransientError
from casckpt._base.tokens import redact

_PATHS_PER_QUESTION = 256
_LOST_UPLOAD = re.compile(r"(?i)lfs.*(not exist|not found|missing)")


class LostUploadError(TransientError):
    """The Hub no longer has content that was uploaded for a commit."""


@dataclass(frozen=True)
class File:
    size: int
    oid: str | None = None
    """The SHA-256 of a file in LFS storage. Any other file is in git itself."""
    content: bytes | None = None
    """Kept until the commit, unless the file is large."""


class Branch:
    def __init__(self, client: HubClient, name: str) -> None:
        self._client = client
        self.quoted = quote(name, safe="")

    def create(self, kind: str, repo: str) -> None:
        client = self._client
        try:
            try:
                self.head()
            except MissingRepoError:
                owner, name = repo.split("/")
                client.create(
                    f"{client.endpoint}/api/repos/create", {"organization": owner, "name": name, "type": kind}
                )
                self.head()
        except MissingBranchError:
            # Starting from main's head would take over its checkpoints, and keep them billed for good.
            *_, first = client.pages(f"{client.api}/commits/main")
            address = f"{client.api}/branch/{self.quoted}"
            client.request("POST", address, json={"startingPoint": first["id"]}, accept=(409,))

    def head(self) -> str:
        return self._client.call("GET", f"{self._client.api}/revision/{self.quoted}?expand=sha")["sha"]

    def tree(self, revision: str, root: str = "") -> dict[str, File]:
        folder = f"/{quote(root.rstrip('/'), safe='')}" if root else ""
        items = self._client.pages(f"{self._client.api}/tree/{revision}{folder}?recursive=true")
        return {
            item["path"]: File(item["size"], (item.get("lfs") or {}).get("oid"))
            for item in items
            if item["type"] == "file"
        }

    def read(self, revision: str, path: str, first: int = 0, last: int | None = None) -> bytes:
        return self._client.read(f"{self._client.site}/resolve/{revision}/{quote(path)}", first, last)

    def wants_lfs(self, path: str, size: int, sample: bytes) -> bool:
        (answer,) = self._ask([{"path": path, "size": size, "sample": base64.b64encode(sample).decode()}])
        return size > 0 and answer["uploadMode"] == "lfs"

    def check_not_ignored(self, files: Mapping[str, File]) -> None:
        for answer in self._ask([{"path": path, "size": file.size, "sample": ""} for path, file in files.items()]):
            if answer.get("shouldIgnore"):
                raise AccessError(
                    f"{self._client.url}: the repo's .gitignore excludes {cloud.one_line(answer['path'])}; "
                    "remove that rule"
                )

    def commit(self, parent: str, message: str, mark: str, added: Mapping[str, File], deleted: Collection[str]) -> None:
        """`mark` is unique to this attempt, so that `has_commit` can recognise it."""
        # Without these characters there are no links, mentions or markup on the repo's page.
        summary = re.sub(r"[^\w .,:=()+-]", "_", redact(message))[:150].strip() or "Update checkpoints"
        header = {"summary": summary, "description": f"casckpt {mark}", "parentCommit": parent}
        lines = [
            {"key": "header", "value": header},
            *(_addition(path, file) for path, file in added.items()),
            *({"key": "deletedFile", "value": {"path": path}} for path in deleted),
        ]
        client = self._client
        reply = client.post_lines(f"{client.api}/commit/{self.quoted}", lines, accept=(400, 404, 422))
        if reply.is_success:
            client.parse(reply)  # A proxy's page of excuses is no commit.
        elif _LOST_UPLOAD.search(reply.text[:1000]):
            raise LostUploadError(f"{client.url} lost an upload before its commit; try again")
        else:
            raise client.refusal(reply)

    def has_commit(self, parent: str, mark: str) -> bool | None:
        """Whether the commit with `mark` followed `parent`. None if the history no longer tells."""
        for commit in self._client.pages(f"{self._client.api}/commits/{self.quoted}"):
            if mark in commit["message"]:
                return True
            if commit["id"] == parent:
                return False
        return None

    def squash(self) -> None:
        address = f"{self._client.api}/super-squash/{self.quoted}"
        self._client.request("POST", address, json={"message": "Squash the history of checkpoints"})

    def _ask(self, files: list[Any]) -> Iterator[Any]:
        address = f"{self._client.api}/preupload/{self.quoted}"
        for start in range(0, len(files), _PATHS_PER_QUESTION):
            batch = files[start : start + _PATHS_PER_QUESTION]
            yield from self._client.call("POST", address, json={"files": batch})["files"]


def _addition(path: str, file: File) -> dict[str, Any]:
    if file.oid:
        return {
            "key": "lfsFile",
            "value": {"path": path, "algo": "sha256", "oid": file.oid, "size": file.size},
        }
    content = base64.b64encode(file.content or b"").decode()
    return {"key": "file", "value": {"path": path, "content": content, "encoding": "base64"}}
