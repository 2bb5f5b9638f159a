"""Sharded training on test hosts that have their own disks, and share only MinIO."""

import functools
import importlib.util
import os
import re
import socket
import time
from pathlib import Path

import pytest

from tests.helpers import warm
from tests.helpers.hosts import Cluster, obstacle, results

pytestmark = pytest.mark.slow
call = functools.partial(warm.call, modules=("tests.distributed.node_jobs",))
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="`make test-deepspeed` has it")


@pytest.fixture(autouse=True)
def _require_hosts():
    if reason := obstacle():
        pytest.skip(reason)


def write_and_send(address, size):
    Path("file").write_text(socket.gethostname())
    for _ in range(1000):
        with socket.socket() as connection:
            if connection.connect_ex((address, 5000)) == 0:
                connection.sendall(bytes(size))
                return os.getcwd()
        time.sleep(0.01)


def receive():
    with socket.create_server(("", 5000)) as server, server.accept()[0] as connection:
        return os.getcwd(), os.listdir(), sum(map(len, iter(lambda: connection.recv(1 << 16), b"")))


def test_hosts_share_only_a_network_and_leave_nothing_behind(tmp_path):
    with Cluster(tmp_path) as cluster:
        sender, receiver = cluster.add(rate=4_000_000), cluster.add()
        sleeper, started = sender.start(time.sleep, 1000), time.monotonic()
        folder, seen = results([sender.start(write_and_send, receiver.name, 2_000_000), receiver.start(receive)])
        assert time.monotonic() - started > 0.45
        assert seen == (folder, ["tmp"], 2_000_000)
        assert (sender.disk / "file").read_text() == sender.name
        assert 2_000_000 < sender.traffic().sent < 2_400_000 and sender.traffic().received < 200_000
    with pytest.raises(RuntimeError, match="was killed"):
        results([sleeper])
    assert not list(tmp_path.iterdir()) and not list(Path("/run/netns").glob(f"{cluster.name}*"))


@pytest.mark.timeout(700)
@pytest.mark.parametrize("seed", range(int(os.environ.get("CASCKPT_HOST_ROUNDS", 1))))
def test_torchrun_goes_on_exactly_when_one_of_four_hosts_is_replaced_by_an_empty_one(tmp_path, seed):
    # Without Transformers: torchrun searches all modules whenever it logs, and would miss its own heartbeats.
    modules = ("tests.distributed.elastic", "boto3", "torch._dynamo", "casckpt._state.frameworks.torch")
    result = warm.call("tests.distributed.elastic.lose_a_host", tmp_path, modules=modules, seed=seed)
    print(result)
    assert result["digests"] == [result["unbroken"]] * 4
    assert 0 < result["pushed"] <= result["resumed_from"][0] <= result["lost_at"] < 24
    # A push that falls behind skips steps, so the older of the two may be any.
    assert (result["steps"][1:], result["is_intact"]) == ([24], True)
    assert result["on_fewer"] == [[(24, result["unbroken"])] * hosts for hosts in (1, 2, 3)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The weights of each rank after a run without casckpt."""

    @functools.cache
    def weights(script, sharding):
        ranks = call(
            "tests.distributed.node_jobs.unbroken", tmp_path_factory.mktemp("plain"), script=script, sharding=sharding
        )
        return [rank["weights"] for rank in ranks]

    return weights


@pytest.fixture
def interrupt(tmp_path, unbroken):
    def resumes_exactly(script, sharding, nodes, start=4, **how):
        result = call(
            "tests.distributed.node_jobs.interrupt", tmp_path, script=script, sharding=sharding, nodes=nodes, **how
        )
        assert [rank["steps"] for rank in result["resumed"]] == [[*range(start + 1, 9)]] * 2
        assert [rank["weights"] for rank in result["resumed"]] == unbroken(script, sharding)
        warnings = [text[:30] for rank in result["first"] + result["resumed"] if rank for text in rank["warnings"]]
        assert warnings == ([] if start == 4 else ["RESUMING FROM THE OLDER STEP 2"])
        has_shards = len(set(unbroken(script, sharding))) == 2
        assert has_shards == (sharding not in ("ddp", "zero2"))
        if script != "accelerate" and nodes == 2 and not how.get("survivors"):
            for rank, resumed in enumerate(result["resumed"]):
                assert set(re.findall(r"(?:/__|zero_pp_rank_)(\d)", " ".join(resumed["restored"]))) == {str(rank)}
        # Lightning never removes the checkpoint that it was told to resume from.
        assert result["steps"] == ([6, 8] if script != "lightning" else [2, 8] if how.get("crash") else [4, 8])
        return result

    return resumes_exactly


def test_trainer_with_fsdp_and_one_output_folder(interrupt):
    assert interrupt("trainer", "fsdp2", 1)["left"] == [[]]


def test_trainer_with_fsdp_on_two_empty_nodes(interrupt):
    interrupt("trainer", "fsdp2", 2)


def test_trainer_loses_only_the_step_that_a_lost_node_had_not_pushed(interrupt):
    result = interrupt("trainer", "fsdp2", 2, crash=True, survivors=[0], start=2)
    assert {"optimizer_0/__0_0.distcp", "optimizer_0/__1_0.distcp"} < result["files"]
    assert result["left"] == [[], []]


def test_trainer_is_refused_if_rank_0_cannot_see_the_files_of_another_node(tmp_path):
    how = dict(script="trainer", sharding="ddp", nodes=2, on_each_node=False, remote=tmp_path / "remote")
    first, second = call("tests.distributed.node_jobs.unbroken", tmp_path, **how)
    assert "files of rank 1" in first["refusal"] and "save_on_each_node=True" in second["refusal"]


@pytest.mark.parametrize("as_folder", [False, True])
def test_accelerate_with_fsdp(interrupt, as_folder):
    interrupt("accelerate", "fsdp2", 2, survivors=[1], as_folder=as_folder)


@pytest.mark.parametrize(("sharding", "nodes"), [("fsdp2", 2), ("fsdp2-full", 1), ("fsdp1", 1)])
def test_lightning_with_fsdp(interrupt, sharding, nodes):
    assert interrupt("lightning", sharding, nodes)["left"] == [["step=4.ckpt", "step=8.ckpt"]] * nodes


def test_lightning_resumes_a_step_that_is_only_on_the_nodes_disks(interrupt):
    interrupt("lightning", "fsdp2", 2, crash=True, survivors=[0, 1])


@needs_deepspeed
@pytest.mark.parametrize(
    ("script", "sharding", "nodes", "how"),
    [
        ("trainer", "zero3", 1, {}),
        ("trainer", "zero3", 2, {}),
        ("accelerate", "zero2", 2, {}),
        ("accelerate", "zero2", 2, {"as_folder": True}),
        ("lightning", "zero2", 2, {}),
    ],
)
def test_deepspeed(interrupt, script, sharding, nodes, how):
    interrupt(script, sharding, nodes, **how)
