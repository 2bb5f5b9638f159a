"""Accelerate's accelerator and what it prepares, against an unbroken run."""

import itertools
import os
import signal

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import DataLoaderShard
from accelerate.state import AcceleratorState, GradientState
from torch import nn

from casckpt import CasckptError, Run, Store
from tests.helpers.launching import assert_same, launch

EXACT = {"use_stateful_dataloader": True, "use_seedable_sampler": True}
EPOCH = 6


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _own_accelerators(stopping_workers):
    yield
    forget_accelerators()


class Average:
    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Job:
    def __init__(self, dropout=0.3, shuffle=True, workers=0, noisy=False, rate=0.1, **loading):
        GradientState._reset_state()
        configuration = DataLoaderConfiguration(**loading)
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=configuration)
        # Accelerate makes a scaler only for a GPU.
        self.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        torch.manual_seed(0)
        data = torch.randn(EPOCH * 2 * self.accelerator.num_processes, 4)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        collate = (lambda rows: torch.stack(rows) + torch.randn(())) if noisy else None
        loader = torch.utils.data.DataLoader(data, 2, shuffle=shuffle, num_workers=workers, collate_fn=collate)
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


@pytest.mark.parametrize(
    ("stops", "options"),
    [
        ([2, 6, 8, 8, 14], EXACT),
        ([4, 8, 14], EXACT | {"dispatch_batches": True}),
        ([8, 12, 14], EXACT | {"workers": 1}),
        ([6, 12, 18], {}),
        ([6, 12, 18], {"use_seedable_sampler": True}),
        ([1, 5, 5, 9, 14], {"noisy": True}),
        ([3, 9, 14], {"use_seedable_sampler": True, "dispatch_batches": True}),
        ([3, 9, 14], EXACT),
    ],
)
def test_the_accelerator_resumes_as_if_unbroken(tmp_path, stops, options):
    assert_same(in_legs(tmp_path, stops, **options), Job(**options).train(stops[-1]).results())


@pytest.mark.parametrize(("stops", "options"), [([4, 8, 14], EXACT), ([4, 12], {})])
def test_what_prepare_returns_resumes_as_if_unbroken(tmp_path, stops, options):
    assert_same(in_legs(tmp_path, stops, whole=False, **options), Job(**options).train(stops[-1]).results())


def test_a_loader_that_began_before_casckpt_saw_it_is_refused_at_the_first_save(tmp_path):
    with Run(tmp_path) as run, pytest.raises(CasckptError, match=r"not counted.*run\.resume.*use_stateful_dataloader"):
        run.save(4, (job := Job().train(4)).state())
    with Run(tmp_path) as run:
        run.save(6, job.train(2).state())
        run.save(9, job.train(3).state())
    assert_same(in_legs(tmp_path, [14]), Job().train(14).results())


def test_a_loop_that_breaks_before_it_saves_resumes_at_that_batch(tmp_path):
    job = Job()
    batches = list(job.prepared["loader"])
    job = Job()
    with Run(tmp_path) as run:
        run.resume(job.state())
        assert len(list(itertools.islice(job.prepared["loader"], 4))) == 4
        run.save(4, job.state())
        run.resume((job := Job()).state())
    assert_same(list(job.prepared["loader"]), batches[4:])


def test_a_script_that_skips_batches_itself_skips_them_once(tmp_path):
    in_legs(tmp_path, [4])
    job = Job()
    with Run(tmp_path) as run:
        run.resume(job.state())
    assert len(list(job.accelerator.skip_first_batches(job.prepared["loader"], 4))) == EPOCH - 4
    assert len(list(job.prepared["loader"])) == EPOCH


def test_a_rollback_drops_the_gradients_of_the_steps_that_it_undoes(tmp_path):
    job = Job(dropout=0)
    with Run(tmp_path) as run:
        run.resume(job.state())
        run.save(2, job.train(2).state())
        run.resume(job.train(1).state())
    assert all(parameter.grad is None for parameter in job.prepared["model"].parameters())


def test_gradients_without_their_accelerator_are_refused_at_first_and_never_cost_a_later_step(tmp_path):
    job = Job(**EXACT)
    with Run(tmp_path) as run:
        with pytest.raises(CasckptError, match=r"being accumulated.*sync_gradients"):
            run.save(1, job.train(1).state(whole=False))
        run.save(2, job.train(1).state(whole=False))
        with pytest.raises(
            CasckptError, match=r"step 3 is saved, but without a part of state\['optimizer'\].*gradients"
        ):
            run.save(3, job.train(1).state(whole=False))
        assert run.steps() == [2, 3]


@pytest.mark.parametrize("earlier", [[], [2]])
def test_the_last_save_after_a_signal_is_pushed_although_gradients_are_missing(tmp_path, earlier):
    job = Job(**EXACT)
    state = job.state(whole=False)
    with pytest.raises(CasckptError, match=r"step 3 is saved, but without.*gradients"):  # noqa: SIM117
        with Run(tmp_path / "ckpt", remotes=[tmp_path / "remote"], every=2 if earlier else 100) as run:
            for step in range(run.resume(state) + 1, 5):
                job.train(1)
                if step == 3:
                    signal.raise_signal(signal.SIGTERM)
                if run.due(step):
                    run.save(step, state)
    remote = Store(tmp_path / "remote")
    assert [info.step for info in remote.ls()] == [*earlier, 3]
    assert_same(remote.load(3)["model"], job.results()[0])


def test_a_fork_has_its_own_rate(tmp_path):
    in_legs(tmp_path, [4])
    job = Job(rate=0.2)
    with Run(tmp_path) as run, pytest.raises(CasckptError, match="keep_hyperparameters=True"):
        run.resume(job.state())
    with Run(tmp_path, "fork") as run:
        run.resume(job.state(), "main:4")
    assert job.prepared["optimizer"].param_groups[0]["lr"] == pytest.approx(0.2 * 0.9**2)


def test_prepared_objects_resume_without_accelerate_and_in_part(tmp_path):
    job = Job().train(EPOCH)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    plain = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}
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


def test_hooks_that_would_not_be_run_are_refused(tmp_path):
    job = Job()
    job.accelerator.register_save_state_pre_hook(lambda *arguments: None)
    with Run(tmp_path) as run:
        for call in (run.resume, lambda state: run.save(1, state)):
            with pytest.raises(CasckptError, match=r"hooks.*register_for_checkpointing"):
                call(job.state())


def resume_on_ranks(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
    cases = [([3, 6, 11, 14], {})]
    # Older versions report a position that is a batch behind for each further process.
    if "adjust_state_dict_for_prefetch" in vars(DataLoaderShard):
        cases.append(([4, 8, 14], EXACT))
    for number, (stops, options) in enumerate(cases):
        unbroken = Job(**options).train(stops[-1])
        assert isinstance(unbroken.prepared["model"], nn.parallel.DistributedDataParallel)
        assert_same(in_legs(folder / str(number), stops, **options), unbroken.results())


def test_two_processes(tmp_path):
    launch(2, resume_on_ranks, tmp_path)
