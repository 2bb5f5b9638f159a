"""What every backend promises, and how each reports a fault."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from werkzeug.serving import make_ssl_devcert

from casckpt._backends import cloud
from casckpt._backends.urls import open_backend
from casckpt._base.errors import AccessError, NoSpaceError, NotFoundError, TransientError, UsageError
from tests.servers.buckets import BUCKET
from tests.servers.fixtures import FSSPEC_KINDS, NATIVE_KINDS, REMOTE_KINDS, drop_credentials, point_at
from tests.servers.hub import READ_TOKEN, WRITE_TOKEN
from tests.servers.loopback import free_port

PACK = "packs/a/one.bin"
CLOUD_KINDS = NATIVE_KINDS[1:]
AZURE = [kind for kind in FSSPEC_KINDS if kind == "azure"]
ENDPOINTS = ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT")
CALLS = {
    "put": lambda backend: backend.put(PACK, [b"x"]),
    "get": lambda backend: backend.get(PACK, 0, 1),
    "list": lambda backend: backend.list("packs/"),
    "delete": lambda backend: backend.delete([PACK]),
    "delete two": lambda backend: backend.delete([PACK, "packs/a/two.bin"]),
    "check_writable": lambda backend: backend.check_writable(),
    "has_file": lambda backend: backend.has_file("README.md"),
    "upload_file": lambda backend: backend.upload_file("README.md", __file__),
}


@pytest.fixture
def moto_url(moto_server, monkeypatch):
    return point_at(moto_server, monkeypatch).new_url()


@pytest.fixture(params=[*REMOTE_KINDS, "moto", "memory"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=[*CLOUD_KINDS, *FSSPEC_KINDS, "moto"])
def cloud_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=CLOUD_KINDS + AZURE)
def faulty(request):
    """A server that can be told to fail, and a URL on it."""
    if request.param.startswith("hub"):
        return request.getfixturevalue("hub"), request.getfixturevalue(f"{request.param}_url")
    proxy = request.getfixturevalue("gcs_proxy" if request.param == "gs" else f"{request.param}_proxy")
    return proxy, proxy.new_url()


def one_clear_line(kind, url, words, calls=CALLS):
    backend = open_backend(url)
    for name in calls:
        with pytest.raises(kind, match=words) as caught:
            CALLS[name](backend)
        text = str(caught.value)
        assert url in text and text.isprintable() and len(text) < 450 and "; " in text, name
        assert WRITE_TOKEN not in text and "testsecret" not in text
    return caught.value


def test_parts_are_joined_and_stay_the_callers(url):
    backend, buffer = open_backend(url), bytearray(b"cd")
    backend.put(PACK, [b"ab", b"", buffer, memoryview(b"xefx")[1:3]])
    buffer[:] = b"longer"
    assert backend.get(PACK) == open_backend(url).get(PACK) == b"abcdef"


def test_a_read_gives_its_range_or_what_there_is_of_it(url):
    backend, data = open_backend(url), bytes(range(100))
    backend.put(PACK, [data])
    for offset, size in [
        (0, 1),
        (10, 20),
        (99, 1),
        (90, 50),
        (100, 5),
        (500, 5),
        (5, 0),
        (30, None),
        (100, None),
    ]:
        assert backend.get(PACK, offset, size) == data[offset:][:size]


def test_empty_objects(url):
    backend = open_backend(url)
    for _ in range(2):
        backend.put("steps/a=b/header", [])
    assert backend.list("steps/") == ["steps/a=b/header"]
    assert backend.get("steps/a=b/header") == backend.get("steps/a=b/header", 0, 8) == b""


def test_a_pack_of_several_pieces(url):
    parts = [random.Random(seed).randbytes(3_000_001) * 2 for seed in range(3)]
    backend = open_backend(url)
    backend.put(PACK, parts)
    assert backend.get(PACK) == b"".join(parts)
    backend.delete([PACK])


def test_a_missing_object(url):
    backend = open_backend(url)
    for size in (None, 0, 10):
        with pytest.raises(NotFoundError):
            backend.get(PACK, 0, size)
    assert backend.list("packs/") == []


def test_listing_and_deleting(url):
    backend = open_backend(url)
    names = ["steps/a/1/x.bin", "steps/a/header", "steps/ab/1/y.bin", PACK]
    for name in names:
        backend.put(name, [name.encode()])
    assert sorted(backend.list("steps/")) == names[:3]
    assert sorted(backend.list("steps/a/")) == names[:2]
    backend.delete([])
    backend.delete(["steps/never"])
    backend.delete([names[0], "steps/never", names[2]])
    assert open_backend(url).list("steps/") == [names[1]]
    assert backend.get(PACK) == PACK.encode()


def test_prefixes_with_spaces_and_accents_keep_stores_apart(url):
    first, second = open_backend(f"{url}//ré sumé+%20#/"), open_backend(f"{url}/ré sumé+%20#2")
    for backend in (first, second):
        backend.create()
    second.put(PACK, [b"second"])
    assert first.list("packs/") == []
    first.put(PACK, [b"first"])
    assert open_backend(f"{url}/ré sumé+%20#").get(PACK) == b"first"
    first.delete([PACK])
    assert (second.list("packs/"), second.get(PACK)) == ([PACK], b"second")


def test_threads_share_a_backend_in_a_transaction_and_outside(url):
    backend, names = open_backend(url), [f"steps/a/{number}/m.bin" for number in range(8)]

    def write_and_read(name):
        backend.put(name, [name.encode()])
        return backend.get(name).decode()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_and_read, names[:4])) == names[:4]
        with backend.transaction("Save"):
            assert list(pool.map(write_and_read, names[4:])) == names[4:]
    assert sorted(open_backend(url).list("steps/")) == names


def test_create_and_check_writable_leave_nothing(url):
    backend = open_backend(url)
    backend.create()
    backend.check_writable()
    assert backend.list("writers/") == []


def test_names_cannot_leave_the_store(url):
    backend = open_backend(url)
    for call in (backend.get, lambda name: backend.put(name, []), lambda name: backend.delete([name])):
        with pytest.raises(UsageError):
            call("../other")


def test_files_of_any_name_are_uploaded_and_replaced(cloud_url, tmp_path):
    backend = open_backend(cloud_url)
    files = {
        "weights.safetensors": random.Random(0).randbytes(9 << 20),
        "packs/Read mé.md": b"hi",
        "empty": b"",
    }
    with backend.transaction("Export"):
        for name, content in files.items():
            assert not backend.has_file(name)
            (tmp_path / "file").write_bytes(content)
            backend.upload_file(name, tmp_path / "file")
            assert backend.has_file(name)
    assert all(map(backend.has_file, files))
    assert backend.get("weights.safetensors") == files["weights.safetensors"]
    assert backend.list("packs/") == []
    (tmp_path / "file").write_bytes(b"new")
    backend.upload_file("empty", tmp_path / "file")
    assert backend.get("empty") == b"new"
    with pytest.raises(UsageError):
        backend.upload_file("../file", tmp_path / "file")


@pytest.mark.parametrize("remote_url", ["s3", "gs", "hub_repo"], indirect=True)  # A Hub bucket has the same client.
def test_the_first_call_may_come_while_the_interpreter_exits(remote_url):
    script = f"""
import atexit, sys
from casckpt._backends.urls import open_backend
backend = open_backend(sys.argv[1])
atexit.register(backend.put, {PACK!r}, [b"late"])
"""
    environment = {**os.environ, "HF_HUB_DISABLE_XET": "0"}
    done = subprocess.run([sys.executable, "-c", script, remote_url], capture_output=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert open_backend(remote_url).get(PACK) == b"late"


def test_a_missing_bucket_is_never_an_empty_store(cloud_url):
    missing = cloud_url.replace(BUCKET, "absent").replace("/ckpt-", "/absent-")
    one_clear_line(AccessError, missing, "does not exist")


def test_buckets_are_never_created(s3_url, s3_server):
    open_backend("s3://absent/x").create()
    assert [bucket["Name"] for bucket in s3_server.client().list_buckets()["Buckets"]] == [BUCKET]


@pytest.mark.parametrize("faulty", CLOUD_KINDS, indirect=True)
def test_missing_credentials_are_named(faulty, monkeypatch, clock):
    server, url = faulty
    drop_credentials(monkeypatch)
    if not url.startswith("hf"):  # The emulators let anyone in.
        server.fail(401 if url.startswith("gs") else 403)
    one_clear_line(AccessError, url, "needs (credentials|a token)")


def test_wrong_s3_settings(minio_server, monkeypatch):
    url = point_at(minio_server, monkeypatch).new_url()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    one_clear_line(AccessError, url, "SignatureDoesNotMatch")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    one_clear_line(AccessError, url, r"profile \(absent\)")


@pytest.mark.parametrize("remote_url", ["hub_repo", "hub_bucket"], indirect=True)
def test_a_hub_token_that_is_wrong_or_only_reads_is_named(remote_url, monkeypatch):
    open_backend(remote_url).put(PACK, [b"kept"])
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    one_clear_line(AccessError, remote_url, "write access", ["put", "delete", "check_writable", "upload_file"])
    reader = open_backend(remote_url)
    reader.create()
    with reader.transaction("Read"):
        assert (reader.list("packs/"), reader.get(PACK)) == ([PACK], b"kept")
    for token in ("hf_mistyped", "hf_“pasted”"):
        monkeypatch.setenv("HF_TOKEN", token)
        assert token not in str(one_clear_line(AccessError, remote_url, "HF_TOKEN"))


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_one_clear_line(faulty, status):
    server, url = faulty
    server.fail(status, body=b"No\n\x1b[2Jway")
    one_clear_line(AccessError, url, f"{status}|needs credentials")


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_outage_gets_one_attempt(faulty, status):
    server, url = faulty
    server.fail(status, headers={"Retry-After": "7"})
    assert one_clear_line(TransientError, url, str(status), ["put", "list", "delete", "get"]).retry_after == 7
    # After hf_xet has failed, casckpt asks once more, for the reason.
    assert server.count() == 4 + url.startswith("hf://buckets")


@pytest.mark.parametrize("remote_url", CLOUD_KINDS, indirect=True)
def test_nothing_listens(remote_url, monkeypatch):
    for name in ENDPOINTS:
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    one_clear_line(TransientError, remote_url, "did not answer", ["put", "get", "list", "delete"])


def test_a_silent_server_times_out(faulty, monkeypatch):
    server, url = faulty
    # Sockets keep their own time, and take no notice of the clock.
    monkeypatch.setattr(cloud, "TIMEOUT", 0.1)
    monkeypatch.setattr("casckpt._backends.hub.backend.GRACE", 0.5)
    server.hang()
    one_clear_line(TransientError, url, "timed out", ["put", "get", "list", "delete"])


def test_a_web_page_is_not_an_empty_store(faulty):
    server, url = faulty
    server.fail(200, body=b"<html><body>Please sign in to the network</body></html>")
    one_clear_line((AccessError, TransientError), url, "did not answer", ["list"])


def test_a_reply_that_is_cut_short_is_not_data(faulty):
    server, url = faulty
    server.fail(200, body=b"half", headers={"Content-Length": "8", "Connection": "close"})
    with pytest.raises(TransientError):
        open_backend(url).get(PACK)


def test_a_full_quota(faulty):
    server, url = faulty
    open_backend(url).put("packs/b/earlier.bin", [b"kept"])
    if url.startswith("hf"):
        server.quota = 4
    else:
        error = b"<Error><Code>QuotaExceeded</Code><Message>Bucket quota exceeded</Message></Error>"
        server.fail(403, body=error, match="^(PUT|POST)")
    one_clear_line(NoSpaceError, url, "out of space", ["put"])
    assert open_backend(url).list("packs/") == ["packs/b/earlier.bin"]


def test_s3_put_is_not_repeated_when_its_reply_is_lost(s3_proxy):
    s3_proxy.drop_reply(match="^PUT")
    one_clear_line(TransientError, s3_proxy.new_url(), "did not answer", ["put"])
    assert s3_proxy.count() == 1


@pytest.mark.parametrize("tls", [False, True])
def test_s3_refuses_bytes_that_changed_on_the_way(minio_server, s3_proxy, tls, tmp_path, monkeypatch):
    if tls:
        certificate, key = make_ssl_devcert(str(tmp_path / "server"), host="localhost")
        monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3_proxy.use_tls(certificate, key))

    def garble(request):
        assert "x-amz-trailer" not in request.headers
        sent.append(request.body)
        request.body = request.body.upper()
        return s3_proxy.answer(request)

    sent = []
    s3_proxy.intercept(garble, match="^PUT", times=1)
    backend = open_backend(s3_proxy.new_url())
    with pytest.raises(TransientError, match="whole"):
        backend.put(PACK, [b"da", b"ta"])
    assert (sent, backend.list("packs/")) == ([b"data"], [])
    backend.put(PACK, [b"da", b"ta"])
    assert backend.get(PACK) == b"data"


@pytest.mark.parametrize("whole_batch", [True, False])
def test_s3_deletes_one_by_one_what_a_batch_left(s3_proxy, whole_batch):
    url, names = s3_proxy.new_url(), [PACK, "packs/a/two.bin"]
    backend = open_backend(url)
    for name in names:
        backend.put(name, [])
    failures = "".join(f"<Error><Key>{url.split('/')[-1]}/{name}</Key></Error>" for name in names)
    body = b"" if whole_batch else f"<DeleteResult>{failures}</DeleteResult>".encode()
    s3_proxy.fail(400 if whole_batch else 200, body=body, match="^POST")
    backend.delete(names)
    assert backend.list("packs/") == []


def test_s3_follows_pages(s3_proxy):
    url = s3_proxy.new_url()
    backend = open_backend(url)
    backend.put(PACK, [])
    short_page = (
        b"<ListBucketResult><IsTruncated>true</IsTruncated>"
        b"<NextContinuationToken>next</NextContinuationToken></ListBucketResult>"
    )
    client_request = []
    s3_proxy.intercept(lambda request: client_request.append(request) or s3_proxy.answer(request), times=1)
    backend.list("packs/")
    s3_proxy.fail(200, body=short_page, times=1)
    s3_proxy.intercept(lambda request: s3_proxy.answer(client_request[0]), match="continuation-token=next")
    assert backend.list("packs/") == [PACK]
