"""A stand-in for the Hugging Face Hub, modelled on what huggingface_hub sends and expects."""

import base64
import fnmatch
import hashlib
import json
import math
import re
import secrets
import tempfile
import time
from collections import Counter
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from tests.servers import xet
from tests.servers.hub_state import Bucket, Commit, Lfs, Repo
from tests.servers.loopback import LoopbackServer, Reply

OWNER = "me"
WRITE_TOKEN = "hf_" + "w" * 34
READ_TOKEN = "hf_" + "r" * 34

# Shared, because casckpt's helper process keeps the first that it saw for as long as the tests run.
_HOME = tempfile.TemporaryDirectory(prefix="casckpt-hub-home-")
_DATE = "2020-01-01T00:00:00.000Z"

_PLACE = r"(?P<place>(?:(?:models|datasets|buckets)/)?[^/]+/[^/]+)"
_API = rf"/api/{_PLACE}"
_BUCKET = r"/api/(?P<place>buckets/[^/]+/[^/]+)"
# The request, the method that answers it, and whether that needs write access.
_ROUTES = [
    (r"POST /api/repos/create", "create_repo", True),
    (r"POST /api/buckets/([^/]+)/([^/]+)", "create_bucket", True),
    (r"POST /api/validate-yaml", "validate_yaml", False),
    (r"GET /download/(\w+)", "download", False),
    (r"PUT /storage/(\w+)/(\d+)", "receive_part", False),
    (r"POST /storage/(\w+)", "join_parts", False),
    (rf"GET {_BUCKET}/tree/?(.*)", "bucket_tree", False),
    (rf"POST {_BUCKET}/batch", "bucket_batch", True),
    (rf"POST {_BUCKET}/paths-info", "bucket_paths", False),
    (r"(?:GET|HEAD) /(?P<place>buckets/[^/]+/[^/]+)/resolve/(.+)", "bucket_file", False),
    (rf"GET {_API}/xet-write-token(?:/.+)?", "xet_token", True),
    (rf"GET {_API}/auth-check/write", "info", True),
    (rf"GET {_API}/revision/([^/]+)", "info", False),
    (rf"GET {_API}/tree/([^/]+)/?(.*)", "tree", False),
    (rf"GET {_API}/commits/([^/]+)", "log", False),
    (rf"GET {_API}/refs", "refs", False),
    (rf"GET {_API}/lfs-files", "lfs_files", True),
    (rf"POST {_API}/lfs-files/batch", "purge", True),
    (rf"POST {_API}/preupload/([^/]+)", "preupload", True),
    (rf"POST {_API}/commit/([^/]+)", "commit", True),
    (rf"POST {_API}/branch/([^/]+)", "branch", True),
    (rf"POST {_API}/super-squash/([^/]+)", "squash", True),
    (rf"GET {_API}", "info", False),
    (rf"POST /{_PLACE}\.git/info/lfs/objects/batch", "lfs_batch", True),
    (rf"(?:GET|HEAD) /{_PLACE}/resolve/([^/]+)/(.+)", "repo_file", False),
]


class _RefusedError(Exception):
    def __init__(self, status, message, code=None, **headers):
        headers = {"X-Error-Message": message, **({"X-Error-Code": code} if code else {}), **headers}
        self.reply = _json({"error": message}, status, headers)


def _json(value, status=200, headers=None):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})


def _lines(request):
    return [json.loads(line) for line in request.body.splitlines()]


def _ranged(request, content, headers):
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return Reply(200, content, headers)
    first = int(wanted[1])
    part = content[first : int(wanted[2]) + 1 if wanted[2] else None]
    if not part:
        return Reply(416)
    return Reply(206, part, {**headers, "Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(content)}"})


class Hub(LoopbackServer):
    """`hub[url]` is the repo or bucket, with `files`, `commits` and `billed_bytes`. Limits are attributes."""

    quota = math.inf
    refuses_reads_over_quota = False
    page_size = 1000
    files_per_folder = 10_000
    files_per_commit = 100
    commits_per_hour = 128
    link_lifetime = 3600
    api_calls_per_window = 1000
    file_reads_per_window = 5000
    lfs_part_size = 16 << 20

    def __init__(self):
        super().__init__()
        self._scratch = tempfile.TemporaryDirectory(prefix="casckpt-hub-")
        self._places = {}
        self._uploads = {}
        self._links = {}
        self.storage_endpoint = self.listen()
        self.start_new_window()
        self.environment = {
            "HF_ENDPOINT": self.endpoint,
            "HF_TOKEN": WRITE_TOKEN,
            "HF_HOME": _HOME.name,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",  # Buckets use Xet all the same.
            "HF_HUB_OFFLINE": "0",
            **xet.ENVIRONMENT,
        }

    def __exit__(self, *exception):
        super().__exit__()
        self._scratch.cleanup()

    def __getitem__(self, url):
        return self._places[_full_name(re.match(rf"hf://{_PLACE}", url)["place"].partition("@")[0])]

    def new_url(self, kind="datasets", *, create=True):
        place = f"{kind}/{OWNER}/ckpt-{secrets.token_hex(4)}"
        if create:
            self._create(place, "private")
        return f"hf://{place.removeprefix('models/')}"

    def forget_everything(self):
        self._places.clear()

    def start_new_window(self):
        """As if five minutes had passed."""
        self._window_end, self._spent = time.monotonic() + 300, Counter()

    @property
    def billed_bytes(self):
        return sum(place.billed_bytes for place in self._places.values())

    def answer(self, request):
        line = f"{request.method} {urlsplit(request.target).path}"
        for pattern, name, writes in _ROUTES:
            if match := re.fullmatch(pattern, line):
                arguments = [unquote(group) for group in match.groups()]
                try:
                    with self._lock:
                        self._ration(request)
                        if "place" in match.groupdict():
                            arguments[0] = self._open(request, arguments[0])
                        if writes:
                            self._check_may_write(request)
                        return getattr(self, f"_on_{name}")(request, *arguments)
                except _RefusedError as refusal:
                    return refusal.reply
        return Reply(404, b"Sorry, we can't find the page you are looking for.")

    def _ration(self, request):
        if time.monotonic() > self._window_end:
            self.start_new_window()
        limits = {"/api/": self.api_calls_per_window, "/resolve/": self.file_reads_per_window}
        for kind, limit in limits.items():
            self._spent[kind] += kind in request.target
            if kind in request.target and self._spent[kind] > limit:
                wait = math.ceil(self._window_end - time.monotonic())
                raise _RefusedError(429, "Too many requests", RateLimit=f'"{kind.strip("/")}";r=0;t={wait}')

    def _token(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", READ_TOKEN, WRITE_TOKEN):
            raise _RefusedError(401, "Invalid credentials in Authorization header")
        return token

    def _open(self, request, name):
        token, place = self._token(request), self._places.get(_full_name(name))
        if place and (token or not place.private):
            return place
        if token:
            raise _RefusedError(404, "Repository not found", "RepoNotFound")
        raise _RefusedError(401, "Invalid username or password.")

    def _check_may_write(self, request):
        if not self._token(request):
            raise _RefusedError(401, "Invalid username or password.")
        if self._token(request) != WRITE_TOKEN:
            raise _RefusedError(403, "You have read access but not the required permissions for this operation")

    def _check_quota(self, more):
        if self.billed_bytes + more > self.quota:
            raise _RefusedError(403, "Private repository storage limit reached, please upgrade your plan")

    def _revision(self, repo, revision):
        if commit := repo.find(revision):
            return commit
        raise _RefusedError(404, "Invalid rev id", "RevisionNotFound")

    def _page(self, request, items):
        address = urlsplit(request.target)
        query = dict(parse_qsl(address.query))
        start = int(query.get("cursor", 0))
        end = start + self.page_size
        following = f"{self.endpoint}{address.path}?{urlencode({**query, 'cursor': end})}"
        return _json(items[start:end], headers={"Link": f'<{following}>; rel="next"'} if items[end:] else {})

    def _create(self, name, visibility):
        if name.split("/")[1] != OWNER:
            raise _RefusedError(403, "You don't have the rights to create a repo under this namespace")
        reply = {"url": f"{self.endpoint}/{name.removeprefix('models/')}"}
        if name in self._places:
            return _json(reply, 409)
        kind = Bucket if name.startswith("buckets/") else Repo
        self._places[name] = kind(visibility == "private", self._scratch.name)
        return _json(reply)

    def _on_create_repo(self, request):
        fields = json.loads(request.body)
        name = f"{fields.get('type', 'model')}s/{fields['organization']}/{fields['name']}"
        return self._create(name, "private" if fields.get("private") else fields.get("visibility"))

    def _on_validate_yaml(self, request):
        return _json({})

    def _on_create_bucket(self, request, owner, name):
        fields = json.loads(request.body)
        return self._create(f"buckets/{owner}/{name}", "private" if fields.get("private") else fields.get("visibility"))

    def _on_info(self, request, place, revision="main"):
        head = {"sha": self._revision(place, revision).id} if isinstance(place, Repo) else {}
        constant = {"id": "", "createdAt": _DATE, "size": 0, "totalFiles": 0, "xetEnabled": True}
        return _json({"private": place.private, **head, **constant})

    def _on_tree(self, request, repo, revision, folder):
        items = []
        for path, file in sorted(self._revision(repo, revision).tree.items()):
            if not folder or path.startswith(f"{folder}/"):
                item = {"type": "file", "path": path, "oid": "0" * 40}
                if isinstance(file, Lfs):
                    item.update(size=file.size, lfs={"oid": file.oid, "size": file.size, "pointerSize": 130})
                items.append({"size": len(file), **item} if isinstance(file, bytes) else item)
        if folder and not items:
            raise _RefusedError(404, "Entry not found", "EntryNotFound")
        folders = sorted({item["path"].rpartition("/")[0] for item in items} - {"", folder})
        return self._page(request, [{"type": "directory", "path": p, "oid": "0" * 40} for p in folders] + items)

    def _on_log(self, request, repo, revision):
        history = self._revision(repo, revision).history()
        items = [{"id": c.id, "title": c.title, "message": c.message, "authors": [], "date": _DATE} for c in history]
        return self._page(request, items)

    def _on_refs(self, request, repo):
        def describe(refs):
            return [{"name": name, "ref": name, "targetCommit": commit.id} for name, commit in refs.items()]

        return _json({"branches": describe(repo.branches), "tags": describe(repo.tags), "converts": []})

    def _on_branch(self, request, repo, name):
        if name in repo.branches:
            raise _RefusedError(409, "Reference already exists")
        repo.branches[name] = self._revision(repo, json.loads(request.body).get("startingPoint", "main"))
        return _json({})

    def _on_squash(self, request, repo, branch):
        tree = self._revision(repo, branch).tree
        repo.branches[branch] = Commit(json.loads(request.body)["message"], "", tree, None)
        return _json({})

    def _check_may_download(self):
        if self.refuses_reads_over_quota:
            self._check_quota(0)

    def _on_repo_file(self, request, repo, revision, path):
        self._check_may_download()
        commit = self._revision(repo, revision)
        if path not in commit.tree:
            raise _RefusedError(404, "Entry not found", "EntryNotFound")
        file = commit.tree[path]
        if isinstance(file, Lfs):
            return self._redirect(lambda: repo.lfs.get(file.oid))
        return _ranged(request, file, {"X-Repo-Commit": commit.id, "ETag": _blob_id(file)})

    def _redirect(self, content):
        """Large files come from the storage host, by a signed link that expires."""
        ticket = secrets.token_hex(8)
        self._links[ticket] = (content, time.monotonic() + self.link_lifetime)
        return Reply(302, headers={"Location": f"{self.storage_endpoint}/download/{ticket}?X-Amz-Signature={ticket}"})

    def _on_download(self, request, ticket):
        content, expiry = self._links.pop(ticket)
        if "Authorization" in request.headers:
            return Reply(400, b"Only one auth mechanism allowed")
        if time.monotonic() >= expiry:
            return Reply(403, b"<Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>")
        return Reply(403, b"Access Denied") if content() is None else _ranged(request, content(), {})

    def _on_preupload(self, request, repo, revision):
        tree = self._revision(repo, revision).tree
        ignored = tree.get(".gitignore", b"").decode().split()
        answers = []
        for file in json.loads(request.body)["files"]:
            large = file["path"].endswith((".bin", ".safetensors")) or file["size"] > 10_000_000
            ignore = any(fnmatch.fnmatch(file["path"], pattern) for pattern in ignored)
            answers.append({**file, "uploadMode": "lfs" if large else "regular", "shouldIgnore": ignore})
            if (old := tree.get(file["path"])) is not None:  # The client leaves unchanged files out of a commit.
                answers[-1]["oid"] = old.oid if isinstance(old, Lfs) else _blob_id(old)
        return _json({"files": answers})

    def _on_xet_token(self, request, place):
        self._check_quota(0)
        address, expiry = place.xet.grant(), int(time.time()) + 900
        headers = {"X-Xet-Cas-Url": address, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": expiry}
        return _json({"casUrl": address, "accessToken": "xet", "exp": expiry}, headers=headers)

    def _on_lfs_batch(self, request, repo):
        objects = json.loads(request.body)["objects"]
        self._check_quota(sum(item["size"] for item in objects))
        for item in objects:
            if item["oid"] not in repo.lfs:
                ticket = secrets.token_hex(8)
                self._uploads[ticket] = (repo, item["oid"], {})
                address = f"{self.storage_endpoint}/storage/{ticket}"
                count = math.ceil(item["size"] / self.lfs_part_size)
                parts = {f"{number:05}": f"{address}/{number}" for number in range(1, count + 1)}
                in_parts = {"href": address, "header": {"chunk_size": str(self.lfs_part_size), **parts}}
                item["actions"] = {"upload": in_parts if count > 1 else {"href": f"{address}/0"}}
        return _json({"objects": objects})

    def _on_receive_part(self, request, ticket, number):
        if "Authorization" in request.headers:
            raise _RefusedError(400, "Only one auth mechanism allowed")
        self._uploads[ticket][2][number] = request.body
        if number == "0":
            self._finish_upload(ticket, ["0"])
        return Reply(headers={"ETag": number})

    def _on_join_parts(self, request, ticket):
        self._finish_upload(ticket, [part["etag"] for part in json.loads(request.body)["parts"]])
        return _json({})

    def _finish_upload(self, ticket, numbers):
        repo, oid, parts = self._uploads.pop(ticket)
        content = b"".join(parts[number] for number in numbers)
        if _sha256(content) != oid:
            raise _RefusedError(400, "Checksum mismatch")
        repo.lfs[oid] = content

    def _on_commit(self, request, repo, branch):
        head, now = self._revision(repo, branch), time.monotonic()
        recent = [moment for moment in repo.commit_times if moment > now - 3600]
        if len(recent) >= self.commits_per_hour:
            wait = {"Retry-After": str(math.ceil(recent[0] + 3600 - now))}
            raise _RefusedError(429, "You have exceeded the rate limit for repository commits", **wait)
        header, *changes = _lines(request)
        if len(changes) > self.files_per_commit:
            raise _RefusedError(504, "The commit has too many files to finish in time")
        if header["value"].get("parentCommit", head.id) != head.id:
            raise _RefusedError(412, "A commit has happened since. Please refresh and try again.")
        repo.absorb_uploads()
        tree = dict(head.tree)
        for change in changes:
            value = change["value"]
            if change["key"] == "file":
                tree[value["path"]] = base64.b64decode(value["content"])
            elif change["key"] == "lfsFile":
                if value["oid"] not in repo.lfs:
                    raise _RefusedError(400, "An LFS pointer pointed to a file that does not exist")
                self._check_quota(0)
                tree[value["path"]] = Lfs(value["oid"], value["size"])
                repo.lfs_names[value["oid"]] = value["path"]
            elif tree.pop(value["path"], None) is None:
                raise _RefusedError(404, "A file with this name doesn't exist", "EntryNotFound")
        entries = {path[: end.end()] for path in tree for end in re.finditer("[^/]+", path)}
        if max(Counter(entry.rpartition("/")[0] for entry in entries).values()) > self.files_per_folder:
            raise _RefusedError(400, "Your push was rejected because it contains too many files per directory")
        commit = Commit(header["value"]["summary"], header["value"]["description"], tree, head)
        repo.branches[branch] = commit
        repo.commit_times.append(now)
        return _json({"commitOid": commit.id, "commitUrl": f"{self.endpoint}/{OWNER}/repo/commit/{commit.id}"})

    def _on_lfs_files(self, request, repo):
        repo.absorb_uploads()
        constant = {"oid": "0" * 40, "pushedAt": _DATE}
        items = [
            {"fileOid": oid, "filename": repo.lfs_names.get(oid, ""), "size": len(content), **constant}
            for oid, content in repo.lfs.items()
        ]
        return self._page(request, items)

    def _on_purge(self, request, repo):
        deletions = json.loads(request.body)["deletions"]
        for oid in deletions["sha"]:
            repo.lfs.pop(oid, None)
        if deletions.get("rewriteHistory", True):
            for commit in (commit for head in repo.branches.values() for commit in head.history()):
                commit.id = secrets.token_hex(20)
        return _json({})

    def _on_bucket_tree(self, request, bucket, prefix):
        paths, folders = {path for path in bucket.files if path.startswith(prefix)}, set()
        if "recursive=true" not in request.target.lower():
            # The prefix is matched as text, so "a" also gives the folder "ab".
            folders = {path[:end] for path in paths if (end := path.find("/", len(prefix) + 1)) > 0}
            paths = {path for path in paths if "/" not in path[len(prefix) + 1 :]}
        items = [{"type": "directory", "path": folder} for folder in sorted(folders)]
        return self._page(request, items + _bucket_items(bucket, paths))

    def _on_bucket_paths(self, request, bucket):
        return _json(_bucket_items(bucket, bucket.files.keys() & json.loads(request.body)["paths"]))

    def _on_bucket_file(self, request, bucket, path):
        self._check_may_download()
        if path not in bucket.files:
            raise _RefusedError(404, "Entry not found", "EntryNotFound")
        content = bucket.files[path]
        return self._redirect(lambda: content)

    def _on_bucket_batch(self, request, bucket):
        bucket.absorb_uploads()
        failed = []
        for change in _lines(request):
            if change["type"] == "addFile":
                self._check_quota(len(bucket.uploads[change["xetHash"]]))
                bucket.files[change["path"]] = bucket.uploads[change["xetHash"]]
            elif bucket.files.pop(change["path"], None) is None:
                failed.append({"path": change["path"], "error": "File not found"})
        return _json({"success": not failed, "failed": failed})


def _bucket_items(bucket, paths):
    files = {path: bucket.files[path] for path in sorted(paths)}
    return [{"type": "file", "path": p, "size": len(data), "xetHash": _sha256(data)} for p, data in files.items()]


def _full_name(place):
    return place if place.count("/") == 2 else f"models/{place}"


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _sha256(content):
    return hashlib.sha256(content).hexdigest()
