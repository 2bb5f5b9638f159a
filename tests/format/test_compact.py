"""`precision="compact"`: what counts as a moment, and each way to ask for it."""

import warnings

import jax
import numpy as np
import optax
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from flax import nnx
from torch import optim
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_leaves

from casckpt import CasckptError, CasckptWarning, Remote, Run, Store
from casckpt.integrations.dcp import StoreReader, StoreWriter
from tests.format.moments import ADAM, assert_only_rounded, state_dicts, training
from tests.helpers.commands import invoke
from tests.helpers.launching import assert_same, launch
from tests.helpers.runs import size_of
from tests.helpers.second_reader import SecondReader

pytestmark = [
    pytest.mark.usefixtures("without_syncing"),
    pytest.mark.filterwarnings("error::casckpt.CasckptWarning", "ignore:torch.distributed is disabled"),
]


def save(store, state, step=1, **options):
    with Run(store, **{"precision": "compact"} | options) as run:
        run.save(step, state)


def rounded_paths(store):
    return [tensor.path for tensor in Store(store).show().tensors if tensor.rounded_to]


def rounded_keys(store):
    return {path.rpartition(".")[2] for path in rounded_paths(store)}


def third_party(name, **options):
    return lambda parameters: getattr(pytest.importorskip("pytorch_optimizer"), name)(parameters, **options)


def with_master_weights(parameters):
    optimizer = optim.AdamW(parameters)

    def keep_copies(*_):
        for parameter, state in optimizer.state.items():
            state.update(master=parameter.detach().clone(), kahan_comp=torch.randn_like(parameter))

    optimizer.register_step_post_hook(keep_copies)
    return optimizer


def schedule_free(parameters):
    optimizer = third_party("ScheduleFreeAdamW")(parameters)
    optimizer.train()
    return optimizer


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (optim.AdamW, ADAM),
        (lambda parameters: optim.Adam(parameters, amsgrad=True, fused=True), {*ADAM, "max_exp_avg_sq"}),
        (optim.NAdam, ADAM),
        (optim.Adamax, {"exp_avg", "exp_inf"}),
        (optim.Adadelta, {"square_avg", "acc_delta"}),
        (lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9), {"momentum_buffer"}),
        (optim.RMSprop, {"square_avg"}),
        (lambda parameters: optim.RMSprop(parameters, centered=True, momentum=0.9), {"momentum_buffer"}),
        (with_master_weights, ADAM),
        (schedule_free, {"exp_avg_sq"}),
        (third_party("Ranger"), ADAM),
        (third_party("SOAP"), ADAM),
        (third_party("Lion"), {"exp_avg"}),
    ],
)
def test_only_the_moments_of_torch_optimizers_are_rounded(tmp_path, make, keys):
    state, fresh = training(make), training(make, steps=0)
    save(tmp_path, state)
    with Run(tmp_path) as run:
        assert run.resume(fresh) == 1
    assert rounded_keys(tmp_path) == keys
    assert_only_rounded(state_dicts(fresh), state_dicts(state), keys)


def test_pure_bf16_adamw_as_the_second_reader_sees_it(tmp_path):
    saved = state_dicts(training(dtype=torch.bfloat16))
    save(tmp_path, saved)
    loaded, reader = Store(tmp_path).load(), SecondReader(tmp_path)
    assert_only_rounded(loaded, saved)
    moment = reader.tree(reader.manifests("main")[0].body)["optimizer"]["state"][0]["exp_avg"]
    assert moment.tobytes() == loaded["optimizer"]["state"][0]["exp_avg"].view(torch.int16).numpy().tobytes()


@pytest.mark.parametrize(
    "make_state",
    [
        lambda: {"model": training()["model"]},
        lambda: {"exp_avg": torch.randn(99), "state": {0: {"exp_avg": torch.randn(99)}}},
        lambda: {"count": 1, "mu": torch.randn(99), "nu": torch.rand(99)},
        lambda: training(optim.Adagrad),
        lambda: training(optim.ASGD),
        lambda: training(third_party("AccSGD")),
        lambda: training(dtype=torch.float64),
    ],
)
def test_without_known_moments_a_step_is_exact_and_gets_a_warning(tmp_path, make_state):
    state = make_state()
    with pytest.warns(CasckptWarning, match="finds nothing that it knows to be an optimizer's moment"):
        save(tmp_path / "compact", state)
    save(tmp_path / "exact", state, precision=None)
    assert_same(Store(tmp_path / "compact").load(), Store(tmp_path / "exact").load())
    assert Store(tmp_path / "compact").info().precision == {}


def test_a_save_before_the_first_step_gets_no_warning(tmp_path):
    save(tmp_path, training(steps=0))
    assert not rounded_paths(tmp_path)


def test_a_moment_that_is_tied_to_something_else_stays_exact(tmp_path):
    state = training()
    state["watched"] = next(iter(state["optimizer"].state.values()))["exp_avg"]
    save(tmp_path, state)
    assert rounded_paths(tmp_path) == [
        f"optimizer.state.{key}" for key in ("0.exp_avg_sq", "1.exp_avg", "1.exp_avg_sq")
    ]
    assert torch.equal(Store(tmp_path).load()["watched"], state["watched"])


def test_an_optimizer_under_accelerate(tmp_path):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    accelerator, state = Accelerator(cpu=True), training()
    try:
        accelerator.prepare(state["model"], state["optimizer"])
        save(tmp_path, {"accelerator": accelerator})
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert rounded_keys(tmp_path) == ADAM


@pytest.mark.parametrize(
    ("optimizer", "fields"),
    [
        (optax.chain(optax.clip(1), optax.adamw(0.1), optax.ema(0.9)), {"mu", "nu"}),
        (optax.MultiSteps(optax.inject_hyperparams(optax.lion)(0.1), 2), {"mu"}),
        (optax.contrib.schedule_free_adamw(0.1), {"nu"}),
        (optax.rmsprop(0.1, centered=True, bias_correction=True, momentum=0.9), {"trace"}),
    ],
)
@pytest.mark.parametrize("with_nnx", [False, True])
def test_only_the_moments_of_optax_are_rounded(tmp_path, optimizer, fields, with_nnx):
    def filled(tree):
        draw = np.random.default_rng(0).random
        return jax.tree.map(lambda leaf: jax.device_put(draw(leaf.shape, np.float32)) if leaf.ndim else leaf, tree)

    model = nnx.Linear(8, 8, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    if with_nnx:
        state, fresh = ({"optimizer": nnx.Optimizer(model, optimizer, wrt=nnx.Param)} for _ in range(2))
        nnx.update(state["optimizer"], filled(nnx.state(state["optimizer"])))
    else:
        fresh = {"optimizer": optimizer.init({"kernel": model.kernel[...]})}
        state = filled(fresh)
    save(tmp_path, state)
    with Run(tmp_path) as run:
        run.resume(fresh)
    assert {path.split(".")[-2] for path in rounded_paths(tmp_path)} == fields
    before, after = (jax.tree.leaves(nnx.state(tree) if with_nnx else tree) for tree in (state, fresh))
    assert sum(not np.array_equal(a, b) for a, b in zip(before, after, strict=True)) == len(fields)
    assert all(np.allclose(b, a, rtol=0.5, atol=0) for a, b in zip(before, after, strict=True))


def test_a_remote_alone_can_be_compact(tmp_path):
    state, home, remote = training(width=1100, steps=1), tmp_path / "home", tmp_path / "remote"
    save(home, state, precision=None, remotes=Remote(remote, precision=" Compact"))
    save(tmp_path / "direct", state, remotes=Remote(tmp_path / "twice", precision="compact"))
    assert_same(Store(home).load(), state_dicts(state))
    assert_only_rounded(Store(remote).load(), state_dicts(state))
    for other in ("direct", "twice"):
        assert_same(Store(tmp_path / other).load(), Store(remote).load())
    assert size_of(remote) < 0.5 * size_of(home)
    assert (Store(home).info().precision, Store(remote).info().precision) == ({}, {"moments": "compact"})

    fresh = training(width=1100, steps=0)
    with warnings.catch_warnings(), Run(tmp_path / "new disk", remotes=Remote(remote, precision="compact")) as run:
        warnings.filterwarnings("ignore", "RESUMING FROM THE ROUNDED COPY")
        assert run.resume(fresh) == 1
    assert_same(state_dicts(fresh), Store(remote).load())


def test_show_tells_what_was_rounded_and_by_how_much(tmp_path):
    save(tmp_path, training())
    lines = invoke("show", tmp_path).stdout.splitlines()
    assert any(line.startswith("lossy") and "less than half" in line for line in lines)
    assert [line.split()[0] for line in lines if "1-bit mantissa" in line] == [
        f"optimizer.state.{number}.{key}" for number in (0, 1) for key in ("exp_avg", "exp_avg_sq")
    ]
    assert "rounded" in invoke("ls", tmp_path).stdout


def test_other_precisions_are_refused(tmp_path):
    for given in ("compacted", {"optimizer": "compact"}, True):
        with pytest.raises(CasckptError, match="precision is 'compact', or"):
            Run(tmp_path, precision=given)


def save_on_ranks(rank, folder):
    warnings.simplefilter("error", CasckptWarning)
    save(folder / "replicated", training())
    state = training(wrap=lambda model: fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,))))
    save(folder / "sharded", state)
    save(folder / "sharded, exact", state, precision=None)
    by_name = dict(zip(state, get_state_dict(*state.values()), strict=True))
    dcp.save(by_name, storage_writer=StoreWriter(folder / "dcp", 1, precision="compact"))
    dcp.save(by_name, storage_writer=StoreWriter(folder / "dcp, exact", 1))
    dcp.load(by_name, storage_reader=StoreReader(folder / "dcp"))
    assert all(leaf.full_tensor().isfinite().all() for leaf in tree_leaves(by_name) if hasattr(leaf, "full_tensor"))


def test_replicas_dtensor_shards_and_dcp(tmp_path):
    """The last layer has one row, so one rank has no piece of it."""
    launch(2, save_on_ranks, tmp_path)
    assert_only_rounded(Store(tmp_path / "replicated").load(), state_dicts(training()))
    for name in ("sharded", "dcp"):
        assert_only_rounded(Store(tmp_path / name).load(), Store(tmp_path / f"{name}, exact").load())
        assert Store(tmp_path / name).info().precision and rounded_keys(tmp_path / name) == ADAM
