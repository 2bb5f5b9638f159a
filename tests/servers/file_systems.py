"""Azurite and OpenSSH, for the backends on fsspec. `make test-storage` installs them and their drivers."""

import base64
import getpass
import secrets
import shutil
import socket
import subprocess
from pathlib import Path

from tests.servers.buckets import BUCKET, ServerProcess

AZURE_KEY = base64.b64encode(b"a key that opens nothing but Azurite").decode()


def require_only_loopback():
    """Azure's clients look for a metadata server when they lack credentials, and a benchmark slows the link."""
    if [name for _, name in socket.if_nameindex() if _is_up(name)] != ["lo"]:
        raise RuntimeError("run this in a network namespace with only loopback, as `make test-storage` does")


def _is_up(interface):
    flags = subprocess.check_output(["ip", "-oneline", "link", "show", interface], text=True)
    return ",UP" in flags or "<UP" in flags


class Azurite(ServerProcess):
    scheme = "az"

    def __init__(self):
        require_only_loopback()
        super().__init__()
        self.connection_string = f"AccountName=test;AccountKey={AZURE_KEY};BlobEndpoint={self.endpoint}/test"
        self.environment = {"AZURE_STORAGE_CONNECTION_STRING": self.connection_string}

    def client(self):
        """A plain client of the account."""
        from azure.storage.blob import BlobServiceClient

        return BlobServiceClient.from_connection_string(self.connection_string)

    def _command(self):
        address = ["--blobHost", self._address, "--blobPort", str(self._port)]
        flags = ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        return ["azurite-blob", *address, *flags], {"AZURITE_ACCOUNTS": f"test:{AZURE_KEY}"}

    def _is_ready(self):
        return super()._is_ready() and bool(self.client().create_container(BUCKET))


class SshServer(ServerProcess):
    """Gives clients a home folder, with a key that lets this user in, and a `known_hosts` that names the server."""

    def __init__(self):
        super().__init__()
        self.environment = {}

    @property
    def pid(self):
        return self._process.pid

    def url_of(self, folder):
        return f"sftp://{getpass.getuser()}@{self._address}:{self._port}{folder}"

    def new_url(self):
        (folder := Path(self._folder, BUCKET, secrets.token_hex(6))).mkdir(parents=True)
        return self.url_of(folder)

    def _command(self):
        self.key, host_key = Path(self._folder, ".ssh", "id_ed25519"), Path(self._folder, "host_key")
        self.key.parent.mkdir()
        for key in (self.key, host_key):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        second_key = host_key.with_name("host_rsa")
        subprocess.run(["ssh-keygen", "-q", "-t", "rsa", "-b", "2048", "-N", "", "-f", second_key], check=True)
        self.host = f"[{self._address}]:{self._port}"
        self.key.with_name("known_hosts").write_text(f"{self.host} {host_key.with_suffix('.pub').read_text()}")
        self.environment = {"HOME": self._folder, "SSH_AUTH_SOCK": ""}
        settings = [
            f"ListenAddress={self._address}",
            f"AuthorizedKeysFile={self.key}.pub",
            f"HostKey={second_key}",
            "StrictModes=no",
            "PasswordAuthentication=no",
            "KbdInteractiveAuthentication=no",
            "PidFile=none",
            f"Subsystem=sftp internal-sftp -d {self._folder}",  # Where `~` leads.
        ]
        command = [shutil.which("sshd") or "/usr/sbin/sshd", "-D", "-e", "-f", "/dev/null", "-h", str(host_key)]
        return [*command, "-p", str(self._port), *(f"-o{setting}" for setting in settings)], {}
