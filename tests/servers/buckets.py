"""S3 and GCS servers, each a process of its own with one bucket."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.servers.loopback import free_port

BUCKET = "checkpoints"
KMS_KEY = "test-kms-key"


def find_minio():
    return shutil.which("minio") or shutil.which("minio", path=Path(__file__).parents[2] / ".venv/minio/bin")


class ServerProcess:
    scheme: str

    def __init__(self, address="127.0.0.1"):
        self._address, self._port = address, free_port()
        self.endpoint = f"http://{address}:{self._port}"

    def __enter__(self):
        self._folder = tempfile.mkdtemp(prefix="casckpt-server-")
        log = Path(self._folder, "log")
        with log.open("wb") as output:
            command, settings = self._command()
            environment = {**os.environ, **self.environment, **settings}
            self._process = subprocess.Popen(command, env=environment, cwd=self._folder, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 120
            while not self._is_ready():
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command} did not start:\n{log.read_text()}")
                time.sleep(0.05)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)

    def new_url(self):
        return f"{self.scheme}://{BUCKET}/{secrets.token_hex(6)}"

    def _is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((self._address, self._port)) == 0


class S3Server(ServerProcess):
    """`kind` is "minio" or "moto". By default it is MinIO where that is installed."""

    scheme = "s3"
    _client = None

    def __init__(self, kind=None, address="127.0.0.1"):
        super().__init__(address)
        self.kind = kind or ("minio" if find_minio() else "moto")
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "testkey",
            "AWS_SECRET_ACCESS_KEY": "testsecret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self):
        """A plain boto3 client. It is made once, as that takes a tenth of a second."""
        import boto3
        from botocore.config import Config

        if not self._client:
            session = boto3.Session("testkey", "testsecret", region_name="us-east-1")
            self._client = session.client("s3", endpoint_url=self.endpoint, config=Config(retries={"max_attempts": 0}))
        return self._client

    def _command(self):
        if self.kind == "moto":
            return [sys.executable, "-m", "moto.server", "-H", self._address, "-p", str(self._port)], {}
        address = f"{self._address}:{self._port}"
        return [find_minio(), "server", "data", "--address", address, "--certs-dir", "certs", "--quiet"], {
            "MINIO_ROOT_USER": "testkey",
            "MINIO_ROOT_PASSWORD": "testsecret",
            "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{'A' * 43}=",
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }

    def _is_ready(self):
        if not super()._is_ready():
            return False
        client = self.client()
        try:
            client.create_bucket(Bucket=BUCKET)
        except client.exceptions.ClientError:  # MinIO listens before it is ready.
            return False
        return True


class GcsServer(ServerProcess):
    scheme = "gs"

    def __init__(self):
        super().__init__()
        self.environment = {
            "STORAGE_EMULATOR_HOST": self.endpoint,
            "NO_GCE_CHECK": "true",
            # Or the client adds a request of its own, from a thread, at a moment of its choosing.
            "DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA": "true",
        }

    def _command(self):
        options = [
            "--host",
            "127.0.0.1",
            "--port",
            str(self._port),
            "--default-bucket",
            BUCKET,
            "--in-memory",
        ]
        return [sys.executable, "-m", "gcp_storage_emulator", "start", "-q", *options], {}
