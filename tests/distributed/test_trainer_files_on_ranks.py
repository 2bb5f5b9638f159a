"""Several ranks resume from a step that holds only a trainer's files."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

from casckpt import Remote, Run, Store
from casckpt._backends.folder import FolderBackend
from casckpt.integrations._missing_items import serve_missing_items
from casckpt.integrations._node_files import NodeFiles
from casckpt.integrations._nodes import Nodes
from tests.helpers.dtensors import Shard, distribute_tensor
from tests.helpers.launching import assert_same, launch
from tests.helpers.runs import size_of


def trained(seed, is_sharded=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 15), nn.Linear(15, 8))
    if is_sharded:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    found = [*state["model"].parameters()]
    found += [value for each in found for _, value in sorted(state["optimizer"].state[each].items())]
    return [each.full_tensor().detach() if hasattr(each, "full_tensor") else each.detach() for each in found]


def resume_from_files(rank, folder):
    for is_sharded in (False, True):
        with Run(folder / f"node-{rank}-{is_sharded}", remotes=[folder / "remote"]) as run:
            state = trained(1, is_sharded)
            assert run.resume(state) == 7
        assert_same(tensors_of(state), tensors_of(trained(0)))


def test_replicas_and_shards_resume_from_the_files_that_one_process_wrote(tmp_path):
    state = trained(0)
    save_file(state["model"].state_dict(), tmp_path / "model.safetensors")
    torch.save(state["optimizer"].state_dict(), tmp_path / "optimizer.pt")
    with Run(tmp_path / "remote") as run:
        run.save(7, {}, files={name: tmp_path / name for name in ("model.safetensors", "optimizer.pt")})
    launch(2, resume_from_files, tmp_path)


def sharded(seed, dimension):
    torch.manual_seed(seed)
    mesh = dist.init_device_mesh("cpu", (2,))
    moments = {name: distribute_tensor(torch.rand(500, 300), mesh, [Shard(dimension)]) for name in ("exp_avg", "w")}
    moments["exp_avg_sq"] = moments["exp_avg"].square()
    small = {f"replica{number}": torch.rand(100) for number in range(6)}
    return {"optimizer": {"state": {"0": moments}}, "epoch": seed, **small}


def load_own_share(rank, folder, precision):
    dcp.save(sharded(0, 0), checkpoint_id=folder / "written/shards")
    if not rank:
        with Run(folder / "remote", group=None, precision=precision) as run:
            run.save(7, {}, files={"shards": folder / "written/shards"})
        Store(folder / "remote").restore(7, folder / "whole")
    dist.barrier()
    received, get = [], FolderBackend.get
    FolderBackend.get = lambda *arguments: received.append(len(data := get(*arguments))) or data
    store, out = folder / f"store-{rank}", folder / f"out-{rank}"
    with Run(store, remotes=[folder / "remote"], group=None) as run:
        NodeFiles(2, frozenset({1 - rank})).restore(run._checkpointer.reader, "7", out)
    serve_missing_items({out: ["gone:7", "main:7"]}, store, [Remote(folder / "remote")])
    for dimension in (0, 1):  # The second is not how it was saved.
        dcp.load(loaded := sharded(1, dimension), checkpoint_id=out / "shards")
        assert dimension or 0.4 < sum(received) / size_of(folder / "remote") < 0.6
        dcp.load(expected := sharded(2, dimension), checkpoint_id=folder / "whole/shards")
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert {path.name for path in out.rglob("*")} == {"shards", ".metadata", f"__{rank}_0.distcp"}


@pytest.mark.parametrize("precision", [None, "compact"])
def test_a_node_fetches_its_own_files_and_of_the_others_what_dcp_asks_for(tmp_path, precision):
    launch(2, load_own_share, tmp_path, precision)


def store_again(rank, folder):
    out = folder / f"out-{rank}"
    with Run(folder / f"store-{rank}", "fork", remotes=[folder / "remote"]) as run:
        NodeFiles(2, frozenset({1 - rank}), {"zero_optimization": {}}).restore(run._checkpointer.reader, "main:7", out)
        assert [bool(path.stat().st_size) for path in sorted(out.glob("*/*"))] == [rank == 0, rank == 1]
        run.save(7, {}, files=Nodes(dist.group.WORLD).own_files(out))


def test_a_fork_stores_each_zero_partition_and_not_its_placeholder(tmp_path):
    (written := tmp_path / "global_step7").mkdir()
    for rank in range(2):
        torch.save(rank, written / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    with Run(tmp_path / "remote") as run:
        run.save(7, {}, files={written.name: written})
    launch(2, store_again, tmp_path)
    Store(tmp_path / "remote").restore("fork:7", tmp_path / "restored")
    assert [torch.load(path) for path in sorted(tmp_path.glob("restored/*/*"))] == [0, 1]
