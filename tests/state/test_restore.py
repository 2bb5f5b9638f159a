"""Resuming into live modules, optimizers and other objects."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules
from torchdata.stateful_dataloader import StatefulDataLoader

import casckpt
from casckpt._state import memory


@pytest.fixture
def run(tmp_path):
    with casckpt.Run(tmp_path) as run:
        yield run


def save(run, state):
    run.save(1, state)
    run.wait()


def network(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1))


def training(make_optimizer=optim.AdamW, width=4):
    model = network(width)
    return {"model": model, "optimizer": make_optimizer(model.parameters())}


def train(state, steps=2):
    def loss():
        state["optimizer"].zero_grad()
        value = state["model"](torch.randn(8, 3)).square().mean()
        value.backward()
        return value

    for _ in range(steps):
        state["optimizer"].step(loss)
    return state


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_continues_alike(run, original, fresh, advance=train):
    save(run, advance(original))
    advance(original)
    assert run.resume(fresh) == 1
    advance(fresh)
    assert_same(fresh["model"].state_dict(), original["model"].state_dict())


@pytest.mark.parametrize(
    "make",
    [
        *(optim.Adadelta, optim.Adagrad, optim.Adamax, optim.AdamW, optim.ASGD),
        *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
        *([optim.Adafactor] if hasattr(optim, "Adafactor") else []),
        lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01), amsgrad=True),
        lambda parameters: optim.SGD(parameters, lr=0.01, momentum=0.9),
        lambda parameters: optim.LBFGS(parameters, lr=0.01, max_iter=3),
    ],
)
def test_an_optimizer_that_never_stepped_continues_exactly(run, make):
    assert_continues_alike(run, training(make), training(make))


class Warmup(schedules.LRScheduler):
    """Like many outside torch, it leaves a function, a scheduler and the optimizer in its state."""

    def __init__(self, optimizer):
        self.curve = lambda step: step / 10
        self.after = schedules.ExponentialLR(optimizer, 0.5)
        self.also = optimizer
        super().__init__(optimizer)

    def get_lr(self):
        self.after.last_epoch += 1
        return [self.curve(self.after.last_epoch) * self.also.defaults["lr"]]


@pytest.mark.parametrize(
    "make",
    [
        lambda o: schedules.MultiStepLR(o, [1, 3, 3]),
        lambda o: schedules.LambdaLR(o, lambda step: 1 / (step + 1)),
        lambda o: schedules.OneCycleLR(o, 0.1, total_steps=10),
        lambda o: schedules.CyclicLR(o, 0.01, 0.1, step_size_up=2, scale_fn=lambda x: 0.5),
        lambda o: schedules.CosineAnnealingWarmRestarts(o, 3),
        lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.MultiStepLR(o, [1])], [1]),
        lambda o: schedules.ChainedScheduler([schedules.ConstantLR(o), schedules.StepLR(o, 3)]),
        lambda o: schedules.ReduceLROnPlateau(o, patience=1),
        lambda o: optim.swa_utils.SWALR(o, 0.05),
        Warmup,
    ],
)
def test_a_scheduler_continues_exactly(run, make):
    def build():
        state = training()
        return state | {"scheduler": make(state["optimizer"])}

    def advance(state):
        scheduler = state["scheduler"]
        for _ in range(2):
            train(state, 1)
            scheduler.step(*[1.0] * isinstance(scheduler, schedules.ReduceLROnPlateau))
        return state

    assert_continues_alike(run, build(), build(), advance)


def test_a_gradient_scaler(run):
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    state = training()
    scaler.scale(state["model"](torch.randn(8, 3)).mean()).backward()
    scaler.step(state["optimizer"])
    scaler.update()
    save(run, {"scaler": scaler})
    fresh = torch.amp.GradScaler("cpu")
    run.resume({"scaler": fresh})
    assert fresh.state_dict() == scaler.state_dict()
    assert fresh.get_scale() == 2.0**17


def test_optimizer_state_keeps_its_dtypes_and_takes_the_parameters_layout(run):
    def build():
        weight = torch.zeros(2, 3, 4, 5, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
        return weight, optim.AdamW([weight])

    weight, optimizer = build()
    moments = {"step": torch.tensor(3.0), "exp_avg": torch.rand(weight.shape), "codes": torch.arange(300)}
    optimizer.state[weight] = moments | {"mode": "eager"}
    save(run, {"optimizer": optimizer})
    weight, optimizer = build()
    run.resume({"optimizer": optimizer})
    assert optimizer.state[weight].pop("mode") == "eager"
    assert_same(optimizer.state[weight], moments)
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()


class Versioned(nn.Linear):
    _version = 2
    seen = None

    def __init__(self):
        super().__init__(2, 2)
        self.notes = {}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_module_sees_the_saved_version_and_extra_state(run):
    saved, resumed, loaded = Versioned(), Versioned(), Versioned()
    saved.notes = {"counts": torch.arange(3), "name": "x"}
    resumed._version = 3
    save(run, {"model": saved})
    run.resume({"model": resumed})
    loaded.load_state_dict(run.load()["model"])
    assert resumed.seen == loaded.seen == 2
    by_hand = {"model": resumed.state_dict()}
    run.resume(by_hand)
    assert by_hand["model"]._metadata[""] == {"version": 2}
    assert repr(resumed.notes) == repr(saved.notes)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        meeting = tmp_path_factory.mktemp("ranks") / "meeting"
        torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "compiled": compiled,
    "ddp": nn.parallel.DistributedDataParallel,
    "both": lambda model: compiled(nn.parallel.DistributedDataParallel(model)),
    "inside": lambda model: nn.Sequential(compiled(model[0]), nn.DataParallel(model[1])),
}


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_may_come_and_go(run, wrap):
    def build():
        return nn.Sequential(nn.Linear(2, 2), Versioned())

    saved = build()
    save(run, {"plain": saved, "wrapped": wrap(saved), "by hand": wrap(saved).state_dict()})
    assert list(run.load()["wrapped"]) == list(saved.state_dict())
    for name in ("plain", "wrapped", "by hand"):
        for wrap_again in (wrap, nn.DataParallel, lambda model: model):
            fresh = build()
            run.resume({name: wrap_again(fresh)}, only=name)
            assert_same(list(fresh.parameters()), list(saved.parameters()))
            assert fresh[1].seen == 2


def test_a_submodule_that_is_only_called_module_keeps_its_name(run):
    saved, fresh = (optim.swa_utils.AveragedModel(network()) for _ in range(2))
    save(run, {"model": nn.DataParallel(saved)})
    assert list(run.load()["model"]) == list(saved.state_dict())
    run.resume({"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())


def test_lazy_and_quantized_modules(run):
    def quantized():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 2)))

    inputs = torch.randn(4, 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(quantiz|TypedStorage|Lazy modules)")
        saved = {"lazy": nn.Linear(3, 2), "quantized": quantized()}
        fresh = {"lazy": nn.LazyLinear(2), "quantized": quantized()}
        saved["observer"], fresh["observer"] = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
        saved["observer"](inputs)
        save(run, saved)
        run.resume(fresh)
    for name in ("lazy", "quantized"):
        assert_same(fresh[name](inputs), saved[name](inputs))
    assert_same(fresh["observer"].min_val, inputs.amin(1))


def test_every_difference_is_listed_and_nothing_changes(run):
    save(
        run,
        train(training()) | {"epoch": 3, "ema": np.ones(2), "mask": torch.ones(2), "pair": [np.ones(1)] * 2},
    )
    state = training(width=5) | {"epoch": 0, "ema": np.zeros(3), "mask": torch.zeros(2).half(), "new": 1}
    state["pair"] = [np.zeros(1)]
    before, random_state = copy.deepcopy(state["model"].state_dict()), torch.get_rng_state()
    with pytest.raises(casckpt.CasckptError) as raised:
        run.resume(state)
    for line in (
        "model.0.weight has shape (5, 3), but (4, 3)",
        "model.3.weight has shape (1, 5), but (1, 4)",
        "optimizer.state.0 is for a parameter of shape (5, 3), but (4, 3)",
        "ema has shape (3,), but (2,)",
        "mask has dtype float16, but float32",
        "new is not in the checkpoint",
        "pair has 1 items, but 2",
    ):
        assert line in str(raised.value)
    assert_same((state["model"].state_dict(), torch.get_rng_state()), (before, random_state))
    assert (state["epoch"], len(state["optimizer"].state)) == (0, 0)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: {"model": network()[:2]}, "model.3.weight is in the checkpoint, but not in the module"),
        (lambda: {"model": network().append(nn.Linear(1, 1))}, "model.4.bias is not in the checkpoint"),
        (lambda: {"model": network().to("meta")}, "meta device"),
        (lambda: {"optimizer": training(optim.SGD)["optimizer"]}, "another kind"),
        (lambda: {"optimizer": optim.AdamW([torch.zeros(1)])}, r"groups of \[1\] parameters, but \[6\]"),
        (lambda: {"by hand": training(width=5)["optimizer"]}, r"state.0.exp_avg has shape \(5, 3\)"),
        (lambda: {"epoch": network()}, "Sequential, but the checkpoint has a value of type int"),
        (lambda: {"two": [torch.zeros(2)] * 2}, "two.1 is tied to two.0"),
        (lambda: {"generator": np.random.Generator(np.random.Philox())}, "kind of generator"),
    ],
)
def test_a_wrong_target_is_refused(run, target, message):
    state = train(training())
    state |= {"by hand": state["optimizer"].state_dict(), "epoch": 1, "two": [torch.ones(2), torch.zeros(2)]}
    save(run, state | {"generator": np.random.default_rng()})
    with pytest.raises(casckpt.CasckptError, match=message):
        run.resume(target())


def test_a_failure_halfway_says_so(run):
    class Failing:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise KeyError("cursor")

    save(run, {"data": Failing()})
    with pytest.raises(casckpt.CasckptError, match=r"'data'.*partly restored.*cursor"):
        run.resume({"data": Failing()})


def test_an_object_with_no_state_before_it_has_run(run):
    class Cursor:
        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    saved, fresh = Cursor(), Cursor()
    assert run.resume({"cursor": saved}) == 0
    saved.at = 5
    save(run, {"cursor": saved})
    run.resume({"cursor": fresh})
    assert fresh.at == 5


def test_arrays_are_overwritten_and_placeholders_replaced(run):
    saved = {
        "weights": [nn.Parameter(torch.ones(2))],
        "array": np.ones(2),
        "history": [0.5, torch.tensor(0.25)],
        "best": {"loss": 1.0, "weights": torch.ones(3)},
        "grown": torch.ones(4),
        "own": casckpt.PerRank(7),
    }
    save(run, saved)
    weight, array = nn.Parameter(torch.zeros(2)), np.zeros(2)
    state = {"weights": [weight], "array": array, "history": [], "best": None, "grown": torch.empty(0)}
    state["own"] = casckpt.PerRank(None)
    run.resume(state)
    assert repr(state) == repr(saved)
    assert state["weights"][0] is weight
    assert state["array"] is array


def test_only_restores_a_part_and_leaves_the_generators(run):
    saved = train(training()) | {"layers": [torch.ones(1), torch.ones(1)]}
    save(run, saved)
    state = training() | {"layers": [torch.zeros(1), torch.zeros(1)], "new": 1}
    head, random_state = state["model"][3].weight.clone(), torch.get_rng_state()
    run.resume(state, only=["model.0", "layers/1"])
    assert_same(state["model"][0].state_dict(), saved["model"][0].state_dict())
    assert_same((state["model"][3].weight, torch.get_rng_state()), (head, random_state))
    assert [layer.item() for layer in state["layers"]] == [0, 1]
    assert not state["optimizer"].state
    with pytest.raises(casckpt.CasckptError, match="whole"):
        run.resume(state, only="optimizer.state")


def test_generators_are_restored_in_place(run):
    def draws(state):
        objects = [state[name].random() for name in ("python", "numpy", "legacy", "twister")]
        tensors = [torch.rand(1, generator=generator).item() for generator in (state["torch"], None)]
        return [*objects, *tensors, random.gauss(0, 1), np.random.normal()]

    state = {
        "python": random.Random(),
        "numpy": np.random.default_rng(),
        "legacy": np.random.RandomState(),
        "twister": np.random.Generator(np.random.MT19937()),
        "torch": torch.Generator(),
    }
    draws(state)
    save(run, state)
    expected = draws(state)
    run.resume(dict(state))
    assert draws(state) == expected


@pytest.mark.usefixtures("stopping_workers")
@pytest.mark.parametrize(("batches", "workers"), [(0, 0), (3, 0), (5, 0), (3, 1)])
def test_a_stateful_loader_continues_with_the_same_batches_and_draws(run, batches, workers):
    def endless(loader):
        while True:
            for batch in loader:
                yield batch.tolist(), torch.rand(1).item()

    loader, fresh = (StatefulDataLoader(range(10), batch_size=2, shuffle=True, num_workers=workers) for _ in range(2))
    stream = endless(loader)
    for _ in range(batches):
        next(stream)
    save(run, {"loader": loader})
    expected = [next(stream) for _ in range(12)]
    run.resume({"loader": fresh})
    stream = endless(fresh)
    assert [next(stream) for _ in range(12)] == expected


def test_changes_after_save_returns_are_not_saved(run):
    state = train(training()) | {"history": [1], "array": np.ones(100)}
    expected = copy.deepcopy((state["model"].state_dict(), state["optimizer"].state_dict()["state"]))
    run.save(1, state)
    train(state)["history"].append(2)
    state["array"][:] = 0
    run.wait()
    loaded = run.load()
    assert_same((loaded["model"], loaded["optimizer"]["state"]), expected)
    assert (loaded["history"], loaded["array"].sum()) == ([1], 100)


def test_rounded_moments_come_back_in_their_own_dtype(tmp_path):
    state, fresh = train(training()), training()
    with casckpt.Run(tmp_path, precision={"optimizer": "bf16"}) as run:
        save(run, state)
        run.resume(fresh)
    saved, resumed = (each["optimizer"].state_dict()["state"][0]["exp_avg"] for each in (state, fresh))
    assert_same(resumed, saved.bfloat16().float())


def test_state_larger_than_free_memory_saves_and_resumes_but_does_not_load(run, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 100_000)
    assert_continues_alike(run, training(width=5000), training(width=5000))
    with pytest.raises(casckpt.CasckptError, match="free memory"):
        run.load()
