"""Jobs for torch's own test databases and schedulers, and for the package `pytorch_optimizer`."""

import copy
import inspect
import io
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim import lr_scheduler, swa_utils
from torch.utils._pytree import tree_leaves

from bench.catalogues import Case

MakeOptimizer = Callable[[torch.nn.Module], Any]

_MOST_SAMPLES = 20


def _bits(values: Any) -> bytes:
    tensors = (value.detach().contiguous() for value in tree_leaves(values) if torch.is_tensor(value))
    return b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)


class _TorchJob:
    state: dict[str, Any]

    def save_own_files(self) -> bytes:
        file = io.BytesIO()
        torch.save(({key: value.state_dict() for key, value in self.state.items()}, torch.get_rng_state()), file)
        return file.getvalue()

    def load_own_files(self, saved: bytes) -> None:
        states, generator = torch.load(io.BytesIO(saved), weights_only=False)
        for key, value in self.state.items():
            value.load_state_dict(states[key])
        torch.set_rng_state(generator)


class _OptimizerJob(_TorchJob):
    """Each start has the same seed, as a script that is run again would."""

    def __init__(
        self,
        make_optimizer: MakeOptimizer,
        restarts: int,
        *,
        make_scheduler: Callable[[Any], Any] | None = None,
        dtype: torch.dtype = torch.float32,
        bias: bool = True,
        sparse: bool = False,
    ) -> None:
        torch.manual_seed(0)
        self._dtype, self._sparse = dtype, sparse
        layers = torch.nn.Linear(6, 8, bias), torch.nn.Tanh(), torch.nn.Linear(8, 4, bias)
        model = torch.nn.Sequential(*layers).to(dtype)
        self.state = {"model": model, "optimizer": make_optimizer(model)}
        if make_scheduler:
            self.state["scheduler"] = make_scheduler(self.state["optimizer"])

    def step(self, number: int) -> bytes:
        model, optimizer, scheduler = map(self.state.get, ("model", "optimizer", "scheduler"))
        inputs = torch.randn(5, 6).to(self._dtype)

        def closure() -> torch.Tensor:
            model.zero_grad()
            loss = (model(inputs) - inputs[:, :4]).square().mean()
            # Second-order optimizers differentiate the gradients again.
            loss.backward(create_graph=hasattr(optimizer, "hessian_power") or hasattr(optimizer, "update_period"))
            if self._sparse:
                for parameter in model.parameters():
                    parameter.grad = parameter.grad.to_sparse()
            return loss

        loss = closure()
        optimizer.step(torch.enable_grad()(closure))
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(loss.item())
        elif scheduler:
            scheduler.step()
        rates = [group.get("lr") for group in optimizer.param_groups]
        return _bits(model.state_dict()) + repr([rate and float(rate) for rate in rates]).encode()


class _ModuleJob(_TorchJob):
    """Each start has another seed, so that a buffer which is not restored shows."""

    def __init__(self, kind: type, sample: Any, restarts: int) -> None:
        torch.manual_seed(restarts)
        built, self._inputs = copy.deepcopy(sample.constructor_input), sample.forward_input
        model = kind(*built.args, **built.kwargs)
        self.state = {"model": model}
        if parameters := list(model.parameters()):
            self.state["optimizer"] = torch.optim.Adam(parameters, 0.01)

    def step(self, number: int) -> bytes:
        model, inputs = self.state["model"], copy.deepcopy(self._inputs)
        outputs = model(*inputs.args, **inputs.kwargs)
        if optimizer := self.state.get("optimizer"):
            optimizer.zero_grad()
            sum(each.square().mean() for each in tree_leaves(outputs) if torch.is_tensor(each)).backward()
            optimizer.step()
        return _bits([outputs, model.state_dict()])


def _over_parameters(kind: type, **options: Any) -> MakeOptimizer:
    # Some options are tensors, which schedulers change in place.
    return lambda model: kind(model.parameters(), **copy.deepcopy(options))


def optim_db() -> Iterator[Case]:
    from torch.testing._internal import common_optimizers as database

    for info in database.optim_db:
        # No training loop steps a differentiable optimizer, and capturable ones need a GPU.
        inputs = database._get_optim_inputs_including_global_cliquey_kwargs(
            "cpu", torch.float32, info, skip=("differentiable",)
        )
        for given in inputs:
            for dtype in (torch.float32, torch.bfloat16):
                make = _over_parameters(info.optim_cls, **given.kwargs)
                # Muon takes only matrices.
                options = {"dtype": dtype, "bias": info.name != "Muon", "sparse": info.only_supports_sparse_grads}
                yield Case(f"{info.name}, {given.desc}, {dtype}", partial(_OptimizerJob, make, **options))


def module_db() -> Iterator[Case]:
    """The samples whose module has any state. Of a module with hundreds, which differ in their inputs, a spread."""
    from torch.testing._internal import common_modules as database

    for info in database.module_db:
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=True)
        for number, sample in list(enumerate(samples))[:: math.ceil(len(samples) / _MOST_SAMPLES) or 1]:
            built = sample.constructor_input
            if sample.forward_input and info.module_cls(*built.args, **built.kwargs).state_dict():
                yield Case(f"{info.name} {number} {sample.desc}", partial(_ModuleJob, info.module_cls, sample))


class _Decay:
    """A rule with attributes, which `LambdaLR` saves."""

    def __init__(self) -> None:
        self.calls = 0

    def __call__(self, epoch: int) -> float:
        self.calls += 1
        return 1 / self.calls


def _two(optimizer: Any) -> list[Any]:
    return [lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n), lr_scheduler.CosineAnnealingLR(optimizer, 9)]


_SCHEDULERS: dict[str, list[Callable[[Any], Any]]] = {
    "ChainedScheduler": [lambda o: lr_scheduler.ChainedScheduler(_two(o))],
    "ConstantLR": [lr_scheduler.ConstantLR],
    "CosineAnnealingLR": [partial(lr_scheduler.CosineAnnealingLR, T_max=5)],
    "CosineAnnealingWarmRestarts": [partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3, T_mult=2)],
    "CyclicLR": [
        partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=3, **options)
        for options in ({}, {"mode": "triangular2"}, {"mode": "exp_range", "gamma": 0.9}, {"scale_fn": lambda x: 1 / x})
    ],
    "ExponentialLR": [partial(lr_scheduler.ExponentialLR, gamma=0.9)],
    "LambdaLR": [
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: 0.9**n),
        lambda o: lr_scheduler.LambdaLR(o, _Decay()),
    ],
    "LinearLR": [partial(lr_scheduler.LinearLR, total_iters=10)],
    "MultiStepLR": [partial(lr_scheduler.MultiStepLR, milestones=[2, 6, 6, 10])],
    "MultiplicativeLR": [partial(lr_scheduler.MultiplicativeLR, lr_lambda=lambda n: 0.9)],
    "OneCycleLR": [
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20, **options)
        for options in ({}, {"anneal_strategy": "linear", "three_phase": True})
    ],
    "PolynomialLR": [partial(lr_scheduler.PolynomialLR, total_iters=12, power=2)],
    "ReduceLROnPlateau": [partial(lr_scheduler.ReduceLROnPlateau, patience=1, cooldown=1)],
    "SequentialLR": [lambda o: lr_scheduler.SequentialLR(o, _two(o), [6])],
    "StepLR": [partial(lr_scheduler.StepLR, step_size=3)],
    "SWALR": [partial(swa_utils.SWALR, swa_lr=0.001, anneal_strategy=strategy) for strategy in ("cos", "linear")],
}


def schedulers() -> Iterator[Case]:
    """Every scheduler of torch, with a float and with a tensor as the rate."""
    if unknown := set(lr_scheduler.__all__) - {"LRScheduler", *_SCHEDULERS}:
        raise LookupError(f"add arguments for these new schedulers: {sorted(unknown)}")
    for name, makers in _SCHEDULERS.items():
        for number, make in enumerate(makers):
            for rate in (0.01, torch.tensor(0.01)):
                optimizer = _over_parameters(torch.optim.AdamW, lr=rate)
                yield Case(f"{name} {number}, {rate!r}", partial(_OptimizerJob, optimizer, make_scheduler=make))


def pytorch_optimizer() -> Iterator[Case]:
    """Each optimizer with its defaults and, where it can project gradients, with a rank; then the wrappers."""
    import pytorch_optimizer as package

    def create(name: str, options: dict[str, Any], model: torch.nn.Module) -> Any:
        required = {"num_iterations": 20, "num_data": 100}
        accepted = inspect.signature(package.load_optimizer(name)).parameters
        options = options | {key: value for key, value in required.items() if key in accepted}
        optimizer = package.create_optimizer(model, name, lr=0.01, **options)
        if hasattr(optimizer, "train"):
            optimizer.train()
        return optimizer

    for name in package.get_supported_optimizers():
        yield Case(name, partial(_OptimizerJob, partial(create, name, {}), bias=name != "spectralsphere"))
        if "'rank'" in inspect.getsource(package.load_optimizer(name)):
            projected = {"rank": 2, "leading_basis": 1, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}
            yield Case(f"{name}, rank 2", partial(_OptimizerJob, partial(create, name, projected), bias=False))

    def wrap(wrapper: str, model: torch.nn.Module) -> Any:
        optimizer = getattr(package, wrapper)(torch.optim.AdamW(model.parameters(), 0.01))
        if hasattr(optimizer, "train"):
            optimizer.train()
        return optimizer

    for wrapper in ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC"):
        yield Case(wrapper, partial(_OptimizerJob, partial(wrap, wrapper)))
    yield Case("SAM", partial(_OptimizerJob, lambda model: package.SAM(model.parameters(), torch.optim.AdamW)))
