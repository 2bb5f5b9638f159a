"""Ranks that disagree: on the values of replicas, on tags and metrics, on files, and on having had SIGTERM."""

import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from casckpt import CasckptError, Keep, PerRank, Run, Store
from casckpt._format.contents import Blob, Contents, Piece, Tensor
from casckpt._format.record import Best, Record
from casckpt._state import capture
from casckpt._store.repo.writer import write
from casckpt.integrations.dcp import StoreWriter
from tests.helpers.launching import assert_same, launch
from tests.helpers.recording_gpus import Gpus, lazy_cuda


def replicas():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 300), checkpoint_wrapper(nn.BatchNorm1d(300)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 300)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def nudge(tensor, rank):
    """Changes the last bit of one value, on rank 1."""
    tensor.detach().view(torch.int32).view(-1)[777] ^= rank == 1


def assert_resumes(store, state, step):
    fresh = replicas()
    with Run(store) as run:
        assert run.resume(fresh) == step
    assert_same(list(fresh["model"].parameters()), list(state["model"].parameters()))
    assert_same(fresh["optimizer"].state_dict(), state["optimizer"].state_dict())


def drift(rank, store):
    state = replicas()
    state["model"][1].running_mean += rank
    with Run(store) as run:
        run.save(1, state)
        run.save(2, state)
        nudge(state["model"][0].weight, rank)
        with pytest.raises(CasckptError, match=r"step 3 is saved.*modules at state\['model'\] differ.*PerRank"):
            run.save(3, state)
        nudge(state["model"][0].weight, rank)
        run.save(4, state)
        run.save(5, state | {"model": PerRank(state["model"])})
        nudge(state["optimizer"].state[state["model"][0].weight]["exp_avg"], rank)
        with pytest.raises(CasckptError, match=r"step 6 is saved.*optimizers at state\['optimizer'\] differ"):
            run.save(6, state)
    assert_resumes(store, state, 6)


def differ_from_the_start(rank, store):
    state = replicas()
    nudge(state["model"][0].weight, rank)
    with Run(store) as run, pytest.raises(CasckptError, match=r"step 1 is saved.*PerRank"):
        run.save(1, state)
    assert_resumes(store, state, 1)


def give_tags_and_metrics(rank, folder):
    keep = Keep(last=1, best="val_loss")

    def with_dcp(step, state, **options):
        dcp.save(state, storage_writer=StoreWriter(folder / "dcp", step, keep=keep, **options))

    with Run(folder / "run", keep=keep) as run:
        for save, error in (run.save, CasckptError), (with_dcp, dcp.CheckpointException):
            save(1, {"x": 1}, tags=[f"seen-by-{rank}"], metrics={"loss": rank, "val_loss": 5})
            save(2, {"x": 2}, metrics={"val_loss": 2} if rank else {})
            with pytest.raises(error, match=r"step 3 is saved.*'val_loss'.*1 on rank 0 and 9 on rank 1.*all_reduce"):
                save(3, {"x": 3}, metrics={"val_loss": 9 if rank else 1})


def give_files(rank, folder):
    (own := folder / f"from{rank}").mkdir(parents=True)
    (own / "shard.bin").write_bytes(bytes([rank]) * 1000)
    (own / "same.txt").write_text("same")
    with Run(folder / "store") as run:
        run.save(1, {}, files={"shard.bin": PerRank(own / "shard.bin"), "same.txt": own / "same.txt"})
        run.wait()
        dist.barrier()
        run.restore_files(folder / f"to{rank}")
    assert files_in(folder / f"to{rank}") == files_in(own)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def get_sigterm(rank, store, before_the_save):
    with pytest.raises(SystemExit) as ending, Run(store, every=1) as run:
        if rank and before_the_save:
            os.kill(os.getpid(), signal.SIGTERM)
        run.save(1, {})
        assert run.should_stop == before_the_save
        if rank and not before_the_save:
            os.kill(os.getpid(), signal.SIGTERM)
    assert ending.value.code == 143


def disagree(rank, folder):
    for case in drift, differ_from_the_start, give_tags_and_metrics:
        case(rank, folder / case.__name__)
    give_files(rank, folder / "files")
    for before_the_save in True, False:
        get_sigterm(rank, folder / f"sigterm {before_the_save}", before_the_save)
    torch.manual_seed(rank)
    np.random.seed(7)
    with Run(folder / "seeded") as run:
        run.save(1, {})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    launch(2, disagree, folder)
    return folder


def test_replicas_that_differ_are_refused_once_each_ranks_values_are_stored(folder):
    store = Store(folder / "drift")
    saved = {info.step: store.load(info.step) for info in store.ls()}
    assert list(saved) == [1, 2, 3, 4, 5, 6]
    assert [step for step in saved if type(saved[step]["model"]) is list] == [3, 5]
    first, second = (model["0.weight"] for model in saved[3]["model"])
    assert (first != second).sum() == 1


@pytest.mark.parametrize("writer", ["run", "dcp"])
def test_tags_and_metrics_are_joined_and_a_disputed_best_metric_is_refused(folder, writer):
    store = Store(folder / "give_tags_and_metrics" / writer)
    assert [(info.step, sorted(info.tags), info.metrics) for info in store.ls()] == [
        (1, ["seen-by-0", "seen-by-1"], {"loss": 0, "val_loss": 5}),
        (2, [], {"val_loss": 2}),
        (3, [], {}),
    ]


def test_files_of_one_name_are_kept_for_each_rank(folder, tmp_path):
    Store(folder / "files" / "store").restore(1, tmp_path / "out")
    expected = {"same.txt": b"same", "shard.bin": b"\0" * 1000, "shard.bin.casckpt-rank-1": b"\1" * 1000}
    assert files_in(tmp_path / "out") == expected


def resume_on_three(rank, folder):
    torch.manual_seed(100 + rank)
    with Run(folder / "seeded") as run:
        run.resume({})
    assert torch.initial_seed() == [0, 1, 102][rank]
    assert np.random.rand() == np.random.RandomState(7).rand()
    with Run(folder / "files" / "store") as run, pytest.raises(CasckptError, match="differs between the 2 ranks"):
        run.restore_files(folder / "unused")


def test_on_more_ranks_generators_go_on_and_files_are_not_shared_out(folder):
    launch(3, resume_on_three, folder)


def test_a_gpu_compares_its_replica_without_copying_it(monkeypatch):
    gpus = Gpus(monkeypatch)

    def digests(values, gpu=None):
        module = nn.Module()
        module.weight = nn.Parameter(values if gpu is None else gpus.put(values, gpu), requires_grad=False)
        return capture({"model": module}, rank=1, ranks=2).replicas.digests()

    values = torch.randn(301, 1001).bfloat16()
    changed = values.clone()
    changed[[0, 1]] = values[[1, 0]]
    assert digests(values, gpu=1) == digests(values) != digests(changed, gpu=1)
    assert not gpus.count("copy_") and {call.device for call in gpus.calls} == {1}


@pytest.mark.parametrize("by_memory", [True, False])
def test_a_rank_that_has_another_gpu_gets_its_own_generator(tmp_path, monkeypatch, by_memory):
    def start(own):
        # GPU 0 often holds a stray tensor of every rank.
        allocated = [(1000, 0), (10, 1000)][own]
        generators = lazy_cuda(monkeypatch, allocated) if by_memory else lazy_cuda(monkeypatch, current=own)
        torch.manual_seed(0)
        torch.cuda.init()
        return generators[own]

    with Run(tmp_path) as run:
        torch.rand(3, generator=(before := start(1)))
        run.save(1, {})
        now = start(0)
        run.resume({})
    assert torch.equal(torch.rand(3, generator=now), torch.rand(3, generator=before))


def test_no_manifest_is_committed_that_a_reader_would_refuse(tmp_path):
    Run(tmp_path).close()
    overlapping = [Piece((start,), (4,), Blob("w", "uint8", 4, stored=b"1234")) for start in (0, 2)]
    for record, contents, problem in [
        (Record("main", 1, 1, "a" * 12), Contents(Tensor("uint8", (8,), "numpy", overlapping)), "do not cover it"),
        (Record("main", 1, 1, "a" * 12, best=Best("loss", "least")), Contents(), "rule for the best step"),
        (Record("main", 1, 1, "no author"), Contents(), "no name for a manifest"),
    ]:
        with pytest.raises(CasckptError, match=f"could never be read back.*{problem}"):
            write(Store(tmp_path)._repo, lambda writer: writer.commit(record, contents))  # noqa: B023
    assert not list(tmp_path.glob("steps/**/*.bin"))
