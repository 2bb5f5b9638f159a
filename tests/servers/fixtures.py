"""Each `*_url` fixture is an empty place. It sets `os.environ`, so child processes reach it too."""

import json
import os
import secrets

import pytest

from tests.servers.buckets import BUCKET, GcsServer, S3Server, find_minio
from tests.servers.file_systems import Azurite, SshServer
from tests.servers.hub import WRITE_TOKEN, Hub
from tests.servers.loopback import Proxy

NATIVE_KINDS = ["folder", "s3", "gs", "hub_repo", "hub_bucket"]
FSSPEC_KINDS = os.environ.get("TEST_SERVERS", "").split()
"""`make test-storage` names "azure" and "sftp", whose servers and drivers it has installed."""
REMOTE_KINDS = NATIVE_KINDS + FSSPEC_KINDS


def point_at(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


def drop_credentials(monkeypatch):
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == os.environ["NO_GCE_CHECK"] == "true"
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        monkeypatch.setenv("API_ENDPOINT_OVERRIDE", emulator)  # The same server, but the client seeks credentials.
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "STORAGE_EMULATOR_HOST"):
        monkeypatch.delenv(name, raising=False)


def publish(server, url):
    """Lets anyone read a URL that `served` gave. The GCS emulator does so anyway."""
    if url.startswith("hf"):
        server[url].private = False
    if not url.startswith("s3"):
        return
    prefix, everyone = url.rpartition("/")[2], {"Effect": "Allow", "Principal": "*"}
    statements = [
        {**everyone, "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{BUCKET}/{prefix}/*"},
        {
            **everyone,
            "Action": "s3:ListBucket",
            "Resource": f"arn:aws:s3:::{BUCKET}",
            "Condition": {"StringLike": {"s3:prefix": f"{prefix}/*"}},
        },
    ]
    policy = {"Version": "2012-10-17", "Statement": statements}
    server.upstream.client().put_bucket_policy(Bucket=BUCKET, Policy=json.dumps(policy))


def require_hub_buckets():
    pytest.importorskip("huggingface_hub", minversion="1.27", reason="this client knows no buckets")


@pytest.fixture(scope="session")
def moto_server():
    with S3Server("moto") as server:
        yield server


@pytest.fixture(scope="session")
def minio_server():
    if not find_minio():
        pytest.skip("MinIO is not installed")
    with S3Server("minio") as server:
        yield server


@pytest.fixture(scope="session")
def s3_server(request):
    return request.getfixturevalue("minio_server" if find_minio() else "moto_server")


@pytest.fixture(scope="session")
def gcs_server():
    with GcsServer() as server:
        yield server


@pytest.fixture(scope="session")
def azure_server():
    with Azurite() as server:
        yield server


@pytest.fixture(scope="session")
def sftp_server():
    with SshServer() as server:
        yield server


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        # huggingface_hub reads these when it is imported, which may have happened already.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.endpoint)
        yield point_at(server, monkeypatch)


@pytest.fixture
def hub_api(hub):
    from huggingface_hub import HfApi

    return HfApi(endpoint=hub.endpoint, token=WRITE_TOKEN)


@pytest.fixture
def s3_proxy(s3_server, monkeypatch):
    """Use with `s3_proxy.new_url()`, or beside `s3_url`."""
    with Proxy(s3_server) as proxy:
        yield point_at(proxy, monkeypatch)


@pytest.fixture
def gcs_proxy(gcs_server, monkeypatch):
    with Proxy(gcs_server) as proxy:
        yield point_at(proxy, monkeypatch)


@pytest.fixture
def azure_proxy(azure_server, monkeypatch):
    with Proxy(azure_server) as proxy:
        yield point_at(proxy, monkeypatch)


@pytest.fixture
def folder_url(tmp_path):
    (tmp_path / "remote").mkdir()
    return str(tmp_path / "remote")


@pytest.fixture
def s3_url(request, s3_server, monkeypatch):
    if "s3_proxy" in request.fixturenames:
        return request.getfixturevalue("s3_proxy").new_url()
    return point_at(s3_server, monkeypatch).new_url()


@pytest.fixture
def gs_url(gcs_server, monkeypatch):
    return point_at(gcs_server, monkeypatch).new_url()


@pytest.fixture
def azure_url(azure_server, monkeypatch):
    return point_at(azure_server, monkeypatch).new_url()


@pytest.fixture
def sftp_url(sftp_server, monkeypatch):
    return point_at(sftp_server, monkeypatch).new_url()


@pytest.fixture
def memory_url():
    memory = pytest.importorskip("fsspec").filesystem("memory")
    yield f"memory://{secrets.token_hex(6)}"
    memory.store.clear()


@pytest.fixture
def hub_repo_url(hub):
    return hub.new_url("datasets")


@pytest.fixture
def hub_bucket_url(hub):
    require_hub_buckets()
    return hub.new_url("buckets")


@pytest.fixture(params=REMOTE_KINDS)
def remote_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["s3", "gs", "hub_repo", "hub_bucket"])
def served(request):
    """A URL, and the server that counts its traffic."""
    if request.param.startswith("hub"):
        return request.getfixturevalue(f"{request.param}_url"), request.getfixturevalue("hub")
    proxy = request.getfixturevalue("s3_proxy" if request.param == "s3" else "gcs_proxy")
    return proxy.new_url(), proxy
