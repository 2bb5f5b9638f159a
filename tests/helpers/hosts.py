"""Test hosts on one Linux machine, each with its own network stack, name, process ids and disk. Needs root.

They are joined by a bridge that leads nowhere else. A host ends with the process that made it, however that ends.
"""

import ctypes
import functools
import os
import pickle
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from tests.servers.buckets import S3Server, find_minio
from tests.servers.loopback import free_port

_SUBNET = "192.0.2"  # Reserved for documentation.
_NAMESPACES = ("net", "uts", "pid", "mnt")

# The host's first process waits for its input to end, and takes all the others with it.
_POWER = 'ip netns add "$0" || exit; ip netns exec "$0" unshare --uts --pid --fork --mount "$@"; ip netns delete "$0"'
_BOOT = """set -e
read -r pid _ < /proc/self/stat
mount -t proc proc /proc
mount --bind names /etc/hosts
mount --bind "disks/$0" disk
mount -t tmpfs hidden disks
hostname "$0"
ip link set lo up
echo "$pid"
read -r _ || true"""

_running = set()


class Traffic(NamedTuple):
    """Bytes through a host's network interface, headers included."""

    sent: int
    received: int


class Job:
    """A function that runs on a host, in a fork of this process. So it need not import again what this one has."""

    def __init__(self, host, function, arguments):
        self._host, self._status = host, None
        self._result = tempfile.TemporaryFile()  # noqa: SIM115
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            _exit_after(self._enter, function, arguments)

    def _enter(self, function, arguments):
        self._host.move_in()
        # Only the children of a process get ids in the namespace that it has joined.
        if child := os.fork():
            os._exit(bool(os.waitpid(child, 0)[1]))
        self._result.write(pickle.dumps(function(*arguments)))
        self._result.flush()

    def has_ended(self):
        if self._status is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._status = ended[1]
        return self._status is not None

    def result(self):
        with self._result:
            self._result.seek(0)
            if not self.has_ended() or self._status:
                raise RuntimeError(f"the job on {self._host.name} failed, or was killed")
            return pickle.loads(data) if (data := self._result.read()) else None


def _exit_after(function, *arguments):
    status = 1
    try:
        function(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def results(jobs, timeout=150):
    """Raises as soon as one of them fails, since the others may be waiting for it."""
    deadline, found = time.monotonic() + timeout, {}
    while True:
        found |= {job: job.result() for job in jobs if job not in found and job.has_ended()}
        if len(found) == len(jobs):
            return [found[job] for job in jobs]
        if time.monotonic() > deadline:
            raise TimeoutError(f"{len(jobs) - len(found)} jobs still run after {timeout} s")
        time.sleep(0.02)


class Host:
    """`disk` is where its files are, seen from outside. Its jobs start in that folder, under one path on all hosts."""

    def __init__(self, cluster, number):
        self.name, self.address, self._cluster = f"host{number}", f"{_SUBNET}.{number}", cluster
        self.namespace, self.disk = f"{cluster.name}-{number}", cluster.folder / "disks" / self.name
        (self.disk / "tmp").mkdir(parents=True)
        command = ["sh", "-c", _POWER, self.namespace, "sh", "-c", _BOOT, self.name]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._power = subprocess.Popen(command, cwd=cluster.folder, text=True, start_new_session=True, **pipes)
        if not (pid := self._power.stdout.readline().strip()):
            raise OSError(self._power.communicate()[1].strip())
        self._proc, self._is_plugged_in = Path("/proc", pid), False
        _running.add(self)

    def configure(self, command):
        """Runs `ip` or `tc` on this host's network."""
        program, *words = command.split()
        done = subprocess.run([program, "-n", self.namespace, *words], capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"{command}: {done.stderr.strip()}")

    def plug_in(self, switch, rate):
        switch.configure(f"ip link add {self.name} type veth peer name eth0 netns {self.namespace}")
        switch.configure(f"ip link set {self.name} master br0 up")
        self.configure(f"ip address add {self.address}/24 dev eth0")
        self.configure("ip link set eth0 up")
        self._is_plugged_in = True
        for side, device in ((self, "eth0"), (switch, self.name)) if rate else ():
            side.configure(f"tc qdisc add dev {device} root tbf rate {8 * rate}bit burst 128k latency 400ms")

    def start(self, function, *arguments):
        return Job(self, function, arguments)

    def call(self, function, *arguments):
        return results([self.start(function, *arguments)])[0]

    def move_in(self):
        """For a new fork, which has only one thread."""
        for host in _running:
            host._power.stdin.close()
        libc = ctypes.CDLL(None, use_errno=True)
        for descriptor in [os.open(self._proc / "ns" / kind, os.O_RDONLY) for kind in _NAMESPACES]:
            if libc.setns(descriptor, 0):
                raise OSError(ctypes.get_errno(), f"cannot enter {self.name}")
            os.close(descriptor)
        os.chdir(self._cluster.folder / "disk")
        os.environ.update(self._cluster.environment, TMPDIR=os.path.abspath("tmp"))
        tempfile.tempdir = None
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def traffic(self):
        lines = (self._proc / "net/dev").read_text().splitlines()
        (counts,) = (line.split(":")[1].split() for line in lines if line.strip().startswith("eth0:"))
        return Traffic(sent=int(counts[8]), received=int(counts[0]))

    def kill(self):
        """As when the power fails: its peers are told nothing, not even that their connections are closed."""
        if self in _running:
            _running.remove(self)
            try:
                if self._is_plugged_in:
                    self.configure("ip link delete eth0")
            finally:
                self._power.communicate("off\n")


class Cluster:
    """A context manager. Its hosts' disks lie in a temporary folder inside `parent`."""

    def __init__(self, parent=None):
        self.name, self._parent, self._hosts = f"casckpt-{secrets.token_hex(4)}", parent, []
        self.environment = {"GLOO_SOCKET_IFNAME": "eth0", "no_proxy": "*", "NO_PROXY": "*"}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hosts-", dir=self._parent)).absolute()
        try:
            (self.folder / "disk").mkdir()
            names = (f"{_SUBNET}.{number} host{number}\n" for number in range(1, 255))
            (self.folder / "names").write_text("127.0.0.1 localhost\n" + "".join(names))
            self._hosts.append(switch := Host(self, 0))
            switch.configure("ip link add br0 up type bridge")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for host in reversed(self._hosts):
            host.kill()
        shutil.rmtree(self.folder)

    def add(self, rate=None):
        """A new host with an empty disk. `rate` caps its bytes a second, in each direction."""
        self._hosts.append(host := Host(self, len(self._hosts)))
        host.plug_in(self._hosts[0], rate)
        return host

    def add_minio(self):
        """MinIO on a host of its own. Returns its `S3Server`, at which all later jobs are pointed."""
        host = self.add()
        server = host.call(_start_minio, host.address)
        self.environment |= server.environment
        return server


def _start_minio(address):
    server = S3Server("minio", address).__enter__()
    del server._process, server._client  # Neither can be pickled, and the process ends with its host.
    return server


def on_ranks(hosts, function, *arguments):
    """Calls `function(rank, *arguments)` with the variables that torchrun would set, and returns the results.

    A host that is named twice in a row has two ranks.
    """
    port, nodes = free_port(), list(dict.fromkeys(hosts))

    def as_rank(rank, host):
        variables = dict(RANK=rank, WORLD_SIZE=len(hosts), MASTER_ADDR=hosts[0].address, MASTER_PORT=port)
        variables |= dict(LOCAL_RANK=rank - hosts.index(host), LOCAL_WORLD_SIZE=hosts.count(host))
        variables |= dict(GROUP_RANK=nodes.index(host))
        os.environ.update({name: str(value) for name, value in variables.items()})
        return function(rank, *arguments)

    return results([host.start(as_rank, rank, host) for rank, host in enumerate(hosts)])


@functools.cache
def obstacle():
    """Why there can be no test hosts on this machine, or None."""
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "tc", "unshare"))):
        return "test hosts need Linux, root, iproute2 and util-linux"
    if not find_minio():
        return "test hosts need MinIO; run `make minio`"
    try:
        with Cluster() as cluster:
            cluster.add(rate=1 << 20)
    except OSError as error:
        return f"this kernel or container allows no test hosts: {error}"
    return None
