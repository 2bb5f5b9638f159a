"""Accelerate's accelerator and what it prepares, against an unbroken run and against its own `save_state`."""

import itertools
import os

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import DataLoaderShard
from accelerate.state import AcceleratorState, GradientState
from torch import nn

from casckpt import CasckptError, CasckptWarning, Run
from tests.launching import assert_same, launch

EXACT = {"use_stateful_dataloader": True, "use_seedable_sampler": True}
EPOCH = 6


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _own_accelerators():
    yield
    forget_accelerators()


class Average:
    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Job:
    def __init__(self, dropout=0.3, shuffle=True, workers=0, **loading):
        GradientState._reset_state()
        configuration = DataLoaderConfiguration(**loading)
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=configuration)
        # Accelerate makes a scaler only for a GPU.
        self.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        torch.manual_seed(0)
        data = torch.randn(EPOCH * 2 * self.accelerator.num_processes, 4)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=shuffle, num_workers=workers)
        names = ("model", "optimizer", "scheduler", "loader")
        self.prepared = dict(zip(names, self.accelerator.prepare(model, optimizer, scheduler, loader), strict=True))
        self.average = Average()
        self.accelerator.register_for_checkpointing(self.average)
        torch.manual_seed(self.accelerator.process_index)
        self._batches = itertools.chain.from_iterable(itertools.repeat(self.prepared["loader"]))

    def state(self, whole=True):
        if whole:
            return {"accelerator": self.accelerator}
        return self.prepared | {"scaler": self.accelerator.scaler, "average": self.average}

    def train(self, count):
        model, optimizer, scheduler, _ = self.prepared.values()
        for batch in itertools.islice(self._batches, count):
            with self.accelerator.accumulate(model):
                loss = model(batch).square().mean()
                self.accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            self.average.value += loss.item()
        return self

    def results(self):
        parts = [self.prepared["model"], self.prepared["optimizer"], self.accelerator.scaler, self.average]
        return [part.state_dict() for part in parts]


def in_legs(folder, stops, whole=True, **options):
    for stop in stops:
        job = Job(**options)
        state = job.state(whole)
        with Run(folder) as run:
            job.train(stop - run.resume(state))
            run.save(stop, state)
        assert all(state[key] is value for key, value in job.state(whole).items())
    return job.results()


@pytest.mark.filterwarnings("error::casckpt.CasckptWarning")
@pytest.mark.parametrize(
    ("stops", "options"),
    [
        ([2, 6, 8, 8, 14], EXACT),
        ([4, 8, 14], EXACT | {"dispatch_batches": True}),
        ([8, 12, 14], EXACT | {"workers": 1}),
        ([6, 12, 18], {}),
        ([6, 12, 18], {"use_seedable_sampler": True}),
    ],
)
def test_the_accelerator_resumes_as_if_unbroken(tmp_path, stops, options):
    assert_same(in_legs(tmp_path, stops, **options), Job(**options).train(stops[-1]).results())


@pytest.mark.parametrize(("stops", "options"), [([4, 8, 14], EXACT), ([6, 12], {})])
def test_what_prepare_returns_resumes_as_if_unbroken(tmp_path, stops, options):
    assert_same(in_legs(tmp_path, stops, whole=False, **options), Job(**options).train(stops[-1]).results())


@pytest.mark.parametrize(
    ("stop", "stateful", "warning"), [(3, True, "being accumulated"), (4, False, "start of its epoch")]
)
def test_where_save_state_loses_something_the_results_are_the_same_with_a_warning(tmp_path, stop, stateful, warning):
    options = {"dropout": 0, "shuffle": False, "use_stateful_dataloader": stateful}
    job = Job(**options).train(stop)
    job.accelerator.save_state(tmp_path / "own")
    with Run(tmp_path / "store") as run:
        with pytest.warns(CasckptWarning, match=warning):
            run.save(stop, job.state())
        ours = Job(**options)
        run.resume(ours.state())
    assert ours.accelerator.step == stop
    ours.train(7)
    theirs = Job(**options)
    theirs.accelerator.load_state(tmp_path / "own")
    assert_same(ours.results(), theirs.train(7).results())


def test_prepared_objects_resume_without_accelerate_and_in_part(tmp_path):
    job = Job().train(EPOCH)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    plain = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with Run(tmp_path) as run:
        run.save(1, job.prepared | job.state())
        run.resume(plain, only=list(plain))
        fresh = Job()
        run.resume(fresh.state(), only="accelerator.models.0")
    assert_same([part.state_dict() for part in plain.values()], job.results()[:2])
    assert_same(fresh.results()[0], job.results()[0])
    assert not fresh.prepared["optimizer"].state


def test_resuming_before_prepare_is_refused(tmp_path):
    with Run(tmp_path) as run:
        run.save(1, Job().state())
        with pytest.raises(CasckptError, match=r"accelerator\.models is empty.* before resume"):
            run.resume({"accelerator": Accelerator(cpu=True)})


def test_hooks_that_are_not_run_get_a_warning(tmp_path):
    job = Job()
    job.accelerator.register_save_state_pre_hook(lambda *arguments: None)
    with Run(tmp_path) as run, pytest.warns(CasckptWarning, match="hooks"):
        run.save(1, job.state())


def resume_on_ranks(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
    cases = [([6, 12, 18], {})]
    # Older versions report a position that is a batch behind for each further process.
    if "adjust_state_dict_for_prefetch" in vars(DataLoaderShard):
        cases.append(([4, 8, 14], EXACT))
    for number, (stops, options) in enumerate(cases):
        unbroken = Job(**options).train(stops[-1])
        assert isinstance(unbroken.prepared["model"], nn.parallel.DistributedDataParallel)
        assert_same(in_legs(folder / str(number), stops, **options), unbroken.results())


def test_two_processes(tmp_path):
    launch(2, resume_on_ranks, tmp_path)
